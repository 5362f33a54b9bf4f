"""Attention in chunks short enough for a desktop GPU's watchdog, with progress and Ctrl-C between them."""

import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import Unsupported
from ..call import Call
from . import host
from .api import dense_lengths, view_arrays
from .one_shot import OneShot, describe
from .operands import Operands
from .planner import DEFAULT_MAX_MS, Planner
from .spec import positive_number
from .time_model import host_passes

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
    views = view_arrays(call, (q, k, v), (3, 4), None)
    kv_lens, q_lens = dense_lengths(views[0], views[1], options)
    forced = options.pop("kernel", None)
    chosen, spec = describe(call, views, kv_lens, options)
    planner = Planner(call.op, call.device, chosen, forced, max_ms=positive_number(call.op, "max_ms", max_ms))
    runner = _Chunked(planner, spec, call.stream)
    runner.on_progress = on_progress or runner.on_progress
    return runner.attend(call, (q, k, v), kv_lens, q_lens, chosen, out, views[0].ndim == 4)


class _Chunked(OneShot):
    on_progress: Progress = staticmethod(lambda done, total: None)

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        if self._work is None:
            super()._submit(launches, stream, keep)
            return
        # Copies of the inputs join the first chunk, and those of the results the last.
        bounds = [0, *self._places[1:], len(launches)]
        for done, (first, end) in enumerate(itertools.pairwise(bounds), 1):
            with _interrupts_deferred():
                super()._submit(launches[first:end], stream, keep)
                self.device.synchronize()
            self.on_progress(done, len(bounds) - 1)

    def _attend_on_host(self, operands: Operands) -> None:
        passes, tile = host_passes(self._planner, self._spec, self._batch)
        chunks_done = {one.first: done for done, one in enumerate(passes) if done}
        steps = itertools.count()

        def before_step() -> None:
            if done := chunks_done.get(next(steps)):
                self.on_progress(done, len(passes))

        host.attend(self._spec, self._options, self._batch, operands, tile, before_step)
        self.on_progress(max(len(passes), 1), max(len(passes), 1))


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
