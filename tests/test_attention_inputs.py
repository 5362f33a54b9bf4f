"""The forms that attention's arguments may take, and those that it refuses."""

import numpy as np
import pytest

import baracuda as bc

Q, K, V = np.random.default_rng(0).standard_normal((3, 8, 2, 16)).astype(np.float32)
K_PAGES, V_PAGES = K.reshape(2, 4, 2, 16), V.reshape(2, 4, 2, 16)
TABLE = bc.PageTable([[1], [0]], [3, 4], 4)


def assert_close(got, expected):
    np.testing.assert_allclose(np.asarray(got), expected, atol=1e-5)


def test_results_are_of_the_kind_given(device):
    expected = bc.reference.attention(Q, K, V)
    on_host, on_device = bc.attention(Q, K, V, device=device), bc.attention(*map(device.array, (Q, K, V)))
    assert isinstance(on_host, np.ndarray) and on_host.dtype == np.float32
    assert isinstance(on_device, bc.Array) and on_device.device is device
    out = np.full_like(Q, np.nan)
    assert bc.attention(Q, K, V, out=out, device=device) is out
    for result in (on_host, on_device, out):
        assert_close(result, expected)


def test_cpu_tensors(device):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x).bfloat16() for x in (Q, K, V)]
    options = {"sinks": torch.tensor([1.0, 2.0]), "return_lse": True}
    out, lse = bc.ragged_attention(*tensors, torch.tensor([5, 3]), torch.tensor([2, 6]), device=device, **options)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_close(lse, bc.reference.ragged_attention(*tensors, [5, 3], [2, 6], **options)[1])


@pytest.mark.parametrize("on_device", [False, True])
def test_lists_of_sequences(device, on_device):
    lists = [Q[:1], Q[:0], Q[1:]], [K[:5], K[:2], K[5:]], [V[:5], V[:2], V[5:]]
    given = [list(map(device.array, arrays)) for arrays in lists] if on_device else lists
    results = bc.ragged_attention(*given, causal=True, return_lse=True, device=device)
    for got, expected in zip(results, bc.reference.ragged_attention(*lists, causal=True, return_lse=True), strict=True):
        assert isinstance(got, list)
        for one, wanted in zip(got, expected, strict=True):
            assert_close(one, wanted)


def test_forms_of_positions(device):
    q, k, v = (x.reshape(2, 4, 2, 16) for x in (Q, K, V))
    positions = np.array([[3, 1, 4, 1], [5, 9, 2, 6]])
    for form in (
        positions,
        positions[0],
        positions[:1],
        device.array(positions[:1]),
        list(positions),
        device.array(positions),
    ):
        options = {"q_positions": form, "kv_positions": form, "alibi_slopes": [0.5, 0.1], "window_left": 3}
        assert_close(bc.attention(q, k, v, device=device, **options), bc.reference.attention(q, k, v, **options))


def test_options_may_be_device_arrays(device):
    options = {"sinks": [1.0, 2.0], "alibi_slopes": [0.5, 0.1], "k_scale": [0.5, 2.0], "v_scale": 3.0}
    on_device = {name: device.array(np.float32(value)) for name, value in options.items()}
    out = bc.paged_attention(*map(device.array, (Q[:2], K_PAGES, V_PAGES)), TABLE, **on_device)
    assert_close(out, bc.reference.paged_attention(Q[:2], K_PAGES, V_PAGES, TABLE, **options))


def test_out_may_be_an_input(device):
    x = np.random.default_rng(0).standard_normal((300, 2, 16), np.float32)
    for arrays in ([x.copy()] * 3, [device.array(x)] * 3):
        assert_close(bc.attention(*arrays, out=arrays[0], device=device), bc.reference.attention(x, x, x))


def test_a_host_tensor_that_changes_is_read_again(device):
    scale, arrays = pytest.importorskip("torch").tensor(1.0), list(map(device.array, (Q, K, V)))
    out = device.empty(Q.shape)
    for value in (1.0, 2.0):
        bc.attention(*arrays, v_scale=scale.fill_(value), out=out)
        assert_close(out, bc.reference.attention(Q, K, V, v_scale=value))


