"""AttentionPlan's contract: capacities, updates, graphs, workspaces, and what `run` may not do."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in import StandIn

import baracuda as bc
from baracuda.backends import Limits
from baracuda.ops.attention.batch import make_batch
from baracuda.ops.attention.kernels import choose_kernels
from baracuda.ops.attention.schedule.capacity import Capacity
from baracuda.ops.attention.schedule.cascade import shared_prefixes
from baracuda.ops.attention.schedule.tile_scheduler import TileScheduler
from baracuda.ops.attention.spec import Options, Spec

SHAPE = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 32, "dtype": "float16"}
CAPACITY = {"max_seqs": 6, "max_q_tokens": 100, "max_pages": 200}
RNG = np.random.default_rng(0)
Q = RNG.standard_normal((100, 4, 32)).astype(np.float16)
K, V = RNG.standard_normal((2, 100, 16, 2, 32)).astype(np.float16)
# (queries, keys) of each sequence: decode, a split decode, a mixed batch, a full batch and nothing.
BATCHES = [[(1, 5), (1, 40)], [(1, 1500)], [(70, 300), (1, 600), (0, 7), (3, 0)], [(16, 528)] * 6, [], [(2, 2)]]


def table_of(lens, shared_pages=0):
    rng = np.random.default_rng(len(lens))
    pages = [[*range(shared_pages), *rng.permutation(100)] for _ in lens]
    return bc.PageTable(pages, [keys for _, keys in lens], 16), [queries for queries, _ in lens]


def assert_attends(out, table, q_lens, **options):
    """Rows past the batch's queries are padding, and hold 0."""
    out, rows = np.asarray(out), sum(q_lens)
    expected = bc.reference.paged_attention(Q[:rows], K, V, table, q_lens, **options)
    np.testing.assert_allclose(out[:rows], expected, atol=3e-3)
    assert (out[rows:] == 0).all()


@pytest.fixture
def qkv(device):
    return tuple(map(device.array, (Q, K, V)))


def test_a_plan_without_capacities_grows(device, qkv):
    q, k, v = qkv
    plan = bc.AttentionPlan(*table_of(BATCHES[0]), **SHAPE, causal=True, device=device)
    for lens in BATCHES:
        table, q_lens = table_of(lens)
        plan.update(table, q_lens)
        compiled = len(device.programs)
        assert_attends(plan.run(q[: sum(q_lens)], k, v), table, q_lens, causal=True)
        assert len(device.programs) == compiled


def test_with_capacities_everything_is_compiled_at_once_and_padding_is_zero(device, qkv):
    plan = bc.AttentionPlan(*table_of(BATCHES[0]), **SHAPE, **CAPACITY, causal=True, device=device)
    compiled, size, out = len(device.programs), plan.workspace_bytes, device.empty(Q.shape, "float16")
    for lens in BATCHES:
        out.set(np.nan)
        plan.update(*table_of(lens))
        assert plan.run(*qkv, out=out) is out
        assert_attends(out, *table_of(lens), causal=True)
    assert (len(device.programs), plan.workspace_bytes) == (compiled, size)


