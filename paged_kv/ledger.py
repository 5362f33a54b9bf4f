"""Which pages each sequence holds, and how sequences grow. Plain integers: the data is a `PageMover`'s business."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from baracuda.errors import InvalidInput, OutOfPages
from baracuda.layouts import (
    Generations,
    Int32s,
    PageTable,
    Snapshot,
    checked_int32,
    integer_array,
    snapshot_table,
    unwrapped,
    whole_number,
)

from .allocator import PageAllocator, checked_policy
from .prefix import Salt
from .slots import Reservation, Slots, slots_at, span_positions


class PageMover(Protocol):
    """Moves the data of every layer, in the order of the calls."""

    def copy_pages(self, sources: Int32s, targets: Int32s, *, swap: bool = False) -> None: ...

    def move_tokens(self, sources: Int32s, targets: Int32s) -> None: ...

    def synchronize(self) -> None: ...


@dataclass(slots=True, eq=False)
class Holding:
    """One sequence. It holds exactly the pages that its length reaches."""

    pages: array[int]
    length: int = 0
    salt: Salt = None
    published: int = 0  # leading pages already offered to the prefix index
    unwritten: set[int] = field(default_factory=set)  # starts of the reservations that some layer still lacks
    layer_lengths: list[int] | None = None  # only while appends of single layers have left the layers uneven

    def written(self) -> int:
        return min([self.length, *self.unwritten, *(self.layer_lengths or ())])


def joined_pages(holdings: Iterable[Holding]) -> Int32s:
    return np.frombuffer(b"".join([holding.pages for holding in holdings]), np.int32)


class PageLedger:
    def __init__(self, num_pages: int, page_size: int, mover: PageMover) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self._mover = mover
        self._allocator = PageAllocator(num_pages)
        self._holdings: dict[int, Holding] = {}
        self._generations = Generations()
        self._ids = itertools.count()  # never reused, so that a freed sequence stays an error
        self._borrowed_tails: set[int] = set()  # sequences whose last page may be shared or indexed
        self._last_table: tuple[object, PageTable] | None = None

    @property
    def free_pages(self) -> int:
        """Pages that no sequence holds, those of the prefix cache included."""
        return self._allocator.free

    def sequences(self) -> list[int]:
        return list(self._holdings)

    def __contains__(self, seq: object) -> bool:
        return seq in self._holdings

    def length(self, seq: int) -> int:
        return self._holding("length", seq).length

    def page_ids(self, seq: int) -> list[int]:
        return self._holding("page_ids", seq).pages.tolist()

    def locate(self, seq: int, position: int) -> tuple[int, int]:
        """The page that holds a token, and the token's offset in it."""
        holding = self._holding("locate", seq)
        if whole_number("locate", "position", position) >= holding.length:
            raise InvalidInput(f"locate: expected a position below the length {holding.length}, got {position}")
        index, offset = divmod(int(position), self.page_size)
        return holding.pages[index], offset

    def page_table(self, seqs: Any) -> PageTable:
        seqs, holdings = self._batch("page_table", seqs)
        lengths = [holding.length for holding in holdings]
        # Each layer of a step gets the same object, by which attention knows that it need not plan again.
        state = (self._generations.clock, seqs, lengths)
        if self._last_table is None or self._last_table[0] != state:
            snapshot = Snapshot(self._generations, seqs)
            table = snapshot_table(joined_pages(holdings), np.array(lengths, np.int32), self.page_size, snapshot)
            self._last_table = state, table
        return self._last_table[1]

    def pages_needed(self, seqs: Any, counts: Any) -> int:
        """How many free pages `reserve(seqs, counts)` would take, copies of shared last pages included."""
        seqs, holdings, starts, counts = self._growth("pages_needed", seqs, counts)
        shared = self._shared(self._tails_written(seqs, holdings, counts))
        return int(self._new_pages(starts, counts).sum()) + len(shared)

    def reserve(self, seqs: Any, counts: Any, *, policy: str = "greedy") -> Slots:
        """Lengthens each sequence by its count, all or nothing, and returns the new tokens' slots, packed."""
        return self._reserve(seqs, counts, checked_policy("reserve", policy))[0]

    def truncate(self, seq: int, length: int) -> None:
        """Drops the tokens from `length` on."""
        holding = self._holding("truncate", seq)
        length = whole_number("truncate", "length", length)
        if length > holding.length:
            raise InvalidInput(f"truncate: expected a length of at most {holding.length}, got {length}")
        if length == holding.length:
            return
        kept = self._pages_for(length)
        self._allocator.release(holding.pages[kept:])
        del holding.pages[kept:]
        holding.length = length
        holding.published = min(holding.published, length // self.page_size)
        holding.unwritten = {start for start in holding.unwritten if start < length}
        if holding.layer_lengths is not None:
            clipped = [min(length, layer_length) for layer_length in holding.layer_lengths]
            holding.layer_lengths = clipped if min(clipped) < length else None
        self._borrowed_tails.add(seq)
        self._touch(seq)

    def free(self, seq: int) -> None:
        self._allocator.release(self._holding("free", seq).pages)
        del self._holdings[seq], self._generations.changed_at[seq]
        self._borrowed_tails.discard(seq)
        self._generations.clock += 1

    def clear(self) -> None:
        """Frees every sequence and empties the prefix cache."""
        for seq in self.sequences():
            self.free(seq)
        self._allocator.drop_prefixes()

    def _reserve(self, seqs: Any, counts: Any, policy: str) -> tuple[Slots, PageTable]:
        """The slots are found through the sequences' table, which a scheduler wants too."""
        seqs, holdings, starts, counts = self._growth("reserve", seqs, counts)
        new_pages = self._new_pages(starts, counts)
        tails = self._tails_written(seqs, holdings, counts)
        self._make_writable("reserve", tails, int(new_pages.sum()), policy)
        self._borrowed_tails.difference_update(seq for seq, _ in tails)
        (growing,) = new_pages.nonzero()
        for index, count in zip(growing.tolist(), new_pages[growing].tolist(), strict=True):
            self._allocator.extend(holdings[index].pages, count, policy)
        reservation = Reservation(holdings, np.where(counts, starts, -1).tolist())
        lengths = (starts + counts).astype(np.int32)
        for holding, start, length in zip(holdings, reservation.starts, lengths.tolist(), strict=True):
            if start >= 0:
                holding.unwritten.add(start)
                holding.length = length

        snapshot = Snapshot(self._generations, seqs)
        table = snapshot_table(joined_pages(holdings), lengths, self.page_size, snapshot)
        positions = span_positions(starts + table.indptr[:-1] * np.int64(self.page_size), counts)
        return Slots.of(slots_at(table.indices, positions, self.page_size), snapshot, reservation), table

    def _open(self, holding: Holding) -> int:
        self._allocator.share(holding.pages)
        seq = next(self._ids)
        self._holdings[seq] = holding
        self._generations.changed_at[seq] = self._generations.clock
        return seq

    def _touch(self, seq: int) -> None:
        """Makes every table and slot list that names `seq` stale."""
        self._generations.clock += 1
        self._generations.changed_at[seq] = self._generations.clock

    def _holding(self, op: str, seq: Any) -> Holding:
        holding = self._holdings.get(int(seq)) if isinstance(seq, (int, np.integer)) else None
        if holding is None:
            raise InvalidInput(f"{op}: expected a live sequence of this cache, got {seq!r}, which is unknown or freed")
        return holding

    def _batch(self, op: str, seqs: Any) -> tuple[list[int], list[Holding]]:
        """One sequence stands for a batch of one."""
        seqs = seqs.tolist() if hasattr(seqs, "tolist") else seqs
        seqs = list(seqs) if hasattr(seqs, "__iter__") else [seqs]
        try:
            return seqs, list(map(self._holdings.__getitem__, seqs))
        except (KeyError, TypeError):
            return seqs, [self._holding(op, seq) for seq in seqs]

    def _growth(self, op: str, seqs: Any, counts: Any) -> tuple[list[int], list[Holding], np.ndarray, np.ndarray]:
        """The sequences of a valid request to grow, their lengths and their counts."""
        seqs, holdings = self._batch(op, seqs)
        if len(set(seqs)) != len(seqs):
            raise InvalidInput(f"{op}: expected each sequence once, got {Counter(seqs).most_common(1)[0][0]} again")
        counts = unwrapped(counts)
        counts = [counts] * len(seqs) if isinstance(counts, int) else counts
        counts = checked_int32(op, "counts", integer_array(op, "counts", counts))
        if len(counts) != len(seqs):
            raise InvalidInput(f"{op}: expected a count for each of {len(seqs)} sequences, got {len(counts)}")
        starts = [holding.length for holding in holdings if holding.layer_lengths is None]
        if len(starts) != len(seqs):
            for seq in seqs:
                self._even_holding(op, seq)
        return seqs, holdings, np.array(starts, np.int64), counts

    def _even_holding(self, op: str, seq: int) -> Holding:
        holding = self._holding(op, seq)
        if holding.layer_lengths is not None:
            raise InvalidInput(
                f"{op}: expected the layers of sequence {seq} to be equally long, got {holding.layer_lengths}; "
                "append to the shorter ones first"
            )
        return holding

    def _pages_for(self, tokens: Any) -> Any:
        return (tokens + (self.page_size - 1)) // self.page_size

    def _new_pages(self, starts: np.ndarray, counts: np.ndarray) -> Any:
        return self._pages_for(starts + counts) - self._pages_for(starts)

    def _tails_written(self, seqs: list[int], holdings: list[Holding], counts: np.ndarray) -> list[tuple[int, int]]:
        """(sequence, page index) of each part-filled last page that gets new tokens and may not be its own."""
        if self._borrowed_tails.isdisjoint(seqs):
            return []
        return [
            (seq, len(holding.pages) - 1)
            for seq, holding, count in zip(seqs, holdings, counts.tolist(), strict=True)
            if count and seq in self._borrowed_tails and holding.length % self.page_size
        ]

    def _shared(self, places: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Those of the places that need a copy. When all of a page's holders write, the last one keeps it."""
        leaving: Counter[int] = Counter()
        shared = []
        for seq, index in places:
            page = self._holdings[seq].pages[index]
            if self._allocator.refs[page] - leaving[page] > 1:
                leaving[page] += 1
                shared.append((seq, index))
        return shared

    def _make_writable(self, op: str, places: list[tuple[int, int]], extra: int = 0, policy: str = "greedy") -> None:
        """Copy on write. Raises, with nothing changed, unless `extra` more pages are free afterwards."""
        shared = self._shared(places)
        if len(shared) + extra > self.free_pages:
            raise OutOfPages(
                f"{op}: needs {len(shared) + extra} pages, but {self.free_pages} of {self.num_pages} are free"
            )
        if shared:
            originals = array("i", [self._holdings[seq].pages[index] for seq, index in shared])
            copies = array("i")
            self._allocator.extend(copies, len(shared), policy)
            try:
                self._mover.copy_pages(np.array(originals, np.int32), np.array(copies, np.int32))
            except BaseException:
                self._allocator.release(copies)
                raise
            self._allocator.release(originals)
            for (seq, index), copy in zip(shared, copies, strict=True):
                self._holdings[seq].pages[index] = copy
                self._touch(seq)
        for seq, index in places:
            self._allocator.prefixes.forget(self._holdings[seq].pages[index])
