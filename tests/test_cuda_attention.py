"""What only an NVIDIA GPU can show: other libraries' arrays, streams and graphs, and very large pools."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from test_attention_edges import DIM, as_pages, flat
from test_attention_plan import BATCHES, CAPACITY, SHAPE, K, Q, V, assert_attends, table_of

import baracuda as bc

BUSY_CYCLES = 200_000_000
SPIN = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'


def cupy_library():
    cupy = pytest.importorskip("cupy")

    def capture(record):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                result = record()
            finally:
                graph = stream.end_capture()
        return graph.launch, result

    return SimpleNamespace(
        kind=cupy.ndarray,
        array=cupy.asarray,
        host=cupy.asnumpy,
        capture=capture,
        new_stream=lambda: cupy.cuda.Stream(non_blocking=True),
        using=lambda stream: stream,
        keep_busy=lambda: cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(BUSY_CYCLES),)),
        from_dlpack=cupy.from_dlpack,
    )


def torch_library():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")

    def capture(record):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = record()
        return graph.replay, result

    return SimpleNamespace(
        kind=torch.Tensor,
        array=lambda x: torch.tensor(x, device="cuda"),
        host=lambda x: x.cpu().numpy(),
        capture=capture,
        new_stream=torch.cuda.Stream,
        using=torch.cuda.stream,
        keep_busy=lambda: torch.cuda._sleep(BUSY_CYCLES),
        from_dlpack=torch.from_dlpack,
    )


@pytest.fixture(params=[cupy_library, torch_library], ids=["cupy", "torch"])
def library(cuda, request):
    return request.param()


def test_arrays_are_used_in_place_with_their_strides(library):
    batch = table_of([(98, 300), (1, 900), (1, 3)])
    pool, out = library.array(np.stack([K, V], axis=1)), library.array(np.full((100, 8, 32), 7, np.float16))
    q = library.array(np.concatenate([Q, Q], axis=1))[:, 4:]
    made = bc.paged_attention(q, pool[:, 0], pool[:, 1], *batch)
    bc.paged_attention(q, pool[:, 0], pool[:, 1], *batch, out=out[:, ::2])
    assert isinstance(made, library.kind)
    assert_attends(library.host(made), *batch)
    assert_attends(library.host(out)[:, ::2], *batch)
    assert (library.host(out)[:, 1::2] == 7).all()


def test_dlpack_in_and_out(library):
    def foreign(x):
        methods = {
            "__dlpack__": lambda _, **kw: x.__dlpack__(**kw),
            "__dlpack_device__": lambda _: x.__dlpack_device__(),
        }
        return type("Foreign", (), methods)()

    batch = table_of([(100, 300)])
    out = bc.paged_attention(*(foreign(library.array(x)) for x in (Q, K, V)), *batch)
    assert_attends(library.host(library.from_dlpack(out)), *batch)


def test_torch_bf16_queries_over_fp8_pages(cuda):
    library, torch = torch_library(), pytest.importorskip("torch")
    q, k, v = library.array(Q).bfloat16(), *(library.array(x).to(torch.float8_e4m3fn) for x in (K, V))
    arguments = (q, k, v, *table_of([(99, 300), (1, 900)]))
    options = {"k_scale": library.array(np.float32(0.5)), "v_scale": 0.25}
    out = bc.paged_attention(*arguments, **options)
    assert out.dtype == torch.bfloat16
    np.testing.assert_allclose(
        library.host(out.float()), bc.reference.paged_attention(*arguments, **options), atol=1e-3
    )


def test_a_graph_stays_valid_across_updates(library):
    qkv = [library.array(x) for x in (Q, K, V)]
    plan = bc.AttentionPlan(*table_of(BATCHES[0]), **SHAPE, **CAPACITY, causal=True, device="cuda")
    replay, out = library.capture(lambda: plan.run(*qkv))
    for lens in BATCHES:
        plan.update(*table_of(lens))
        out[...] = float("nan")
        replay()
        assert_attends(library.host(out), *table_of(lens), causal=True)


def test_a_captured_call_keeps_its_own_memory(library):
    qkv, batch = [library.array(x) for x in (Q, K, V)], table_of([(99, 300), (1, 1500)])
    options = {"sinks": [1.0, 2.0, 3.0, 4.0]}
    replay, out = library.capture(lambda: bc.paged_attention(*qkv, *batch, **options))
    gc.collect()
    others = [bc.paged_attention(*qkv, *table_of([(50, keys)] * 2), sinks=[9.0] * 4) for keys in (100, 1000, 1500)]
    replay()
    assert_attends(library.host(out), *batch, **options)
    assert_attends(library.host(others[0]), *table_of([(50, 100)] * 2), sinks=[9.0] * 4)


def test_a_graph_follows_an_int64_block_table(library):
    qkv = [library.array(x) for x in (Q[:2], K, V)]
    ids, lengths = library.array(np.zeros((2, 50), np.int64)), library.array(np.zeros(2, np.int64))
    plan = bc.AttentionPlan(bc.PageTable.from_block_table(ids, lengths, 16), **SHAPE)
    replay, out = library.capture(lambda: plan.run(*qkv))
    pages = np.random.default_rng(0).permutation(100).reshape(2, 50)
    pages[1, 2:] = 2**40
    ids[...], lengths[...] = library.array(pages), library.array(np.array([800, 20]))
    replay()
    assert_attends(library.host(out), bc.PageTable(pages, [800, 20], 16), [1, 1])


@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
def test_inputs_still_being_written_on_a_side_stream(cuda, library, named):
    q, k, final = map(library.array, flat(1, 2))
    v, stream = final * 0, library.new_stream()
    bc.attention(q, k, v)
    cuda.synchronize()
    with library.using(stream):
        library.keep_busy()
        v += final
        out = None if named else bc.attention(q, k, v)
    out = bc.attention(q, k, v, stream=stream) if named else out
    stream.synchronize()
    assert (library.host(out) == 1.5).all()


def test_an_update_does_not_overtake_a_queued_run(cuda, library):
    q, k, v = flat(1, 4)
    qkv, stream = [library.array(x) for x in (q, as_pages(k), as_pages(v))], library.new_stream()
    shape = {"num_heads": 1, "num_kv_heads": 1, "head_dim": DIM, "dtype": "float16"}
    plan = bc.AttentionPlan(bc.PageTable([[0]], [1], 4), **shape, max_seqs=1, max_q_tokens=1, max_pages=1, device=cuda)
    cuda.synchronize()
    outs = []
    with library.using(stream):
        library.keep_busy()
        for keys in (2, 4):
            plan.update(bc.PageTable([[0]], [keys], 4))
            outs.append(plan.run(*qkv))
    stream.synchronize()
    assert [library.host(out)[0, 0, 0] for out in outs] == [1.5, 2.5]


@pytest.mark.parametrize("q_len", [1, 200])
def test_the_last_page_of_a_pool_of_over_2_to_the_32_elements(cuda, q_len):
    pages = 2**32 // (16 * 128) + 3
    try:
        pool = cuda.empty((pages, 16, 1, 128), "float16")
    except bc.Unsupported as error:
        pytest.skip(str(error))
    pool[:4].set(np.nan)
    pool[-1].set(np.nan)
    pool[-1, 0].set(np.arange(128))
    q, table = cuda.zeros((q_len, 4, 128), "float16"), bc.PageTable([[pages - 1]], [1], 16)
    for kernel in (None, "plain"):
        assert (bc.paged_attention(q, pool, pool, table, [q_len], kernel=kernel).numpy() == np.arange(128)).all()