@settings(max_examples=150)
@given(
    st.sampled_from(
        [Limits("cuda", 132, 232448, 1024, 90), Limits("cuda", 40, 65536, 1024, 75), Limits("wgpu", 32, 16384)]
    ),
    st.lists(st.tuples(st.sampled_from([0, 1, 1, 4, 9, 33, 65, 700]), st.sampled_from([0, 1, 300, 513, 3000, 70000]))),
    st.integers(1, 20),
    st.sampled_from([{}, {"causal": True}, {"cascade": True}, {"batch_invariant": True}, {"window_left": 600}]),
    st.booleans(),
)
def test_any_batch_within_the_capacities_fits(limits, lens, copies, options, shared):
    q_lens, kv_lens = np.array(lens * copies, int).reshape(-1, 2).T
    pages = [np.arange(keys // 16 + 1) + (0 if shared else seq) for seq, keys in enumerate(kv_lens)]
    table, device = bc.PageTable(pages, kv_lens, 16), SimpleNamespace(limits=limits, backend=limits.backend)
    scheduler, options = (
        TileScheduler("plan", device, Capacity(len(table), q_lens.sum(), len(table.indices))),
        Options(**options),
    )
    spec = Spec.parse("plan", options, 4, 2, 32, None, "float16", None, 16)
    families = choose_kernels("plan", spec, limits, None).families
    (_, first), (full, reserved) = (
        scheduler.schedule(spec, options, families, batch, shared_prefixes("plan", device, spec, options, batch))
        for batch in (make_batch("plan", device, *given, options) for given in (table_of([]), (table, q_lens)))
    )
    assert reserved == first and full.writer.size <= first.words


def test_large_capacities_take_little_scratch(gpu):
    shape = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "dtype": "float16"}
    plan = bc.AttentionPlan(*table_of([]), **shape, max_seqs=256, max_q_tokens=8192, max_pages=100_000, device=gpu)
    assert plan.workspace_bytes < 256 << 20


def test_on_wgpu_only_a_graph_launches_the_blocks_of_later_batches():
    device = StandIn(Limits("wgpu", 128, 48 << 10, 1024))
    qkv, batch = tuple(map(device.array, (Q, K, V))), table_of(BATCHES[1])

    def blocks(run):
        device.launches = []
        run()
        return device.launches[0].blocks

    fitted = bc.AttentionPlan(*batch, **SHAPE, device=device)
    roomy = bc.AttentionPlan(*batch, **SHAPE, **CAPACITY, max_q_len=1, device=device)
    needed, eager = blocks(lambda: fitted.run(qkv[0][:1], *qkv[1:])), blocks(lambda: roomy.run(*qkv))
    device.is_capturing = lambda stream: True
    assert needed <= eager < 2 * needed < blocks(lambda: roomy.run(*qkv))


@pytest.mark.parametrize("cascade", [False, True])
def test_a_graph_stays_valid_across_updates(gpu, cascade):
    qkv = tuple(map(gpu.array, (Q, K, V)))
    plan = bc.AttentionPlan(*table_of(BATCHES[0]), **SHAPE, **CAPACITY, causal=True, cascade=cascade, device=gpu)
    graph = gpu.capture(lambda: plan.run(*qkv))
    for lens in BATCHES:
        batch = table_of(lens, shared_pages=20)
        plan.update(*batch)
        graph.result.set(np.nan)
        graph.replay()
        assert_attends(graph.result, *batch, causal=True)
    plan.close()
    graph.result.set(np.nan)
    graph.replay()
    assert_attends(graph.result, *batch, causal=True)


def test_a_graph_follows_new_masks(gpu):
    def step(prompts, parents):
        table, q_lens = table_of([(len(parents), prompt + len(parents)) for prompt in prompts])
        return table, q_lens, [bc.masks.tree(prompt, parents) for prompt in prompts]

    qkv, (table, q_lens, mask) = tuple(map(gpu.array, (Q, K, V))), step([3], [-1, 0])
    plan = bc.AttentionPlan(table, q_lens, mask=mask, **SHAPE, **CAPACITY, device=gpu)
    graph = gpu.capture(lambda: plan.run(*qkv))
    for table, q_lens, mask in [step([900, 0, 125], bc.masks.binary_tree(5)), step([60] * 6, bc.masks.wide_tree(9))]:
        plan.update(table, q_lens, mask=mask)
        graph.replay()
        assert_attends(graph.result, table, q_lens, mask=mask)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_graph_stays_valid_across_updates_of_device_tables(gpu, dtype):
    pages, lengths = RNG.integers(0, 100, (2, 3, 12)), np.array([[100, 3, 17], [5, 160, 40]])
    ids, device_lengths = gpu.array(pages, dtype), gpu.array(lengths, dtype)
    on_device = [bc.PageTable.from_block_table(ids[i, :, :10], device_lengths[i], 16) for i in range(2)]
    on_host = [bc.PageTable(pages[i], lengths[i], 16) for i in range(2)]
    qkv, plan = tuple(map(gpu.array, (Q, K, V))), bc.AttentionPlan(on_device[0], **SHAPE, **CAPACITY, device=gpu)
    graph = gpu.capture(lambda: plan.run(*qkv))
    for tables, i, q_lens in [(on_device, 0, [40, 2, 9]), (on_device, 1, [1, 1, 1]), (on_host, 1, [1, 30, 1])]:
        plan.update(tables[i], q_lens)
        graph.replay()
        assert_attends(graph.result, on_host[i], q_lens)
    plan.update(on_device[0], [3, 3, 3])
    ids[0].set(pages[1])
    graph.replay()
    assert_attends(graph.result, bc.PageTable(pages[1], lengths[0], 16), [3, 3, 3])


def test_a_graph_follows_a_device_block_table(gpu):
    ids, lengths = gpu.zeros((3, 60), "int32"), gpu.zeros(3, "int32")
    q, k, v = map(gpu.array, (Q[:3], K, V))
    plan = bc.AttentionPlan(bc.PageTable.from_block_table(ids, lengths, 16), **SHAPE, device=gpu)
    graph = gpu.capture(lambda: plan.run(q, k, v))
    for kv_lens in ([1, 0, 17], [960, 300, 5]):
        pages = np.random.default_rng(kv_lens).integers(0, 100, (3, 60))
        ids.set(pages)
        lengths.set(kv_lens)
        graph.replay()
        assert_attends(graph.result, bc.PageTable(pages, kv_lens, 16), [1] * 3)


def test_updates_take_effect_in_order_with_queued_runs(device, qkv):
    plan = bc.AttentionPlan(*table_of(BATCHES[0]), **SHAPE, **CAPACITY, causal=True, device=device)
    outs = []
    with device.batch():
        for lens in BATCHES:
            plan.update(*table_of(lens))
            outs.append(plan.run(*qkv))
    for lens, out in zip(BATCHES, outs, strict=True):
        assert_attends(out, *table_of(lens), causal=True)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (table_of([(1, 1)] * 7), "max_seqs"),
        (table_of([(101, 200)]), "max_q_tokens"),
        (table_of([(1, 1200)] * 3), "max_pages"),
        ((bc.PageTable([[0]], [3], 8), [1]), "page"),
        ((table_of([(1, 1)])[0], [1, 1]), "q_lens|length"),
        (([5, 5], [1, 1]), "PageTable"),
    ],
)
def test_a_refused_update_changes_nothing(device, qkv, update, message):
    batch = table_of(BATCHES[2])
    plan = bc.AttentionPlan(*batch, **SHAPE, **CAPACITY, causal=True, device=device)
    with pytest.raises(bc.InvalidInput, match=message):
        plan.update(*update)
    assert_attends(plan.run(*qkv), *batch, causal=True)


