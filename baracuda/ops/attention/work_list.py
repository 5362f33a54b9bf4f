"""The work list: the one int32 buffer through which the tile scheduler tells the kernels what to do.

It starts with a header, and all else is found through offsets, so a captured launch serves any later list.

Item      A tile of queries and one split of its keys; see ITEM_FIELDS. A block's share of an item is a work tile.
          A query's index among its keys is kv_len + back.
Query     (row of q, back, first partial, 0). Listed only for cascade, where a tile's rows are not neighbours.
Merge     (row of q, first partial, partials, batch), in ascending order of rows.
Key tile  Of a masked item: (number, offset of its bits, or -1 if all are set). The bits are
          [family.tokens + 1, ceil(family.keys / 32)] words, the last row being the OR of the others.
List      Of indices, four header words: (offset low, offset high, stride, is int64). A stride of 0 means absent.
          On CUDA the offset may lead out of the buffer, to the caller's own array.

An item's keys are [low, high): low = max(key_floor, kv_len + back_min - reach_left) and
high = min(kv_len, key_limit, kv_len + back_max + reach_right + 1). Its key tiles are those that meet that range, or
its mask's. Split s takes `span = max(min_span, ceil(key tiles / splits))` of them, from s * span on, and may be empty.
A partial result is [head, partial_row] f32: the normalised output, then row_max and row_sum. An lse alone would round
the sum away beside a huge score.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic import round_up
from ...dtypes import HostArray
from .spec import Spec

LISTS = ("pages", "lengths", "page_offsets", "q_positions", "kv_positions")
HEADER = {
    # The offset of the listed queries, or 0.
    "queries": 0,
    "merges": 1,
    "merge_count": 2,
    # The merge writes zeros to these rows of the output.
    "padding_start": 3,
    "padding_end": 4,
    # What a table on the device may claim: keys in a sequence, and page ids in a CSR table.
    "max_kv_len": 5,
    "page_count": 6,
    # With page_offsets, the table is CSR and the lengths are those of the last pages.
    **{name: 8 + 4 * place for place, name in enumerate(LISTS)},
    # For each list that runs copy in, a number that stands for the caller's array; otherwise 0.
    "fingerprints": 28,
    # FAMILY_FIELDS for each family.
    "families": 36,
}
FAMILY_FIELDS = (
    "items",
    "item_count",
    # For a persistent kernel: the blocks that take part, how many heads they work on at a time, and their counter.
    "workers",
    "heads_together",
    "tile_counter",
    *(f"unused{i}" for i in range(3)),
)
ITEM_FIELDS = (
    # Index into the table.
    "seq",
    # Index on the batch axis of dense q, k, v and out; otherwise 0.
    "batch",
    # A row of q, or an index into the listed queries.
    "first_query",
    "query_count",
    # First entry in the list of pages, or first token.
    "kv_start",
    "kv_len",
    "key_floor",
    "key_limit",
    "back_min",
    "back_max",
    # 0 for a causal sequence.
    "reach_right",
    # Whether split 0 of this item adds the sinks.
    "takes_sinks",
    # First entry in the list of kv_positions.
    "position_start",
    # The mask's key tiles, with a start of -1 for no mask, and the row of their bits that the first query has.
    "mask_start",
    "mask_count",
    "mask_row",
    "min_span",
    "splits",
    "split",
    # Query i writes partial result first_partial + i * splits + split. With -1 it writes the output.
    "first_partial",
)
FIELD = {name: index for index, name in enumerate(ITEM_FIELDS)}
QUERY_ROW, QUERY_BACK, QUERY_PARTIAL = range(3)
MERGE_WORDS = 4
# What a template needs in order to read the list.
LAYOUT: dict[str, Any] = {"HEADER": HEADER, "FAMILY_FIELDS": FAMILY_FIELDS, "ITEM_FIELDS": ITEM_FIELDS}


def header_words(families: int) -> int:
    return HEADER["families"] + families * len(FAMILY_FIELDS)


def partial_row(spec: Spec) -> int:
    return spec.v_head_dim + 4


def partial_bytes(spec: Spec) -> int:
    return 4 * spec.heads * partial_row(spec)


class Writer:
    """Lays arrays out one after another, each on 16 bytes."""

    def __init__(self, families: int) -> None:
        self.header = np.zeros(header_words(families), np.int32)
        self._parts = [(0, self.header)]
        self.size = self.header.size

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self.header[HEADER[name]] = value

    def set_family(self, index: int, **fields: int) -> None:
        for name, value in fields.items():
            self.header[header_words(index) + FAMILY_FIELDS.index(name)] = value

    def reserve(self, words: int) -> int:
        """Space that a kernel fills. After the last `add`, it costs no upload."""
        start = self.size
        self.size += round_up(words, 4)
        return start

    def add(self, values: HostArray) -> int:
        self._parts.append((self.size, values))
        return self.reserve(values.size)

    def words(self) -> HostArray:
        words = np.zeros(self._parts[-1][0] + self._parts[-1][1].size, np.int32)
        for start, values in self._parts:
            words[start : start + values.size] = values.reshape(-1)
        return words


@dataclass(frozen=True)
class Extent:
    """How much of everything a work list needs, or a plan has reserved."""

    blocks: tuple[int, ...]
    # Padding rows included.
    merges: int
    partials: int
    words: int

    def fits(self, reserved: "Extent") -> bool:
        mine, theirs = ((*e.blocks, e.merges, e.partials, e.words) for e in (self, reserved))
        return all(a <= b for a, b in zip(mine, theirs, strict=True))
