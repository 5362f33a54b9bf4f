"""Prompts that arrive together: one computes the pages that they have in common, and the others wait for it."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from .requests import Request

# Waiting costs a step, so it must spare a request this many tokens, or half of those that it has left.
_WORTH_A_STEP = 256


class Leader(NamedTuple):
    request: Request
    length: int  # how far it has to get


def find_leader(request: Request, ahead: Iterable[Request], page_size: int) -> Leader | None:
    """The first of the running requests ahead that has yet to compute enough of this one's pages."""
    chain, start = request.chain, request.num_computed
    gain = min((len(chain.tokens) - start) // 2, _WORTH_A_STEP)
    fewest = (start + max(gain, 1) + page_size - 1) // page_size
    if fewest > (most := chain.reusable_pages()):
        return None
    for other in ahead:
        if other.num_computed < most * page_size and other.token_ids[0] == chain.tokens[0]:
            common = _common_pages(request, other, range(fewest, min(most, len(other.token_ids) // page_size) + 1))
            if common * page_size > other.num_computed:
                return Leader(other, common * page_size)
    return None


def _common_pages(request: Request, other: Request, counts: range) -> int:
    """The highest of the counts for which their first pages are the same, or 0. A key covers all that came before."""

    def differ(count: int) -> bool:
        return request.chain.key(count - 1) != other.chain.key(count - 1)

    if not counts or differ(counts[0]):
        return 0
    return counts[bisect.bisect_left(counts, True, key=differ) - 1]
