import ml_dtypes
import numpy as np
import pytest

import baracuda as bc

SHAPE = (3, 4, 2, 8)


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 2, 8), np.float32)


def make_plan(device, slots, **options):
    return bc.AppendPlan(
        slots, num_pages=3, page_size=4, num_kv_heads=2, head_dim=8, dtype="float32", device=device, **options
    )


def test_host_pages_cut_from_one_array_are_updated_in_place(device):
    pool = np.zeros((3, 2, 2, 4, 8), np.float32)
    bc.append_kv(rows(4)[::2], -rows(2), pool[:, 0], pool[:, 1], [9, -1], layout="HND", device=device)
    assert np.array_equal(pool[2, :, :, 1], [rows(4)[0], -rows(2)[0]])
    assert np.count_nonzero(pool) == 32


def test_device_views_are_never_misread(device):
    pool, wide = device.zeros((3, 2, 4, 2, 8)), np.arange(2 * 2 * 17, dtype=np.float32).reshape(2, 2, 17)
    on_device = device.array(wide)
    bc.append_kv(on_device[..., 1:9], on_device[::-1, :, 1::2], pool[:, 0], pool[:, 1], device.array([4, 5]))
    assert np.array_equal(pool.numpy()[1, :, :2], [wide[..., 1:9], wide[::-1, :, 1::2]])


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), np.float64(2), [2, 2], np.array(2.0)])
def test_every_spelling_of_a_scale(device, scale):
    pages = np.zeros((2, *SHAPE), ml_dtypes.float8_e4m3fn)
    bc.append_kv(np.full((1, 2, 8), 6.0), np.full((1, 2, 8), 6.0), *pages, [0], k_scale=scale, device=device)
    assert pages[:, 0, 0, 1, 7].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("float32", {"layout": "DHN"}, "layout"),
        ("float32", {"k_scale": 2}, "only with 8-bit"),
        ("float32", {"slots": [12]}, "to 11, got 12"),
        ("float32", {"slots": [-2]}, "got -2"),
        ("float32", {"slots": [0.0]}, "integers"),
        ("float32", {"v": rows(2)}, "v of shape"),
        ("float32", {"v_pages": np.zeros(SHAPE, np.float16)}, "differ in the head dim at most"),
        ("int8", {}, "INT8 pages need"),
        ("int8", {"k_scale": np.zeros((3, 4), ml_dtypes.bfloat16)}, r"shape \(3, 4, 2\)"),
        ("float8_e5m2", {"v_scale": -1.0}, "positive"),
        ("float8_e5m2", {"v_scale": [1, 2, 3]}, "shape"),
    ],
)
def test_bad_input_writes_nothing(dtype, options, message):
    pages = np.zeros((2, *SHAPE), dtype)
    arguments = dict(k=rows(1), v=rows(1), k_pages=pages[0], v_pages=pages[1], slots=[0], device="cpu")
    with pytest.raises(bc.InvalidInput, match=message):
        bc.append_kv(**arguments | options)
    assert not pages.astype(np.float32).any()


def test_a_plan_grows_and_takes_host_or_device_slots(device):
    k_pages, v_pages, expected = device.zeros(SHAPE), device.zeros(SHAPE), np.zeros((12, 2, 8), np.float32)
    plan, k = make_plan(device, []), device.array(rows(5))
    for slots in [3], [7], [0, 1, 2, 4, 5], device.array([11, 10]):
        plan.update(slots)
        plan.run(k[: len(slots)], k[: len(slots)], k_pages, v_pages)
        expected[np.asarray(slots)] = rows(5)[: len(slots)]
    assert np.array_equal(v_pages.numpy().reshape(12, 2, 8), expected)
    assert plan.can_implement(k[:2], k[:2], k_pages, v_pages)
    assert not plan.can_implement(k, k, k_pages, v_pages)
    assert not plan.can_implement(k[:2], k[:2], k_pages[:2], v_pages[:2])
    assert plan.info.kernels == (() if device.backend == "cpu" else ("kv_append",))
    plan.close()
    with pytest.raises(bc.InvalidInput, match="closed"):
        plan.run(k[:2], k[:2], k_pages, v_pages)


def test_a_graph_stays_valid_across_updates_within_capacity(gpu):
    k_pages, v_pages, k = gpu.zeros(SHAPE), gpu.zeros(SHAPE), gpu.array(rows(3))
    plan = make_plan(gpu, [], max_tokens=3)
    graph = gpu.capture(lambda: plan.run(k, k, k_pages, v_pages))
    plan.update([0, 1, 2])
    graph.replay()
    k.set(rows(3, seed=1))
    plan.update([3])
    with pytest.raises(bc.InvalidInput, match="max_tokens=3"):
        plan.update([4, 5, 6, 7])
    graph.replay()
    assert np.array_equal(k_pages.numpy()[0], [*rows(3), rows(3, seed=1)[0]])
    assert not k_pages.numpy()[1:].any()


def test_a_plan_refuses_stale_slots(device):
    cache = bc.PagedKVCache(
        num_layers=1, num_kv_heads=2, head_dim=8, num_pages=3, page_size=4, dtype="f32", device=device
    )
    seq, k = cache.allocate(), device.array(rows(2))
    plan = make_plan(device, cache.reserve(seq, 2))
    plan.run(k, k, *cache.pages())
    cache.truncate(seq, 1)
    with pytest.raises(bc.InvalidInput, match="stale"):
        plan.run(k, k, *cache.pages())
