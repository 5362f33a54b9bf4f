"""A plan's device memory: the work list and the partial results, and their order across streams."""

from collections.abc import Callable
from typing import Any

from ... import backends, dtypes
from ...backends import HOST, Array, Device, HostValue
from ...errors import InvalidInput
from ..call import has_layout
from .index_lists import IndexLists
from .planner import Work


class WorkMemory:
    work: Array
    partials: Array

    def __init__(self, op: str, device: Device, workspace: Any, stream: int | None) -> None:
        self._op, self._device, self._stream = op, device, stream
        self._workspace = None if workspace is None else self._checked(workspace)
        self._wait_for_update: Callable[[int | None], None] | None = None
        self._wait_for_run: Callable[[int | None], None] | None = None
        # The caller's device tables. A graph holds this list, so it holds whichever the last update named.
        self.borrowed: list[IndexLists] = []

    def store(self, planned: Work, partial_bytes: int, stream: int | None) -> bool:
        """Replace the work list, after the runs that are queued. Returns whether an array has moved."""
        device, words, first = self._device, planned.writer.words(), not self.borrowed
        if self._workspace is not None and self._workspace.nbytes < partial_bytes:
            given = self._workspace.nbytes
            raise InvalidInput(f"{self._op}: expected a workspace of at least {partial_bytes} bytes, got {given}")
        partials = self._workspace if first else self.partials
        if partials is None or partials.nbytes < partial_bytes:
            partials = device.empty(partial_bytes // 4, dtypes.F32, stream=stream)
        fresh = first or self.work.size < words.size
        work = device.empty(planned.room.words, dtypes.I32, stream=stream) if fresh else self.work
        planned.lists.point(words, work)
        if self._wait_for_run is not None:
            self._wait_for_run(stream)
        if self._wait_for_update is not None and stream != self._stream:
            self._wait_for_update(stream)
        (device.fill_new if fresh else device.write)(work.strided(words.shape), words, stream)
        self._wait_for_update, self._wait_for_run, self._stream = device.fence(stream), None, stream
        moved = fresh or partials is not self.partials
        self.work, self.partials, self.borrowed[:] = work, partials, [planned.lists]
        return moved

    def submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        if stream == self._stream or self._wait_for_update is None:
            self._device.submit(launches, stream, keep)
            return
        # A run on another stream than the update's is ordered after it, and before the next.
        self._wait_for_update(stream)
        self._device.submit(launches, stream, keep)
        self._wait_for_run = self._device.fence(stream)

    def _checked(self, workspace: Any) -> Array:
        device, array = self._device, backends.view(workspace, f"{self._op}: workspace")
        misplaced = array.device is not device or (isinstance(array, HostValue) and device is not HOST)
        if misplaced or not (has_layout(array, "packed") or device is HOST):
            raise InvalidInput(
                f"{self._op}: expected a contiguous workspace on {device.name}, aligned to 16 bytes, got {array!r}"
            )
        return Array(device, array.owner, array.address, (array.nbytes // 4,), dtypes.F32)
