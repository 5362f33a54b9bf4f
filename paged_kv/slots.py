"""Slot lists: where tokens lie in a pool, as `page * page_size + offset`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from baracuda.layouts import Int32s, Snapshot

from .sequence import SequenceState


@dataclass
class Reservation:
    """What a cache remembers about one `reserve` while its layers are being written."""

    states: list[SequenceState]
    starts: list[int]  # -1 where a sequence did not grow
    layers_written: set[int] = field(default_factory=set)
    uploaded: Any = None


class Slots(np.ndarray):
    """A read-only int32 array of slots that knows when its cache has changed what it names.

    Slices and copies go stale with it; the results of arithmetic are plain arrays.
    """

    snapshot: Snapshot | None = None
    reservation: Reservation | None = None

    @classmethod
    def of(cls, values: Int32s, snapshot: Snapshot, reservation: Reservation | None = None) -> Slots:
        values.flags.writeable = False
        slots = values.view(cls)
        slots.snapshot, slots.reservation = snapshot, reservation
        return slots

    def check_fresh(self, op: str) -> None:
        if self.snapshot is not None:
            self.snapshot.check(op, "slots")

    def __array_finalize__(self, source: Any) -> None:
        self.snapshot = getattr(source, "snapshot", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)  # another process has no cache to ask


def span_positions(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`start, start + 1, ...` for each span, packed."""
    shifts: np.ndarray = (starts + counts - counts.cumsum(dtype=np.int64)).repeat(counts)
    shifts += np.arange(len(shifts))
    return shifts


def slots_at(pages: Any, positions: np.ndarray, page_size: int) -> Int32s:
    """The slots of `positions` in a buffer of int32 page ids."""
    index, offset = np.divmod(positions, page_size)
    slots: Int32s = (np.frombuffer(pages, np.int32)[index] * page_size + offset).astype(np.int32)
    return slots
