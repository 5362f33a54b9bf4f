"""Runs workloads in a worker process, so that a row which kills its GPU context costs only that row."""

import gc
import multiprocessing
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from .processes import end_with_parent
from .results import Result
from .timing import release_cuda_memory
from .workload import OURS, Workload


def measure(workload: Workload, peers: Sequence[str] | None = None) -> Iterator[Result]:
    """Time baracuda, the controls and then the peers in this process. `peers` names some; the default is all."""
    try:
        case = workload.build()
        chosen = {impl: timer for impl, timer in case.peers.items() if peers is None or _among(impl, peers)}
        timers = {OURS: case.ours, **case.controls, **chosen}
        case.prepare(timers)
    except Exception as error:
        yield _failure(OURS, error)
        return
    for impl, timer in timers.items():
        try:
            us = timer()
        except Exception as error:
            yield _failure(impl, error)
            continue
        if impl in case.controls or not (case.flops or case.nbytes):
            yield Result(impl, us)
        elif case.flops:
            yield Result(impl, us, f"{case.flops / us / 1e6:.4g} TFLOP/s")
        else:
            yield Result(impl, us, f"{case.nbytes / us / 1e6:.3g} TB/s")


def run(
    workloads: Sequence[Workload], peers: Sequence[str] | None, timeout_s: float
) -> Iterator[tuple[Workload, list[Result]]]:
    """Yield each workload's results as soon as it ends, starting a new worker after one that died or hung."""
    context = multiprocessing.get_context("spawn")
    waiting = list(workloads)
    while waiting:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_serve, args=(sender, waiting, peers))
        worker.start()
        sender.close()
        results: list[Result] = []
        try:
            while waiting:
                results = []
                while (result := _receive(receiver, timeout_s)) is not None:
                    results.append(result)
                yield waiting.pop(0), results
        except (EOFError, TimeoutError) as error:
            worker.join(5 if isinstance(error, EOFError) else 0)
            reason = str(error) or f"the process ended with code {worker.exitcode}"
            yield waiting.pop(0), [*results, Result("worker" if results else OURS, error=reason)]
        finally:
            worker.kill()
            worker.join()


def _among(impl: str, peers: Sequence[str]) -> bool:
    """A peer's name stands for all its variants."""
    return any(f"{impl} ".startswith(f"{peer} ") for peer in peers)


def _receive(receiver: Connection, timeout_s: float) -> Result | None:
    if not receiver.poll(timeout_s):
        raise TimeoutError(f"no result within {timeout_s:g} s")
    result: Result | None = receiver.recv()
    return result


def _serve(sender: Connection, workloads: Sequence[Workload], peers: Sequence[str] | None) -> None:
    end_with_parent()
    for workload in workloads:
        for result in measure(workload, peers):
            sender.send(result)
        gc.collect()
        release_cuda_memory()  # Raises, and so ends this worker, if a fault has spoilt the context.
        sender.send(None)


def _failure(impl: str, error: Exception) -> Result:
    return Result(impl, error=f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
