"""Unordered sets of blocks, from which every constructor assembles its mask without forming the whole array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..arithmetic import ceil_div
from . import bits
from .bits import FULL, Bools, Ints, Words

_STRIP_ELEMENTS = 1 << 21  # how much of a mask exists unpacked at one time


class Blocks(NamedTuple):
    """Distinct, non-empty blocks. `pattern` is FULL or an index into `words`, which is 0 outside the mask's shape."""

    rows: Ints
    cols: Ints
    pattern: Ints
    words: Words


class Grid(NamedTuple):
    """A mask's shape, cut into blocks."""

    shape: tuple[int, int]
    block_size: tuple[int, int]

    @property
    def block(self) -> tuple[int, int]:
        """The block size cut down to the shape: the same blocks, with no memory spent on what lies outside."""
        (height, width), (r, c) = self.shape, self.block_size
        return min(r, max(height, 1)), min(c, max(width, 1))

    @property
    def counts(self) -> tuple[int, int]:
        return ceil_div(self.shape[0], self.block[0]), ceil_div(self.shape[1], self.block[1])

    def extents(self, rows: Ints, cols: Ints) -> tuple[Ints, Ints]:
        """The height and width of these blocks inside the shape."""
        (height, width), (r, c) = self.shape, self.block
        return np.minimum(r, height - rows * r), np.minimum(c, width - cols * c)

    def full(self, rows: Ints, cols: Ints) -> Blocks:
        no_words = np.zeros((0, self.block[0], bits.word_count(self.block[1])), np.uint32)
        return Blocks(rows, cols, np.full(len(rows), FULL), no_words)

    def classify(self, rows: Ints, cols: Ints, words: Words) -> Blocks:
        """Drop the empty blocks, and the bits of the full ones."""
        heights, widths = self.extents(rows, cols)
        visible = bits.count(words)
        kept = visible > 0
        partial = kept & (visible < heights * widths)
        return Blocks(rows[kept], cols[kept], np.where(partial, np.cumsum(partial) - 1, FULL)[kept], words[partial])

    def from_elements(
        self, visible: Callable[[slice, slice], Bools], first_row: int = 0, first_col: int = 0
    ) -> list[Blocks]:
        """The blocks from (first_row, first_col) on, asking `visible(rows, columns)` for a strip at a time."""
        (height, width), (r, c) = self.shape, self.block
        left, across = first_col * c, self.counts[1] - first_col
        step = r * max(1, _STRIP_ELEMENTS // max(1, r * c * across))
        pieces = []
        for top in range(first_row * r, height if across else 0, step):
            bottom = min(top + step, height)
            down = ceil_div(bottom - top, r)
            strip = np.zeros((down * r, across * c), np.bool_)
            strip[: bottom - top, : width - left] = visible(slice(top, bottom), slice(left, width))
            tiled = strip.reshape(down, r, across, c)
            rows, cols = np.nonzero(np.any(tiled.any(axis=1), axis=2))
            pieces.append(self.classify(rows + top // r, cols + first_col, bits.pack(tiled[rows, :, cols])))
        return pieces

    def from_ranges(self, ranges: Sequence[tuple[Ints, Ints]]) -> list[Blocks]:
        """The blocks in which row i sees the columns start[i] <= j < end[i] of any (start, end) of `ranges`.

        Only blocks that the edge of a range crosses get bits.
        """
        height, width, (r, c) = len(ranges[0][0]), self.shape[1], self.block
        if not height or not width:
            return []
        tops, across = np.arange(0, height, r), self.counts[1]
        covered, crossed = [], []
        for start, end in ranges:
            first = np.minimum.reduceat(start, tops) // c
            last = np.maximum(ceil_div(np.maximum.reduceat(end, tops), c), first)
            inner_first = np.clip(ceil_div(np.maximum.reduceat(start, tops), c), first, last)
            inner_last = np.clip(np.minimum.reduceat(end, tops) // c, inner_first, last)
            origin = np.arange(len(tops)) * across
            covered.append(bits.runs(origin + inner_first, inner_last - inner_first)[1])
            crossed.append(bits.runs(origin + first, inner_first - first)[1])
            crossed.append(bits.runs(origin + inner_last, last - inner_last)[1])
        full = covered[0] if len(ranges) == 1 else np.unique(np.concatenate(covered))
        edge = np.unique(np.concatenate(crossed))
        if len(ranges) > 1:
            edge = edge[~np.isin(edge, full)]
        rows, cols = np.divmod(edge, across)
        row = rows[:, None] * r + np.arange(r)
        left = cols[:, None] * c
        words = np.zeros((len(edge), r, bits.word_count(c)), np.uint32)
        for start, end in ranges:
            words |= bits.span(start.take(row, mode="clip") - left, end.take(row, mode="clip") - left, c)
        words[row >= height] = 0
        return [self.full(*np.divmod(full, across)), self.classify(rows, cols, words)]
