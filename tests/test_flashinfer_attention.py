"""Each scenario is a FlashInfer caller's code. It runs on the shim, and on FlashInfer too where that is installed."""

import inspect
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from torch_helpers import assert_close, captured, needs_cuda, reference, torch

import baracuda as bc
from baracuda.integrations import flashinfer as shim

HEADS, KV_HEADS, DIM, PAGE = 6, 2, 128, 16
Q_LENS, KV_LENS = [5, 1, 19], [37, 16, 19]
TABLE = bc.PageTable([[5, 2, 7], [0], [3, 6]], KV_LENS, PAGE)
TOLERANCE = 0.02
# Hopper rounds the probs of FP8 queries to four bits.
FP8_TOLERANCE = 2**-4
_METHODS = ("__init__", "plan", "run", "forward")


def inputs(place):
    torch.manual_seed(0)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=place)
    ints = partial(torch.tensor, dtype=torch.int32, device=place)
    return SimpleNamespace(
        ints=ints,
        workspace=torch.zeros(128 << 20 if place == "cuda" else 16, dtype=torch.uint8, device=place),
        q=normal(sum(Q_LENS), HEADS, DIM),
        k=normal(sum(KV_LENS), KV_HEADS, DIM),
        v=normal(sum(KV_LENS), KV_HEADS, DIM),
        cache=normal(8, 2, PAGE, KV_HEADS, DIM),
        qo_indptr=ints([0, 5, 6, 25]),
        csr=(ints([0, 3, 4, 6]), ints([5, 2, 7, 0, 3, 6]), ints([5, 16, 3])),
    )


def base_two(state):
    return state[0], state[1] / math.log(2)


def paged_decode(fi, x):
    wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(x.workspace, "NHD", use_tensor_cores=True, backend="fa2")
    wrapper.plan(*x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16, sm_scale=0.2)
    got = wrapper.run(x.q[:3], x.cache, q_scale=0.5, k_scale=1.5, v_scale=2.0, return_lse=True)
    k, v = x.cache.unbind(1)
    return got, base_two(reference("paged_attention", x.q[:3], k, 2 * v, TABLE, scale=0.15, return_lse=True))


def fp8_decode(fi, x):
    k, v = x.cache.to(torch.float8_e4m3fn).unbind(1)
    wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(x.workspace, use_tensor_cores=True, backend="fa2")
    wrapper.plan(*x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type="bfloat16", kv_data_type=k.dtype)
    scales = {"k_scale": 0.5, "v_scale": 0.25}
    return wrapper.run(x.q[:3], (k, v), **scales), reference("paged_attention", x.q[:3], k, v, TABLE, **scales)


def paged_prefill(fi, x, theirs, ours, layout="NHD"):
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper(x.workspace, layout, backend="fa2")
    wrapper.plan(x.qo_indptr, *x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16, **theirs)
    cache = x.cache if layout == "NHD" else x.cache.transpose(2, 3).contiguous()
    want = reference("paged_attention", x.q, *x.cache.unbind(1), TABLE, Q_LENS, return_lse=True, **ours)
    if "alibi_slopes" in ours:
        return wrapper.run(x.q, cache), want[0]
    return wrapper.run_return_lse(x.q, cache, out=torch.empty_like(x.q)), base_two(want)


def causal_prefill_heads_first(fi, x):
    return paged_prefill(fi, x, {"causal": True}, {"causal": True}, "HND")


def window_and_cap(fi, x):
    shared = {"causal": True, "window_left": 7}
    return paged_prefill(fi, x, shared | {"logits_soft_cap": 1.5}, shared | {"soft_cap": 1.5})


def alibi(fi, x):
    slopes = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
    return paged_prefill(
        fi, x, {"causal": True, "pos_encoding_mode": "ALIBI"}, {"causal": True, "alibi_slopes": slopes}
    )


