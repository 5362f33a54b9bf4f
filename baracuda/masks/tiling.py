"""A mask re-cut to the tiles of a kernel, whatever its own block size."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..arithmetic import ceil_div
from . import bits
from .bits import FULL, Bools, Ints, Words
from .storage import StoredMask

_EMPTY = -2
_PAINT_WORDS = 1 << 18  # bounds the temporaries
_TILINGS_KEPT = 16  # for each mask: every layer, and every sequence of a batch, asks for the same few


class MaskTiles(NamedTuple):
    """The non-empty tiles of each row tile, as compressed sparse rows. The arrays are read-only."""

    row_ptr: NDArray[np.int32]  # [row tiles + 1]
    cols: NDArray[np.int32]  # [n] column tiles, ascending within a row tile
    pattern: NDArray[np.int32]  # [n] -1 when all of the tile that is in bounds is visible, else an index into bits
    bits: Words  # [distinct patterns, tile_rows + 1, words]; 0 out of bounds; the last row is the OR of the others


class _Overlaps(NamedTuple):
    """The rectangles in which a stored block meets a tile. Bounds are relative to the tile."""

    tile: Ints
    pattern: Ints
    top: Ints
    bottom: Ints
    left: Ints
    right: Ints
    block_top: Ints
    block_left: Ints

    def select(self, which: Ints) -> _Overlaps:
        return _Overlaps(*(field[which] for field in self))


_recent: WeakKeyDictionary[StoredMask, dict[tuple[int, ...], MaskTiles]] = WeakKeyDictionary()


def tile_mask(mask: StoredMask, first_row: int, num_rows: int, tile_rows: int, tile_cols: int) -> MaskTiles:
    """Tile `num_rows` rows of the mask. Row tile r starts at row first_row + r * tile_rows; the last may be short."""
    known, key = _recent.setdefault(mask, {}), (int(first_row), int(num_rows), int(tile_rows), int(tile_cols))
    tiles = known.get(key)
    if tiles is None:
        if len(known) >= _TILINGS_KEPT:
            known.clear()
        tiles = _tile(mask, *key)
        for array in tiles:
            array.flags.writeable = False
        known[key] = tiles
    return tiles


def _tile(mask: StoredMask, first_row: int, num_rows: int, tile_rows: int, tile_cols: int) -> MaskTiles:
    across = max(1, ceil_div(mask.shape[1], tile_cols))
    overlaps = _overlaps(mask, first_row, num_rows, tile_rows, tile_cols, across)
    tiles, slot = np.unique(overlaps.tile, return_inverse=True)
    rows, cols = np.divmod(tiles, across)
    area = np.minimum(tile_rows, num_rows - rows * tile_rows) * np.minimum(tile_cols, mask.shape[1] - cols * tile_cols)
    solid = (overlaps.bottom - overlaps.top) * (overlaps.right - overlaps.left) * (overlaps.pattern == FULL)
    unsure = np.bincount(slot, solid, len(tiles)) < area  # full blocks alone do not cover these tiles

    pattern = np.full(len(tiles), FULL, np.int32)
    words = np.zeros((np.count_nonzero(unsure), tile_rows + 1, bits.word_count(tile_cols)), np.uint32)
    if len(words):
        painted = overlaps._replace(tile=(np.cumsum(unsure) - 1)[slot])
        todo, step = np.flatnonzero(unsure[slot]), _PAINT_WORDS // words[0].size
        for start in range(0, len(todo), step):
            _paint(words, mask, painted.select(todo[start : start + step]), tile_cols)
        visible = bits.count(words)
        partial = (visible > 0) & (visible < area[unsure])
        found = np.where(visible > 0, FULL, _EMPTY)
        words, found[partial] = _distinct(words[partial])
        words[:, -1] = np.bitwise_or.reduce(words, axis=1)
        pattern[unsure] = found
    kept = pattern != _EMPTY
    row_ptr = np.searchsorted(rows[kept], np.arange(ceil_div(num_rows, tile_rows) + 1))
    return MaskTiles(row_ptr.astype(np.int32), cols[kept].astype(np.int32), pattern[kept], words)


def _distinct(words: Words) -> tuple[Words, list[int]]:
    """The different patterns, and each one's index among them: a band repeats a few, which then stay in cache."""
    seen: dict[bytes, int] = {}
    index = [seen.setdefault(pattern.tobytes(), len(seen)) for pattern in words]
    return np.frombuffer(bytearray().join(seen), np.uint32).reshape(len(seen), *words.shape[1:]), index


