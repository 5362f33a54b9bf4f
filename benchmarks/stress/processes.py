"""Trials dealt among processes, any of which may die or hang."""

import itertools
import multiprocessing
import os
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import baracuda as bc

from .trials import Outcome, run_trial

# A trial that is still running this long after the end is taken to hang.
_GRACE_SECONDS = 45


def _work(parent: Connection, device: str, seed: int, first: int, step: int, elements: int, end: float) -> None:
    """Sends each trial's number as it starts, and then its outcome."""
    for number in itertools.count(first, step):
        parent.send(number)
        outcome = run_trial(bc.device(device), seed, number, elements)
        parent.send(outcome)
        if time.time() > end:
            return
        if outcome.failure:
            # Raises if the fault has broken the device, on which every later trial would fail too.
            bc.device(device).synchronize()


def run_trials(device: str, seed: int, jobs: int, elements: int, seconds: float) -> Iterator[Outcome]:
    # The processes already fill the cores, and a forked child cannot use its parent's GPU context.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    context, end = multiprocessing.get_context("spawn"), time.time() + seconds
    workers: dict[Any, Any] = {}
    for first in range(jobs):
        ours, theirs = context.Pipe(duplex=False)
        workers[ours] = context.Process(
            target=_work, args=(theirs, device, seed, first, jobs, elements, end), daemon=True
        )
        workers[ours].start()
        theirs.close()
    running = dict(zip(workers, range(jobs), strict=True))
    while workers:
        ready: list[Any] = wait(workers, max(end + _GRACE_SECONDS - time.time(), 0))
        for pipe in ready or list(workers):
            try:
                message = pipe.recv() if ready else None
            except EOFError:
                message = None
            if isinstance(message, int):
                running[pipe] = message
            elif message:
                del running[pipe]
                yield message
            else:
                workers.pop(pipe).kill()
                if pipe in running:
                    yield Outcome(running[pipe], "?", "?", "its process died" if ready else "it did not end")
