"""Prompts that arrive together: one computes the pages that they have in common, and the others wait for it."""

import bisect
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from baracuda.arithmetic import ceil_div

from .requests import Request

# Waiting costs a step, so it must spare a request this many tokens, or half of those that it has left.
_WORTH_A_STEP = 256


class Leader(NamedTuple):
    request: Request
    length: int  # how far it has to get


class Leaders:
    """The running requests by the next page that each will fill. It holds until a step is committed."""

    def __init__(self, running: Iterable[Request], page_size: int) -> None:
        self._page_size = page_size
        self._by_next_page: dict[Hashable, list[Request]] = {}
        for request in running:
            self.add(request)

    def add(self, request: Request) -> None:
        if (index := request.num_computed // self._page_size) < len(request.token_ids) // self._page_size:
            self._by_next_page.setdefault(request.chain.key(index), []).append(request)

    def find(self, request: Request) -> Leader | None:
        """A running request ahead that has yet to compute enough of this one's pages."""
        chain, start, page_size = request.chain, request.num_computed, self._page_size
        gain = min((len(chain.tokens) - start) // 2, _WORTH_A_STEP)
        fewest = ceil_div(start + max(gain, 1), page_size)
        if not self._by_next_page or fewest > (most := chain.reusable_pages()):
            return None
        for index in range(most):
            for other in self._by_next_page.get(chain.key(index), ()):
                if other.state == "running" and other < request:
                    counts = range(fewest, min(most, len(other.token_ids) // page_size) + 1)
                    if (length := _common_pages(request, other, counts) * page_size) > other.num_computed:
                        return Leader(other, length)
        return None


def _common_pages(request: Request, other: Request, counts: range) -> int:
    """The highest of the counts for which their first pages are the same, or 0. A key covers all that came before."""

    def differ(count: int) -> bool:
        return request.chain.key(count - 1) != other.chain.key(count - 1)

    if not counts or differ(counts[0]):
        return 0
    return counts[bisect.bisect_left(counts, True, key=differ) - 1]
