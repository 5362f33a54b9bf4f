"""Timers. Each warms its callable up first and returns microseconds for one call."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

Run = Callable[[], object]

_EVICTION_BYTES = 256 << 20  # Several times any card's L2.
_READ_ALL = """
extern "C" __global__ void read_all(const uint4* words, int count, unsigned* sink) {
  unsigned folded = 0;
  #pragma unroll 4
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint4 word = words[i];
    folded ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (folded) *sink = folded;
}
"""


def device_us(device: Any, *runs: Run) -> float:
    """Time an op by its backend's method. `runs` do the same work on different inputs; CUDA needs only one."""
    if device.backend != "cuda":
        return _batched_us(device, *runs)
    runs[0]()
    graph = device.capture(runs[0])
    return _replay_us(graph.replay)


def torch_us(run: Run) -> float:
    """Time CUDA work that goes through torch's streams and allocator, by the same method."""
    import torch

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return _replay_us(graph.replay)


def queued_us(rounds: Callable[[int], object], sample_us: float = 40_000, warm_s: float = 0.5) -> float:
    """`rounds(n)` does something n times and waits for it. Times it with n large enough to hide the wait."""
    rounds(1)
    count = 1
    for _ in range(2):  # The first estimate may be mostly the wait.
        count = max(1, min(500, int(sample_us * count / wall_us(rounds, count))))
        if count == 1:
            break
    # Through Vulkan, a card's first runs of a kernel can take twice as long as its later ones.
    warm_until = time.perf_counter() + warm_s
    while time.perf_counter() < warm_until:
        rounds(count)
    return statistics.median(wall_us(rounds, count) for _ in range(3)) / count


def host_us(run: Run, synchronize: Run = lambda: None, calls: int = 50) -> float:
    """The time that `run` keeps the host busy, leaving out the device work that it queues."""
    samples = []
    for _ in range(6):
        samples.append(wall_us(lambda: [run() is None for _ in range(calls)]) / calls)
        synchronize()
    return statistics.median(samples[1:])


def wall_us(function: Callable[..., object], *args: object) -> float:
    """One call, with no warm-up."""
    start = time.perf_counter()
    function(*args)
    return (time.perf_counter() - start) * 1e6


def copy_us(nbytes: int) -> float:
    """A CUDA device-to-device copy that reads and writes `nbytes` in all."""
    import cupy

    half = nbytes // 2
    source, target = cupy.cuda.alloc(half), cupy.cuda.alloc(half)
    return _replay_us(lambda: target.copy_from_device_async(source, half))


def release_cuda_memory() -> None:
    """Hand pooled memory back between rows. Raises if a fault has spoilt the CUDA context."""
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    cupy = sys.modules.get("cupy")
    if cupy and cupy.is_available() and (pool := cupy.get_default_memory_pool()).total_bytes():
        cupy.cuda.runtime.deviceSynchronize()
        pool.free_all_blocks()


def _batched_us(device: Any, *runs: Run) -> float:
    """Wall time of many runs in one `device.batch()` up to a read-back, rotating over `runs`."""

    def rounds(count: int) -> None:
        with device.batch():
            for _ in range(count):
                for run in runs:
                    run()
        device.synchronize()

    on_host = device.limits.software or device.backend == "cpu"
    return (queued_us(rounds, warm_s=0) if on_host else queued_us(rounds)) / len(runs)


def _replay_us(replay: Run, replays: int = 25) -> float:
    """The median time between two events around `replay`, on the default stream, with L2 evicted before each."""
    import cupy

    evict = _evictor()
    replay()
    pairs = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(replays)]
    for start, end in pairs:
        evict()
        start.record()
        replay()
        end.record()
    cupy.cuda.runtime.deviceSynchronize()
    return float(statistics.median(cupy.cuda.get_elapsed_time(*pair) for pair in pairs)) * 1e3


@cache
def _evictor() -> Run:
    """Evicts by reading: writing would leave dirty lines for the timed kernel to flush."""
    import cupy

    kernel, words = cupy.RawKernel(_READ_ALL, "read_all"), cupy.zeros(_EVICTION_BYTES, cupy.uint8)
    return lambda: kernel((1024,), (512,), (words, cupy.int32(_EVICTION_BYTES // 16), words))
