"""Lengths, tables and causal flags on the device: when they are read, what any values give, and the balance."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_attention_plan import BATCHES, CAPACITY, SHAPE, K, Q, V, assert_attends, table_of
from test_cache_attention import fill, make_cache, queries

import baracuda as bc
from baracuda.backends import Limits
from baracuda.ops.attention.batch import make_batch
from baracuda.ops.attention.kernels import choose_kernels
from baracuda.ops.attention.schedule.capacity import Capacity
from baracuda.ops.attention.schedule.tile_scheduler import TileScheduler
from baracuda.ops.attention.spec import Options, Spec
from baracuda.ops.attention.work_list import FIELD, HEADER, ITEM_FIELDS, header_words
from baracuda.ops.attention.work_memory import WorkMemory

SEQS, PAGES = CAPACITY["max_seqs"], CAPACITY["max_pages"]
FLAT_K, FLAT_V = K.reshape(-1, 2, 32), V.reshape(-1, 2, 32)
ANY_INT = st.integers(-3, 110) | st.sampled_from([-(2**40), -(2**31), 2**30, 2**31 - 1, 2**40, 1600])


class Metadata:
    """An engine's persistent buffers, padded with empty sequences."""

    def __init__(self, device, dtype="int32"):
        self.q_lens, self.last = device.zeros((2, SEQS), dtype)[0], device.zeros(SEQS, dtype)
        self.indptr, self.indices = device.zeros(SEQS + 1, dtype), device.zeros(PAGES, dtype)
        self.table = bc.PageTable.from_csr(self.indptr, self.indices, self.last, 16)

    def set(self, table, q_lens):
        spare = (0, SEQS - len(table))
        self.q_lens.set(np.pad(np.array(q_lens, int), spare))
        self.indptr.set(np.pad(table.indptr, spare, "edge"))
        self.last.set(np.pad((table.lengths - 1) % 16 + 1, spare))
        self.indices.set(np.pad(table.indices, (0, PAGES - len(table.indices))))