def _stored(mask: StoredMask, row_start: int, row_end: int) -> tuple[Ints, Ints, Ints]:
    """Block row, block column and pattern of the stored blocks that hold any of these rows."""
    first = row_start // mask.block_size[0]
    last = ceil_div(row_end, mask.block_size[0]) if row_end > row_start else first
    ptr = mask.row_ptr[first : last + 1]
    entries = slice(ptr[0], ptr[-1])
    return np.repeat(np.arange(first, last), np.diff(ptr)), mask.col_idx[entries].astype(int), mask._pattern[entries]


def _overlaps(
    mask: StoredMask, first_row: int, num_rows: int, tile_rows: int, tile_cols: int, across: int
) -> _Overlaps:
    r, c = mask._grid.block
    rows, cols, pattern = _stored(mask, first_row, first_row + num_rows)
    block_top, block_left = rows * r - first_row, cols * c
    top, bottom = np.maximum(block_top, 0), np.minimum(block_top + r, num_rows)
    right = np.minimum(block_left + c, mask.shape[1])
    first_down, first_across = top // tile_rows, block_left // tile_cols
    block, tile_row = bits.runs(first_down, (bottom - 1) // tile_rows + 1 - first_down)
    strip, tile_col = bits.runs(first_across[block], ((right - 1) // tile_cols + 1 - first_across)[block])
    block, tile_row = block[strip], tile_row[strip]
    y, x = tile_row * tile_rows, tile_col * tile_cols
    block_top, block_left = block_top[block] - y, block_left[block] - x
    return _Overlaps(
        tile=tile_row * across + tile_col,
        pattern=pattern[block],
        top=np.maximum(block_top, 0),
        bottom=np.minimum(bottom[block] - y, tile_rows),
        left=np.maximum(block_left, 0),
        right=np.minimum(right[block] - x, tile_cols),
        block_top=block_top,
        block_left=block_left,
    )


def _paint(canvas: Words, mask: StoredMask, overlaps: _Overlaps, tile_cols: int) -> None:
    """Set the visible bits of each overlap in canvas[overlap.tile], a word at a time."""
    _, canvas_rows, width = canvas.shape
    which, row = bits.runs(overlaps.top, overlaps.bottom - overlaps.top)
    words = bits.span(overlaps.left, overlaps.right, tile_cols)[which]
    lines = np.flatnonzero(overlaps.pattern[which] != FULL)
    if len(lines):
        partial = which[lines]
        source = mask._words[overlaps.pattern[partial], row[lines] - overlaps.block_top[partial]]
        # Each word of the tile straddles two of the block's. Clipped reads land outside the span.
        first, shift = np.divmod(-overlaps.block_left[partial, None], 32)
        index = np.arange(len(lines))[:, None] * source.shape[1] + first + np.arange(width + 1)
        near = source.take(index, mode="clip").astype(np.int64)
        words[lines] &= ((near[:, :-1] | near[:, 1:] << 32) >> shift).astype(np.uint32)
    place = (overlaps.tile[which] * canvas_rows + row)[:, None] * width + np.arange(width)
    np.add.at(canvas.reshape(-1), place.reshape(-1), words.reshape(-1))  # blocks are disjoint, so adding is OR


def dense_window(mask: StoredMask, row_start: int, row_end: int, col_start: int, col_end: int) -> Bools:
    """`mask.to_dense()[row_start:row_end, col_start:col_end]`, at the cost of that window alone."""
    r, c = mask._grid.block
    if row_end <= row_start or col_end <= col_start:
        return np.zeros((max(0, row_end - row_start), max(0, col_end - col_start)), np.bool_)
    top, left, right = row_start // r, col_start // c, ceil_div(col_end, c)
    rows, cols, pattern = _stored(mask, row_start, row_end)
    inside = (cols >= left) & (cols < right)
    grid = np.full((ceil_div(row_end, r) - top, right - left), _EMPTY, np.int32)
    grid[rows[inside] - top, cols[inside] - left] = pattern[inside]
    block_row, within = np.divmod(np.arange(row_start, row_end), r)
    lines = grid[block_row - top]
    window = np.repeat((lines == FULL)[:, :, None], c, axis=2)
    y, x = np.nonzero(lines >= 0)
    window[y, x] = bits.unpack(mask._words[lines[y, x], within[y]], c)
    return window.reshape(len(lines), -1)[:, col_start - left * c : col_end - left * c]