def test_scales_and_sinks_differ_by_layer(device, qkv):
    batch = table_of([(1, 900), (99, 99)])
    plan = bc.AttentionPlan(*batch, **SHAPE, device=device)
    out, lse = device.empty(Q.shape, "float16"), device.empty(Q.shape[:2])
    layers = [{}, {"k_scale": 0.5}, {"k_scale": 0.25}, {"v_scale": [0.5, 1.0]}, {"sinks": [1.0, 2.0, 3.0, 9.0]}]
    for layer in layers * 2:
        plan.run(*qkv, out=out, lse_out=lse, **layer)
        assert_attends(out, *batch, **layer)
        expected = bc.reference.paged_attention(Q, K, V, *batch, return_lse=True, **layer)[1]
        np.testing.assert_allclose(lse.numpy(), expected, atol=1e-4)


def test_ragged_kv(device):
    k, v = K.reshape(-1, 2, 32), V.reshape(-1, 2, 32)
    plan = bc.AttentionPlan([1], [1], **SHAPE, causal=True, device=device)
    for q_lens, kv_lens in [([1, 99], [1500, 100]), ([50, 0, 50], [20, 80, 1500])]:
        plan.update(kv_lens, q_lens)
        expected = bc.reference.ragged_attention(Q, k, v, q_lens, kv_lens, causal=True)
        np.testing.assert_allclose(plan.run(Q, k, v), expected, atol=3e-3)


def test_can_implement_says_what_run_accepts(device, qkv):
    q, k, v = qkv
    batch = bc.PageTable([[99]], [9], 16), [100]
    plan = bc.AttentionPlan(*batch, **SHAPE, device=device)
    assert plan.can_implement(q, k, v) and plan.can_implement(Q, K, V)
    assert_attends(plan.run(q, k, v), *batch)
    for wrong in [
        (q[:99], k, v),
        (q[:, :2], k, v),
        (q[..., :16], k[..., :16], v[..., :16]),
        (q, k[:99], v[:99]),
        (q, k[:, :8], v[:, :8]),
        (q, k[:, :, :1], v[:, :, :1]),
        (Q.astype(np.float32), k, v),
        (q, K.astype(np.int8), V.astype(np.int8)),
    ]:
        assert not plan.can_implement(*wrong)
        with pytest.raises(bc.InvalidInput):
            plan.run(*wrong)


