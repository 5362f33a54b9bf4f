"""The paged KV cache's own work: moving pages, and scheduling a step."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import baracuda as bc

from ..data import Random, default_dtype
from ..timing import copy_us
from ..workload import Case, Limit, Ratio, Workload, WrongResult

_PAGE_SIZE = 16


def defragment_case(device_name: str, pages: int, layers: int = 32, kv_heads: int = 8, head_dim: int = 128) -> Case:
    """A sequence fills the upper half of the pool, so that every page of it moves. Wall time, planning included."""
    device = bc.device(device_name)
    dtype, tokens = default_dtype(device), pages * _PAGE_SIZE
    cache = bc.PagedKVCache(
        num_layers=layers, num_kv_heads=kv_heads, head_dim=head_dim, num_pages=2 * pages, dtype=dtype, device=device
    )
    q = Random(device, (1, kv_heads, head_dim), dtype).array
    values = Random(device, (tokens + 8, kv_heads, head_dim), dtype, 1).array

    def once(turn: int) -> float:
        filler, seq = cache.allocate(), cache.allocate()
        cache.reserve([filler], [tokens])
        slots = cache.reserve([seq], [tokens])
        for layer in range(layers):  # Other values each turn, so that the last turn's pages cannot pass for these.
            cache.write(layer, slots, values[turn : turn + tokens], values[turn + 1 : turn + 1 + tokens])
        cache.free(filler)
        before = cache.attention(q, [seq], layer=layers - 1).numpy()
        start = time.perf_counter()
        moved = cache.defragment().pages_moved
        device.synchronize()
        us = (time.perf_counter() - start) * 1e6
        if moved != pages or before.tobytes() != cache.attention(q, [seq], layer=layers - 1).numpy().tobytes():
            raise WrongResult(f"expected {pages} pages to move and attention to keep its bits; {moved} moved")
        cache.free(seq)
        return us

    nbytes = 2 * 2 * layers * tokens * kv_heads * head_dim * 2
    return Case(
        lambda: statistics.median([once(turn) for turn in range(6)][1:]),
        controls={"copy": partial(copy_us, nbytes)} if device.backend == "cuda" else {},
        nbytes=nbytes,
    )


def schedule_case(pool_factor: int, seqs: int = 256, prompt: int = 1024) -> Case:
    controls = {"small pool": partial(_schedule_us, 1, seqs, prompt)} if pool_factor > 1 else {}
    return Case(partial(_schedule_us, pool_factor, seqs, prompt), controls=controls)


def _schedule_us(pool_factor: int, seqs: int, prompt: int, steps: int = 64) -> float:
    """`schedule` for a step of decodes, with its slots and page table. Sequences cross pages at different steps."""
    num_pages = pool_factor * 2 * seqs * (prompt + _PAGE_SIZE + steps) // _PAGE_SIZE
    scheduler = _scheduler(num_pages, 2 * seqs * prompt, seqs)
    rng, times = np.random.default_rng(0), []
    lengths = prompt + np.arange(seqs) % _PAGE_SIZE
    for request, length in enumerate(lengths):
        scheduler.add(request, rng.integers(100_000, size=length))
    for count in range(steps):
        start = time.perf_counter()
        step = scheduler.schedule()
        times.append(time.perf_counter() - start)
        if not np.array_equal(step.table.lengths, lengths + count):
            raise WrongResult(f"step {count} does not advance all {seqs} sequences")
        scheduler.commit(step, rng.integers(100_000, size=seqs))
    return statistics.median(times[1:]) * 1e6


def _scheduler(num_pages: int, max_step_tokens: int, max_running: int) -> bc.ContinuousBatchScheduler:
    cache = bc.PagedKVCache(num_layers=1, num_kv_heads=1, head_dim=8, num_pages=num_pages, device="cpu")
    return bc.ContinuousBatchScheduler(cache, max_step_tokens=max_step_tokens, max_running=max_running)


def _with_requests(count: int) -> bc.ContinuousBatchScheduler:
    """`count` waiting requests of one full page each, and a pool of as many pages."""
    scheduler = _scheduler(count, count * _PAGE_SIZE, count)
    for request in range(count):
        scheduler.add(request, [request] * _PAGE_SIZE)
    return scheduler


def cancel_us(waiting: int, cancels: int = 1000) -> float:
    """Cancelling one waiting request, as the mean over the whole queue."""
    scheduler, victims = _with_requests(waiting), range(0, waiting, waiting // cancels)
    start = time.process_time()
    for request in victims:
        scheduler.cancel(request)
    us = (time.process_time() - start) * 1e6 / len(victims)
    if scheduler.counts().waiting != waiting - len(victims):
        raise WrongResult(f"expected {len(victims)} requests to leave the queue")
    return us


def preempt_us(running: int) -> float:
    """Every request needs a second page of a full pool, so half of them give up their first."""
    scheduler = _with_requests(running)
    scheduler.commit(scheduler.schedule(), [0] * running)
    return _one_step_us(scheduler, running // 2)


def admit_us(waiting: int) -> float:
    return _one_step_us(_with_requests(waiting), waiting)


def _one_step_us(scheduler: bc.ContinuousBatchScheduler, expected: int) -> float:
    start = time.process_time()
    step = scheduler.schedule()
    us = (time.process_time() - start) * 1e6
    if len(step) != expected:
        raise WrongResult(f"expected a step of {expected} requests, got {len(step)}")
    return us


def growth_case(measure: Callable[[int], float], size: int) -> Case:
    """CPU time at `size`, beside that at a tenth of it."""

    def median_us(size: int) -> float:
        return statistics.median(measure(size) for _ in range(5))

    return Case(partial(median_us, size), controls={"a tenth": partial(median_us, size // 10)})


# Ten times the size may take 15 times as long.
_GROWTH = Ratio(1 / 15, against="a tenth")

WORKLOADS = [
    Workload("defragment-1gib", partial(defragment_case, "cuda", 512), Ratio(0.7, against="copy"), "extra"),
    Workload("schedule-256", partial(schedule_case, 1), Limit(500), "extra"),
    # No slower, within the noise of a host timer.
    Workload("schedule-256-pool-x10", partial(schedule_case, 10), Ratio(0.9, against="small pool"), "extra"),
    Workload("cancel-of-100k", partial(growth_case, cancel_us, 100_000), _GROWTH, "extra"),
    Workload("preempt-half-of-2560", partial(growth_case, preempt_us, 2560), _GROWTH, "extra"),
    Workload("admit-2560", partial(growth_case, admit_us, 2560), _GROWTH, "extra"),
]
