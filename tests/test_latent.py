"""Latent attention beyond its conformance cases: how a V that is a view of K is found, planned for and stored."""

import re
from functools import partial

import numpy as np
import pytest
from stand_in import H100, StandIn
from test_cuda_targets import TARGETS

import baracuda as bc
from baracuda.dtypes import BF16, E4M3, F32

SHAPE = {"num_heads": 16, "num_kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "dtype": "bfloat16"}
CAPACITIES = {"max_seqs": 2, "max_q_tokens": 6, "max_pages": 8}
TABLE, LATER_TABLE = bc.PageTable([[2, 0], [1]], [70, 9], 64), bc.PageTable([[3], [0, 1, 2]], [30, 150], 64)


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(got, exact, tolerance=0.02):
    np.testing.assert_allclose(np.asarray(got.numpy() if hasattr(got, "numpy") else got, F32), exact, atol=tolerance)


@pytest.mark.parametrize("arch", TARGETS)
def test_a_plan_compiles_nothing_at_run(arch):
    device = StandIn(TARGETS[arch])
    plan = bc.AttentionPlan(TABLE, [1, 5], **SHAPE, **CAPACITIES, device=device)
    compiled, pages = set(device.programs), device.zeros((4, 64, 1, 576), BF16)
    plan.run(device.zeros((6, 16, 576), BF16), pages, pages[..., :512])
    assert device.launches and set(device.programs) == compiled


@pytest.mark.parametrize("step", [1, 2])
def test_host_pages_are_uploaded_once(step, monkeypatch):
    device, pages, uploaded = StandIn(H100), normal(4, 64, 1, 576 * step)[..., ::step], []
    upload = device.upload
    monkeypatch.setattr(device, "upload", lambda host, *rest: uploaded.append(host.shape) or upload(host, *rest))
    bc.paged_attention(normal(2, 16, 576), pages, pages[..., :512], TABLE, device=device)
    assert [shape for shape in uploaded if len(shape) == 4] == [pages.shape]


def test_arrays_of_one_form_may_alias_in_any_way(device):
    q, pages, other = normal(6, 16, 576), normal(4, 64, 1, 576, seed=1), normal(4, 64, 1, 576, seed=2)
    queries, k, apart = map(device.array, (q, pages, other))
    values = [(k[..., :512], pages[..., :512]), (apart[..., :512], other[..., :512]), (k[..., 64:], pages[..., 64:])]
    plan = bc.AttentionPlan(TABLE, [1, 5], **SHAPE, **CAPACITIES, device=device)
    for table in (TABLE, LATER_TABLE):
        plan.update(table, [1, 5])
        for v, on_host in values * 2:
            exact = bc.reference.paged_attention(q, pages, on_host, table, [1, 5])
            assert_close(plan.run(queries, k, v), exact)
            assert_close(bc.paged_attention(queries, k, v, table, [1, 5]), exact)


@pytest.mark.parametrize("on_device", [False, True])
def test_graphs_of_both_kinds_of_v_follow_updates(device, on_device):
    if device.backend == "cpu":
        pytest.skip("cpu has no graphs")
    q, pages, other = normal(6, 16, 576), normal(4, 64, 1, 576, seed=1), normal(4, 64, 1, 512, seed=2)
    queries, k, apart = map(device.array, (q, pages, other))
    lens = (lambda x: device.array(x, "int32")) if on_device else list
    plan, graphs = bc.AttentionPlan(TABLE, lens([1, 5]), **SHAPE, **CAPACITIES, device=device), []
    for v in (k[..., :512], apart):
        out = plan.run(queries, k, v)
        graphs.append((device.capture(lambda v=v, out=out: plan.run(queries, k, v, out=out)), out))
    plan.update(LATER_TABLE, lens([4, 2]))
    for (graph, out), v in zip(graphs, (pages[..., :512], other), strict=True):
        graph.replay()
        assert_close(out, bc.reference.paged_attention(q, pages, v, LATER_TABLE, [4, 2]))


@pytest.mark.parametrize("arch", [89, 90])
def test_asking_about_other_arrays_changes_no_plan(arch):
    device = StandIn(TARGETS[arch])
    plan = bc.AttentionPlan(TABLE, [1, 5], **SHAPE, **CAPACITIES, device=device)
    q, k, v = (device.zeros(shape, BF16) for shape in ((6, 16, 576), (4, 64, 1, 576), (4, 64, 1, 512)))
    before = plan._nbytes
    assert plan.can_implement(q, k, v) and plan._nbytes == before
    plan.run(q, k, v)
    assert plan._nbytes > before


def test_a_latent_run_is_remembered(device):
    plan, pages = (
        bc.AttentionPlan(TABLE, [1, 5], **SHAPE, **CAPACITIES, device=device),
        device.zeros((4, 64, 1, 576), BF16),
    )
    plan.run(device.zeros((6, 16, 576), BF16), pages, pages[..., :512])
    assert len(plan._memo) == 1


def test_a_view_may_be_of_any_width(device):
    q, pages = normal(2, 4, 40), normal(4, 64, 1, 40, seed=1)
    queries, k = device.array(q), device.array(pages)
    exact = bc.reference.paged_attention(q, pages, pages[..., :21], TABLE)
    shape = SHAPE | {"num_heads": 4, "head_dim": 40, "v_head_dim": 21}
    plan, around = bc.AttentionPlan(TABLE, **shape, device=device), device.array(np.ones((2, 4, 23), BF16))
    assert plan.info.configuration["v_head_dim"] == 21
    for _ in range(2):
        assert_close(bc.paged_attention(queries, k, k[..., :21], TABLE), exact)
        assert_close(plan.run(queries, k, k[..., :21], out=around[..., 1:22]), exact)
    assert (around.numpy()[..., ::22] == 1).all()
    for attend in plan.run, partial(bc.paged_attention, table=TABLE):
        with pytest.raises(bc.InvalidInput, match="multiple of 8"):
            attend(queries, k, k[..., 8:29])


def test_unpaged_keys_take_such_a_view_too(device):
    q, k = normal(2, 4, 40), normal(70, 1, 40, seed=1)
    exact = bc.reference.attention(q, k, k[..., :21])
    assert_close(bc.chunked_attention(q, k, k[..., :21], device=device), exact)
    keys = [k, np.zeros((0, 1, 40), BF16)]
    full, empty = bc.ragged_attention([q, q], keys, [x[..., :21] for x in keys], device=device)
    assert_close(full, exact)
    assert_close(empty, np.zeros_like(exact), 0)


def test_listed_latents_are_uploaded_once(monkeypatch):
    device, keys, uploaded = StandIn(H100), [normal(70, 1, 576), normal(9, 1, 576)], []
    upload = device.upload
    monkeypatch.setattr(device, "upload", lambda host, *rest: uploaded.append(host.shape) or upload(host, *rest))
    bc.ragged_attention([normal(1, 16, 576)] * 2, keys, [k[..., :512] for k in keys], device=device)
    assert [shape for shape in uploaded if shape[:2] == (79, 1)] == [(79, 1, 576)]


def test_the_time_model_measures_the_kernels_that_a_latent_runs_on():
    device, k = StandIn(H100), normal(70, 1, 576)
    bc.attention(normal(8, 16, 576), k, k[..., :512], device=device)
    (ran,) = {launch.source for launch in device.launches if "merge" not in launch.source.name}
    device.launches.clear()
    bc.AttentionTimeModel(**SHAPE, device=device).estimate_ms(8, 70)
    assert ran in {launch.source for launch in device.launches}


@pytest.mark.parametrize("head_dim", [64, 128])
def test_hopper_keeps_the_scales_of_values_until_they_are_read(head_dim):
    """A consumer reads them after it releases V(n). The loader may then have reached K(n + 4), given three stages."""
    device = StandIn(H100)
    shape = {"num_heads": 8, "num_kv_heads": 2, "head_dim": head_dim, "dtype": BF16, "kv_dtype": "int8"}
    bc.AttentionPlan(TABLE, [64, 9], **shape, kernel="hopper", device=device)
    (text,) = (source.text for source in device.programs if "hopper" in source.name)
    narrow, metadata = (int(re.search(rf"{name}_STAGES = (\d+)", text)[1]) for name in ("NARROW", "METADATA"))
    assert metadata > narrow + 1


def test_an_append_plan_stores_k_alone(device):
    rows, pages = normal(3, 1, 576), device.zeros((2, 4, 1, 576), BF16)
    shape = {"num_pages": 2, "page_size": 4, "num_kv_heads": 1, "head_dim": 576, "dtype": BF16}
    plan = bc.AppendPlan([5, 2], **shape, max_tokens=3, device=device)
    plan.run(device.array(rows), None, pages, None)
    exact = np.zeros((8, 1, 576), BF16)
    exact[[5, 2]] = rows[:2]
    np.testing.assert_array_equal(pages.numpy().reshape(exact.shape), exact)
    assert not plan.can_implement(rows, rows, pages, None)


def test_v_and_its_pages_go_together():
    rows, pages = normal(1, 1, 8), np.zeros((1, 4, 1, 8), E4M3)
    for v, v_pages, options in (rows, None, {}), (None, pages.copy(), {}), (None, None, {"v_scale": 2.0}):
        with pytest.raises(bc.InvalidInput, match=r"expected (an array for )?v"):
            bc.append_kv(rows, v, pages, v_pages, [0], device="cpu", **options)
    assert not pages.astype(F32).any()


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn", "int8"])
def test_a_cache_stores_the_latent_alone(device, dtype):
    shape = {"num_layers": 2, "num_kv_heads": 1, "head_dim": 40, "num_pages": 12, "page_size": 4, "dtype": dtype}
    scales = {"k_scale": [0.5, 0.1]} if "e4m3" in dtype else {}
    cache = bc.PagedKVCache(**shape, **scales, latent_dim=32, device=device)
    assert 2 * cache.stats().total_bytes == bc.PagedKVCache(**shape, device="cpu").stats().total_bytes
    rows, q = normal(2, 11, 1, 40, dtype=F32), normal(2, 4, 40, dtype=F32, seed=1)
    hole, parent = cache.allocate(), cache.allocate()
    cache.append(hole, rows)
    cache.append(parent, rows[:, :9], None)
    child = cache.fork(parent)
    slots = cache.reserve([child], [2])
    for layer in range(2):
        cache.write(layer, slots, rows[layer, 9:])
    cache.keep(child, 8, [0, 2])
    cache.free(hole)
    assert cache.defragment().pages_moved
    for layer in range(2):
        (k, v), (child_k, child_v) = cache.read(parent, layer), cache.read(child, layer)
        assert_close(child_k, rows[layer, [*range(9), 10]], 0 if dtype == "float32" else 0.2)
        np.testing.assert_array_equal(k, child_k[:9])
        np.testing.assert_array_equal(v, k[..., :32])
        exact = bc.reference.ragged_attention([q[:1], q[1:]], [k, child_k], [v, child_v])
        assert_close(cache.attention(q, [parent, child], layer), np.concatenate(exact), 1e-5)
    with pytest.raises(bc.InvalidInput, match="expected v to be None"):
        cache.append(parent, rows, rows[..., :32])
    assert cache.length(parent) == 9


@pytest.mark.parametrize("bad", [{"latent_dim": 48}, {"latent_dim": 12}, {"latent_dim": 0}, {"v_scale": 2.0}])
def test_a_latent_cache_refuses(bad):
    shape = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 40, "num_pages": 1, "dtype": E4M3, "device": "cpu"}
    with pytest.raises(bc.InvalidInput, match=next(iter(bad))):
        bc.PagedKVCache(**shape, **{"latent_dim": 32} | bad)
