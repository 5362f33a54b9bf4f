"""The recurrent layers. A row holds their state after some token, and is written once.

So a step that fails or has drafts rejected goes back to an earlier row, and forks and prefixes share rows uncopied.
"""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Iterable

import numpy as np

from baracuda.layouts import Snapshot

from .group import NOTHING, Group, Growth, Holding
from .prefix import TokenChain
from .slots import StateRows, share_out, span_positions


class StateGroup(Group):
    """A holding's places are the lengths at which its rows were written."""

    unit = "state rows"

    def reserved(self, growth: Growth, snapshot: Snapshot) -> StateRows:
        new_rows = self._new_rows(growth)
        sources, targets, written = [], [], array("i")
        for seq, count in zip(growth.seqs, new_rows.tolist(), strict=True):
            rows = self.held[seq].pages
            # A sequence that does not grow is skipped. One that starts names a row of its own, which is not read.
            sources.append(rows[max(len(rows) - count - 1, 0)] if count else -1)
            targets.append(rows[-1] if count else -1)
            written += rows[len(rows) - count :]
        token_rows = np.full(growth.counts.sum(), -1, np.int32)
        token_rows[span_positions(growth.counts.cumsum() - new_rows, new_rows)] = written
        return StateRows(
            np.array(sources, np.int32), growth.starts > 0, np.array(targets, np.int32), token_rows, snapshot
        )

    def copy(self, rows: StateRows) -> None:
        going_on = rows.has_state & (rows.targets >= 0)
        self._mover.copy_pages(rows.sources[going_on], rows.targets[going_on])

    def longest_prefix(self, chain: TokenChain, pages: int) -> int:
        while pages and self.allocator.prefixes.find(chain.key(pages - 1)) is None:
            pages -= 1
        return pages

    def prefix(self, chain: TokenChain, pages: int) -> Holding:
        if not pages:
            return NOTHING
        return Holding(array("i", [self.allocator.prefixes.page(chain.key(pages - 1))]), [pages * self.page_size])

    def can_truncate(self, seq: int, length: int) -> bool:
        return not length or length in self.held[seq].places

    def pages_needed(self, growth: Growth) -> int:
        return int(self._new_rows(growth).sum())

    def pages_to_reserve(self, num_tokens: int) -> int:
        return 1

    def affordable(self, growth: Growth, more: np.ndarray, drafts: bool) -> np.ndarray:
        return share_out(more, self.allocator.free - self.pages_needed(growth)) if drafts else more

    def pages_to_run(self, held: Holding, length: int, known: int) -> int:
        return 1 if held.pages else 2

    def pages_to_start(self, held: Holding, known: int) -> int:
        return 2  # one to read and one to write

    def grow(self, growth: Growth) -> list[int]:
        counts, ends = self._new_rows(growth).tolist(), (growth.starts + growth.counts).tolist()
        for seq, count, end in zip(growth.seqs, counts, ends, strict=True):
            if count:
                rows, lengths = self.held[seq]
                self._hold(seq, Holding(rows + self._take(count), [*lengths, *range(end - count + 1, end + 1)]))
        return []

    def truncate(self, seq: int, length: int) -> None:
        self._keep(seq, 0, bisect.bisect(self.held[seq].places, length))

    def trim(self, seq: int, length: int) -> bool:
        if (count := len(self.held[seq].pages)) > 1:
            self._keep(seq, count - 1, count)
        return count > 1

    def _publishable(self, held: Holding, pages: range) -> Iterable[tuple[int, int]]:
        for row, length in zip(*held, strict=True):
            if length % self.page_size == 0 and (index := length // self.page_size - 1) in pages:
                yield index, row

    def _new_rows(self, growth: Growth) -> np.ndarray:
        """One after the last token that is no draft, and one after each draft."""
        rows: np.ndarray = (growth.counts > 0) + growth.drafts
        return rows
