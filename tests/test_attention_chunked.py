"""Chunks, the time model, and the splitting of long plain attention. Most tests fix the pace, so no clock decides."""

import math
import signal

import numpy as np
import pytest
from test_attention_plan import BATCHES, CAPACITY, SHAPE, K, Q, V, assert_attends, table_of

import baracuda as bc
from baracuda.ops.attention import plan_cache
from baracuda.ops.attention.watchdog import calibration, cutting

RNG = np.random.default_rng(0)
QUERIES = RNG.standard_normal((2, 300, 4, 32)).astype(np.float16)
KEYS, VALUES = RNG.standard_normal((2, 2, 1100, 2, 32)).astype(np.float16)
ARRAYS = QUERIES[0], KEYS[0], VALUES[0]


@pytest.fixture
def slow(monkeypatch):
    """Every device takes a microsecond for a score, so that ARRAYS take over a second."""

    def pace(device, spec, kernels, blocks):
        return calibration.Pace([1e-3 * family.rows * family.keys for family in kernels.families], 0.1)

    monkeypatch.setattr(calibration, "measure_pace", pace)
    monkeypatch.setattr(calibration, "slowest_ms", lambda *_: math.inf)
    monkeypatch.setattr(calibration, "host_score_ms", lambda spec: 1e-3 * spec.heads)
    monkeypatch.setattr(plan_cache, "plans", {})


def assert_same_as_reference(results, *arrays, **options):
    out, lse = bc.reference.attention(*arrays, return_lse=True, **options)
    np.testing.assert_allclose(np.asarray(results[0]), out, atol=3e-3)
    np.testing.assert_allclose(np.asarray(results[1]), lse, atol=1e-3)


@pytest.mark.parametrize("options", [{"causal": True, "sinks": [0.0, 1, 5, 9]}, {"window_left": 700}], ids=str)
def test_progress_follows_the_chunk_plan(device, slow, options):
    reports = []
    results = bc.chunked_attention(
        QUERIES, KEYS, VALUES, 200, lambda *report: reports.append(report), device=device, return_lse=True, **options
    )
    assert_same_as_reference(results, QUERIES, KEYS, VALUES, **options)
    plan = bc.AttentionTimeModel(**SHAPE, device=device, **options).chunk_plan(300, 1100, batch=2, max_ms=200)
    total = len(plan.chunks)
    assert total > 4 and reports == [(done + 1, total) for done in range(total)]


