"""Runs workloads in a worker process, so that a row which kills its GPU context costs only that row."""

import gc
import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

from .timing import release_cuda_memory
from .workload import OURS, Workload


@dataclass(frozen=True)
class Result:
    """One implementation's time on one workload, or why there is none."""

    impl: str
    us: float | None = None
    rate: str = ""
    error: str = ""


def measure(workload: Workload, peers: bool) -> Iterator[Result]:
    """Time baracuda, then the controls, then the peers, in this process."""
    try:
        case = workload.build()
    except Exception as error:
        yield _failure(OURS, error)
        return
    for impl, timer in {OURS: case.ours, **case.controls, **(case.peers if peers else {})}.items():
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


def run(workloads: Sequence[Workload], peers: bool) -> Iterator[tuple[Workload, list[Result]]]:
    """Yield each workload's results as soon as it ends, starting a new worker after one that died."""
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
                while (result := receiver.recv()) is not None:
                    results.append(result)
                yield waiting.pop(0), results
        except EOFError:
            worker.join()
            died = Result("worker" if results else OURS, error=f"the process ended with code {worker.exitcode}")
            yield waiting.pop(0), [*results, died]
        finally:
            worker.kill()
            worker.join()


def _serve(sender: Connection, workloads: Sequence[Workload], peers: bool) -> None:
    for workload in workloads:
        for result in measure(workload, peers):
            sender.send(result)
        gc.collect()
        release_cuda_memory()  # Raises, and so ends this worker, if a fault has spoilt the context.
        sender.send(None)


def _failure(impl: str, error: Exception) -> Result:
    return Result(impl, error=f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
