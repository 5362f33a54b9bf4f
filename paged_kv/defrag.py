"""Which pages to move so that the used ones fill the bottom of the pool."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from baracuda.layouts import Int32s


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