def test_a_pool_is_checked_against_each_new_table(device, qkv):
    plan = bc.AttentionPlan(bc.PageTable([[99]], [9], 16), [100], **SHAPE, **CAPACITY, device=device)
    out = plan.run(*qkv)
    plan.update(bc.PageTable([[100]], [9], 16), [100])
    with pytest.raises(bc.InvalidInput, match="100"):
        plan.run(*qkv, out=out)


def test_a_callers_workspace(gpu):
    batch, qkv = table_of(BATCHES[2]), tuple(map(gpu.array, (Q, K, V)))
    options = {**SHAPE, **CAPACITY, "causal": True, "device": gpu}
    size = bc.AttentionPlan(*batch, **options).workspace_bytes
    workspace = gpu.array(np.full(size, 255, np.uint8))
    assert_attends(bc.AttentionPlan(*batch, workspace=workspace, **options).run(*qkv), *batch, causal=True)
    assert (workspace.numpy() != 255).any()
    with pytest.raises(bc.InvalidInput, match="workspace"):
        bc.AttentionPlan(*batch, workspace=workspace[:16], **options)


def test_scratch_grows_no_faster_than_the_output(device):
    table = bc.PageTable(np.arange(528 * 256).reshape(528, 256), [4096] * 528, 16)
    plan = bc.AttentionPlan(table, num_heads=64, num_kv_heads=4, head_dim=256, dtype="bfloat16", device=device)
    assert plan.workspace_bytes < 4 * (528 * 64 * 256 * 4)


def test_info_and_close(device, qkv):
    with bc.AttentionPlan(*table_of([(100, 100)]), **SHAPE, causal=True, device=device) as plan:
        info = plan.info
        assert (info.backend, info.accumulator, info.deterministic) == (device.backend, "float32", True)
        assert info.configuration["head_dim"] == 32 and (info.kernels or device.backend == "cpu")
        assert plan.run(*qkv).numpy().tobytes() == plan.run(*qkv).numpy().tobytes()
    assert not plan.can_implement(*qkv)
    for use in (lambda: plan.run(*qkv), lambda: plan.update(*table_of([(1, 1)]))):
        with pytest.raises(bc.InvalidInput, match="closed"):
            use()


@pytest.mark.parametrize(
    "change",
    [
        {"num_heads": 3},
        {"num_kv_heads": 0},
        {"head_dim": 1024},
        {"dtype": "int8"},
        {"kv_dtype": "float32"},
        {"max_seqs": 1},
        {"max_pages": -1},
        {"kernel": "fastest"},
        {"mask": bc.masks.causal(3)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_problem_that_cannot_be_served_is_refused_when_built(device, change):
    with pytest.raises(bc.Error, match="AttentionPlan"):
        bc.AttentionPlan(*table_of(BATCHES[0]), **SHAPE | change, device=device)


def test_no_length_or_batch_size_compiles_after_warm_up(gpu):
    q, k, v = map(gpu.array, (Q, K, V))

    def attend(lens):
        table, q_lens = table_of(lens)
        return bc.paged_attention(q[: sum(q_lens)], k, v, table, q_lens, causal=True)

    for lens in BATCHES:
        attend(lens)
    compiled = len(gpu.programs)
    for length in range(1, 201, 3):
        attend([(1, length)] * (1 + length % 64))
        attend([(1 + length // 2, length)])
    assert len(gpu.programs) == compiled


@pytest.mark.parametrize("option", ["kv_positions", "mask", "batch_invariant"])
def test_ragged_keys_may_far_outgrow_the_first_batch(device, option):
    def step(keys):
        given = {"kv_positions": np.arange(keys), "mask": bc.BlockMask.from_dense(RNG.random((2, keys)) < 0.5)}
        return {option: given[option]} if option in given else {}

    k, v = RNG.standard_normal((2, 20_000, 2, 32)).astype(np.float16)
    options = {"batch_invariant": option == "batch_invariant", "max_seqs": 1, "max_q_tokens": 2}
    plan = bc.AttentionPlan([3], [2], **SHAPE, **options, **step(3), device=device)
    plan.update([len(k)], [2], **(last := step(len(k))))
    np.testing.assert_allclose(plan.run(Q[:2], k, v), bc.reference.attention(Q[:2], k, v, **last), atol=1e-3)
