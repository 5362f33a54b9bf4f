"""Keeping dropped memory out of CuPy's pool while another stream may still use it.

The pool hands freed memory only to the stream that allocated it, its home, so work queued there is safe. For the other
streams we note how far our work on each reaches, whatever memory it uses. Memory that is dropped while one of them is
busy waits until they have all passed those marks.
"""

import threading
from collections import deque
from typing import Any

import cupy
from cuda.bindings import driver

from .calls import check
from .capture import outside_capture

# This handle names a different stream in each thread.
_PER_THREAD_STREAM = 2


def _identify(stream: int) -> int:
    return -threading.get_ident() if stream == _PER_THREAD_STREAM else stream


class _Mark:
    """An event behind our last work on a stream. Once memory waits for it, it stays where it is."""

    __slots__ = ("awaited", "event")

    def __init__(self) -> None:
        self.event = cupy.cuda.Event(disable_timing=True)
        self.awaited = False

    def is_passed(self) -> bool:
        return bool(driver.cuEventQuery(self.event.ptr)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)


class Quarantine:
    """One GPU's busy streams, and the memory that waits for them. Its methods need that GPU's context current."""

    def __init__(self) -> None:
        # None is a mark that has yet to be recorded.
        self.busy: dict[int, _Mark | None] = {}
        self.dropped: deque[tuple[Any, int]] = deque()
        self.waiting: list[tuple[list[_Mark], list[Any]]] = []
        self._lock = threading.Lock()

    def note_work(self, stream: int) -> None:
        """To be called after work is queued on a stream that is not capturing."""
        if not stream and self.busy.get(0, False) is None:
            return
        with self._lock:
            if not stream:
                # Any other stream may have been destroyed by the time its mark is needed, so it gets one at once.
                self.busy[0] = None
                return
            key = _identify(stream)
            mark = self.busy.get(key)
            if mark is None or mark.awaited:
                mark = self.busy[key] = _Mark()
            check(driver.cuEventRecord(mark.event.ptr, stream))

    def release(self, wait: bool = False) -> None:
        """Let go of the memory that is no longer in use, or `wait` until that is all of it."""
        with self._lock, outside_capture():
            by_home: dict[int, list[Any]] = {}
            # Memory that is dropped from here on may have work behind it that these marks miss.
            count = len(self.dropped)
            if 0 in self.busy and self.busy[0] is None:
                # The default stream cannot be touched while a stream that synchronises with it is capturing.
                if driver.cuStreamIsCapturing(0)[0]:
                    return
                mark = self.busy[0] = _Mark()
                check(driver.cuEventRecord(mark.event.ptr, 0))
            for key, last in list(self.busy.items()):
                if last is not None and last.is_passed():
                    del self.busy[key]
            for _ in range(count):
                memory, home = self.dropped.popleft()
                by_home.setdefault(home, []).append(memory)
            for home, group in by_home.items():
                marks = [last for key, last in self.busy.items() if key != home and last is not None]
                for mark in marks:
                    mark.awaited = True
                self.waiting.append((marks, group))
            for marks, _ in self.waiting if wait else ():
                for mark in marks:
                    check(driver.cuEventSynchronize(mark.event.ptr))
            # The oldest come first, so a stream that is far behind costs one query.
            while self.waiting and all(mark.is_passed() for mark in self.waiting[0][0]):
                del self.waiting[0]


class Memory:
    """The owner of an array."""

    __slots__ = ("_home", "_pointer", "_quarantine")

    def __init__(self, pointer: Any, stream: int, quarantine: Quarantine) -> None:
        self._pointer, self._quarantine = pointer, quarantine
        self._home = stream and _identify(stream)

    def __del__(self) -> None:
        # The collector can run anywhere, so this takes no lock and does not call the driver.
        if self._quarantine.busy.keys() - {self._home}:
            self._quarantine.dropped.append((self._pointer, self._home))
