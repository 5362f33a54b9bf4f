"""What a ledger needs in order to serve: forks, the prefix cache, speculative roll-back and defragmentation."""

from __future__ import annotations

import time
from array import array
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np

from baracuda.errors import InvalidInput
from baracuda.layouts import checked_int32, integer_array, whole_number

from .defrag import Defragmentation, Moves, plan_moves
from .ledger import Holding, PageLedger, joined_pages
from .prefix import Salt, TokenChain
from .slots import slots_at


class PagePool(PageLedger):
    def allocate(self, *, tokens: Any = (), salt: Salt = None) -> int:
        """Starts a sequence. Given its prompt, it starts with the longest prefix published under the same salt.

        `length` then says how many tokens were reused. The last token never is.
        """
        pages = array("i", self._allocator.prefixes.match(self._chain("allocate", tokens, salt)))
        return self._open(Holding(pages, len(pages) * self.page_size, salt, published=len(pages)))

    def pages_to_start(self, tokens: Any, *, salt: Salt = None) -> int:
        """How many free pages it takes to allocate a sequence for this prompt and to reserve the rest of it."""
        chain = self._chain("pages_to_start", tokens, salt)
        refs = self._allocator.refs
        already_used = sum(refs[page] > 0 for page in self._allocator.prefixes.match(chain))
        return int(self._pages_for(len(chain.tokens))) - already_used

    def publish(self, seq: int, tokens: Any) -> int:
        """Offers a sequence's full pages, as far as every layer is written, to the prefix cache.

        `tokens` are its token ids from the start. Returns how many tokens it has offered so far.
        """
        holding = self._holding("publish", seq)
        chain = self._chain("publish", tokens, holding.salt)
        complete = min(holding.written(), len(chain.tokens)) // self.page_size
        for index in range(holding.published, complete):
            self._allocator.prefixes.add(chain.key(index), holding.pages[index])
        holding.published = max(holding.published, complete)
        return holding.published * self.page_size

    def mark_written(self, seqs: Any) -> None:
        """Vouches that every reserved token is written, by means that the cache cannot see, such as a graph."""
        for holding in self._batch("mark_written", seqs)[1]:
            holding.unwritten.clear()

    def fork(self, seq: int) -> int:
        """A new sequence with the same tokens. The two share their pages until one of them writes."""
        parent = self._even_holding("fork", seq)
        child = self._open(
            Holding(parent.pages[:], parent.length, parent.salt, parent.published, set(parent.unwritten))
        )
        self._borrowed_tails.update((seq, child))
        self._touch(seq)
        return child

    def keep(self, seq: int, start: int, indices: Any) -> None:
        """Of the tokens from `start` on, keeps those at `start + indices`, which must rise, and closes the gaps."""
        op = "keep"
        holding = self._even_holding(op, seq)
        start = whole_number(op, "start", start)
        if start > holding.length:
            raise InvalidInput(f"{op}: expected a start of at most the length {holding.length}, got {start}")
        sources = checked_int32(op, "indices", integer_array(op, "indices", indices)).astype(np.int64) + start
        if np.any(sources[1:] <= sources[:-1]) or np.any(sources >= holding.length):
            raise InvalidInput(
                f"{op}: expected rising indices below {holding.length - start}, counted from start, "
                f"got {np.array2string(sources - start, threshold=16)}"
            )
        length = start + len(sources)
        first_moved = start + int(np.count_nonzero(sources == np.arange(start, length)))
        if first_moved < length:
            first_page = first_moved // self.page_size
            self._make_writable(op, [(seq, index) for index in range(first_page, self._pages_for(length))])
            self._mover.move_tokens(
                slots_at(holding.pages, sources[first_moved - start :], self.page_size),
                slots_at(holding.pages, np.arange(first_moved, length), self.page_size),
            )
            holding.published = min(holding.published, first_page)
            holding.unwritten = {min(position, first_moved) for position in holding.unwritten}
        self.truncate(seq, length)

    def fragmentation(self) -> float:
        """`1 - used / (highest used page + 1)`, and 0 for an empty pool."""
        return self._allocator.fragmentation()

    def needs_defragmentation(self, threshold: float = 0.3) -> bool:
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise InvalidInput(f"needs_defragmentation: expected a threshold in [0, 1], got {threshold!r}")
        return bool(self.fragmentation() > threshold)

    def defragment(self, *, max_pages: int | None = None) -> Defragmentation:
        """Moves used pages, at most `max_pages` of them, into the holes below, and waits for the device."""
        began = time.perf_counter()
        budget = None if max_pages is None else whole_number("defragment", "max_pages", max_pages)
        moves = plan_moves(self._allocator.used_mask(), self._allocator.prefixes.idle, budget)
        sources, targets, copies = moves.sources, moves.targets, moves.copies
        if copies:
            self._mover.copy_pages(sources[:copies], targets[:copies])
        if copies < len(sources):
            self._mover.copy_pages(sources[copies:], targets[copies:], swap=True)
        before = after = self.fragmentation()  # from here on the host works while the device copies
        if len(sources):
            self._renumber(moves)
            after = self.fragmentation()
            self._mover.synchronize()
        return Defragmentation(len(sources), (time.perf_counter() - began) * 1e3, before, after)

    def _fewest_to_free(self, candidates: list[int], pages: int) -> list[int] | None:
        """The shortest leading part of `candidates` whose end would free that many pages, if there is one."""
        refs = self._allocator.refs
        released: Counter[int] = Counter()
        victims: list[int] = []
        for seq in candidates:
            if pages <= 0:
                break
            victims.append(seq)
            held = self._holdings[seq].pages
            released.update(held)
            pages -= sum(released[page] == refs[page] for page in held)
        return victims if pages <= 0 else None

    def _renumber(self, moves: Moves) -> None:
        self._allocator.exchange(moves.sources, moves.targets)
        new_id = np.arange(self.num_pages, dtype=np.int32)
        new_id[moves.sources] = moves.targets
        new = array("i", new_id.take(joined_pages(self._holdings.values())).tobytes())
        end = 0
        for seq, holding in self._holdings.items():
            start, end = end, end + len(holding.pages)
            if (pages := new[start:end]) != holding.pages:
                holding.pages = pages
                self._touch(seq)

    def _chain(self, op: str, tokens: Any, salt: Salt) -> TokenChain:
        """The scheduler passes its own chains, so that no page is hashed twice."""
        return tokens if isinstance(tokens, TokenChain) else TokenChain(op, tokens, salt, self.page_size)
