"""The work list: the one int32 buffer through which the planner tells the kernels what to do.

It starts with a header; all else is found through offsets, so a captured launch serves any later list.

Item      a tile of query tokens and one split of its keys; see ITEM_FIELDS.
Token     (query row, back, slot, 0). The query's index among its keys is kv_len + back. With a slot of -1 the
          result goes to the output; otherwise to row slot + split of the partial results.
Merge     (query row, first slot, slots, batch). With no slots the row is padding, and gets 0.
Step      of a masked item: (key tile, offset of its bits, or -1 if all are set). The bits are
          [family.tokens + 1, ceil(family.keys / 32)] words, the last row being the OR of the others.
List      of indices, four header words: (offset low, offset high, stride, is int64). A stride of 0 means absent.
          On CUDA the offset may lead out of the buffer, to the caller's own array.

An item's keys are [low, high): low = max(key_floor, kv_len + back_min - reach_left) and
high = min(kv_len, kv_len + back_max + reach_right + 1). Its steps are the key tiles that meet that range, or its
mask's. Split s takes `span = max(least_span, ceil(steps / splits))` of them, from s * span on, and may be empty.
A partial result is [slot, head, partial_row] f32: the normalised output, then its top score and the sum of
exp(score - top). An lse alone would round the sum away beside a huge score.
"""

from dataclasses import dataclass

import numpy as np

from ...dtypes import HostArray
from .spec import Spec

MAX_FAMILIES = 3
HEADER = {
    "tokens": 0,
    "merges": 1,
    "merge_count": 2,
    # The most keys that a length on the device may claim.
    "longest": 3,
    # (offset of the items, their count) for each family.
    "families": 4,
    # For a persistent family: its blocks that take part, how many heads they work on at a time, and their counter.
    "workers": 10,
    "heads_together": 11,
    "ticket": 12,
    "pages": 16,
    "lengths": 20,
    "q_positions": 24,
    "kv_positions": 28,
    # For each of those four lists that runs copy in, a number that stands for the caller's array; otherwise 0.
    "fingerprints": 32,
}
HEADER_WORDS = 40

ITEM_FIELDS = (
    # Index into the list of lengths.
    "seq",
    # Index on the batch axis of dense q, k, v and out; otherwise 0.
    "batch",
    "token_start",
    "token_count",
    # First entry in the list of pages, or first token.
    "kv_start",
    "kv_len",
    "key_floor",
    "back_min",
    "back_max",
    # Whether split 0 of this item adds the sinks.
    "takes_sinks",
    # First entry in the list of kv_positions.
    "position_start",
    # Offset and number of the steps of its mask; an offset of -1 means no mask.
    "mask_start",
    "mask_count",
    "least_span",
    "splits",
    "split",
)
TOKEN_QUERY, TOKEN_BACK, TOKEN_SLOT = range(3)
FIELD = {name: index for index, name in enumerate(ITEM_FIELDS)}


def partial_row(spec: Spec) -> int:
    return spec.v_head_dim + 4


def slot_bytes(spec: Spec) -> int:
    return 4 * spec.heads * partial_row(spec)


class Writer:
    """Lays arrays out one after another, each on 16 bytes."""

    def __init__(self) -> None:
        self.header = np.zeros(HEADER_WORDS, np.int32)
        self._parts = [(0, self.header)]
        self.size = HEADER_WORDS

    def add(self, values: HostArray) -> int:
        start = self.size
        self._parts.append((start, values))
        self.size += values.size + -values.size % 4
        return start

    def words(self) -> HostArray:
        words = np.zeros(self.size, np.int32)
        for start, values in self._parts:
            words[start : start + values.size] = values.reshape(-1)
        return words


@dataclass(frozen=True)
class Extent:
    """How much of everything a work list needs, or a plan has room for."""

    blocks: tuple[int, ...]
    merges: int
    slots: int
    words: int

    def fits(self, room: "Extent") -> bool:
        mine, theirs = ((*e.blocks, e.merges, e.slots, e.words) for e in (self, room))
        return all(a <= b for a, b in zip(mine, theirs, strict=True))
