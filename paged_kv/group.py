"""A group of layers with a pool of its own beside the main one, of which a sequence holds only a recent part."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from baracuda.errors import OutOfPages
from baracuda.layouts import Int32s

from .allocator import PageAllocator
from .defrag import PageMover, compact
from .journal import Journal
from .prefix import TokenChain


class Holding(NamedTuple):
    """A sequence's pages in a group. It is replaced, never changed, so forks and the journal need no copy."""

    pages: array[int]
    places: Sequence[int]  # where each page belongs in the sequence, rising


class Growth(NamedTuple):
    """The sequences of one `reserve`: their lengths, their new tokens, and how many of these are drafts."""

    seqs: list[int]
    starts: np.ndarray
    counts: np.ndarray
    drafts: np.ndarray


NOTHING = Holding(array("i"), range(0))


class Group(ABC):
    """The ledger tells a group of each change to a sequence. A row of recurrent state counts as a page here.

    A group has a prefix index of its own, under the main pool's keys.
    """

    unit: str  # what errors call its pages

    def __init__(self, num_pages: int, page_size: int, mover: PageMover, journal: Journal) -> None:
        self.page_size = page_size
        self.allocator = PageAllocator(num_pages)
        self.held: dict[int, Holding] = {}
        self._mover, self._journal = mover, journal

    @abstractmethod
    def longest_prefix(self, chain: TokenChain, pages: int) -> int:
        """The most pages of these tokens, up to `pages`, after which it has all that a sequence needs to go on."""

    @abstractmethod
    def prefix(self, chain: TokenChain, pages: int) -> Holding:
        """What a sequence starts with, given a length that `longest_prefix` allows."""

    @abstractmethod
    def can_truncate(self, seq: int, length: int) -> bool: ...

    @abstractmethod
    def pages_needed(self, growth: Growth) -> int: ...

    @abstractmethod
    def pages_to_reserve(self, num_tokens: int) -> int:
        """For a new sequence that takes all of these tokens, at least one, in one step."""

    @abstractmethod
    def affordable(self, growth: Growth, more: np.ndarray, drafts: bool) -> np.ndarray:
        """How many of `more` tokens for each sequence still fit beside `growth`. The first are served first."""

    @abstractmethod
    def pages_to_run(self, held: Holding, length: int, known: int) -> int:
        """The free pages with which a sequence of `length` can compute up to `known`, if only a token at a time."""

    @abstractmethod
    def pages_to_start(self, held: Holding, known: int) -> int:
        """The same for a sequence that has yet to take `held` from the prefix cache."""

    @abstractmethod
    def grow(self, growth: Growth) -> list[int]:
        """Returns the sequences that have been given their own copy of a page."""

    @abstractmethod
    def truncate(self, seq: int, length: int) -> None: ...

    @abstractmethod
    def trim(self, seq: int, length: int) -> bool:
        """Gives back what no token from `length` on needs. True if that outdates the sequence's tables."""

    @abstractmethod
    def _publishable(self, held: Holding, pages: range) -> Iterable[tuple[int, int]]:
        """(index of its key, page) for what it holds of these full pages of tokens."""

    def check_room(self, op: str, growth: Growth) -> None:
        if (needed := self.pages_needed(growth)) > self.allocator.free:
            raise OutOfPages(
                f"{op}: needs {needed} {self.unit}, but {self.allocator.free} of {self.allocator.num_pages} are free; "
                "trim gives back those that a sequence has left behind"
            )

    def add(self, seq: int, held: Holding) -> None:
        self._hold(seq, held)
        self.allocator.share(held.pages)

    def free(self, seq: int) -> None:
        self._keep(seq, 0, 0)
        del self.held[seq]

    def publish(self, seq: int, chain: TokenChain, pages: range) -> None:
        self._journal.rebuild_on_undo(self._rebuild)
        prefixes = self.allocator.prefixes
        for index, page in self._publishable(self.held[seq], pages):
            if prefixes.accepts(key := chain.key(index), page):
                self._journal.on_undo(prefixes.forget, page)
                prefixes.add(key, page)

    def withdraw(self, keys: Iterable[bytes]) -> None:
        self._journal.rebuild_on_undo(self._rebuild)
        self.allocator.withdraw(keys)

    def drop_prefixes(self) -> None:
        self._journal.rebuild_on_undo(self._rebuild)
        self._journal.save(self.allocator, "prefixes")
        self.allocator.drop_prefixes()

    def defragment(self, max_pages: int | None) -> tuple[int, list[int]]:
        """Returns how many pages it moved, and whose."""
        self._journal.rebuild_on_undo(self._rebuild)
        moved, new_id = compact(self.allocator, self._mover, self._journal, max_pages)
        changed = []
        for seq, held in self.held.items() if moved else ():
            if (pages := array("i", new_id.take(np.frombuffer(held.pages, np.int32)).tobytes())) != held.pages:
                self._hold(seq, Holding(pages, held.places))
                changed.append(seq)
        return moved, changed

    def _hold(self, seq: int, held: Holding) -> None:
        self._journal.rebuild_on_undo(self._rebuild)
        self._journal.save_item(self.held, seq)
        self.held[seq] = held

    def _take(self, count: int) -> array[int]:
        self._journal.rebuild_on_undo(self._rebuild)
        pages = array("i")
        self.allocator.extend([pages], [count], "greedy")
        return pages

    def _keep(self, seq: int, start: int, stop: int) -> None:
        pages, places = self.held[seq]
        self._hold(seq, Holding(pages[start:stop], places[start:stop]) if stop else NOTHING)
        # The pages nearest to the sequence's end are the likeliest to be reused, and `release` goes backwards.
        self.allocator.release((pages[:start] + pages[stop:])[::-1])

    def _joined(self, seqs: Iterable[int]) -> Int32s:
        return np.frombuffer(b"".join([self.held[seq].pages for seq in seqs]), np.int32)

    def _rebuild(self) -> None:
        self.allocator.rebuild(self._joined(self.held))
