import pickle
from dataclasses import astuple

import ml_dtypes
import numpy as np
import pytest

import baracuda as bc


def make_cache(device="cpu", **options):
    defaults = dict(num_layers=2, num_kv_heads=2, head_dim=8, num_pages=8, page_size=4, dtype="float32")
    return bc.PagedKVCache(**defaults | options, device=device)


def rows(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, 2, 8), np.float32)


def filled(cache, count, seed=0):
    seq = cache.allocate()
    cache.append(seq, rows(2, count, seed=seed), -rows(2, count, seed=seed))
    return seq


def test_a_batch_is_reserved_once_and_written_for_each_layer(device):
    cache = make_cache(device)
    first, empty, second = filled(cache, 3), cache.allocate(), cache.allocate()
    slots = cache.reserve(np.array([first, empty, second]), (2, 0, 5))
    assert slots.tolist() == [3, 4, 8, 9, 10, 11, 12]
    k = rows(7, seed=1)
    cache.write(0, slots, k, -k)
    cache.write(1, device.array(np.asarray(slots, np.int64)), device.array(2 * k), k.astype(np.float64))
    assert np.array_equal(cache.read(first)[0], np.concatenate([rows(2, 3)[0], k[:2]]))
    assert np.array_equal(cache.read(second, 1), (2 * k[2:], k[2:]))
    assert cache.read(empty)[1].shape == (0, 2, 8)
    assert cache.locate(second, 4) == (3, 0)
    assert np.array_equal(cache.pages(0)[1].numpy()[3, 0], -k[6])
    cache.write(0, [-1, 12], k[:2], k[:2])
    assert np.array_equal(cache.read(second)[0][-2:], k[[5, 1]])


def test_device_slots_outside_the_pool_are_skipped(device):
    cache = make_cache(device)
    seq, k = filled(cache, 1), rows(3, seed=1)
    cache.write(0, device.array(np.int32([32, 0, -5])), k, k)
    assert np.array_equal(cache.read(seq)[0], k[1:2])


def test_appending_to_a_fork_leaves_the_parent_unchanged(device):
    cache = make_cache(device)
    parent = filled(cache, 6)
    child = cache.fork(parent)
    assert cache.stats().used_pages == 2
    assert (cache.pages_needed([child], [1]), cache.pages_needed([parent, child], [1, 1])) == (1, 1)
    cache.append(child, rows(2, 1, seed=1), rows(2, 1, seed=1))
    cache.append(parent, list(rows(2, 1, seed=2)), device.array(rows(2, 1, seed=2)))
    assert cache.stats().used_pages == 3
    for seq, seed in (child, 1), (parent, 2):
        assert np.array_equal(cache.read(seq, 1)[0], np.concatenate([rows(2, 6), rows(2, 1, seed=seed)], 1)[1])


def test_layers_can_be_appended_one_at_a_time():
    cache = make_cache()
    seq, k = cache.allocate(), rows(2, 5)
    cache.append(seq, k[1, :2], k[1, :2], layer=1)
    cache.append(seq, k[0], k[0], layer=0)
    assert (cache.length(seq), len(cache.read(seq, 1)[0]), cache.publish(seq, range(5))) == (5, 2, 0)
    for call in lambda: cache.fork(seq), lambda: cache.reserve(seq, 1), lambda: cache.append(seq, k, k):
        with pytest.raises(bc.InvalidInput, match=r"equally long, got \[5, 2\]"):
            call()
    cache.append(seq, k[1, 2:], k[1, 2:], layer=1)
    assert np.array_equal(cache.read(cache.fork(seq), 1)[0], k[1])
    assert cache.publish(seq, range(5)) == 4


@pytest.mark.parametrize("change", ["defragment", "truncate", "keep", "fork", "free", "clear"])
def test_stale_tables_and_slots_raise(change):
    cache = make_cache()
    bystander, hole, seq = filled(cache, 1), filled(cache, 1), cache.allocate()
    slots, table, other = cache.reserve([seq], [3]), cache.page_table([seq]), cache.page_table([bystander])
    cache.free(hole)
    cache.reserve([seq], [1])
    table.check_fresh("test")
    getattr(cache, change)(
        *{"truncate": (seq, 1), "keep": (seq, 0, [1]), "fork": (seq,), "free": (seq,)}.get(change, ())
    )
    for use in (
        lambda: table.check_fresh("test"),
        lambda: cache.write(0, slots, rows(3), rows(3)),
        lambda: cache.write(0, slots[:1], rows(1), rows(1)),
        lambda: bc.append_kv(rows(3), rows(3), *cache.pages(), slots),
    ):
        with pytest.raises(bc.InvalidInput, match=f"stale snapshot: sequence {seq}"):
            use()
    if change != "clear":
        other.check_fresh("test")


