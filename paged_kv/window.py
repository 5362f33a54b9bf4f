"""The layers of one sliding window. A sequence holds a run of pages that ends at its last token."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.layouts import PageTable, Snapshot, snapshot_table

from .defrag import PageMover
from .group import Group, Growth, Holding
from .journal import Journal
from .prefix import TokenChain
from .slots import WindowPages, slots_at, span_positions, tokens_that_fit, window_slots


def pages_spanned(window: int, page_size: int) -> int:
    """The most pages that one token's window touches."""
    return ceil_div(window - 1, page_size) + 1


class WindowGroup(Group):
    """A holding's places are the indices of its pages among all of the sequence's."""

    unit = "window pages"

    def __init__(self, window: int, num_pages: int, page_size: int, mover: PageMover, journal: Journal) -> None:
        super().__init__(num_pages, page_size, mover, journal)
        self.window = window
        self._span = pages_spanned(window, page_size)

    def first_page(self, position: int) -> int:
        """The first page that the token at `position` sees."""
        return max(position - self.window + 1, 0) // self.page_size

    def dropped_pages(self, seq: int) -> int:
        return self._first(self.held[seq])

    def table(self, seqs: list[int], lengths: np.ndarray, snapshot: Snapshot) -> PageTable:
        """Lengths count from each sequence's first held page, which changes nothing for a causal window."""
        dropped = np.array([self.dropped_pages(seq) for seq in seqs], np.int64) * self.page_size
        return snapshot_table(self._joined(seqs), (lengths - dropped).astype(np.int32), self.page_size, snapshot)

    def reserved(self, growth: Growth, snapshot: Snapshot) -> WindowPages:
        table = self.table(growth.seqs, growth.starts + growth.counts, snapshot)
        starts = table.lengths - growth.counts + table.indptr[:-1] * np.int64(self.page_size)
        slots = slots_at(table.indices, span_positions(starts, growth.counts), self.page_size)
        return WindowPages(table, window_slots(slots, snapshot, self.window))

    def longest_prefix(self, chain: TokenChain, pages: int) -> int:
        index = pages - 1
        while index >= self.first_page(pages * self.page_size):
            if self.allocator.prefixes.find(chain.key(index)) is None:
                pages = index
            index -= 1
        return pages

    def prefix(self, chain: TokenChain, pages: int) -> Holding:
        places = range(self.first_page(pages * self.page_size), pages)
        return Holding(array("i", [self.allocator.prefixes.page(chain.key(index)) for index in places]), places)

    def can_truncate(self, seq: int, length: int) -> bool:
        return not length or self.first_page(length) >= self.dropped_pages(seq)

    def pages_needed(self, growth: Growth) -> int:
        return int(self._new_pages(growth).sum()) + len(self._tails(growth)[0])

    def pages_to_reserve(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.page_size)

    def affordable(self, growth: Growth, more: np.ndarray, drafts: bool) -> np.ndarray:
        spare = self.allocator.free - self.pages_needed(growth)
        return tokens_that_fit(growth.starts + growth.counts, more, spare, self.page_size)

    def pages_to_run(self, held: Holding, length: int, known: int) -> int:
        copies = length % self.page_size > 0 and self.allocator.refs[held.pages[-1]] > 1
        return max(self._most_held(held, known) - len(held.pages), 0) + copies

    def pages_to_start(self, held: Holding, known: int) -> int:
        return self._most_held(held, known) - sum(self.allocator.refs[page] > 0 for page in held.pages)

    def grow(self, growth: Growth) -> list[int]:
        shared, own = self._tails(growth)
        self._journal.rebuild_on_undo(self._rebuild)
        for page in own:
            self.allocator.prefixes.forget(page)
        if shared:
            originals, copies = array("i", [self.held[seq].pages[-1] for seq in shared]), self._take(len(shared))
            self._mover.copy_pages(np.array(originals, np.int32), np.array(copies, np.int32))
            self.allocator.release(originals)
            for seq, copy in zip(shared, copies, strict=True):
                pages, places = self.held[seq]
                self._hold(seq, Holding(pages[:-1] + array("i", [copy]), places))
        for seq, count in zip(growth.seqs, self._new_pages(growth).tolist(), strict=True):
            if count:
                first, pages = self.dropped_pages(seq), self.held[seq].pages + self._take(count)
                self._hold(seq, Holding(pages, range(first, first + len(pages))))
        return shared

    def truncate(self, seq: int, length: int) -> None:
        first = self.dropped_pages(seq) if length else 0
        count = ceil_div(length, self.page_size) - first
        self._keep(seq, 0, count)
        self._hold(seq, Holding(self.held[seq].pages, range(first, first + count)))

    def trim(self, seq: int, length: int) -> bool:
        if (count := self.first_page(length) - self.dropped_pages(seq)) > 0:
            self._keep(seq, count, len(self.held[seq].pages))
        return count > 0

    def _publishable(self, held: Holding, pages: range) -> Iterable[tuple[int, int]]:
        first = self._first(held)
        return [(index, held.pages[index - first]) for index in range(max(pages.start, first), pages.stop)]

    def _first(self, held: Holding) -> int:
        assert isinstance(held.places, range)
        return held.places.start

    def _most_held(self, held: Holding, known: int) -> int:
        return min(ceil_div(known, self.page_size) - self._first(held), self._span)

    def _new_pages(self, growth: Growth) -> np.ndarray:
        held = ceil_div(growth.starts, self.page_size)
        pages: np.ndarray = ceil_div(growth.starts + growth.counts, self.page_size) - held
        return pages

    def _tails(self, growth: Growth) -> tuple[list[int], list[int]]:
        """Of the part-filled last pages that get tokens: the sequences that need a copy, and the pages that do not.

        When all of a page's holders write, the last one keeps it.
        """
        shared, own = [], []
        leaving: Counter[int] = Counter()
        for index in np.flatnonzero((growth.counts > 0) & (growth.starts % self.page_size > 0)).tolist():
            page = self.held[growth.seqs[index]].pages[-1]
            if self.allocator.refs[page] - leaving.get(page, 0) > 1:
                leaving[page] += 1
                shared.append(growth.seqs[index])
            else:
                own.append(page)
        return shared, own