def test_bad_device_page_ids_are_skipped(gpu):
    ids = gpu.array([[0, 1], [2**30, 0], [1, -5], [0, 1], [0, 1]], "int32")
    table = bc.PageTable.from_block_table(ids, gpu.array([7, 8, 8, 2**30, -3], "int32"), 4)
    out = bc.paged_attention(*map(gpu.array, (Q[:5], K_PAGES, V_PAGES)), table).numpy()
    assert_close(out[:1], bc.reference.attention(Q[:1], K[:7], V[:7]))
    assert np.isfinite(out).all()


def dense(q=Q, k=K, v=V, **options):
    return lambda **more: bc.attention(q, k, v, **options, **more)


def ragged(q_lens, kv_lens, **options):
    return lambda **more: bc.ragged_attention(Q, K, V, q_lens, kv_lens, **options, **more)


def paged(table, q_lens=(4, 4), k=K_PAGES, op="paged_attention", **options):
    return lambda **more: getattr(bc, op)(Q, k, V_PAGES, table, q_lens, **options, **more)


BAD = {
    "q-rank": dense(q=Q[0]),
    "ranks-differ": dense(k=K[None], v=V[None]),
    "batches-differ": dense(Q[None], K_PAGES, V_PAGES),
    "head-dims-differ": dense(k=K[..., :8]),
    "k-and-v-lengths-differ": dense(v=V[:7]),
    "k-and-v-heads-differ": dense(v=V[:, :1]),
    "heads-do-not-divide": dense(k=np.tile(K, (1, 2, 1))[:, :3], v=np.tile(V, (1, 2, 1))[:, :3]),
    "no-kv-heads": dense(k=K[:, :0], v=V[:, :0]),
    "integer-q": dense(q=Q.astype(np.int32)),
    "q-and-k-dtypes-differ": dense(k=K.astype(np.float16), v=V.astype(np.float16)),
    "k-and-v-dtypes-differ": dense(v=V.astype(np.int8)),
    "missing-v": dense(v=None),
    "layout": dense(layout="DHN"),
    "nan-scale": dense(scale=float("nan")),
    "text-scale": dense(scale="big"),
    "negative-window": dense(window_left=-2),
    "fractional-window": dense(window_right=1.5),
    "negative-soft-cap": dense(soft_cap=-1),
    "slopes-shape": dense(alibi_slopes=[1.0] * 3),
    "sinks-shape": dense(sinks=[1.0] * 3),
    "scale-shape": dense(k_scale=np.ones(3)),
    "token-scale-shape": dense(v_scale=np.ones((7, 2))),
    "positions-length": dense(q_positions=[0, 1], window_left=1),
    "fractional-positions": dense(kv_positions=np.full(8, 0.5), window_left=1),
    "mask-width": dense(mask=bc.masks.causal(9)),
    "mask-too-short": dense(mask=bc.BlockMask.from_dense(np.ones((7, 8), bool))),
    "mask-is-an-array": dense(mask=np.ones((8, 8), bool)),
    "mask-count": ragged([4, 4], [4, 4], mask=[bc.masks.causal(4)] * 3),
    "untraceable-score-mod": dense(score_mod=lambda s, h, q, k: s if q > k else 0),
    "q-lens-sum": ragged([4, 3], [4, 4]),
    "kv-lens-sum": ragged([4, 4], [4, 5]),
    "negative-length": ragged([9, -1], [4, 4]),
    "fractional-length": ragged([4.5, 3.5], [4, 4]),
    "lens-counts-differ": ragged([8], [4, 4]),
    "missing-lens": ragged(None, None),
    "page-beyond-pool": paged(bc.PageTable([[0], [2]], [4, 4], 4)),
    "cascade-page-beyond-pool": paged(bc.PageTable([[2], [2]], [4, 4], 4), op="cascade_attention"),
    "page-size": paged(bc.PageTable([[0], [1]], [2, 2], 2)),
    "pools-differ": paged(TABLE, k=K_PAGES[:1]),
    "one-query-each": paged(TABLE, None),
    "table-is-a-list": paged([[0], [1]]),
    "chunk-budget": lambda **more: bc.chunked_attention(Q, K, V, max_ms=0, **more),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_refused_and_changes_nothing(device, name):
    out = device.zeros(Q.shape)
    with pytest.raises(bc.InvalidInput, match=r"^(\w*attention|score_mod): "):
        BAD[name](out=out, device=device)
    assert not out.numpy().any()


@pytest.mark.parametrize("out", [np.zeros((8, 2, 8), np.float32), np.zeros(Q.shape, np.float16), (Q.copy(),) * 3])
def test_a_wrong_out_is_refused(device, out):
    with pytest.raises(bc.InvalidInput, match="out"):
        bc.attention(Q, K, V, out=out, return_lse=isinstance(out, tuple), device=device)


@pytest.mark.parametrize("dim", [12, 584])
def test_a_head_dim_beyond_the_limits_is_refused(device, dim):
    x = np.zeros((1, 1, dim), np.float16)
    with pytest.raises(bc.Error, match=str(dim)):
        bc.attention(x, x, x, device=device)


@pytest.mark.parametrize("option", [{"is_causal": True}, {"kernel": "fastest"}])
def test_an_unknown_option_is_not_ignored(device, option):
    with pytest.raises((TypeError, bc.Error), match=r"is_causal|fastest"):
        bc.attention(Q, K, V, device=device, **option)


def test_mixed_devices_are_refused(gpu):
    with pytest.raises(bc.InvalidInput, match="cpu"):
        bc.attention(gpu.array(Q), bc.device("cpu").array(K), gpu.array(V))


@pytest.mark.parametrize("positions", [np.arange(8).reshape(4, 2), np.arange(4) + 2**40, [-(2**31)] * 4])
def test_positions_that_would_be_misread_are_refused(positions):
    with pytest.raises(bc.InvalidInput, match="q_positions"):
        bc.attention(*(x.reshape(2, 4, 2, 16) for x in (Q, K, V)), q_positions=positions, device="cpu")


def test_scalars_may_be_tensors():
    tensor = pytest.importorskip("torch").tensor
    got = bc.attention(
        Q, K, V, scale=tensor(0.5), causal=tensor(True), mask=bc.masks.sliding(tensor(8), tensor(2)), device="cpu"
    )
    assert_close(got, bc.reference.attention(Q, K, V, scale=0.5, causal=True, window_left=2))
    cache = bc.PagedKVCache(num_layers=1, num_kv_heads=2, head_dim=16, num_pages=1, device="cpu")
    assert cache.reserve([cache.allocate()], tensor(2)).tolist() == [0, 1]


@pytest.mark.parametrize("options", [{"scale": 10**400}, {"sinks": np.full(2, 1e300)}, {"k_scale": np.full(2, 1e39)}])
def test_numbers_beyond_float32_are_refused(options):
    with pytest.raises(bc.InvalidInput, match="finite"):
        bc.attention(Q, K, V, **options, device="cpu")


def test_a_tiny_soft_cap_flattens_the_scores(device):
    assert_close(bc.attention(0 * Q, K, V, soft_cap=1e-40, device=device), bc.reference.attention(0 * Q, K, V))


@pytest.mark.parametrize(
    "call",
    [
        lambda: bc.PageTable([[0]], [1], 2**40),
        lambda: bc.PageTable([{0}], [1], 4),
        lambda: bc.ragged_attention([Q], [K], [V], 8, 8, device="cpu"),
        lambda: bc.masks.medusa_tree(3),
    ],
)
def test_malformed_lists_are_invalid_input(call):
    with pytest.raises(bc.InvalidInput):
        call()


def test_a_block_table_may_be_an_empty_list(device):
    table = bc.PageTable.from_block_table([], [], 4)
    assert bc.paged_attention(Q[:0], K_PAGES, V_PAGES, table, device=device).shape == (0, 2, 16)


def test_a_huge_soft_cap_leaves_the_scores(device):
    assert_close(bc.attention(Q, K, V, soft_cap=3e38, device=device), bc.reference.attention(Q, K, V))


def test_token_scales_follow_the_hnd_layout(floor):
    """At WebGPU's floor limits they are copied into one binding."""
    k, v = K_PAGES.swapaxes(1, 2), V_PAGES.swapaxes(1, 2)
    k_scale, v_scale = np.random.default_rng(0).random((2, *k.shape[:-1]), np.float32)
    arguments, options = (Q[:2], k, v, TABLE), {"layout": "HND", "k_scale": k_scale, "v_scale": v_scale}
    got = bc.paged_attention(*arguments, **options, device=floor)
    assert_close(got, bc.reference.paged_attention(*arguments, **options))