def test_rounds_reuse_the_scratch_of_split_keys(gpu, slow, monkeypatch):
    model = bc.AttentionTimeModel(**SHAPE, causal=True, device=gpu)
    at_once = model.chunk_plan(300, 1100, batch=2).workspace_bytes
    monkeypatch.setattr(cutting, "_SCRATCH_BYTES", at_once // 6)
    assert 0 < model.chunk_plan(300, 1100, batch=2).workspace_bytes <= at_once // 3
    results = bc.chunked_attention(QUERIES, KEYS, VALUES, causal=True, return_lse=True, device=gpu)
    assert_same_as_reference(results, QUERIES, KEYS, VALUES, causal=True)


def test_one_query_has_its_keys_split(gpu, slow):
    plan = bc.AttentionTimeModel(**SHAPE, device=gpu).chunk_plan(1, 2**20, max_ms=10_000)
    assert len(plan.chunks) > 1 and plan.longest_ms < 10_000


def test_batch_invariant_bits_do_not_depend_on_the_budget(device, slow):
    options = {"batch_invariant": True, "device": device}
    assert np.array_equal(bc.chunked_attention(*ARRAYS, 50, **options), bc.chunked_attention(*ARRAYS, 1e9, **options))


@pytest.fixture
def handler():
    """Python's usual one. A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.default_int_handler
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_waits_for_the_chunk_and_leaves_the_device_usable(gpu, slow, handler, monkeypatch):
    waits, synchronize = [], gpu.synchronize

    def interrupted():
        signal.raise_signal(signal.SIGINT)
        waits.append(synchronize())

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu, "synchronize", interrupted)
        bc.chunked_attention(*ARRAYS, device=gpu)
    assert len(waits) == 1 and signal.getsignal(signal.SIGINT) is handler
    assert_same_as_reference(bc.attention(*ARRAYS, return_lse=True, device=gpu), *ARRAYS)


def test_on_progress_can_cancel(device, slow):
    out = device.array(np.full_like(ARRAYS[0], np.nan))
    with pytest.raises(ZeroDivisionError):
        bc.chunked_attention(*map(device.array, ARRAYS), on_progress=lambda done, total: done / 0, out=out)
    assert np.isnan(out.numpy()).any()


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 5), (5, 0), (1, 1)])
def test_small_problems_report_one_chunk(device, queries, keys):
    arrays, reports = (QUERIES[0, :queries], KEYS[0, :keys], VALUES[0, :keys]), []
    results = bc.chunked_attention(*arrays, math.inf, lambda *r: reports.append(r), return_lse=True, device=device)
    assert_same_as_reference(results, *arrays)
    assert reports == [(1, 1)]


def test_a_budget_that_cannot_be_met_gives_the_smallest_chunks_or_is_refused(device, slow):
    model = bc.AttentionTimeModel(**SHAPE, device=device)
    assert {chunk.size for chunk in model.chunk_plan(100, max_ms=1e-9).chunks} == {1}
    with pytest.raises(bc.Unsupported, match="100000 chunks"):
        model.chunk_plan(2**17, max_ms=1e-9)


@pytest.mark.parametrize("bad", [{"max_ms": -1}, {"max_ms": math.nan}, {"max_ms": "100"}, {"on_progress": 3}], ids=str)
def test_bad_arguments(bad):
    with pytest.raises(bc.InvalidInput, match=next(iter(bad))):
        bc.chunked_attention(*ARRAYS, **bad, device="cpu")


def test_a_graph_cannot_capture_chunks(gpu):
    arrays = list(map(gpu.array, ARRAYS))
    with pytest.raises(bc.Unsupported, match="capture"):
        gpu.capture(lambda: bc.chunked_attention(*arrays))


def test_long_plain_attention_is_split_in_a_batch_and_in_a_graph(wgpu, slow):
    arrays = list(map(wgpu.array, ARRAYS))
    graph = wgpu.capture(lambda: bc.attention(*arrays, return_lse=True))
    before = wgpu.submits
    with wgpu.batch():
        results = bc.attention(*arrays, return_lse=True)
        graph.replay()
    assert wgpu.submits - before >= 2 * 1320 / 100
    assert_same_as_reference(results, *ARRAYS)
    assert_same_as_reference(graph.result, *ARRAYS)


@pytest.mark.parametrize("cascade", [False, True])
def test_a_split_graph_stays_valid_across_updates(wgpu, slow, cascade):
    qkv = tuple(map(wgpu.array, (Q, K, V)))
    plan = bc.AttentionPlan(*table_of(BATCHES[3], 20), **SHAPE, **CAPACITY, cascade=cascade, device=wgpu)
    graph = wgpu.capture(lambda: plan.run(*qkv))
    for lens in BATCHES:
        plan.update(*table_of(lens, 20))
        graph.result.set(np.nan)
        graph.replay()
        assert_attends(graph.result, *table_of(lens, 20))
        assert_attends(plan.run(*qkv), *table_of(lens, 20))


def test_a_wide_table_on_the_device_is_not_taken_for_long_work(wgpu, slow):
    table = bc.PageTable.from_block_table(wgpu.zeros((2, 300), "int32"), wgpu.array([5, 9], "int32"), 16)
    arrays, before = list(map(wgpu.array, (Q[:2], K, V))), wgpu.submits
    out = bc.paged_attention(*arrays, table)
    assert wgpu.submits == before + 1
    assert_attends(out, bc.PageTable([[0], [0]], [5, 9], 16), [1, 1])


def test_a_device_is_measured_even_during_a_capture(wgpu, monkeypatch):
    monkeypatch.setattr(calibration, "slowest_ms", lambda *_: math.inf)
    calibration._key_tile_ms.cache_clear()
    arrays = list(map(wgpu.array, ARRAYS))
    graph = wgpu.capture(lambda: bc.attention(*arrays, return_lse=True))
    graph.replay()
    assert_same_as_reference(graph.result, *ARRAYS)


def test_the_measured_model_agrees_with_itself(device):
    model = bc.AttentionTimeModel(**SHAPE, device=device)
    assert model.estimate_ms(2**16) == pytest.approx(4 * model.estimate_ms(2**15), rel=0.2)
    causal = bc.AttentionTimeModel(**SHAPE, causal=True, device=device)
    assert causal.estimate_ms(2**16) == pytest.approx(model.estimate_ms(2**16) / 2, rel=0.2)
    tokens = model.longest_single_pass(50)
    assert not model.risks_timeout(tokens, watchdog_ms=50) and model.risks_timeout(tokens + 1, watchdog_ms=50)
