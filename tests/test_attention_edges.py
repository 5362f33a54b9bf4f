"""Small inputs whose right answers are worked out by hand, for the reference and for every device.

Flat inputs have q = 0 and V[j] = j + 1: the output is the mean of the visible values, and lse the log of their number.
"""

import math
from functools import partial

import numpy as np
import pytest

import baracuda as bc
from baracuda.ops.attention import kernels

DIM = 64
LN = math.log


def lanes(values, dtype=np.float16):
    """[tokens, 1, DIM], with each token's value in every lane."""
    return np.repeat(np.asarray(values, dtype)[:, None, None], DIM, axis=2)


def first_lane(values, dtype=np.float16):
    return lanes(values, dtype) * (np.arange(DIM) == 0)


def flat(q_len, kv_len):
    return lanes([0] * q_len), lanes([1] * kv_len), lanes(range(1, kv_len + 1))


def as_pages(x, page_size=4, filler=np.nan):
    return np.concatenate([x, np.full((page_size - len(x) % page_size, 1, DIM), filler, x.dtype)]).reshape(
        -1, page_size, 1, DIM
    )


def through_pages(op):
    def run(ops, q, k, v, **options):
        table = bc.PageTable([range(len(k) // 4 + 1)], [len(k)], 4)
        return op(ops)(q, as_pages(k), as_pages(v), table, [len(q)], **options)

    return run


def by_plan(q, k, v, table, q_lens, k_scale=None, v_scale=None, sinks=None, **options):
    plan = bc.AttentionPlan(table, q_lens, num_heads=1, num_kv_heads=1, head_dim=DIM, dtype=q.dtype, **options)
    return plan.run(q, k, v, k_scale=k_scale, v_scale=v_scale, sinks=sinks)


ENTRIES = {
    "dense": lambda ops, *qkv, **options: ops.attention(*qkv, **options),
    "ragged": lambda ops, q, k, v, **options: ops.ragged_attention(q, k, v, [len(q)], [len(k)], **options),
    "paged": through_pages(lambda ops: ops.paged_attention),
    "cascade": through_pages(lambda ops: ops.cascade_attention),
    "plan": through_pages(lambda ops: by_plan if ops is bc else ops.paged_attention),
    "chunked": lambda ops, *qkv, **options: ops.chunked_attention(*qkv, **options),
}


def expect(result, out, lse=None):
    np.testing.assert_allclose(result[0][:, 0, 0].astype(float), out, rtol=1e-3, atol=1e-6)
    if lse is not None:
        np.testing.assert_allclose(result[1][:, 0], lse, rtol=2e-6, atol=2e-6)


@pytest.fixture
def solvers(device):
    """For an entry point: the reference, the device's own choice, and each family that every such device has."""
    families = [family for family in kernels.names(device.backend) if family not in ("mma", "hopper")]

    def each(entry):
        run = partial(ENTRIES[entry], return_lse=True, device=device)
        return [partial(run, bc.reference), *(partial(run, bc, kernel=kernel) for kernel in [None, *families])]

    return each


KNOWN = {
    "more-queries-than-keys": ((3, 1), {"causal": True}, [0, 0, 1], [-math.inf, -math.inf, 0]),
    "queries-are-last": ((2, 4), {"causal": True}, [2, 2.5], [LN(3), LN(4)]),
    "window-counts-earlier-keys": ((1, 4), {"window_left": 2}, [3], [LN(3)]),
    "window-of-zero": ((2, 4), {"window_left": 0, "window_right": 0}, [3, 4], [0, 0]),
    "huge-window": ((2, 4), {"window_left": 2**31 - 1, "window_right": 2**31 - 1}, [2.5, 2.5], [LN(4), LN(4)]),
    "switched-off": ((1, 4), {"window_left": -1, "soft_cap": 0, "mask": None}, [2.5], [LN(4)]),
    "no-keys": ((2, 0), {}, [0, 0], [-math.inf] * 2),
    "no-queries": ((0, 3), {}, [], []),
    "empty-mask-row": ((2, 2), {"mask": bc.BlockMask.from_dense([[1, 1], [0, 0]])}, [1.5, 0], [LN(2), -math.inf]),
    "empty-csr-row": ((2, 2), {"mask": bc.BlockMask.from_csr([0, 1, 1], [0], (2, 2), (1, 2))}, [1.5, 0], None),
    "empty-mask": ((2, 2), {"mask": bc.BlockMask.from_dense([[0, 0], [0, 0]])}, [0, 0], [-math.inf] * 2),
    "tree-siblings": ((3, 5), {"mask": bc.masks.tree(2, [-1, 0, 0])}, [2, 2.5, 2.75], [LN(3), LN(4), LN(4)]),
    "sink-alone": ((2, 1), {"causal": True, "sinks": [LN(3)]}, [0, 0.25], [LN(3), LN(4)]),
    "sink-without-keys": ((1, 0), {"sinks": [2.0]}, [0], [2]),
    "huge-sink": ((1, 2), {"sinks": [1e30]}, [0], [1e30]),
    "absent-sink": ((2, 1), {"causal": True, "sinks": [-math.inf]}, [0, 1], [-math.inf, 0]),
    "alibi": ((1, 2), {"alibi_slopes": [LN(3)]}, [1.75], [LN(4 / 3)]),
    "positions": ((1, 3), {"q_positions": [9], "kv_positions": [9, 0, 8], "window_left": 1}, [2], [LN(2)]),
    "score-mod-hides-all": ((1, 3), {"score_mod": lambda s, h, q, k: -math.inf}, [0], [-math.inf]),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_flat_inputs(solvers, entry):
    for name, (lens, options, out, lse) in KNOWN.items():
        for solve in solvers(entry):
            print(name, solve.keywords)
            expect(solve(*flat(*lens), **options), out, lse)


@pytest.mark.parametrize("entry", ENTRIES)
def test_scales_reach_every_entry_point(solvers, entry):
    q, kv = first_lane([1]), first_lane([0, 4])
    for solve in solvers(entry):
        expect(solve(q, kv, kv, k_scale=0.25, v_scale=0.5, scale=1), [1.4621], [LN(1 + math.e)])


@pytest.mark.parametrize(
    ("q", "keys", "options", "out", "lse"),
    [
        (60000, [-60000, -60000], {}, 1.5, -3.6e9),
        (60000, [60000, 59000], {}, 1, 3.6e9),
        (60000, [-60000, -56000], {"scale": 9e28}, 2, -3.024e38),
        (60000, [60000, -60000], {"scale": 9e28}, 1, 3.24e38),
        (60000, [60000, 30000], {"soft_cap": 30}, 1.5, 30 + LN(2)),
        (1, [1, 2], {"scale": -1000}, 1, -1000),
        (1, [1, 2], {"scale": 0, "causal": True}, 1.5, LN(2)),
    ],
)
def test_any_finite_score(solvers, q, keys, options, out, lse):
    for solve in solvers("paged"):
        expect(solve(first_lane([q]), first_lane(keys), lanes([1, 2]), **{"scale": 1, **options}), [out], [lse])


@pytest.mark.parametrize("stale", [np.nan, np.inf])
def test_a_stale_slot_is_not_read(device, stale):
    q, k, v = flat(1, 3)
    pages = as_pages(k, filler=stale), as_pages(v, filler=stale)
    expect(bc.paged_attention(q, *pages, bc.PageTable([[0]], [3], 4), return_lse=True, device=device), [2], [LN(3)])


def test_a_soft_cap_does_not_hide_nan(device):
    q, k, v = flat(4, 4)
    q[0, 0, 0] = np.nan
    out = bc.attention(q, k, v, soft_cap=3.0, device=device)
    assert np.isnan(out[0, 0]).all() and np.isfinite(out[1:]).all()


def test_a_sequence_of_nan_leaves_its_neighbours_alone(device):
    q, k, v = (np.concatenate([x, np.full_like(x, np.nan), x]) for x in flat(20, 3))
    out, lse = bc.ragged_attention(q, k, v, [20] * 3, [3] * 3, return_lse=True, device=device)
    for rows in (slice(0, 20), slice(40, 60)):
        expect((out[rows], lse[rows]), [2] * 20, [LN(3)] * 20)


@pytest.mark.parametrize("q_len", [1, 130])
def test_empty_blocks_are_not_read(solvers, q_len):
    q, k, v = flat(q_len, 384)
    k[128:256] = v[128:256] = np.nan
    mask = bc.BlockMask.from_csr([0, 2], [0, 2], (q_len, 384), (256, 128))
    for solve in solvers("dense"):
        expect(solve(q, k, v, mask=mask), [192.5] * q_len, [LN(256)] * q_len)


def test_empty_sequences_and_batches(device):
    q, k, v = flat(1, 2)
    expect(bc.ragged_attention(q, k, v, [0, 1, 0], [0, 2, 0], return_lse=True, device=device), [1.5])
    assert bc.ragged_attention(q[:0], k[:0], v[:0], [], [], device=device).shape == (0, 1, DIM)
    assert bc.attention(q[None][:0], k[None][:0], v[None][:0], device=device).shape == (0, 1, 1, DIM)
    assert bc.paged_attention(q[:0], k[None], v[None], bc.PageTable([], [], 2), device=device).shape == (0, 1, DIM)


def test_strided_views(device):
    q, k, _ = map(device.array, flat(1, 2))
    every_second = device.array(lanes([1, 100, 3, 100]))[::2]
    assert (bc.attention(q, k, every_second).numpy() == 2).all()
    fused = device.array(np.concatenate([lanes([0, 0]), lanes([1, 1]), lanes([1, 3])], axis=1))
    assert (bc.attention(fused[:, :1], fused[:, 1:2], fused[:, 2:]).numpy() == 2).all()
    unaligned = device.array(np.pad(lanes([1, 3]), [(0, 0), (0, 0), (1, 0)], constant_values=100))[..., 1:]
    assert (bc.attention(q, k, unaligned).numpy() == 2).all()
    backwards = device.array(lanes([100, 3, 1]))[:0:-1]
    out = device.zeros((1, 2, DIM), "float16")
    bc.attention(q, k, backwards, out=out[:, 1:])
    assert out.numpy()[0, :, 0].tolist() == [0, 2]


def test_every_spelling_of_a_number_or_index(device):
    q, k, v = first_lane([1]), as_pages(first_lane([0, 1])), as_pages(lanes([0, 1]))
    for number in (int, float, np.float32, np.float64):
        for indices in (list, np.int32, np.int64):
            table = bc.PageTable.from_block_table(indices([[0]]), indices([2]), 4)
            options = {"scale": number(2), "k_scale": number(1), "v_scale": number(3), "window_left": np.int64(5)}
            result = bc.paged_attention(q, k, v, table, indices([1]), return_lse=True, device=device, **options)
            expect(result, [3 / (1 + math.exp(-2))])


@pytest.mark.parametrize("q_len", [1, 9])
def test_batch_invariant_bits(device, q_len):
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, 300, 16, 1, DIM)).astype(np.float16)
    q = rng.standard_normal((q_len + 162, 4, DIM)).astype(np.float16)
    options = {"causal": True, "batch_invariant": True, "return_lse": True, "device": device}
    alone = bc.paged_attention(q[-q_len:], k, v, bc.PageTable([range(257)], [4097], 16), [q_len], **options)
    order = rng.permutation(300)
    pages = [*rng.integers(0, 300, (63, 40)), np.argsort(order)[:257]]
    table = bc.PageTable(pages, [*rng.integers(100, 640, 63), 4097], 16)
    among = bc.paged_attention(q, k[order], v[order], table, [100] + [1] * 62 + [q_len], **options)
    for one, many in zip(alone, among, strict=True):
        assert one.tobytes() == many[-q_len:].tobytes()


@pytest.mark.parametrize("keys", [100, 1500])
def test_invariant_bits_do_not_depend_on_a_device_tables_width(gpu, keys):
    """A table is as wide as the longest of a sequence's batch mates."""
    rng = np.random.default_rng(0)
    q, k, v = (gpu.array(rng.standard_normal(shape, np.float32)) for shape in [(1, 2, 16), *[(100, 16, 2, 16)] * 2])
    results = set()
    for width in (-(-keys // 16), 128, 1100):
        table = bc.PageTable.from_block_table(gpu.array(np.arange(width)[None]), gpu.array([keys]), 16)
        results.add(bc.paged_attention(q, k, v, table, batch_invariant=True).numpy().tobytes())
    assert len(results) == 1
