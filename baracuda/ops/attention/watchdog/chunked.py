"""Attention in chunks short enough for a desktop GPU's watchdog, with progress and Ctrl-C between them."""

import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ....errors import Unsupported
from ...call import Call
from .. import host, launch
from ..api import DENSE, describe, result_arrays
from ..batch import Batch, DeviceBatch
from ..kernels import choose_kernels
from ..operands import Operands, gather_operands
from ..schedule.cascade import shared_prefixes
from ..schedule.tile_scheduler import TileScheduler
from ..spec import Options, Spec, positive_number
from ..work_memory import WorkMemory
from .cutting import DEFAULT_MAX_MS, Problem, timed_passes
from .time_model import host_chunks

Progress = Callable[[int, int], Any]


def chunked_attention(
    q: Any,
    k: Any,
    v: Any,
    max_ms: float = DEFAULT_MAX_MS,
    on_progress: Progress | None = None,
    *,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """`attention`, in chunks that each end within `max_ms`. `on_progress(done, total)` is called after each.

    Ctrl-C, or an exception from `on_progress`, stops it between two chunks and leaves `out` partly written.
    """
    call = Call("chunked_attention", device, stream, q, k, v)
    if on_progress is not None and not callable(on_progress):
        raise call.error(f"expected on_progress to be a function of (done, total), got {on_progress!r}")
    if call.device.is_capturing(call.stream):
        raise Unsupported(f"{call.op}: it waits for each chunk, so a graph cannot capture it; use attention")
    forced, report = options.pop("kernel", None), on_progress or (lambda done, total: None)
    spec, chosen, batch = describe(call, (q, k, v), DENSE, None, options)
    max_ms = positive_number(call.op, "max_ms", max_ms)
    shared_prefixes(call.op, call.device, spec, chosen, batch)  # which refuses cascade
    if isinstance(batch, DeviceBatch):
        raise call.error("expected causal on the host, since the time of the work depends on it")
    if call.on_cpu and forced is not None:
        raise Unsupported(f"{call.op}: expected no kernel= on cpu, got {forced!r}")
    inputs = (q, k, v, chosen.q_scale, chosen.k_scale, chosen.v_scale, chosen.sinks, chosen.alibi_slopes)
    operands = gather_operands(call, spec, chosen, batch, None, inputs, result_arrays(call.op, out, chosen))
    if call.on_cpu:
        call.launches.append(lambda: _attend_on_host(call.op, spec, chosen, batch, operands, max_ms, report))
        operands.drop_spare_lanes(call)
        return call.finish(*operands.results)

    spec, scheduler = operands.specialise(spec), TileScheduler(call.op, call.device)
    kernels = choose_kernels(call.op, spec, call.limits, forced and str(forced))
    problem = Problem(scheduler, spec, chosen, kernels, batch, max_ms)
    schedule, extent, passes = timed_passes(problem, *scheduler.schedule(spec, chosen, kernels.families, batch))
    work = WorkMemory(call.op, call.device, None, call.stream)
    work.store(spec, schedule, extent, call.stream)
    values = launch.shared_values(spec, chosen, operands, work.words, work.partials)
    places = launch.record_passes(call, spec, kernels, passes, values)
    operands.drop_spare_lanes(call)

    def submit_in_chunks(launches: list[Any], stream: int | None, keep: object) -> None:
        # Copies of the inputs join the first chunk, and those of the results the last.
        bounds = [0, *places[1:], len(launches)]
        for done, (first, end) in enumerate(itertools.pairwise(bounds), 1):
            with _interrupts_deferred():
                call.device.submit(launches[first:end], stream, keep)
                call.device.synchronize()
            report(done, len(bounds) - 1)

    call.submit = submit_in_chunks
    return call.finish(*operands.results)


def _attend_on_host(
    op: str, spec: Spec, options: Options, batch: Batch, operands: Operands, max_ms: float, report: Progress
) -> None:
    chunks, tile = host_chunks(op, spec, options, batch, max_ms)
    chunks_done = {first: done for done, (first, _, _) in enumerate(chunks) if done}
    tiles = itertools.count()

    def before_tile() -> None:
        if done := chunks_done.get(next(tiles)):
            report(done, len(chunks))

    host.attend(spec, options, batch, operands, tile, before_tile)
    report(max(len(chunks), 1), max(len(chunks), 1))


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A KeyboardInterrupt inside one of the driver's callbacks would be lost, and leave its wait hanging."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        handler(*received[0])