def alibi_both_ways(fi, x):
    slopes = np.array([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])
    scores = torch.einsum("qhd,khd->hqk", x.q.double(), x.k.double().repeat_interleave(3, 1)).cpu() / DIM**0.5
    weights = (scores + torch.tensor(slopes[:, None, None] * np.arange(len(x.k)))).softmax(-1)
    want = torch.einsum("hqk,khd->qhd", weights, x.v.double().repeat_interleave(3, 1).cpu())
    return fi.single_prefill_with_kv_cache(x.q, x.k, x.v, pos_encoding_mode="ALIBI", backend="fa2"), want


def several_queries_a_request(fi, x):
    wrapper = fi.BatchDecodeWithPagedKVCacheWrapper(x.workspace, use_tensor_cores=True, backend="fa2")
    wrapper.reset_workspace_buffer(x.workspace, torch.zeros_like(x.workspace[: 8 << 20]))
    got, want = [], []
    for n in (1, 3):
        wrapper.plan(*x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16, q_len_per_req=n)
        got.append(wrapper.run(x.q[: 3 * n], x.cache, q_len_per_req=n))
        want.append(reference("paged_attention", x.q[: 3 * n], *x.cache.unbind(1), TABLE, [n] * 3, causal=True))
    return tuple(got), tuple(want)


def block_sparse(fi, x, masked=False):
    """Blocks of 8 x 4. The last row of them is short."""
    indptr, indices, rows = [0, 3, 4, 6, 8], [5, 0, 17, 2, 2, 9, 1, 3], [0, 0, 0, 1, 2, 2, 3, 3]
    blocks = (np.random.default_rng(0).random((8, 8, 4)) < 0.6) | (np.arange(4) == 0) | (not masked)
    visible = np.zeros((4, 8, 18, 4), bool)
    visible[rows, :, indices] = blocks
    wrapper = fi.BlockSparseAttentionWrapper(x.workspace, "fa2")
    options = {"q_data_type": torch.bfloat16, "o_data_type": torch.bfloat16, "sm_scale": 0.1}
    options["mask"] = torch.tensor(blocks, device=x.q.device) if masked else None
    wrapper.plan(x.ints(indptr), x.ints(indices), 25, 72, 8, 4, HEADS, KV_HEADS, DIM, **options)
    mask = bc.BlockMask.from_dense(visible.reshape(32, 72)[:25])
    want = reference("attention", x.q, x.k, x.v, mask=mask, scale=0.1, return_lse=True)
    return wrapper.run(x.q, x.k, x.v, return_lse=True), base_two(want)


def masked_block_sparse(fi, x):
    return block_sparse(fi, x, masked=True)


def variable_block_sparse(fi, x):
    listed = np.array([[[1, 0, 1], [0, 1, 0]], [[0, 0, 1], [1, 1, 0]]], bool)
    heights, widths = [[20, 5], [7, 18]], [[10, 2, 60], [30, 36, 6]]
    wrapper = fi.VariableBlockSparseAttentionWrapper(x.workspace, "fa2")
    pattern = torch.tensor(listed, device=x.q.device), x.ints(heights), x.ints(widths)
    wrapper.plan(*pattern, HEADS, KV_HEADS, DIM, q_data_type=torch.bfloat16)
    states = []
    for head, q in enumerate(x.q.chunk(KV_HEADS, 1)):
        mask = bc.BlockMask.from_dense(listed[head].repeat(heights[head], 0).repeat(widths[head], 1))
        states.append(base_two(reference("attention", q, x.k[:, [head]], x.v[:, [head]], mask=mask, return_lse=True)))
    got = wrapper.run(*(part.transpose(0, 1) for part in (x.q, x.k, x.v)), return_lse=True)
    return got, tuple(np.concatenate(parts, 1).swapaxes(0, 1) for parts in zip(*states, strict=True))


