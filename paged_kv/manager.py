"""Admission and eviction on top of a cache."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

from baracuda.errors import InvalidInput, OutOfPages
from baracuda.layouts import whole_number

from .allocator import checked_policy
from .cache import PagedKVCache
from .group import Group
from .journal import atomic
from .slots import Slots


def checked_priority(op: str, priority: Any) -> float:
    with contextlib.suppress(OverflowError):
        if isinstance(priority, Real) and math.isfinite(priority):
            return float(priority)
    raise InvalidInput(f"{op}: expected priority to be a finite number, got {priority!r}")


class BlockManager:
    """Places a cache's sequences by a policy, keeps headroom for their growth, and evicts by priority.

    `greedy` takes the lowest free pages. `first_fit` takes the lowest run of adjacent ones that is long enough and
    `best_fit` the shortest; with no such run they act as `greedy`. `reserved_pages` are kept from new sequences, so
    that those already there can grow. Only sequences that have a priority here are ever evicted.
    """

    def __init__(self, cache: PagedKVCache, *, policy: str = "greedy", reserved_pages: int = 0) -> None:
        op = "BlockManager"
        if not isinstance(cache, PagedKVCache):
            raise InvalidInput(f"{op}: expected a PagedKVCache, got {type(cache).__name__}")
        self.cache = cache
        self.policy = checked_policy(op, policy)
        self.reserved_pages = whole_number(op, "reserved_pages", reserved_pages)
        if self.reserved_pages >= cache.num_pages:
            raise InvalidInput(
                f"{op}: expected reserved_pages below the pool's {cache.num_pages}, got {reserved_pages}"
            )
        self._ledger, self._journal = cache.ledger, cache.ledger.journal
        self._priorities: dict[int, float] = {}
        self._order: list[tuple[float, int]] = []  # (priority, -seq), sorted: the next to be evicted comes first

    @property
    def available_pages(self) -> int:
        """The pages that a new sequence may take."""
        return max(self.cache.free_pages - self.reserved_pages, 0)

    @property
    def utilization(self) -> float:
        """The share of the pool's pages that sequences hold."""
        return 1 - self.cache.free_pages / self.cache.num_pages

    def can_allocate(self, num_tokens: int) -> bool:
        return not self._shortfalls("can_allocate", num_tokens)

    @atomic
    def allocate(self, num_tokens: int, *, priority: float = 0) -> tuple[int, Slots]:
        """A new sequence of `num_tokens`, and the slots to write them to."""
        priority = checked_priority("allocate", priority)
        needed = self._ledger.pages_for(whole_number("allocate", "num_tokens", num_tokens))
        if needed > self.available_pages:
            raise OutOfPages(
                f"allocate: needs {needed} pages, but {self.cache.free_pages} are free "
                f"and {self.reserved_pages} are reserved"
            )
        seq = self.cache.allocate()
        self.set_priority(seq, priority)
        return seq, self.extend(seq, num_tokens)

    def extend(self, seqs: Any, counts: Any) -> Slots:
        """The cache's `reserve`, under this policy. It may use the reserved pages."""
        return self.cache.reserve(seqs, counts, policy=self.policy)

    @atomic
    def set_priority(self, seq: int, priority: float) -> None:
        """Also adopts a sequence that the cache itself made, such as a fork."""
        self._ledger.state("set_priority", seq)
        seq, priority = int(seq), checked_priority("set_priority", priority)
        if len(self._priorities) > 2 * len(self._ledger):
            for freed in [known for known in self._priorities if known not in self._ledger]:
                self._forget(freed)
        self._forget(seq)
        self._save_priority(seq)
        self._priorities[seq] = priority
        bisect.insort(self._order, (priority, -seq))

    @atomic
    def free(self, seq: int) -> None:
        self.cache.free(seq)
        self._forget(int(seq))

    @atomic
    def evict(self, num_tokens: int, *, below_priority: float | None = None) -> list[int]:
        """Frees sequences until `can_allocate(num_tokens)`, and returns them; if that cannot be, frees none and raises.

        The lowest priority goes first and, among equals, the newest sequence, which has had least spent on it.
        """
        op = "evict"
        ceiling = math.inf if below_priority is None else checked_priority(op, below_priority)
        shortfalls = self._shortfalls(op, num_tokens)
        victims = self._ledger.fewest_to_free(self._candidates(ceiling), shortfalls)
        if victims is None:
            candidates = list(self._candidates(ceiling))
            needs = [f"{n} more free {'pages' if group is None else group.unit}" for group, n in shortfalls.items()]
            raise OutOfPages(
                f"{op}: needs {' and '.join(needs)}, which the {len(candidates)} sequences "
                "that may be evicted do not hold"
            )
        for seq in victims:
            self.free(seq)
        return victims

    def _candidates(self, ceiling: float) -> Iterator[int]:
        """In the order of eviction. On the way it forgets the sequences that the cache itself has freed."""
        index = 0
        while index < len(self._order) and self._order[index][0] < ceiling:
            if (seq := -self._order[index][1]) in self._ledger:
                yield seq
                index += 1
            else:
                self._forget(seq)

    def _forget(self, seq: int) -> None:
        if seq in self._priorities:
            self._save_priority(seq)
            del self._order[bisect.bisect_left(self._order, (self._priorities.pop(seq), -seq))]

    def _save_priority(self, seq: int) -> None:
        self._journal.rebuild_on_undo(self._sort)
        self._journal.save_item(self._priorities, seq)

    def _sort(self) -> None:
        self._order = sorted((priority, -seq) for seq, priority in self._priorities.items())

    def _shortfalls(self, op: str, num_tokens: int) -> dict[Group | None, int]:
        return self._ledger.shortfalls(whole_number(op, "num_tokens", num_tokens), self.reserved_pages)
