"""Which pages each sequence holds. Plain integers: a `PageMover` moves the data."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.errors import InvalidInput, OutOfPages
from baracuda.layouts import Generations, Int32s, PageTable, Snapshot, snapshot_table

from .allocator import PageAllocator
from .defrag import PageMover, compact
from .group import NOTHING, Group, Growth
from .journal import Journal
from .prefix import Salt, TokenChain
from .sequence import SequenceState, joined_pages
from .slots import Reservation, Slots, slots_at, span_positions
from .states import StateGroup
from .window import WindowGroup


class PageLedger:
    """The bookkeeping under a cache, its block manager and its scheduler, which validate what they pass in.

    Its own pages are the main pool's, which the full and latent layers share. The other layers are in `groups`.
    Changes are logged in `journal`, so they are made from within an atomic call.
    """

    def __init__(self, num_pages: int, page_size: int, mover: PageMover) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.journal = Journal()
        self.closed = False
        self._mover = mover
        self._allocator = PageAllocator(num_pages)
        self._states: dict[int, SequenceState] = {}
        self._generations = Generations()
        self._ids = itertools.count()  # never reused, so that a freed sequence stays an error
        self._borrowed_tails: set[int] = set()  # sequences whose last page may be shared or indexed
        self._last_tables: dict[int | None, tuple[object, PageTable]] = {}  # by window
        self.groups: list[Group] = []
        self.windows: dict[int, WindowGroup] = {}
        self.recurrent: StateGroup | None = None

    def add_window(self, window: int, num_pages: int, mover: PageMover) -> None:
        self.windows[window] = WindowGroup(window, num_pages, self.page_size, mover, self.journal)
        self.groups.append(self.windows[window])

    def add_states(self, num_rows: int, mover: PageMover) -> None:
        self.recurrent = StateGroup(num_rows, self.page_size, mover, self.journal)
        self.groups.append(self.recurrent)

    # Look-ups

    @property
    def free_pages(self) -> int:
        self.journal.recover()
        return self._allocator.free

    @property
    def cached_pages(self) -> int:
        self.journal.recover()
        return len(self._allocator.prefixes.idle)

    @property
    def clock(self) -> int:
        """Advances whenever a sequence is freed, cut, forked or moved."""
        return self._generations.clock

    def fragmentation(self) -> float:
        self.journal.recover()
        return max(pool.fragmentation() for pool in (self._allocator, *(group.allocator for group in self.groups)))

    def sequences(self) -> list[int]:
        self.journal.recover()
        return list(self._states)

    def __len__(self) -> int:
        self.journal.recover()
        return len(self._states)

    def __contains__(self, seq: Any) -> bool:
        self.journal.recover()
        return (type(seq) is int or isinstance(seq, np.integer)) and seq in self._states

    def check_open(self, op: str) -> None:
        self.journal.recover()
        if self.closed:
            raise InvalidInput(f"{op}: expected an open cache, got a closed one")

    def state(self, op: str, seq: Any) -> SequenceState:
        if seq not in self:
            raise InvalidInput(f"{op}: expected a live sequence of this cache, got {seq!r}, which is unknown or freed")
        return self._states[seq]

    def even_state(self, op: str, seq: Any) -> SequenceState:
        state = self.state(op, seq)
        if state.layer_lengths is not None:
            raise InvalidInput(
                f"{op}: expected the layers of sequence {seq} to be equally long, got {list(state.layer_lengths)}; "
                "append to the shorter ones first"
            )
        return state

    def states(self, op: str, seqs: list[Any]) -> list[SequenceState]:
        self.journal.recover()
        if set(map(type, seqs)) <= {int}:
            try:
                return list(map(self._states.__getitem__, seqs))
            except KeyError:
                pass
        return [self.state(op, seq) for seq in seqs]

    def lengths(self, seqs: Iterable[int]) -> list[int]:
        """-1 for a sequence that has been freed."""
        return [-1 if state is None else state.length for state in map(self._states.get, seqs)]

    def issued(self, snapshot: Snapshot) -> bool:
        return snapshot.generations is self._generations

    def unchanged_since(self, clock: int, seqs: Iterable[int]) -> bool:
        """Whether tables and slots of these sequences that were taken at `clock` still hold."""
        changed_at = self._generations.changed_at
        return clock == self.clock or all(seq in changed_at and changed_at[seq] <= clock for seq in seqs)

    def page_table(self, op: str, seqs: list[int], window: int | None = None) -> PageTable:
        states = self.states(op, seqs)
        lengths = [state.length for state in states]
        # Each layer of a step gets the same object, by which attention knows that it need not plan again.
        key = (self.clock, seqs, lengths)
        last = self._last_tables.get(window)
        if last is None or last[0] != key:
            snapshot, tokens = Snapshot(self._generations, seqs), np.array(lengths, np.int32)
            if window is None:
                table = snapshot_table(joined_pages(states), tokens, self.page_size, snapshot)
            else:
                table = self.windows[window].table(seqs, tokens, snapshot)
            last = self._last_tables[window] = key, table
        return last[1]

    def pages_for(self, tokens: Any) -> Any:
        return (tokens + (self.page_size - 1)) // self.page_size

    def pages_needed(self, op: str, seqs: list[int], counts: np.ndarray) -> int:
        """The free pages that `reserve` would take, copies of shared last pages included."""
        states, _, new_pages = self._growth(op, seqs, counts)
        return int(new_pages.sum()) + len(self._shared(self._tails_written(seqs, states, counts)))

    def pages_to_start(self, chain: TokenChain) -> int:
        """The free pages that all of these tokens would take, after their hits in the prefix cache."""
        self.journal.recover()
        refs = self._allocator.refs
        already_used = sum(refs[page] > 0 for page in self.match(chain))
        return ceil_div(len(chain.tokens), self.page_size) - already_used

    def match(self, chain: TokenChain) -> list[int]:
        """The main pool's pages of the longest published prefix after which every group can go on too."""
        pages, tried = self._allocator.prefixes.match(chain), -1
        while len(pages) != tried:
            tried = len(pages)
            for group in self.groups:
                del pages[group.longest_prefix(chain, len(pages)) :]
        return pages

    def published_length(self, chain: TokenChain) -> int:
        """How many of these tokens the main pool alone could supply."""
        return len(self._allocator.prefixes.match(chain)) * self.page_size

    def can_truncate(self, seq: int, length: int) -> bool:
        return length >= self._states[seq].length or all(group.can_truncate(seq, length) for group in self.groups)

    def shortfalls(self, num_tokens: int, reserved_pages: int) -> dict[Group | None, int]:
        """What each pool lacks for a new sequence, if anything. None is the main one, which keeps `reserved_pages`."""
        if not num_tokens:
            return {}
        lacking: dict[Group | None, int] = {None: self.pages_for(num_tokens) + reserved_pages - self.free_pages}
        lacking.update((group, group.pages_to_reserve(num_tokens) - group.allocator.free) for group in self.groups)
        return {pool: count for pool, count in lacking.items() if count > 0}

    def fewest_to_free(self, candidates: Iterable[int], shortfalls: dict[Group | None, int]) -> list[int] | None:
        """The shortest leading part of `candidates` whose end would make up these `shortfalls`, if there is one."""
        lacking = Counter(shortfalls)
        released: Counter[tuple[Group | None, int]] = Counter()
        victims: list[int] = []
        for seq in candidates:
            if not lacking:
                break
            victims.append(seq)
            for group in lacking:
                refs = (self._allocator if group is None else group.allocator).refs
                for page in (self._states[seq] if group is None else group.held[seq]).pages:
                    released[group, page] += 1
                    lacking[group] -= released[group, page] == refs[page]
            lacking = +lacking
        return None if lacking else victims

    # Changes

    def allocate(self, chain: TokenChain | None = None, salt: Salt = None) -> int:
        """A new sequence, which starts with the longest published prefix of `chain`."""
        self.check_open("allocate")
        pages = array("i", [] if chain is None else self.match(chain))
        seq = self._add(SequenceState(pages, len(pages) * self.page_size, salt, published=len(pages)))
        for group in self.groups:
            group.add(seq, NOTHING if chain is None else group.prefix(chain, len(pages)))
        return seq

    def fork(self, seq: int) -> int:
        child = self._add(self._states[seq].copy())
        for group in self.groups:
            group.add(child, group.held[seq])
        self._borrowed_tails.update((seq, child))
        self._touch(seq)
        return child

    def reserve(
        self, op: str, seqs: list[int], counts: np.ndarray, policy: str, drafts: np.ndarray | None = None
    ) -> tuple[Slots, PageTable]:
        """Lengthens distinct sequences. Returns the new tokens' slots, and the table in which they were found.

        The last `drafts` of a sequence's new tokens may be cut off again, one by one.
        """
        states, starts, new_pages = self._growth(op, seqs, counts)
        growth = None
        if self.groups:
            growth = Growth(seqs, starts, counts, np.zeros_like(counts) if drafts is None else drafts)
            for group in self.groups:
                group.check_room(op, growth)
        tails = self._tails_written(seqs, states, counts)
        self._make_writable(op, tails, int(new_pages.sum()), policy)
        self._borrowed_tails.difference_update(seq for seq, _ in tails)

        reservation = Reservation(states, np.where(counts, starts, -1).tolist())
        self.journal.on_undo(self._unreserve, reservation)
        (growing,) = new_pages.nonzero()
        self._allocator.extend([states[i].pages for i in growing.tolist()], new_pages[growing].tolist(), policy)
        lengths = (starts + counts).astype(np.int32)
        for state, start, length in zip(states, reservation.starts, lengths.tolist(), strict=True):
            if start >= 0:
                state.unwritten.add(start)
                state.length = length

        if growth is not None:
            for group in self.groups:
                for seq in group.grow(growth):
                    self._touch(seq)

        snapshot = Snapshot(self._generations, seqs)
        table = snapshot_table(joined_pages(states), lengths, self.page_size, snapshot)
        positions = span_positions(starts + table.indptr[:-1] * np.int64(self.page_size), counts)
        slots = Slots.of(slots_at(table.indices, positions, self.page_size), snapshot, reservation)
        if growth is not None:
            slots.windows = {window: group.reserved(growth, snapshot) for window, group in self.windows.items()}
            slots.states = None if self.recurrent is None else self.recurrent.reserved(growth, snapshot)
        return slots, table

    def append(self, seq: int, layers: range, num_layers: int, count: int) -> Int32s:
        """Lengthens these equally long layers, and returns the slots that the same atomic call must write."""
        state = self._states[seq]
        before, start = state.length, state.length_in(layers[0])
        lengths = [state.length_in(layer) + count * (layer in layers) for layer in range(num_layers)]
        self.journal.save(state, "layer_lengths")
        state.layer_lengths = None
        self.reserve("append", [seq], np.array([max(start + count - before, 0)]), "greedy")
        state.unwritten.discard(before)
        state.set_layer_lengths(lengths)
        return slots_at(state.pages, np.arange(start, start + count), self.page_size)

    def mark_written(self, seqs: Iterable[int]) -> None:
        """Not logged, since it stays true. Freed sequences are skipped."""
        for state in map(self._states.get, seqs):
            if state is not None:
                state.unwritten.clear()

    def truncate(self, seq: int, length: int) -> None:
        if length >= self._states[seq].length:
            return
        state, kept = self._edit(seq), self.pages_for(length)
        self._allocator.release(state.pages[kept:])
        del state.pages[kept:]
        self._drop_unwritten(state, length)
        state.length = length
        state.published = min(state.published, length // self.page_size)
        if state.layer_lengths is not None:
            state.set_layer_lengths(state.layer_lengths)
        for group in self.groups:
            group.truncate(seq, length)
        self._borrowed_tails.add(seq)
        self._touch(seq)

    def trim(self, seqs: list[int]) -> None:
        """Gives back what the groups hold that no later token needs. Freed sequences are skipped."""
        for group in self.groups:
            for seq in seqs:
                if seq in self._states and group.trim(seq, self._states[seq].length):
                    self._touch(seq)

    def keep(self, seq: int, start: int, positions: np.ndarray) -> None:
        """From `start` on, keeps the tokens at these rising positions, and closes the gaps."""
        length = start + len(positions)
        first_moved = start + int(np.count_nonzero(positions == np.arange(start, length)))
        if first_moved < length:
            first_page = first_moved // self.page_size
            self._make_writable("keep", [(seq, index) for index in range(first_page, self.pages_for(length))])
            state = self._edit(seq)
            sources = slots_at(state.pages, positions[first_moved - start :], self.page_size)
            targets = slots_at(state.pages, np.arange(first_moved, length), self.page_size)
            self.journal.defer(self._mover.token_move(sources, targets))
            state.published = min(state.published, first_page)
            if self._drop_unwritten(state, first_moved):
                self.journal.on_undo(state.unwritten.discard, first_moved)
                state.unwritten.add(first_moved)
        self.truncate(seq, length)

    def free(self, seq: int) -> None:
        self._save_entry(seq)
        self._allocator.release(self._states[seq].pages)
        for group in self.groups:
            group.free(seq)
        del self._states[seq], self._generations.changed_at[seq]
        self._borrowed_tails.discard(seq)
        self._generations.clock += 1

    def clear(self) -> None:
        for seq in self.sequences():
            self.free(seq)
        self.journal.rebuild_on_undo(self._rebuild)
        self.journal.save(self._allocator, "prefixes")
        self._allocator.drop_prefixes()
        for group in self.groups:
            group.drop_prefixes()

    def close(self) -> None:
        self.clear()
        self.journal.save(self, "closed")
        self.closed = True

    def publish(self, seq: int, chain: TokenChain) -> int:
        """Offers the full, written pages to the prefix cache. Returns how many tokens it has offered so far."""
        state, prefixes = self._states[seq], self._allocator.prefixes
        complete = min(state.written(), len(chain.tokens)) // self.page_size
        if complete > state.published:
            self.journal.rebuild_on_undo(self._rebuild)
            self.journal.save(state, "published")
            for index in range(state.published, complete):
                key, page = chain.key(index), state.pages[index]
                if prefixes.accepts(key, page):
                    self.journal.on_undo(prefixes.forget, page)
                    prefixes.add(key, page)
            for group in self.groups:
                group.publish(seq, chain, range(state.published, complete))
            state.published = complete
        return state.published * self.page_size

    def withdraw(self, chain: TokenChain) -> None:
        """Takes every page of these tokens out of the prefix cache. Sequences that hold one keep it."""
        self.journal.rebuild_on_undo(self._rebuild)
        keys = [chain.key(index) for index in range(chain.reusable_pages())]
        self._allocator.withdraw(keys)
        for group in self.groups:
            group.withdraw(keys)

    def defragment(self, max_pages: int | None) -> int:
        """In each pool, moves used pages into the holes below. Returns how many."""
        self.journal.rebuild_on_undo(self._rebuild)
        total, new_id = compact(self._allocator, self._mover, self.journal, max_pages)
        if total:
            self._renumber(new_id)
        for group in self.groups:
            moved, seqs = group.defragment(None if max_pages is None else max_pages - total)
            total += moved
            for seq in seqs:
                self._touch(seq)
        return total

    def _renumber(self, new_id: Int32s) -> None:
        renumbered = array("i", new_id.take(joined_pages(self._states.values())).tobytes())
        end = 0
        for seq, state in self._states.items():
            start, end = end, end + len(state.pages)
            if (pages := renumbered[start:end]) != state.pages:
                self.journal.save(state, "pages")
                state.pages = pages
                self._touch(seq)

    def _add(self, state: SequenceState) -> int:
        seq = next(self._ids)
        self._save_entry(seq)
        self._allocator.share(state.pages)
        self._states[seq] = state
        self._generations.changed_at[seq] = self.clock
        return seq

    def _touch(self, seq: int) -> None:
        """Makes every table and slot list that names `seq` stale."""
        self.journal.save_item(self._generations.changed_at, seq)
        self._generations.clock += 1
        self._generations.changed_at[seq] = self.clock

    # Copy on write

    def _growth(self, op: str, seqs: list[int], counts: np.ndarray) -> tuple[list[SequenceState], np.ndarray, Any]:
        """The sequences, their lengths, and the pages that each has to add."""
        states = self.states(op, seqs)
        lengths = [state.length for state in states if state.layer_lengths is None]
        if len(lengths) != len(seqs):
            for seq in seqs:
                self.even_state(op, seq)
        starts = np.array(lengths, np.int64)
        return states, starts, self.pages_for(starts + counts) - self.pages_for(starts)

    def _tails_written(self, seqs: list[int], states: list[SequenceState], counts: np.ndarray) -> list[tuple[int, int]]:
        """(sequence, page index) of each part-filled last page that gets new tokens and may not be its own."""
        if not self._borrowed_tails or self._borrowed_tails.isdisjoint(seqs):
            return []
        return [
            (seq, len(state.pages) - 1)
            for seq, state, count in zip(seqs, states, counts.tolist(), strict=True)
            if count and seq in self._borrowed_tails and state.length % self.page_size
        ]

    def _shared(self, places: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Those of the places that need a copy. When all of a page's holders write, the last one keeps it."""
        leaving: dict[int, int] = {}
        shared = []
        for seq, index in places:
            page = self._states[seq].pages[index]
            if self._allocator.refs[page] - leaving.setdefault(page, 0) > 1:
                leaving[page] += 1
                shared.append((seq, index))
        return shared

    def _make_writable(self, op: str, places: list[tuple[int, int]], extra: int = 0, policy: str = "greedy") -> None:
        """Raises, with nothing changed, unless `extra` more pages are free afterwards."""
        shared = self._shared(places)
        if len(shared) + extra > self.free_pages:
            raise OutOfPages(
                f"{op}: needs {len(shared) + extra} pages, but {self.free_pages} of {self.num_pages} are free"
            )
        self.journal.rebuild_on_undo(self._rebuild)
        if shared:
            originals = array("i", [self._states[seq].pages[index] for seq, index in shared])
            copies = array("i")
            self._allocator.extend([copies], [len(shared)], policy)
            self._mover.copy_pages(np.array(originals, np.int32), np.array(copies, np.int32))
            self._allocator.release(originals)
            for (seq, index), original, copy in zip(shared, originals, copies, strict=True):
                pages = self._states[seq].pages
                self.journal.on_undo(pages.__setitem__, index, original)
                pages[index] = copy
                self._touch(seq)
        for seq, index in places:
            self._allocator.prefixes.forget(self._states[seq].pages[index])

    # Undo

    def _save_entry(self, seq: int) -> None:
        self.journal.rebuild_on_undo(self._rebuild)
        self.journal.save_item(self._states, seq)
        self.journal.save_item(self._generations.changed_at, seq)

    def _edit(self, seq: int) -> SequenceState:
        """The sequence's state, with all but `unwritten` saved."""
        state = self._states[seq]
        self.journal.rebuild_on_undo(self._rebuild)
        self.journal.save(state, "pages", "length", "published", "layer_lengths")
        state.pages = state.pages[:]
        return state

    def _drop_unwritten(self, state: SequenceState, first: int) -> bool:
        """Those from `first` on, with no pass over the rest: writes by a graph leave one behind at each step."""
        dropped = state.unwritten.intersection(range(first, state.length)) if state.unwritten else set()
        self.journal.on_undo(state.unwritten.update, dropped)
        state.unwritten -= dropped
        return bool(dropped)

    def _unreserve(self, reservation: Reservation) -> None:
        for state, start in zip(reservation.states, reservation.starts, strict=True):
            if start >= 0:
                del state.pages[self.pages_for(start) :]
                state.length = start
                state.unwritten.discard(start)

    def _rebuild(self) -> None:
        """All else follows from the sequences' pages and the keys of the published ones."""
        self._states = dict(sorted(self._states.items()))
        self._allocator.rebuild(joined_pages(self._states.values()))
        self._borrowed_tails = set(self._states)
        self._last_tables = {}
