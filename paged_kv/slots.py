"""Slot lists: where tokens lie in a pool, as `page * page_size + offset`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.errors import InvalidInput
from baracuda.layouts import Int32s, PageTable, Snapshot

from .sequence import SequenceState


class WindowPages(NamedTuple):
    """A step's table and slots in the layers of one window. The table's lengths count from its own first pages."""

    table: PageTable
    slots: Slots


@dataclass(frozen=True, eq=False)
class StateRows:
    """The rows of the recurrent layers' pools that a step reads and writes. They are -1 for a sequence of no tokens."""

    sources: Int32s  # [seqs] the state before the step, which must stay as it is
    has_state: np.ndarray  # [seqs] False where a sequence starts from zeros
    targets: Int32s  # [seqs] for the state after the step
    token_rows: Int32s  # [tokens] for the state after each token; -1 where none is kept
    snapshot: Snapshot = field(repr=False)


NO_WINDOWS: Mapping[int, WindowPages] = MappingProxyType({})


@dataclass
class Reservation:
    """What a cache remembers about one `reserve` while its layers are being written."""

    states: list[SequenceState]
    starts: list[int]  # -1 where a sequence did not grow
    layers_written: set[int] = field(default_factory=set)
    uploaded: dict[int | None, Any] = field(default_factory=dict)  # the slots on the device, by window


class Slots(np.ndarray):
    """A read-only int32 array of slots that knows when its cache has changed what it names.

    Slices and copies go stale with it; the results of arithmetic are plain arrays.
    """

    snapshot: Snapshot | None = None
    reservation: Reservation | None = None
    windows: Mapping[int, WindowPages] = NO_WINDOWS
    states: StateRows | None = None
    _window: int | None = None  # whose pool they name; None for the main one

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
        self.snapshot, self._window = getattr(source, "snapshot", None), getattr(source, "_window", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)  # another process has no cache to ask


def window_slots(values: Int32s, snapshot: Snapshot, window: int) -> Slots:
    slots = Slots.of(values, snapshot)
    slots._window = window
    return slots


def slots_in_pool(op: str, slots: Slots, window: int | None) -> Slots:
    """The same tokens' slots in the pool of the layers with this window, or in the main one."""
    if window == slots._window:
        return slots
    if window is None or window not in slots.windows:
        own = "a part of them" if window is None else f"slots.windows[{window}].slots"
        raise InvalidInput(f"{op}: expected the slots of reserve whole, or {own}, got those of another pool")
    return slots.windows[window].slots


def span_positions(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`start, start + 1, ...` for each span, packed."""
    shifts: np.ndarray = (starts + counts - counts.cumsum(dtype=np.int64)).repeat(counts)
    shifts += np.arange(len(shifts))
    return shifts


def share_out(wanted: np.ndarray, budget: int) -> np.ndarray:
    """What each gets of a budget, when the first are served first."""
    granted: np.ndarray = np.minimum(wanted.cumsum(), max(budget, 0))
    granted[1:] -= granted[:-1].copy()
    return granted


def tokens_that_fit(lengths: np.ndarray, wanted: np.ndarray, pages: int, page_size: int) -> np.ndarray:
    """How many of the wanted tokens each sequence can add, with that many more pages among them."""
    held = ceil_div(lengths, page_size)
    held = held + share_out(ceil_div(lengths + wanted, page_size) - held, pages)
    fitting: np.ndarray = np.minimum(wanted, held * page_size - lengths)
    return fitting


def slots_at(pages: Any, positions: np.ndarray, page_size: int) -> Int32s:
    """The slots of `positions` in a buffer of int32 page ids."""
    index, offset = np.divmod(positions, page_size)
    slots: Int32s = (np.frombuffer(pages, np.int32)[index] * page_size + offset).astype(np.int32)
    return slots
