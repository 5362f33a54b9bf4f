"""Keeping Python objects alive for as long as a captured CUDA graph may replay."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cuda.bindings import driver

from .calls import check

# The driver calls a graph's destructor on a thread of its own, where waiting for the GIL could deadlock.
# So the destructor is the C function that releases a lock, and we look at the locks later.
_api = ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", _api))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", _api))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", _api))
_RELEASE_LOCK = ctypes.cast(_api.PyThread_release_lock, ctypes.c_void_p).value

_held: dict[int, tuple[int, list[object]]] = {}
_releasing = threading.Lock()


def is_capturing(stream: int) -> bool:
    return stream != 0 and bool(check(driver.cuStreamIsCapturing(stream)))


def hold_for_graph(stream: int, keep: object) -> None:
    """Tie `keep` to the graph that `stream` is capturing, and to every executable made from it."""
    info = driver.cuStreamGetCaptureInfo(stream)
    check(info)
    capture_id, graph = int(info[2]), info[3]
    if capture_id not in _held:
        release_dead_graphs()
        lock = _new_lock()
        _try_lock(lock, 0)
        no_sync = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        token = check(driver.cuUserObjectCreate(lock, driver.CUhostFn(_RELEASE_LOCK), 1, no_sync))
        move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        check(driver.cuGraphRetainUserObject(graph, token, 1, move))
        _held[capture_id] = (lock, [])
    _held[capture_id][1].append(keep)


def release_dead_graphs() -> None:
    with _releasing:
        for capture_id, (lock, _) in list(_held.items()):
            if _try_lock(lock, 0):
                del _held[capture_id]
                _free_lock(lock)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Let this thread allocate, load modules and wait on other streams while a capture is under way."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        check(driver.cuThreadExchangeStreamCaptureMode(previous))
