"""Reference counts of a pool's pages, and the choice of which free pages to hand out."""

from __future__ import annotations

import bisect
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

    def extend(self, page_lists: list[array[int]], counts: list[int], policy: str) -> None:
        """Appends free pages to each list. The fitting policies first try to continue the last page's run."""
        if policy == "greedy" or not counts:
            for pages, count in zip(page_lists, counts, strict=True):
                self._reclaim(count)
                self._take_lowest(pages, count)
            return
        self._reclaim(sum(counts))
        self._search_from = self._blank.index(1, self._search_from)
        fit = _FirstFit(self._blank, self._search_from) if policy == "first_fit" else _BestFit(self._blank)
        for pages, count in zip(page_lists, counts, strict=True):
            continues = pages and self._blank.startswith(b"\1" * count, pages[-1] + 1)
            start = pages[-1] + 1 if continues else fit.find(count)
            if start < 0:
                self._take_lowest(pages, count)
            else:
                self._take(pages, count, start)
            fit.taken(pages[-count:])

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

    def withdraw(self, keys: Iterable[bytes]) -> None:
        for page in map(self.prefixes.find, keys):
            if page is not None:
                self.prefixes.forget(page)
                if not self.refs[page]:
                    self._mark_blank(page)

    def drop_prefixes(self) -> None:
        for page in self.prefixes.idle:
            self._mark_blank(page)
        self.prefixes = PrefixIndex()

    def exchange(self, these: Int32s, those: Int32s) -> None:
        """Each of `these` pages trades its state with its partner in `those`."""
        for state in np.frombuffer(self.refs, np.int32), np.frombuffer(self._blank, np.uint8):
            state[these], state[those] = state[those], state[these]
        self.prefixes = self.prefixes.exchanged(these, those)
        self._search_from = 0

    def rebuild(self, references: Int32s) -> None:
        """Starts afresh from every reference to a page, and from the keys in the prefix index."""
        refs = np.bincount(references, minlength=self.num_pages).astype(np.int32)
        self.refs, self.used = array("i", refs.tobytes()), int(np.count_nonzero(refs))
        self.prefixes.rebuild(self.refs)
        blank = refs == 0
        blank[list(self.prefixes.idle)] = False
        self._blank, self._search_from = bytearray(blank.tobytes()), 0

    def _reclaim(self, count: int) -> None:
        """Leaves at least `count` pages blank."""
        while self.num_pages - self.used - len(self.prefixes.idle) < count:
            self._mark_blank(self.prefixes.reclaim())

    def _take_lowest(self, pages: array[int], count: int) -> None:
        self._take(pages, count, self._search_from)
        self._search_from = pages[-1] + 1

    def _take(self, pages: array[int], count: int, start: int) -> None:
        page = start - 1
        for _ in range(count):
            page = self._blank.index(1, page + 1)
            self._blank[page] = 0
            self.refs[page] = 1
            pages.append(page)
        self.used += count

    def _mark_blank(self, page: int) -> None:
        self._blank[page] = 1
        if page < self._search_from:
            self._search_from = page


class _FirstFit:
    """Within one batch runs only shrink, so each search for a length goes on from the last."""

    def __init__(self, blank: bytearray, lowest: int) -> None:
        self._blank, self._lowest = blank, lowest
        self._found: dict[int, int] = {}

    def find(self, count: int) -> int:
        """The first page of `count` adjacent blank ones, or -1."""
        if (start := self._found.get(count, self._lowest)) >= 0:
            start = self._found[count] = self._blank.find(b"\1" * count, start)
        return start

    def taken(self, pages: Iterable[int]) -> None:
        """`find` reads the pool itself."""


class _BestFit:
    """The runs of blank pages by length, listed at most once for a batch."""

    def __init__(self, blank: bytearray) -> None:
        self._blank = blank
        self._length_at: dict[int, int] = {}
        self._runs: list[tuple[int, int]] = []  # (length, start), sorted

    def find(self, count: int) -> int:
        if not self._runs:
            (edges,) = np.diff(np.frombuffer(b"\0" + self._blank + b"\0", np.int8)).nonzero()
            starts, lengths = edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist()
            self._length_at = dict(zip(starts, lengths, strict=True))
            self._runs = sorted(zip(lengths, starts, strict=True))
        index = bisect.bisect_left(self._runs, (count, 0))
        return self._runs[index][1] if index < len(self._runs) else -1

    def taken(self, pages: Iterable[int]) -> None:
        """Pages are only ever taken from the start of a run."""
        for page in pages if self._runs else ():
            length = self._length_at.pop(page)
            del self._runs[bisect.bisect_left(self._runs, (length, page))]
            if length > 1:
                self._length_at[page + 1] = length - 1
                bisect.insort(self._runs, (length - 1, page + 1))
