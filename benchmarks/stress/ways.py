"""The ways to run a problem. Each is given a function that makes the same problem with the n-th set of values."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any

import numpy as np

import baracuda as bc

from .problem import Dice, HostArray, Mismatch, Problem

Variants = Callable[[int], Problem]
Arrays = dict[str, bc.Array]

# About 30 ms, in which the host queues an op and gives its memory away.
_BUSY_CYCLES = 50_000_000


def _place(device: bc.Device, problem: Problem) -> Arrays:
    return {name: device.array(x.copy()) for name, x in problem.arrays.items()}


def _misplace(device: bc.Device, host: HostArray, offset: int, gap: int) -> bc.Array:
    """A view that starts `offset` elements into its memory, with `gap` elements between its rows."""
    shape = (*host.shape[:-1], host.shape[-1] + gap)
    flat = np.zeros(offset + math.prod(shape), host.dtype)
    flat[offset:].reshape(shape)[..., : host.shape[-1]] = host
    return device.array(flat)[offset:].reshape(shape)[..., : host.shape[-1]]


@contextlib.contextmanager
def _solver(device: bc.Device, problem: Problem, planned: bool) -> Iterator[Callable[..., Sequence[bc.Array]]]:
    """The problem's function, or a plan that is updated at each call and closed at the end."""
    if not (planned and problem.planning):
        yield problem.call
        return
    build, update, run = problem.planning
    with build(device) as plan:

        def solve(arrays: Arrays, **where: Any) -> Sequence[bc.Array]:
            update(plan, arrays, **where)
            if where.get("stream"):
                # The update's upload may have waited for the stream.
                _keep_busy(where["stream"])
            return run(plan, arrays, **where)

        yield solve


def repeated(device: bc.Device, variants: Variants, dice: Dice) -> None:
    """The same call at new addresses and alignments. The earlier arrays stay, wiped, so a stale address shows."""
    problem, earlier = variants(0), []
    with _solver(device, problem, dice.chance(0.3)) as solve:
        for turn in range(4):
            arrays = _place(device, problem)
            if turn == 2:
                name = dice.pick(*arrays)
                arrays[name] = _misplace(device, problem.arrays[name], dice.pick(1, 2, 4, 16), dice.pick(0, 0, 1, 16))
            results = solve(arrays)
            problem.judge(results, f"call {turn}")
            earlier += [*arrays.values(), *results]
            for array in (*arrays.values(), *results):
                array.set(0)


def graph(device: bc.Device, variants: Variants, dice: Dice) -> None:
    """One capture, replayed for new values and across updates of its plan. cpu has no graphs, and calls again."""
    first = variants(0)
    arrays = _place(device, first)
    with first.planning.build(device) if first.planning else contextlib.nullcontext() as plan:
        record = functools.partial(first.call, arrays)
        if first.planning:
            first.planning.update(plan, arrays)
            record = functools.partial(first.planning.run, plan, arrays)
        captured = None if device.backend == "cpu" else device.capture(record)
        for turn, problem in enumerate([variants(1), first, variants(2)]):
            for name, host in problem.arrays.items():
                arrays[name].set(host)
            if problem.planning:
                problem.planning.update(plan, arrays)
            if captured:
                captured.replay()
            problem.judge(captured.result if captured else record(), f"replay {turn}")


@functools.cache
def _busy_kernel() -> Any:
    import cupy

    body = f"for (long long start = clock64(); clock64() - start < {_BUSY_CYCLES};) {{}}"
    kernel = cupy.RawKernel(f'extern "C" __global__ void busy() {{ {body} }}', "busy")
    kernel.compile()
    return kernel


def _keep_busy(stream: Any) -> None:
    _busy_kernel()((1,), (1,), (), stream=stream)


def _side_stream(device: bc.Device) -> Any:
    """It does not wait for the default stream, nor that for it."""
    if device.backend != "cuda":
        return None
    import cupy

    cupy.cuda.Device(device.empty(1).__dlpack_device__()[1]).use()
    return cupy.cuda.Stream(non_blocking=True)


def _arriving_late(device: bc.Device, ready: Arrays, stream: Any) -> Arrays:
    """Arrays that hold zeros until the stream has been busy for a while, and then the values of `ready`."""
    import cupy

    def address(array: bc.Array) -> int:
        return int(cupy.from_dlpack(array.reshape(-1).view("uint8")).data.ptr)

    late = {name: device.zeros(x.shape, x.dtype) for name, x in ready.items()}
    copies = [(address(late[name]), address(x), x.nbytes) for name, x in ready.items()]
    device.synchronize()
    _keep_busy(stream)
    for copy in copies:
        cupy.cuda.runtime.memcpyAsync(*copy, cupy.cuda.runtime.memcpyDeviceToDevice, stream.ptr)
    return late


def released(device: bc.Device, variants: Variants, dice: Dice) -> None:
    """The plan is closed and the inputs are dropped while the op is still queued, and new arrays are zeroed at once.

    On CUDA the op waits on a busy side stream for its inputs. On wgpu it waits in a batch.
    """
    problem, stream, planned = variants(0), _side_stream(device), dice.chance(0.7)
    # Compiling would outlast the busy stream. Other values keep the right results out of the pool's memory.
    other = variants(1)
    with _solver(device, other, planned) as solve:
        other.judge(solve(_place(device, other)), "the first call")
    if stream:
        import cupy

        # Then what is released below is all that the pool has to give.
        cupy.get_default_memory_pool().free_all_blocks()
    ready = _place(device, problem)
    sizes = [x.nbytes for x in ready.values()]
    sizes += [1 << bits for bits in range(8, max(sizes).bit_length() + 3)] * 2
    with device.batch():
        with _solver(device, problem, planned) as solve:
            arrays = _arriving_late(device, ready, stream) if stream else {name: ready.pop(name) for name in [*ready]}
            results = solve(arrays, stream=stream)
        del arrays, solve
        zeroed = [device.zeros(size, "uint8") for size in sorted(sizes, reverse=True)]
    device.synchronize()
    problem.judge(results, "after the release")
    if any(x.numpy().any() for x in zeroed):
        raise Mismatch("the queued op wrote to an array that was made after its memory was released")


def threads(device: bc.Device, variants: Variants, dice: Dice) -> None:
    """New threads start together, each with its own plan and, on CUDA, its own stream."""
    problems, planned = [variants(index) for index in range(3)], dice.chance(0.5)
    start = Barrier(len(problems))

    def work(index: int) -> None:
        start.wait()
        # The first thread keeps the default stream, so that baracuda is the first to call the driver there.
        stream, problem = _side_stream(device) if index else None, problems[index]
        with stream or contextlib.nullcontext(), _solver(device, problem, planned) as solve:
            for turn, results in enumerate([solve(_place(device, problem)) for _ in range(2)]):
                problem.judge(results, f"thread {index}, call {turn}")

    with ThreadPoolExecutor(len(problems)) as pool:
        list(pool.map(work, range(len(problems))))


WAYS = [repeated, graph, released, threads]
