"""Memory, streams, threads and captures on CUDA: first on a fake driver, then on a GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from fake_cuda import Gpu
from prerequisites import require_module
from test_cuda_attention import cupy_library, torch_library

import baracuda as bc
from baracuda.backends import registry

SIDE, OTHER = 7, 8


@pytest.fixture
def fake(monkeypatch):
    return Gpu(monkeypatch)


USES = {
    "an op": lambda x, stream: bc.dense.cast(x, "f32", out=x.device.empty(64, stream=stream), stream=stream),
    "a write": lambda x, stream: x.device.write(x, np.zeros(64, "f4"), stream),
    "a clear": lambda x, stream: x.device._clear(x, stream),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("home, stream", [(0, SIDE), (SIDE, 0), (SIDE, OTHER)])
def test_dropped_memory_waits_for_the_other_stream(fake, use, home, stream):
    device = fake.open()
    for _ in "first", "remembered":
        x = device.empty(64, stream=home)
        address = x.address
        USES[use](x, stream)
        del x
        others = [device.empty(64, stream=home) for _ in range(3)]
        assert address not in [array.address for array in others]
        fake.finish(stream)
        USES[use](others[0], stream)  # later work does not hold it back
        device.empty(1, stream=home)
        assert address in fake.free[home, 256]


@pytest.mark.parametrize("stream", [0, SIDE])
def test_memory_used_on_its_own_stream_is_reused_at_once(fake, stream):
    x = fake.open().empty(64, stream=stream)
    assert len({bc.dense.cast(x, "f16", stream=stream).address for _ in range(5)}) == 1


def test_small_scratch_is_shared_only_by_one_thread_s_calls_on_one_stream(fake):
    device = fake.open()
    usual = device.scratch(0, 64, SIDE)
    assert device.scratch(0, 128, SIDE) is usual
    with ThreadPoolExecutor(1) as pool:
        others = [pool.submit(device.scratch, 0, 64, SIDE).result()]
    others += [device.scratch(1, 64, SIDE), device.scratch(0, 64, OTHER), device.scratch(0, 2 << 20, SIDE)]
    fake.capturing.add(SIDE)
    others.append(device.scratch(0, 64, SIDE))
    assert len({array.address for array in (usual, *others)}) == 6


def test_a_closed_plan_keeps_its_memory_until_its_runs_end(fake):
    device = fake.open()
    plan = bc.SamplingPlan(2, 64, device=device)
    plan.run(device.empty((2, 64), stream=SIDE), stream=SIDE)
    plan.close()
    assert not any(free for (stream, _), free in fake.free.items() if stream == 0)
    device.synchronize()
    assert sum(len(free) for (stream, _), free in fake.free.items() if stream == 0) == 6


def test_a_full_pool_waits_for_dropped_memory(fake):
    device = fake.open()
    x = device.empty(64)
    address, allocate = x.address, fake.cuda.alloc
    device._clear(x, SIDE)
    del x

    def only_reuse(nbytes):
        if not fake.free[0, nbytes]:
            raise MemoryError
        return allocate(nbytes)

    fake.cuda.alloc = only_reuse
    again = device.empty(64)
    assert (again.address, fake.finished[SIDE]) == (address, 1)
    with pytest.raises(bc.Unsupported, match="no room for an array of 256 bytes"):
        device.empty(64)


def test_a_capture_refuses_ops_on_another_stream(fake):
    device = fake.open()
    x = device.empty(64)
    for _ in "first", "remembered":
        fake.launches = []
        with pytest.raises(bc.Unsupported, match="missing from the graph"):
            device.capture(lambda: bc.argsort(x, stream=SIDE))
        assert fake.launches == []
        bc.argsort(x, stream=SIDE)
    graph = device.capture(lambda: bc.argsort(x))
    assert any(graph.result in held[0] and x in held[0] for held in fake.held if isinstance(held, tuple))


@pytest.mark.parametrize("name, arch, kib", [("sm75", 75, 64), ("sm89", 89, 99)])
def test_a_held_card_plans_as_the_old_one_and_compiles_for_itself(fake, name, arch, kib):
    held, x = fake.open(name), fake.open().empty((4, 64))
    assert (held.name, held.limits.arch, held.limits.shared_bytes) == (f"cuda-{name}", arch, kib << 10)
    assert bc.dense.rms_norm(x, x[0], device=held).device is held
    (_, (_, _, target), _, _, attributes) = fake.launches[-1]
    assert (target, attributes) == (90, 0)


@pytest.mark.parametrize("arch, name", [(70, "cuda"), (80, "cuda-sm89")])
def test_a_card_that_is_too_old_is_refused_and_passed_over(monkeypatch, arch, name):
    Gpu(monkeypatch, arch)
    monkeypatch.setattr(registry, "_probed", {"cuda": 1, "wgpu": "none here"})
    monkeypatch.setattr(registry, "_opened", {})
    monkeypatch.setattr(registry, "_named", registry._named.__wrapped__)
    with pytest.raises(bc.Unsupported, match=rf"{name} is not available: it needs sm_\d+ or newer, found Fake"):
        bc.device(name)
    assert [device.name for device in bc.devices()] == ["cuda"] * (arch >= 75) + ["cpu"]
    assert ("cuda" in registry.missing_backends()) == (arch < 75)
    if arch < 75:
        adapter = registry._opened["wgpu", 0] = SimpleNamespace(limits=SimpleNamespace(software=False))
        registry._probed["wgpu"] = 1
        assert registry._best.__wrapped__() is adapter


def test_a_card_that_nvrtc_lacks_takes_its_generation_s_target(monkeypatch):
    compiler = require_module("baracuda.backends.cuda.compiler")
    monkeypatch.setattr(compiler.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 89, 90, 100, 101, 120]))
    assert list(map(compiler.target_for, (86, 90, 103, 121))) == ["sm_86", "sm_90a", "sm_100", "sm_120"]
    with pytest.raises(bc.Unsupported, match=r"nothing that sm_110 runs.*newer NVRTC"):
        compiler.target_for(110)


def prefill(device, tokens=512):
    rng = np.random.default_rng(0)
    arrays = [device.array(rng.standard_normal((tokens, 4, 128)), "bf16") for _ in "qkv"]
    device.synchronize()
    return arrays


@pytest.mark.parametrize("open_library", [cupy_library, torch_library], ids=["cupy", "torch"])
def test_memory_dropped_behind_a_busy_stream_on_a_gpu(cuda, open_library):
    library, rng = open_library(), np.random.default_rng(0)
    table = bc.PageTable([list(range(256))], [4096], 16)
    arrays = [cuda.array(rng.standard_normal(shape), "f16") for shape in [(1, 4, 64), *[(256, 16, 4, 64)] * 2]]
    plan = bc.AttentionPlan(table, [1], num_heads=4, num_kv_heads=4, head_dim=64, dtype="f16", device=cuda)
    wanted, stream = plan.run(*arrays).numpy(), library.new_stream()
    with library.using(stream):
        library.keep_busy()
    out = plan.run(*arrays, stream=stream)
    plan.close()
    del arrays
    gc.collect()
    zeros = [cuda.zeros(1 << bits, "u8") for bits in range(21, 7, -1) for _ in range(8)]
    cuda.synchronize()
    np.testing.assert_array_equal(out.numpy(), wanted)
    assert not any(array.numpy().any() for array in zeros)


def test_a_torch_result_belongs_to_the_stream_that_fills_it(cuda):
    library, torch = torch_library(), pytest.importorskip("torch")
    x, stream = torch.ones(1 << 16, device="cuda"), library.new_stream()
    bc.dense.cast(x, "f32")
    torch.cuda.synchronize()
    with library.using(stream):
        library.keep_busy()
    bc.dense.cast(x, "f32", stream=stream)
    zeros = [torch.zeros_like(x) for _ in range(8)]
    torch.cuda.synchronize()
    assert not any(tensor.any() for tensor in zeros)


def test_a_new_thread_may_start_with_a_prefill(cuda):
    first, second = prefill(cuda), prefill(cuda)
    plan = bc.AttentionPlan([512], [512], num_heads=4, num_kv_heads=4, head_dim=128, dtype="bf16", device=cuda)
    wanted = bc.reference.attention(*first, causal=False)
    for arrays in first, second:
        out = cuda.zeros(arrays[0].shape, "bf16")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(plan.run, *arrays, out=out).result()
        np.testing.assert_allclose(out.numpy().astype("f4"), wanted, atol=1e-2)
        for array in arrays:  # which a tensor map that was not patched would read
            array.set(0)


def test_a_capture_refuses_torch_tensors_and_records_cupy_arrays(cuda):
    values = np.float32([3, 1, 2])
    x = cupy_library().array(values)
    graph = cuda.capture(lambda: bc.argsort(x))
    x *= -1
    graph.replay()
    assert graph.result.tolist() == [0, 2, 1]
    tensor = torch_library().array(values)
    with pytest.raises(bc.Unsupported, match=r"torch\.cuda\.graph"):
        cuda.capture(lambda: bc.argsort(tensor))
    assert bc.argsort(tensor).tolist() == [1, 2, 0]


@pytest.mark.parametrize("open_library", [cupy_library, torch_library], ids=["cupy", "torch"])
def test_a_held_card_takes_other_libraries_arrays(cuda, open_library, monkeypatch):
    library = open_library()
    x = library.array(np.float32([3, 1, 2]))
    assert bc.argsort(x, device="cuda-sm75").tolist() == [1, 2, 0]
    monkeypatch.setenv("BARACUDA_DEVICE", "cuda-sm75")
    assert bc.backends.view(x, "x").device.name == "cuda-sm75"
    assert isinstance(bc.argsort(x), library.kind)
