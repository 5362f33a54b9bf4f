"""A plan's device memory: the work list and the partial results, and their order across streams."""

from collections.abc import Callable
from typing import Any

from ... import backends, dtypes
from ...backends import HOST, Array, Device, HostValue
from ...errors import InvalidInput
from ..call import Call, has_layout
from .schedule.on_device import DeviceSchedule
from .schedule.tile_scheduler import Schedule
from .spec import Spec
from .work_list import Extent, partial_bytes


class WorkMemory:
    words: Array
    partials: Array

    def __init__(self, op: str, device: Device, workspace: Any, stream: int | None) -> None:
        self._op, self._device, self.stream = op, device, stream
        self._workspace = None if workspace is None else self._checked(workspace)
        self._wait_for_update: Callable[[int | None], None] | None = None
        self._wait_for_run: Callable[[int | None], None] | None = None
        self.workspace_bytes = 0
        # The schedule, which names the caller's device tables, and its staged words. A graph holds this list, so it
        # holds whichever tables the last update named.
        self._current: list[Any] = []

    @property
    def held(self) -> tuple[Any, ...]:
        """What a graph that captures a run must keep alive."""
        return self.words, self.partials, self._current

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.partials.nbytes if self._current else 0

    def emptied(self) -> "WorkMemory":
        empty = WorkMemory(self._op, self._device, None, None)
        empty.workspace_bytes = self.workspace_bytes
        return empty

    def store(self, spec: Spec, schedule: Schedule, extent: Extent, stream: int | None, fill: bool = True) -> bool:
        """Replace the work list, after the runs that are queued. Returns whether an array has moved.

        Without `fill`, what kernels write of the list is left to `record_refresh`.
        """
        device, first, needed = self._device, not self._current, extent.partials * partial_bytes(spec)
        if self._workspace is not None and self._workspace.nbytes < needed:
            given = self._workspace.nbytes
            raise InvalidInput(f"{self._op}: expected a workspace of at least {needed} bytes, got {given}")
        partials = self._workspace if first else self.partials
        if partials is None or partials.nbytes < needed:
            partials = device.empty(needed // 4, dtypes.F32, stream=stream)
        fresh = first or self.words.size < schedule.writer.size
        words = device.empty(extent.words, dtypes.I32, stream=stream) if fresh else self.words
        from_host = schedule.writer.words()
        schedule.lists.point(from_host, words)
        staged = device.upload(from_host, stream) if isinstance(schedule, DeviceSchedule) else None
        call = None
        # A graph that was captured with other arrays does not copy these lists, so the update does.
        if fill and (staged is not None or schedule.lists.copied):
            call = Call(self._op, device, stream)
            call.keep.append(schedule)
            _record_refresh(call, schedule, staged, words)

        if self._wait_for_run is not None:
            self._wait_for_run(stream)
        if self._wait_for_update is not None and stream != self.stream:
            self._wait_for_update(stream)
        if staged is None:
            (device.fill_new if fresh else device.write)(words.strided(from_host.shape), from_host, stream)
        if call is not None:
            call.finish()
        self._wait_for_update, self._wait_for_run, self.stream = device.fence(stream), None, stream
        moved = fresh or partials is not self.partials
        self.words, self.partials, self._current[:], self.workspace_bytes = words, partials, [schedule, staged], needed
        return moved

    def record_refresh(self, call: Call, whole: bool) -> None:
        """Have a run see the current values of the caller's tables; with `whole`, of all its lengths."""
        schedule, staged = self._current
        _record_refresh(call, schedule, staged if whole else None, self.words)

    def before_run(self, stream: int | None) -> None:
        """A run on another stream than the update's is ordered after it, and by `after_run` before the next."""
        if stream != self.stream and self._wait_for_update is not None:
            self._wait_for_update(stream)

    def after_run(self, stream: int | None) -> None:
        if stream != self.stream and self._wait_for_update is not None:
            self._wait_for_run = self._device.fence(stream)

    def _checked(self, workspace: Any) -> Array:
        device, given = self._device, backends.view(workspace, f"{self._op}: workspace")
        array = None if isinstance(given, HostValue) and device is not HOST else device.borrow(given, self._op)
        if array is None or not (has_layout(array, "packed") or device is HOST):
            raise InvalidInput(
                f"{self._op}: expected a contiguous workspace on {device.name}, aligned to 16 bytes, got {given!r}"
            )
        return Array(device, array.owner, array.address, (array.nbytes // 4,), dtypes.F32)


def _record_refresh(call: Call, schedule: Schedule, staged: Array | None, words: Array) -> None:
    if staged is not None and isinstance(schedule, DeviceSchedule):
        schedule.record(call, staged, words)
    else:
        for copied in schedule.lists.copied:
            copied.record(call, words)
