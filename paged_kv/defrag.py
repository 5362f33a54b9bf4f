"""Which pages to move so that the used ones fill the bottom of the pool."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from baracuda.layouts import Int32s

from .allocator import PageAllocator
from .journal import Journal


class PageMover(Protocol):
    """Moves the data of every layer of a pool, in the order of the calls.

    A move in place is returned as a function, which may be called again and then carries on where it stopped.
    """

    def copy_pages(self, sources: Int32s, targets: Int32s) -> None: ...

    def page_swap(self, these: Int32s, those: Int32s) -> Callable[[], None]: ...

    def token_move(self, sources: Int32s, targets: Int32s) -> Callable[[], None]: ...


@dataclass(frozen=True)
class Defragmentation:
    """What one call of `defragment` did."""

    pages_moved: int
    duration_ms: float
    fragmentation_before: float
    fragmentation_after: float


@dataclass(frozen=True)
class Moves:
    """No page is named twice, so the moves can all run at once and need no second pool."""

    sources: Int32s
    targets: Int32s
    copies: int  # the targets after this many hold an idle prefix page, which trades places with its source


def compact(allocator: PageAllocator, mover: PageMover, journal: Journal, budget: int | None) -> tuple[int, Int32s]:
    """Moves a pool's used pages into the holes below. Returns how many and, if any, the new id of every page."""
    moves = plan_moves(allocator.used_mask(), allocator.prefixes.idle, budget)
    sources, targets, copies = moves.sources, moves.targets, moves.copies
    if not len(sources):
        return 0, sources
    if copies:  # first, so that the host renumbers while the device copies
        mover.copy_pages(sources[:copies], targets[:copies])
    if copies < len(sources):
        journal.defer(mover.page_swap(sources[copies:], targets[copies:]))
    journal.save(allocator, "prefixes")
    allocator.exchange(sources, targets)
    new_id = np.arange(allocator.num_pages, dtype=np.int32)
    new_id[sources] = targets
    return len(sources), new_id


def plan_moves(used: np.ndarray, idle: Collection[int], budget: int | None) -> Moves:
    """Each used page above the final boundary has to move and no other does, so these are the fewest moves.

    Under a budget the highest pages go first, which lowers the fragmentation most.
    """
    boundary = np.count_nonzero(used)
    sources = (used[boundary:].nonzero()[0] + boundary)[::-1][:budget]
    (holes,) = (~used[:boundary]).nonzero()
    blanks = len(holes)
    if idle:
        occupied = np.isin(holes, np.fromiter(idle, np.int64, len(idle)))
        holes = np.concatenate([holes[~occupied], holes[occupied]])
        blanks -= int(np.count_nonzero(occupied))
    # Rising sources into rising targets keep a sequence's pages in their order.
    return Moves(sources[::-1].astype(np.int32), holes[: len(sources)].astype(np.int32), min(blanks, len(sources)))