@pytest.fixture
def qkv(device):
    return tuple(map(device.array, (Q, K, V)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_updates_compile_nothing_and_read_nothing_back(device, qkv, dtype, monkeypatch):
    metadata = Metadata(device, dtype)
    plan = bc.AttentionPlan(metadata.table, metadata.q_lens, **SHAPE, **CAPACITY, causal=True)
    compiled = len(device.programs)
    for lens in BATCHES:
        metadata.set(*table_of(lens))
        with monkeypatch.context() as patch:
            for name in ("_read_bytes", "synchronize"):
                patch.setattr(device, name, None)
            plan.update(metadata.table, metadata.q_lens)
            out = plan.run(*qkv)
        assert_attends(out, *table_of(lens), causal=True)
    assert len(device.programs) == compiled


@pytest.mark.parametrize("captures_update", [False, True])
def test_a_graph_follows_the_arrays(gpu, captures_update):
    metadata, qkv = Metadata(gpu), tuple(map(gpu.array, (Q, K, V)))
    plan = bc.AttentionPlan(*table_of(BATCHES[0]), **SHAPE, **CAPACITY, causal=True, device=gpu)
    plan.update(metadata.table, metadata.q_lens)
    graph = gpu.capture(lambda: (captures_update and plan.update(metadata.table, metadata.q_lens), plan.run(*qkv))[1])
    for lens in BATCHES:
        metadata.set(*table_of(lens))
        if not captures_update:
            plan.update(metadata.table, metadata.q_lens)
        graph.result.set(np.nan)
        graph.replay()
        assert_attends(graph.result, *table_of(lens), causal=True)


def test_an_eager_run_follows_an_update_that_a_graph_replays(gpu):
    (table, q_lens), qkv = table_of([(1, 30), (1, 50)]), tuple(map(gpu.array, (Q, K, V)))
    plan, prompts = bc.AttentionPlan(table, q_lens, **SHAPE, **CAPACITY, device=gpu), gpu.array([30, 40], "int32")
    plan.update(table, prompts)
    graph = gpu.capture(lambda: plan.update(table, prompts))
    plan.update(table, q_lens)
    graph.replay()
    assert_attends(plan.run(*qkv), table, [30, 40])


def test_ragged_lengths_on_the_host_are_checked_beside_those_on_the_device(device):
    with pytest.raises(bc.InvalidInput, match="910 tokens"):
        bc.ragged_attention(Q[:4], FLAT_K[:30], FLAT_V[:30], device.array([1, 3]), [10, 900], device=device)


def test_a_cache_takes_query_lengths_and_causal_flags_on_the_device(device):
    cache = make_cache(device)
    seqs, q = [fill(cache, 5), fill(cache, 8)], queries(5)
    out = cache.attention(q, seqs, 0, device.array([2, 2]), causal=device.array([True, False]))
    for seq, rows, causal in zip(seqs, (slice(0, 2), slice(2, 4)), (True, False), strict=True):
        exact = bc.reference.attention(q[rows], *cache.read(seq, 0), causal=causal)
        np.testing.assert_allclose(out[rows], exact, atol=3e-3)
    assert not out[4].any()


def test_query_lengths_are_read_at_the_update_and_the_table_at_each_run(device, qkv):
    metadata = Metadata(device)
    metadata.set(*table_of([(40, 50), (1, 3)]))
    plan = bc.AttentionPlan(metadata.table, metadata.q_lens, **SHAPE, **CAPACITY, causal=True)
    grown, _ = table_of([(0, 700), (0, 1200)])
    metadata.set(grown, [7, 7])
    assert_attends(plan.run(*qkv), grown, [40, 1], causal=True)


def test_a_function_reads_everything_at_each_call(device, qkv):
    metadata = Metadata(device)
    for lens in BATCHES:
        metadata.set(*table_of(lens))
        out, lse = bc.paged_attention(*qkv, metadata.table, metadata.q_lens, return_lse=True)
        assert_attends(out, *table_of(lens))
        exact = bc.reference.paged_attention(*qkv, metadata.table, metadata.q_lens, return_lse=True)[1]
        np.testing.assert_allclose(lse.numpy(), exact, atol=1e-3)


def test_a_plan_follows_the_lengths_of_its_block_table(device):
    lengths, values = device.zeros(1, "int32"), np.broadcast_to(np.arange(16.0)[:, None, None], (1, 16, 2, 32))
    table = bc.PageTable.from_block_table(device.zeros((1, 1), "int32"), lengths, 16)
    plan, arrays = bc.AttentionPlan(table, **SHAPE), [device.array(x, "float16") for x in (0 * Q[:1], values, values)]
    assert [(lengths.set(n), plan.run(*arrays).numpy()[0, 0, 0])[1] for n in (1, 3, 5, 7)] == [0, 1, 2, 3]


@pytest.mark.parametrize("on_device", range(16), ids=lambda bits: f"{bits:04b}")
def test_each_array_may_lie_on_either_side(device, qkv, on_device):
    table, q_lens = table_of(BATCHES[2])
    arrays = table.indptr, table.indices, (table.lengths - 1) % 16 + 1, np.array(q_lens)
    *csr, lengths = (device.array(x) if on_device >> i & 1 else x for i, x in enumerate(arrays))
    out = bc.paged_attention(qkv[0][: sum(q_lens)], *qkv[1:], bc.PageTable.from_csr(*csr, 16), lengths, causal=True)
    assert_attends(out, table, q_lens, causal=True)


def test_causal_flags_stay_until_replaced(device, qkv):
    batch = table_of([(30, 30), (2, 40), (60, 70)])
    plan = bc.AttentionPlan(*batch, **SHAPE, **CAPACITY, window_right=9, device=device)
    for causal in ([True, False, True], device.array([False, True, False]), True, np.array([0, 0, 1])):
        plan.update(*batch, causal=causal)
        plan.update(*batch)
        assert_attends(plan.run(*qkv), *batch, causal=causal, window_right=9)
    for wrong in ([True], [0, 1, 2], [0.0, 1.0, 0.0], "yes"):
        with pytest.raises(bc.InvalidInput, match="causal"):
            plan.update(*batch, causal=wrong)


def test_max_q_len_leaves_kernels_out_and_longer_queries_are_still_right(device, qkv):
    metadata = Metadata(device)
    metadata.set(*table_of(BATCHES[2]))
    plan = bc.AttentionPlan(metadata.table, metadata.q_lens, **SHAPE, **CAPACITY, causal=True, max_q_len=1)
    assert not {"hopper", "prefill"} & set(plan.info.kernels)
    assert_attends(plan.run(*qkv), *table_of(BATCHES[2]), causal=True)


def test_what_the_device_cannot_plan_is_refused(gpu):
    metadata = Metadata(gpu)
    for q_lens, options, message in [
        (metadata.q_lens, {}, "max_q_tokens"),
        (metadata.q_lens[:2], CAPACITY, "q_lens for 6"),
        (gpu.zeros(SEQS), CAPACITY, "float32"),
        (None, {"kv_positions": [0]}, "kv_positions"),
        (metadata.q_lens, {**CAPACITY, "q_positions": [0] * 5}, "100 q_positions"),
    ]:
        with pytest.raises(bc.InvalidInput, match=message):
            bc.AttentionPlan(metadata.table, q_lens, **SHAPE, **options)


@settings(max_examples=40)
@given(st.data(), st.sampled_from(["block_table", "csr", "ragged"]), st.integers(0, 5), st.booleans())
def test_any_values_give_the_cpu_s_results(gpu, data, form, seqs, masked):
    def ints(*shape):
        size = int(np.prod(shape))
        return np.array(data.draw(st.lists(ANY_INT, min_size=size, max_size=size)), int).reshape(shape)

    shapes = {"block_table": [(seqs, 5), (seqs,)], "csr": [(seqs + 1,), (9,), (seqs,)], "ragged": [(seqs,)]}[form]
    q_lens, causal, arrays = ints(seqs), ints(seqs) > 50, [ints(*shape) for shape in shapes]
    mask = bc.masks.global_local(75, 5, 20, block_size=16) if masked and form == "block_table" else None

    def attend(device):
        q, lengths, given = device.array(Q), device.array(q_lens), list(map(device.array, arrays))
        options = {"causal": device.array(causal), "return_lse": True, "mask": mask}
        if form == "ragged":
            return bc.ragged_attention(q, device.array(FLAT_K), device.array(FLAT_V), lengths, *given, **options)
        table = getattr(bc.PageTable, f"from_{form}")(*given, 16)
        return bc.paged_attention(q, device.array(K), device.array(V), table, lengths, **options)

    for got, wanted in zip(attend(gpu), attend(bc.device("cpu")), strict=True):
        assert not np.isnan(wanted.numpy()).any()
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=3e-3)


def scheduled_items(device, q_lens, kv_lens, on_device, **options):
    """Each family's items, and the time of its longest block or its fair share, with the tiles of a large GPU."""
    limits = device.limits if device.backend == "cuda" else Limits("wgpu", 32, 48 << 10, 1024)
    chosen = Options(causal=True, **options)
    spec = Spec.parse("test", chosen, 8, 2, 64, None, "float16", None, 0)
    families, capacity = choose_kernels("test", spec, limits, None).families, Capacity(len(q_lens), sum(q_lens), 0)
    place = (lambda x: device.array(x, "int32")) if on_device else list
    batch = make_batch("test", device, place(kv_lens), place(q_lens), chosen, max_queries=capacity.q_tokens)
    schedule, extent = TileScheduler("test", device, capacity).schedule(spec, chosen, families, batch)
    memory = WorkMemory("test", device, None, None)
    memory.store(spec, schedule, replace(extent, partials=0), None)
    words = memory.words.numpy()
    merges = words[words[HEADER["merges"]] :][: 4 * words[HEADER["merge_count"]]].reshape(-1, 4)
    assert (merges[:, 1] == merges[:, 2].cumsum() - merges[:, 2]).all() and merges[:, 2].sum() <= extent.partials
    for index, family in enumerate(families):
        start, count = words[header_words(index) :][:2]
        assert count * family.blocks_per_item <= extent.blocks[index]
        yield family, words[start:][: count * len(ITEM_FIELDS)].reshape(count, len(ITEM_FIELDS))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 1, 4, 9, 33, 700]), st.sampled_from([0, 1, 300, 3000, 70000])), max_size=8
    ),
    st.sampled_from([1, 1, 7, 40]),
)
def test_the_kernel_makes_the_host_s_tiles_and_balances_them_as_well(gpu, lens, copies):
    q_lens, kv_lens = np.array(lens * copies, int).reshape(-1, 2).T.tolist()
    of_a_tile = [FIELD[name] for name in ITEM_FIELDS if name not in ("splits", "split", "first_partial")]

    def duration(family, items):
        seen = np.maximum(items[:, FIELD["kv_len"]] + items[:, FIELD["back_max"]] + 1, 0)
        spans = np.ceil(np.ceil(seen / family.keys) / items[:, FIELD["splits"]]) + 4
        return max(spans.max(initial=0), spans.sum() * family.blocks_per_item / family.resident)

    both = [scheduled_items(gpu, q_lens, kv_lens, on_device) for on_device in (False, True)]
    for (family, by_host), (_, by_kernel) in zip(*both, strict=True):
        tiles, counts = np.unique(by_kernel[:, [*of_a_tile, FIELD["splits"]]], axis=0, return_counts=True)
        assert np.array_equal(tiles[:, :-1], np.unique(by_host[:, of_a_tile], axis=0))
        assert (counts == tiles[:, -1]).all() and len(np.unique(by_kernel, axis=0)) == len(by_kernel)
        assert duration(family, by_kernel) <= 2 * duration(family, by_host)


@pytest.mark.parametrize(
    "sparse",
    [
        lambda tokens: {"mask": bc.masks.sliding(tokens, 100)},
        lambda tokens: {"window_left": 100, "causal": True, "kv_positions": np.arange(tokens)},
    ],
    ids=["mask", "positions"],
)
def test_the_cpu_visits_only_the_tiles_in_sight(sparse):
    model = bc.AttentionTimeModel(**SHAPE, **sparse(5_000), device="cpu")
    tenfold = bc.AttentionTimeModel(**SHAPE, **sparse(50_000), device="cpu")
    assert tenfold.estimate_ms(50_000) < 15 * model.estimate_ms(5_000)


@pytest.mark.parametrize("capacity", [{}, {"max_seqs": 6}])
def test_the_cpu_needs_no_max_q_tokens_and_still_follows_the_table(capacity):
    metadata = Metadata(bc.device("cpu"))
    metadata.set(*table_of([(40, 50), (1, 3)]))
    plan = bc.AttentionPlan(metadata.table, metadata.q_lens, **SHAPE, **capacity)
    grown, _ = table_of([(0, 700), (0, 1200)])
    metadata.set(grown, [7, 7])
    assert_attends(plan.run(Q[:41], K, V), grown, [40, 1])