def cascade_levels(x):
    """All share page 4, the first two also page 1, and then each has its pages of TABLE."""
    shared = [[0, 25], [0, 1], [4], [16]], [[0, 6, 25], [0, 1, 1], [1], [16, 0]]
    levels = [*([x.ints(part) for part in level] for level in shared), (x.qo_indptr, *x.csr)]
    table = bc.PageTable([[4, 1, 5, 2, 7], [4, 1, 0], [4, 3, 6]], [69, 48, 35], PAGE)
    want = reference("paged_attention", x.q, *x.cache.unbind(1), table, Q_LENS, causal=True)
    return [list(arrays) for arrays in zip(*levels, strict=True)], want


def cascade(fi, x):
    wrapper, (arrays, want) = fi.MultiLevelCascadeAttentionWrapper(3, x.workspace), cascade_levels(x)
    wrapper.plan(*arrays, HEADS, KV_HEADS, DIM, PAGE, causal=True, q_data_type=torch.bfloat16)
    return wrapper.run(x.q, x.cache), want


def custom_mask(fi, x, packed=False):
    rng = np.random.default_rng(0)
    visible = [rng.random(shape) < 0.6 for shape in zip(Q_LENS, KV_LENS, strict=True)]
    flat = [np.packbits(part, bitorder="little") if packed else part.ravel() for part in visible]
    theirs = {"packed_custom_mask" if packed else "custom_mask": torch.tensor(np.concatenate(flat), device=x.q.device)}
    return paged_prefill(fi, x, theirs | {"causal": True}, {"mask": [bc.BlockMask.from_dense(m) for m in visible]})


def packed_mask(fi, x):
    return custom_mask(fi, x, packed=True)


def ragged_prefill(fi, x):
    wrapper = fi.BatchPrefillWithRaggedKVCacheWrapper(x.workspace, backend="fa2")
    wrapper.plan(x.qo_indptr, x.ints([0, 37, 53, 70]), HEADS, KV_HEADS, DIM, causal=True, q_data_type=torch.bfloat16)
    wrapper.plan(x.qo_indptr, x.ints([0, 37, 50, 70]), HEADS, KV_HEADS, DIM, causal=True, q_data_type=torch.bfloat16)
    want = reference("ragged_attention", x.q, x.k[:70], x.v[:70], Q_LENS, [37, 13, 20], causal=True, return_lse=True)
    return wrapper.run(x.q, x.k[:70], x.v[:70], return_lse=True), base_two(want)


def single_prefill(fi, x):
    got = fi.single_prefill_with_kv_cache(x.q, x.k, x.v, causal=True, backend="fa2", return_lse=True)
    return got, base_two(reference("attention", x.q, x.k, x.v, causal=True, return_lse=True))


def single_decode(fi, x):
    got = fi.single_decode_with_kv_cache(x.q[0, :4], x.k, x.v, return_lse=True)
    out, lse = base_two(reference("attention", x.q[:1, :4], x.k, x.v, return_lse=True))
    return got, (out[0], lse[0])


def append(fi, x):
    want = x.cache.clone()
    for token, (page, offset) in enumerate([(7, i) for i in range(5)] + [(0, 15)] + [(3, i) for i in range(16)]):
        want[page, 0, offset], want[page, 1, offset] = x.k[token], x.v[token]
    want[6, 0, :3], want[6, 1, :3] = x.k[22:25], x.v[22:25]
    places = fi.get_batch_indices_positions(x.qo_indptr, fi.get_seq_lens(x.csr[0], x.csr[2], PAGE), 25)
    fi.append_paged_kv_cache(x.k[:25], x.v[:25], *places, x.cache, x.csr[1], x.csr[0], x.csr[2])
    return x.cache, want


