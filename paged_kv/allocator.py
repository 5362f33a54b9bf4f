"""Reference counts of a pool's pages, and the choice of which free pages to hand out."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np

from baracuda.errors import InvalidInput
from baracuda.layouts import Int32s

from .prefix import PrefixIndex

POLICIES = ("greedy", "first_fit", "best_fit")


def checked_policy(op: str, policy: str) -> str:
    name = str(policy).replace("-", "_")
    if name not in POLICIES:
        raise InvalidInput(f"{op}: expected a policy out of {POLICIES}, got {policy!r}")
    return name


class PageAllocator:
    """A page is used (it has references), idle (only the prefix index knows it) or blank.

    Idle pages count as free: they are reclaimed, least recently used first, once the blank ones run out.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.used = 0
        self.prefixes = PrefixIndex()
        self.refs = array("i", bytes(4 * num_pages))
        self._blank = bytearray(b"\1" * num_pages)  # bytes, so that a search for a run is one `find`
        self._search_from = 0  # no page below this one is blank

    @property
    def free(self) -> int:
        return self.num_pages - self.used

    def used_mask(self) -> np.ndarray:
        return np.frombuffer(self.refs, np.int32) > 0

    def fragmentation(self) -> float:
        if not self.used:
            return 0.0
        return 1 - self.used / (self.used_mask().tobytes().rfind(1) + 1)

    def extend(self, pages: array[int], count: int, policy: str) -> None:
        """Appends `count` of the free pages. The fitting policies first try to continue the last page's run."""
        while self.num_pages - self.used - len(self.prefixes.idle) < count:
            self._mark_blank(self.prefixes.reclaim())
        run = -1 if policy == "greedy" else self._find_run(count, policy, pages[-1] if pages else -1)
        page = (self._search_from if run < 0 else run) - 1
        for _ in range(count):
            page = self._blank.index(1, page + 1)
            self._blank[page] = 0
            self.refs[page] = 1
            pages.append(page)
        if run < 0:
            self._search_from = page + 1
        self.used += count

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self.refs[page]:
                self.prefixes.wake(page)
                self.used += 1
            self.refs[page] += 1

    def release(self, pages: array[int]) -> None:
        # Last page first: a prefix is of no use without its beginning, so its end should be reclaimed sooner.
        for page in reversed(pages):
            self.refs[page] -= 1
            if not self.refs[page]:
                self.used -= 1
                if not self.prefixes.retire(page):
                    self._mark_blank(page)

    def drop_prefixes(self) -> None:
        for page in self.prefixes.idle:
            self._mark_blank(page)
        self.prefixes = PrefixIndex()

    def exchange(self, these: Int32s, those: Int32s) -> None:
        """Each of `these` pages trades its state with its partner in `those`."""
        for state in np.frombuffer(self.refs, np.int32), np.frombuffer(self._blank, np.uint8):
            state[these], state[those] = state[those], state[these]
        self.prefixes.exchange(these, those)
        self._search_from = 0

    def _mark_blank(self, page: int) -> None:
        self._blank[page] = 1
        if page < self._search_from:
            self._search_from = page

    def _find_run(self, count: int, policy: str, after: int) -> int:
        """The first page of `count` adjacent blank ones, or -1."""
        blank, run = self._blank, b"\1" * count
        if after >= 0 and blank.startswith(run, after + 1):
            return after + 1
        self._search_from = blank.index(1, self._search_from)
        start = best = blank.find(run, self._search_from)
        best_size = self.num_pages + 1
        while policy == "best_fit" and start >= 0 and best_size > count:
            end = blank.find(0, start)
            end = self.num_pages if end < 0 else end
            if end - start < best_size:
                best, best_size = start, end - start
            start = blank.find(run, end)
        return best
