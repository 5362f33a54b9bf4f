"""Putting block masks in the work list, cut to a family's tiles."""

from collections.abc import Sequence

import numpy as np

from ....dtypes import HostArray
from ....masks import BlockMask
from ....masks.tiling import tile_mask
from ..batch import Batch, starts
from ..kernels.family import Family
from ..work_list import FIELD, Writer


class _Tilings:
    """Writes the bits of each tiling once, however many sequences share it."""

    def __init__(self, writer: Writer, family: Family) -> None:
        self._writer, self._family = writer, family
        self._known: dict[tuple[BlockMask, int, int], tuple[HostArray, HostArray]] = {}

    def of(self, mask: BlockMask, first_row: int, rows: int) -> tuple[HostArray, HostArray]:
        """How many key tiles each query tile has, and those key tiles as the work list holds them."""
        key = mask, first_row, rows
        if key not in self._known:
            tiling = tile_mask(*key, self._family.tokens, self._family.keys)
            bits_start, pattern_words = self._writer.add(tiling.bits.view(np.int32)), np.prod(tiling.bits.shape[1:])
            offsets = np.where(tiling.pattern < 0, -1, bits_start + tiling.pattern * pattern_words)
            self._known[key] = np.diff(tiling.row_ptr), np.stack([tiling.cols, offsets], axis=1)
        return self._known[key]


def add_masks(
    writer: Writer, batch: Batch, tiles: HostArray, family: Family, first: HostArray, last: HostArray
) -> HostArray:
    """Give each query tile the key tiles of its mask that lie in [first, last); returns their counts."""
    assert batch.masks is not None
    tilings, parts = _Tilings(writer, family), []
    for seq in np.unique(tiles[:, FIELD["seq"]]).tolist():
        mask, queries = batch.masks[seq], int(batch.q_lens[seq])
        parts.append(tilings.of(mask, mask.shape[0] - queries, queries))
    row_counts, listed = map(np.concatenate, zip(*parts, strict=True))
    tile = np.repeat(np.arange(len(tiles)), row_counts)
    kept = (listed[:, 0] >= first[tile]) & (listed[:, 0] < last[tile])
    counts = np.bincount(tile[kept], minlength=len(tiles))
    tiles[:, FIELD["mask_start"]] = writer.add(listed[kept]) + 2 * starts(counts)
    tiles[:, FIELD["mask_count"]] = counts
    return counts


def add_mask_tables(writer: Writer, masks: Sequence[BlockMask], families: Sequence[Family], max_q_len: int) -> int:
    """For the scheduling kernel. Masks are tiled from their last row, which serves every query length.

    Returns the offset of (rows, columns, a table for each family) for each sequence. A table has (mask_start,
    mask_count) for each query tile, the last rows first.
    """
    records = {mask: [*mask.shape] for mask in masks}
    for family in families:
        tilings = _Tilings(writer, family)
        for mask, record in records.items():
            whole, short = divmod(mask.shape[0], family.tokens)
            wanted = max_q_len // family.tokens + 1 if family is families[-1] else 1
            parts = [tilings.of(mask, 0, short)] if short and wanted > whole else []
            rows = min(whole, wanted) * family.tokens
            parts.append(tilings.of(mask, mask.shape[0] - rows, rows))
            counts, listed = map(np.concatenate, zip(*parts, strict=True))
            record.append(writer.add(np.stack([writer.add(listed) + 2 * starts(counts), counts], axis=1)[::-1]))
    return writer.add(np.array([records[mask] for mask in masks], np.int32))