def merges(fi, x):
    def state(keys):
        out, lse = base_two(reference("attention", x.q, x.k[keys], x.v[keys], return_lse=True))
        return torch.tensor(out).to(x.q), torch.tensor(lse).to(x.q.device, torch.float32)

    a, b, whole = state(slice(9)), state(slice(9, None)), state(slice(None))
    got = fi.merge_state(*a, *b), fi.merge_states(torch.stack([a[0], b[0]], 1), torch.stack([a[1], b[1]], 1))
    mask = torch.arange(len(x.q), device=x.q.device) < 10
    some = tuple(torch.cat([merged[:10], kept[10:]]) for merged, kept in zip(whole, a, strict=True))
    fi.merge_state_in_place(*a, *b, mask)
    return (*got, a), (whole, whole, some)


SCENARIOS = [
    *(paged_decode, fp8_decode, causal_prefill_heads_first, window_and_cap, alibi, custom_mask, packed_mask),
    *(ragged_prefill, single_prefill, single_decode, append, merges, alibi_both_ways, several_queries_a_request),
    *(block_sparse, masked_block_sparse, variable_block_sparse, cascade),
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_against_float64(scenario, place):
    assert_close(*scenario(shim, inputs(place)), TOLERANCE)


# Given packed masks for a batch, FlashInfer 0.6.18 takes their offsets in bits for offsets in bytes.
@needs_cuda
@pytest.mark.parametrize("scenario", [scenario for scenario in SCENARIOS if scenario is not packed_mask])
def test_against_flashinfer(scenario, cuda):
    theirs, _ = scenario(pytest.importorskip("flashinfer"), inputs("cuda"))
    assert_close(scenario(shim, inputs("cuda"))[0], theirs, TOLERANCE)


@pytest.mark.parametrize("name", shim.__all__)
def test_argument_orders_and_defaults_are_flashinfers(name):
    pair = getattr(shim, name), getattr(pytest.importorskip("flashinfer"), name)
    methods = [[getattr(x, m) for x in pair] for m in _METHODS] if "Wrapper" in name else [pair]
    for functions in methods:
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(f).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
            for f in functions
        )
        shared = min(len(ours), len(theirs))
        assert ours[:shared] == theirs[:shared] and (len(ours) == len(theirs) or functions[0].__name__ == "plan")


@needs_cuda
def test_a_captured_run_follows_later_plans(cuda):
    x = inputs("cuda")
    buffers = x.ints([0] * 4), x.ints([0] * 8), x.ints([0] * 3)
    wrapper = shim.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(x.workspace, *buffers)
    wrapper.plan(*x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16)
    graph, got = captured(lambda: wrapper.run(x.q[:3], x.cache, return_lse=True))
    csr = [0, 1, 7, 8], list(range(8)), [1, 9, 16]
    wrapper.plan(*map(x.ints, csr), HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16)
    graph.replay()
    want = reference("paged_attention", x.q[:3], *x.cache.unbind(1), bc.PageTable.from_csr(*csr, PAGE), return_lse=True)
    assert_close(got, base_two(want), TOLERANCE)


def on_device(device, place, arrays):
    """Index arrays that planning has no need to read back."""
    return [x.to(place) if place == "cuda" else device.array(x.cpu().numpy()) for x in map(torch.as_tensor, arrays)]


@pytest.fixture
def read_back(monkeypatch):
    """The arrays whose values the shim has asked for."""
    asked, on_host = [], shim._conventions.on_host
    for module in (shim._conventions, shim._wrapper, shim.prefill):
        monkeypatch.setattr(module, "on_host", lambda values: (asked.append(values), on_host(values))[1])
    return asked


def test_decode_follows_growing_and_shrinking_tables_on_the_device(device, place, read_back):
    x = inputs(place)
    wrapper = shim.BatchDecodeWithPagedKVCacheWrapper(x.workspace)
    first = partial(wrapper.plan, q_data_type="bfloat16")
    for plan, csr in [
        (first, ([0, 1], [4], [7])),
        (partial(shim.fast_decode_plan, wrapper), ([0, 3, 3, 6], [5, 2, 7, 0, 3, 6], [5, 0, 3])),
        (first, ([0, 1, 3], [1, 0, 2], [16, 1])),
    ]:
        plan(*on_device(device, place, csr), HEADS, KV_HEADS, DIM, PAGE)
        q, table = x.q[: len(csr[2])], bc.PageTable.from_csr(*csr, PAGE)
        assert_close(wrapper.run(q, x.cache), reference("paged_attention", q, *x.cache.unbind(1), table), TOLERANCE)
    assert not read_back
    with pytest.raises(bc.InvalidInput, match="planned 2 rows"):
        wrapper.run(x.q[:3], x.cache)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)  # A software adapter is slow to compile these.