def test_slots_behave_as_an_array():
    cache = make_cache()
    slots = cache.reserve(cache.allocate(), 5)
    assert (type(slots // 4), slots.max(), slots.dtype) == (np.ndarray, 4, np.int32)
    assert pickle.loads(pickle.dumps(slots)).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(bc.InvalidInput, match="another"):
        make_cache().write(0, slots, rows(5), rows(5))


def test_a_page_is_published_only_when_every_layer_is_written():
    cache = make_cache()
    seq = cache.allocate()
    early, late = cache.reserve(seq, 4), cache.reserve(seq, 5)
    for layer, slots in (0, late), (1, late), (0, early), (0, early):
        cache.write(layer, slots, rows(len(slots)), rows(len(slots)))
        assert cache.publish(seq, range(9)) == 0
    cache.write(1, early, rows(4), rows(4))
    assert cache.publish(seq, range(9)) == 8
    cache.reserve(seq, 3)
    assert cache.publish(seq, range(12)) == 8
    cache.mark_written([seq])
    assert cache.publish(seq, range(12)) == 12


def test_prefix_pages_are_reclaimed_least_recently_used_first():
    cache = make_cache(num_pages=4)
    prompts = list(range(9)), list(range(1, 10))
    for prompt in prompts:
        seq = filled(cache, 8)
        cache.publish(seq, prompt)
        cache.free(seq)
    cache.free(cache.allocate(tokens=prompts[0]))
    assert (cache.stats().free_pages, cache.stats().cached_pages) == (4, 4)
    filled(cache, 1)
    assert [cache.length(cache.allocate(tokens=prompt)) for prompt in prompts] == [8, 4]
    assert cache.length(cache.allocate(tokens=[9, 9, 9, 9, 4, 5, 6, 7, 8])) == 0


def test_overwriting_a_published_page_withdraws_it():
    cache = make_cache()
    seq = filled(cache, 8)
    cache.publish(seq, range(8))
    cache.truncate(seq, 6)
    cache.append(seq, rows(2, 2), rows(2, 2))
    assert cache.length(cache.allocate(tokens=range(9))) == 4


def test_a_long_keep_closes_every_gap(device):
    cache = make_cache(device, num_pages=1300)
    seq = filled(cache, 5000)
    cache.keep(seq, 1, range(1, 4999))
    assert np.array_equal(cache.read(seq, 1)[0], np.delete(rows(2, 5000)[1], 1, axis=0))


@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
def test_fp8_divides_saturates_and_multiplies_back(device, dtype, largest):
    cache = make_cache(device, dtype=dtype, k_scale=[0.5, 0.25], v_scale=[[1, 2], [4, 8]])
    seq = cache.allocate()
    values = np.broadcast_to(np.float32([3, -3e38])[:, None, None], (2, 2, 2, 8))
    cache.append(seq, values, values)
    k, v = cache.read(seq, 1)
    assert k[:, :, 0].tolist() == [[3, 3], [-largest / 4] * 2]
    assert v[:, :, 0].tolist() == [[3, 3], [-largest * 4, -largest * 8]]
    assert cache.pages(1)[0].numpy()[0, 0, 0, 0] == 12


def test_int8_makes_its_codes_from_the_rounded_scale(device):
    cache = make_cache(device, dtype="int8")
    k = rows(2, 7)
    scale = (np.abs(k[1]).max(-1, keepdims=True) / 127).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert np.array_equal(cache.read(filled(cache, 7), 1)[0], np.rint(k[1] / scale).clip(-127, 127) * scale)
    assert (cache.scales(1)[0].shape, cache.scales(1)[0].dtype) == ((8, 4, 2), ml_dtypes.bfloat16)


def test_stats_count_the_scales_and_a_budget_of_bytes_is_kept():
    page = 2 * 2 * 4 * 2 * (8 + 2)
    cache = make_cache(dtype="int8", num_pages=None, max_bytes=6 * page - 1)
    hole, _ = filled(cache, 1), filled(cache, 9)
    cache.free(hole)
    assert astuple(cache.stats()) == (5, 3, 2, 0, 1, 3 * page, 5 * page, 0.25)
    assert cache.needs_defragmentation(0.2)
    assert not cache.needs_defragmentation(0.25)


def test_a_refused_call_changes_nothing():
    cache = make_cache()
    seq, other, freed = filled(cache, 6), filled(cache, 4), cache.allocate()
    cache.free(freed)
    before, table = cache.stats(), cache.page_table([seq, other])
    for call, message in [
        (lambda: cache.append(seq, rows(3), rows(3)), "layer= for one"),
        (lambda: cache.append(seq, rows(2, 3), rows(2, 4)), r"v of shape \(3, 2, 8\)"),
        (lambda: cache.append(seq, rows(2, 3).astype(int), rows(2, 3)), "floats"),
        (lambda: cache.append(freed, rows(2, 3), rows(2, 3)), "unknown or freed"),
        (lambda: cache.reserve([seq, seq], [1, 1]), "once"),
        (lambda: cache.reserve([seq, 99], [1, 1]), "got 99"),
        (lambda: cache.reserve([seq, other], [1, -1]), "counts"),
        (lambda: cache.reserve([seq, other], [1]), "each of 2"),
        (lambda: cache.reserve([seq, other], [3, 17]), "needs 6 pages, but 5 of 8"),
        (lambda: cache.write(2, [0], rows(1), rows(1)), "layer below 2"),
        (lambda: cache.write(0, [32], rows(1), rows(1)), "to 31, got 32"),
        (lambda: cache.write(0, [1, 1], rows(2), rows(2)), "once"),
        (lambda: cache.write(0, [0], rows(1), rows(2)), "v of shape"),
        (lambda: cache.truncate(seq, 7), "at most 6"),
        (lambda: cache.keep(seq, 2, [1, 0]), "rising"),
        (lambda: cache.keep(seq, 2, [4]), "below 4"),
        (lambda: cache.locate(seq, 6), "below the length"),
        (lambda: cache.allocate(salt=1.5), "salt"),
        (lambda: cache.defragment(max_pages=-1), "max_pages"),
    ]:
        with pytest.raises(bc.OutOfPages if "needs" in message else bc.InvalidInput, match=message):
            call()
        assert cache.stats() == before
    table.check_fresh("test")
    assert np.array_equal(cache.read(seq)[0], rows(2, 6)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_dim": 12}, "multiple of 8"),
        ({"dtype": "int32"}, "pages of"),
        ({"num_pages": 0}, "num_pages"),
        ({"num_pages": 2**29}, r"2\*\*31 slots"),
        ({"max_bytes": 10**6}, "one of"),
        ({"num_pages": None, "max_bytes": 10}, "max_bytes"),
        ({"dtype": "int8", "k_scale": 2}, "only for an FP8"),
        ({"dtype": "fp8", "v_scale": 0}, "positive"),
        ({"dtype": "fp8", "v_scale": [1, 2, 3]}, "shape"),
    ],
)
def test_bad_caches_are_refused(options, message):
    with pytest.raises(bc.InvalidInput, match=message):
        make_cache(**options)


@pytest.mark.parametrize("options", [{"num_pages": 2**28, "head_dim": 2**14}, {"num_layers": 2**70}])
def test_a_cache_beyond_memory_is_refused(options):
    with pytest.raises(bc.Error, match="bytes"):
        make_cache(**options)


def test_moves_in_place_go_in_batches(device, monkeypatch):
    monkeypatch.setattr("baracuda.paged_kv.storage._STAGING_BYTES", 1)
    cache = make_cache(device, dtype="int8", num_pages=6)
    idle, seq = filled(cache, 12, seed=1), filled(cache, 11)
    prefix, kept = cache.read(idle, 1), np.delete(cache.read(seq, 1), 1, axis=1)
    cache.keep(seq, 1, range(1, 10))
    cache.publish(idle, range(12))
    cache.free(idle)
    assert cache.defragment().pages_moved == 3
    assert np.array_equal(cache.read(seq, 1), kept)
    assert np.array_equal(cache.read(cache.allocate(tokens=range(13)), 1), prefix)


def test_a_closed_cache_refuses_work():
    with make_cache() as cache:
        table = cache.page_table([filled(cache, 1)])
    for call in cache.allocate, cache.pages, lambda: table.check_fresh("test"):
        with pytest.raises(bc.InvalidInput):
            call()


def test_a_layer_beyond_the_binding_limit_is_refused_with_the_size_that_fits(floor):
    with pytest.raises(bc.Unsupported, match="134217728 bytes; num_pages=524288"):
        make_cache(floor, num_pages=524289)


def test_layers_are_spread_over_bindings(floor):
    cache = make_cache(floor, num_pages=140_000)
    parent = filled(cache, 3)
    child = cache.fork(parent)
    cache.append(child, rows(2, 1), rows(2, 1))
    assert np.array_equal(cache.read(child, 1)[1][:3], -rows(2, 3)[1])


def test_slots_are_uploaded_once_a_step(gpu, monkeypatch):
    cache = make_cache(gpu)
    k, slots = gpu.array(rows(3)), cache.reserve(cache.allocate(), 3)
    uploads, upload = [], gpu.upload
    monkeypatch.setattr(gpu, "upload", lambda host, *rest: uploads.append(host) or upload(host, *rest))
    for layer in range(2):
        cache.write(layer, slots, k, k)
    assert len(uploads) == 1


def test_a_captured_write_follows_its_device_slots(gpu):
    cache = make_cache(gpu)
    seq, k, slots = cache.allocate(), gpu.array(rows(2)), gpu.array(np.int32([-1, -1]))
    graph = gpu.capture(lambda: cache.write(0, slots, k, k))
    for _ in range(2):
        slots.set([-1, *cache.reserve(seq, 1)])
        graph.replay()
    assert np.array_equal(cache.read(seq)[0], rows(2)[[1, 1]])


def test_the_last_page_of_a_pool_over_4_gib(cuda):
    cache = make_cache(
        cuda, num_layers=1, num_kv_heads=8, head_dim=128, num_pages=2**18 + 1, page_size=16, dtype="int8"
    )
    filler, seq = cache.allocate(), cache.allocate()
    cache.reserve(filler, 2**22)
    k = np.full((1, 1, 8, 128), 127, np.float32)
    cache.append(seq, k, -k)
    assert cache.pages()[1][-1, 0].numpy().min() == -127
    cache.free(filler)
    assert cache.defragment().pages_moved == 1
    assert np.array_equal(cache.read(seq), (k[0], -k[0]))
