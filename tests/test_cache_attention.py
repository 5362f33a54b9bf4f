import numpy as np
import pytest

import baracuda as bc


def make_cache(device, **options):
    return bc.PagedKVCache(
        num_layers=2, num_kv_heads=2, head_dim=32, num_pages=16, page_size=4, device=device, **options
    )


def fill(cache, count):
    seq = cache.allocate()
    cache.append(seq, *np.random.default_rng(count).standard_normal((2, 2, count, 2, 32), np.float32))
    return seq


def queries(count):
    return np.random.default_rng(0).standard_normal((count, 4, 32)).astype(np.float16)


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "int8"}, {"dtype": "float8_e4m3fn", "k_scale": [1, 0.1], "v_scale": [[1, 1], [0.25, 3]]}],
    ids=["f16", "int8", "fp8"],
)
def test_attention_is_causal_over_what_read_gives_and_survives_defragmentation(device, options):
    cache = make_cache(device, **options)
    hole, first, second = fill(cache, 9), fill(cache, 7), fill(cache, 13)
    q = queries(4)
    before = cache.attention(q, [first, second], 1, [3, 1])
    for seq, rows in (first, slice(3)), (second, slice(3, 4)):
        expected = bc.reference.attention(q[rows], *cache.read(seq, 1), causal=True)
        assert np.abs(before[rows] - expected).max() < 4e-3
    cache.free(hole)
    assert cache.defragment().pages_moved == 3
    assert np.array_equal(cache.attention(q, [first, second], 1, [3, 1]), before)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float32_queries_over_16_bit_pages(device, dtype):
    cache = make_cache(device, dtype=dtype)
    seqs, q = [fill(cache, 40), fill(cache, 9)], queries(41).astype(np.float32) / 3
    out = cache.attention(q, seqs, q_lens=[40, 1])
    assert out.dtype == np.float32
    np.testing.assert_allclose(out[:40], bc.reference.attention(q[:40], *cache.read(seqs[0]), causal=True), atol=1e-5)
    np.testing.assert_allclose(out[40:], bc.reference.attention(q[40:], *cache.read(seqs[1])), atol=1e-5)


def test_a_plan_made_before_a_move_raises_until_it_is_updated(device):
    cache = make_cache(device)
    hole, seq = fill(cache, 4), fill(cache, 6)
    plan = bc.AttentionPlan(
        cache.page_table([seq]), num_heads=4, num_kv_heads=2, head_dim=32, dtype="f16", device=device
    )
    q = device.array(queries(1))
    before = plan.run(q, *cache.pages()).numpy()
    cache.free(hole)
    cache.defragment()
    with pytest.raises(bc.InvalidInput, match="stale"):
        plan.run(q, *cache.pages())
    plan.update(cache.page_table([seq]))
    assert np.array_equal(plan.run(q, *cache.pages()).numpy(), before)


def test_a_layer_that_lags_attends_to_its_own_tokens_only():
    cache = make_cache("cpu")
    seq, new = fill(cache, 3), np.ones((2, 2, 32), np.float16)
    before = cache.attention(queries(1), [seq], 1)
    cache.append(seq, new, new, layer=0)
    assert np.array_equal(cache.attention(queries(1), [seq], 1), before)


@pytest.mark.parametrize("option", [{"layout": "HND"}, {"k_scale": 2.0}])
def test_what_the_cache_supplies_cannot_be_overridden(option):
    cache = make_cache("cpu", dtype="int8")
    with pytest.raises(bc.InvalidInput, match="the cache's own"):
        cache.attention(queries(1), [fill(cache, 1)], **option)


def test_a_write_on_another_stream_comes_after_the_copy_of_a_shared_page(cuda):
    import cupy

    cache = make_cache(cuda)
    parent, new = fill(cache, 2), cuda.array(np.ones((1, 2, 32), np.float16))
    child, stream = cache.fork(parent), cupy.cuda.Stream(non_blocking=True)
    cache.write(0, cache.reserve(child, 1), new, new, stream=stream)
    assert np.array_equal(cache.read(child)[0], [*cache.read(parent)[0], new.numpy()[0]])