def test_prefill_leaves_page_ids_on_the_device(device, place, read_back, masked):
    x = inputs(place)
    wrapper, csr = shim.BatchPrefillWithPagedKVCacheWrapper(x.workspace), on_device(device, place, x.csr)
    causal = np.concatenate([np.tri(q, k, k - q, bool).ravel() for q, k in zip(Q_LENS, KV_LENS, strict=True)])
    options = {"custom_mask": torch.tensor(causal, device=place)} if masked else {"causal": True}
    wrapper.plan(x.qo_indptr, *csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type="bfloat16", **options)
    want = reference("paged_attention", x.q, *x.cache.unbind(1), TABLE, Q_LENS, causal=True)
    assert_close(wrapper.run(x.q, x.cache), want, TOLERANCE)
    assert read_back and not any(asked is csr[1] for asked in read_back)


@needs_cuda
def test_a_captured_run_follows_fast_plans_that_never_wait(cuda):
    x = inputs("cuda")
    buffers = x.ints([0, 1, 7, 8]), x.ints(range(8)), x.ints([1, 9, 16])
    wrapper = shim.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(x.workspace, *buffers)
    wrapper.plan(*buffers, HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16)
    graph, got = captured(lambda: wrapper.run(x.q[:3], x.cache))
    filled = [buffer[: len(values)].copy_(values) for buffer, values in zip(buffers, x.csr, strict=True)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        shim.fast_decode_plan(wrapper, *filled, HEADS, KV_HEADS, DIM, PAGE)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph.replay()
    assert_close(got, reference("paged_attention", x.q[:3], *x.cache.unbind(1), TABLE), TOLERANCE)


@needs_cuda
def test_the_caller_may_overwrite_what_it_planned_with(cuda):
    x = inputs("cuda")
    wrapper = shim.BatchDecodeWithPagedKVCacheWrapper(x.workspace)
    wrapper.plan(*x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type=torch.bfloat16)
    for index in x.csr:
        index.zero_()
    want = reference("paged_attention", x.q[:3], *x.cache.unbind(1), TABLE)
    assert_close(wrapper.run(x.q[:3], x.cache), want, TOLERANCE)


@pytest.fixture
def x(monkeypatch):
    monkeypatch.setenv("BARACUDA_DEVICE", "cpu")
    return inputs("cpu")


def test_options_that_are_lacking_raise_by_name(x):
    decode = shim.BatchDecodeWithPagedKVCacheWrapper(x.workspace)
    plan = partial(decode.plan, *x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type="bfloat16")
    prefill = shim.BatchPrefillWithPagedKVCacheWrapper(x.workspace)
    plan(window_right=0)
    for call, options in {
        partial(shim.BatchDecodeWithPagedKVCacheWrapper, x.workspace): {"backend": "trtllm-gen", "jit_args": ["x"]},
        plan: {"pos_encoding_mode": "ROPE_LLAMA", "o_data_type": "int8", "seq_lens": x.ints([1, 1, 1])},
        partial(decode.run, x.q[:3], x.cache): {"kv_cache_sf": x.k, "window_left": 3},
        partial(prefill.plan, x.qo_indptr, *x.csr, HEADS, KV_HEADS, DIM, PAGE): {
            "prefix_len_ptr": x.qo_indptr,
            "token_pos_in_items_len": 4,
        },
        partial(shim.single_prefill_with_kv_cache, x.q, x.k, x.v): {"scale_q": x.q, "o_dtype": torch.int8},
    }.items():
        for name, value in options.items():
            with pytest.raises(bc.Unsupported, match=name):
                call(**{name: value})


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_forward_takes_its_own_options_and_follows_later_plans(x, use_cuda_graph):
    decode = shim.BatchDecodeWithPagedKVCacheWrapper(x.workspace, "NHD", use_cuda_graph, False, *x.csr)
    k, v = x.cache.unbind(1)
    for csr in (([0, 1, 2, 3], [4, 1, 0], [2, 9, 16]), [index.tolist() for index in x.csr]):
        decode.begin_forward(*map(x.ints, csr), HEADS, KV_HEADS, DIM, PAGE, q_data_type="bfloat16")
        want = partial(reference, "paged_attention", x.q[:3], k, v, bc.PageTable.from_csr(*csr, PAGE))
        got = decode.forward_return_lse(x.q[:3], x.cache, sm_scale=0.2, window_left=3)
        assert_close(got, base_two(want(scale=0.2, window_left=3, return_lse=True)), TOLERANCE)
        assert_close(decode.forward(x.q[:3], x.cache), want(), TOLERANCE)
        decode.end_forward()


def test_forward_decides_whether_prefill_is_causal(x):
    paged = shim.BatchPrefillWithPagedKVCacheWrapper(x.workspace)
    ragged = shim.BatchPrefillWithRaggedKVCacheWrapper(x.workspace)
    paged.begin_forward(x.qo_indptr, *x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type="bfloat16")
    ragged.begin_forward(x.qo_indptr, x.ints([0, 37, 53, 72]), HEADS, KV_HEADS, DIM, q_data_type="bfloat16")
    for causal in (True, False):
        want = reference("paged_attention", x.q, *x.cache.unbind(1), TABLE, Q_LENS, causal=causal)
        assert_close(paged.forward(x.q, x.cache, causal), want, TOLERANCE)
        want = reference("ragged_attention", x.q, x.k, x.v, Q_LENS, KV_LENS, causal=causal)
        assert_close(ragged.forward(x.q, x.k, x.v, causal), want, TOLERANCE)


def test_a_refused_plan_leaves_the_last_one(x):
    wrapper = shim.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(x.workspace, *x.csr)
    with pytest.raises(bc.InvalidInput, match="plan"):
        wrapper.run(x.q[:3], x.cache)
    plan = partial(wrapper.plan, num_qo_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=DIM, page_size=PAGE)
    plan(*x.csr, q_data_type="bfloat16")
    with pytest.raises(bc.InvalidInput, match="max_pages"):
        plan(x.ints([0, 1, 7, 8]), x.ints(range(8)), x.csr[2], q_data_type="bfloat16")
    with pytest.raises(bc.InvalidInput, match="window_left"):
        plan(*x.csr, q_data_type="bfloat16", window_left=2)
    want = reference("paged_attention", x.q[:3], *x.cache.unbind(1), TABLE)
    assert_close(wrapper.run(x.q[:3], x.cache), want, TOLERANCE)


def test_a_refused_level_leaves_every_level_of_a_cascade_as_it_was(x):
    wrapper, (arrays, want) = shim.MultiLevelCascadeAttentionWrapper(3, x.workspace), cascade_levels(x)
    plan = partial(wrapper.plan, *arrays, HEADS, KV_HEADS, DIM, PAGE, causal=True, q_data_type="bfloat16")
    plan()
    arrays[2][0], arrays[3][2] = x.ints([2]), x.ints([99, 1, 1])
    with pytest.raises(bc.InvalidInput, match="last_page_len"):
        plan()
    assert_close(wrapper.run(x.q, x.cache), want, TOLERANCE)


def test_hints_spare_room_and_values_that_mean_off_are_taken(x):
    wrapper = shim.BatchPrefillWithRaggedKVCacheWrapper(x.workspace)
    hints = {"use_fp16_qk_reduction": True, "max_token_per_sequence": 19, "max_sequence_kv": 37}
    off = {"window_left": -2, "logits_soft_cap": -1.0, "custom_mask": torch.ones(2000, dtype=torch.uint8)}
    types = {"q_data_type": "bfloat16", "o_data_type": "float16"}
    wrapper.plan(x.qo_indptr, x.ints([4, 37, 53, 70]), HEADS, KV_HEADS, DIM, **hints, **off, **types)
    want = reference("ragged_attention", x.q, x.k[4:70], x.v[4:70], Q_LENS, [33, 16, 17])
    for out in (None, torch.empty_like(x.q, dtype=torch.float16)):
        got = wrapper.run(x.q, x.k, x.v, out=out)
        assert got.dtype == torch.float16 and (out is None or got is out)
        assert_close(got, want, TOLERANCE)


def test_fp8_queries_take_scales_for_each_head(x):
    q, k, v, cache = (tensor.to(torch.float8_e4m3fn) for tensor in (x.q, x.k, x.v, x.cache))
    by_head = [torch.linspace(0.2, 0.6, heads, device=q.device) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    scales = dict(zip(("q_scale", "k_scale", "v_scale"), by_head, strict=True))
    got = shim.single_prefill_with_kv_cache(q, k, v, *by_head, o_dtype=torch.float16)
    assert got.dtype == torch.float16
    assert_close(got, reference("attention", q, k, v, **scales), FP8_TOLERANCE)
    wrapper = shim.BatchPrefillWithPagedKVCacheWrapper(x.workspace)
    wrapper.plan(x.qo_indptr, *x.csr, HEADS, KV_HEADS, DIM, PAGE, q_data_type=q.dtype)
    got, scales["q_scale"] = wrapper.run(q, cache, *by_head, q_scale=0.5), by_head[0] / 2
    assert got.dtype == torch.bfloat16
    assert_close(got, reference("paged_attention", q, *cache.unbind(1), TABLE, Q_LENS, **scales), FP8_TOLERANCE)


def test_sparse_patterns_that_do_not_fit_are_refused(x):
    fixed, variable = (
        shim.BlockSparseAttentionWrapper(x.workspace),
        shim.VariableBlockSparseAttentionWrapper(x.workspace),
    )
    shape, listed = (HEADS, KV_HEADS, DIM), torch.ones(2, 1, 1)
    for message, call in {
        "before run": lambda: fixed.run(x.q, x.k, x.v),
        "indices below": lambda: fixed.plan([0, 1], [2], 4, 8, 4, 4, *shape),
        "2 rows of blocks": lambda: fixed.plan([0, 1], [0], 5, 8, 4, 4, *shape),
        "multiple of C": lambda: fixed.plan([0, 1], [0], 4, 9, 4, 4, *shape),
        "mask of shape": lambda: fixed.plan([0, 1], [0], 4, 8, 4, 4, *shape, mask=listed),
        "block_col_sz": lambda: variable.plan(listed, [[4], [4]], [[4], [5]], *shape),
        "block_mask_map": lambda: variable.plan(listed[0], [[4], [4]], [[4], [4]], *shape),
    }.items():
        with pytest.raises(bc.InvalidInput, match=message):
            call()


def test_padding_tokens_belong_to_no_sequence(x):
    seqs, positions = shim.get_batch_indices_positions(x.ints([1, 3, 3, 4]), x.ints([9, 5, 7]), 6)
    assert seqs.tolist() == [-1, 0, 0, 2, -1, -1] and positions.tolist() == [0, 7, 8, 6, 0, 0]


def test_tokens_with_no_place_in_the_table_are_skipped(x):
    before = x.cache.clone()
    places = x.ints([1, -1, 3, 0]), x.ints([16, 0, 0, -1])
    shim.append_paged_kv_cache(x.k[:4], x.v[:4], *places, x.cache, x.csr[1], x.csr[0], x.csr[2])
    assert torch.equal(x.cache, before)
