"""The block-sparse mask type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InvalidInput
from . import bits as packed
from . import checks, pictures
from .bits import FULL, Bools, Ints
from .blocks import Blocks, Grid
from .checks import DEFAULT_BLOCK, BlockSize
from .storage import StoredMask
from .tiling import dense_window


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask(StoredMask):
    """Which keys each query sees, as compressed sparse rows of blocks. Immutable.

    Empty blocks are not stored, and only partly visible ones have bits. Make one with `from_dense`, `from_csr`,
    `from_function` or a builder in `baracuda.masks`.
    """

    @classmethod
    def from_dense(cls, visible: ArrayLike, block_size: BlockSize = DEFAULT_BLOCK) -> BlockMask:
        """From booleans [queries, keys], true where the key is visible."""
        op = "BlockMask.from_dense"
        array = checks.booleans(op, "visible", visible)
        if array.ndim != 2:
            raise InvalidInput(f"{op}: expected visible of shape [queries, keys], got {array.shape}")
        grid = Grid((array.shape[0], array.shape[1]), checks.pair(op, "block_size", block_size, 1))
        return assemble(grid, grid.from_elements(lambda rows, cols: array[rows, cols]))

    @classmethod
    def from_function(
        cls,
        function: Callable[[Any, Any], Any],
        shape: tuple[int, int] | int,
        block_size: BlockSize = DEFAULT_BLOCK,
        *,
        q_offset: int = 0,
    ) -> BlockMask:
        """From `function(q_pos, kv_pos)`, called on broadcasting integer arrays, a strip of rows at a time.

        Row i has q_pos = q_offset + i: for the last queries of a sequence, q_offset is keys - queries.
        """
        op = "BlockMask.from_function"
        grid = Grid(checks.pair(op, "shape", shape, 0), checks.pair(op, "block_size", block_size, 1))
        offset = checks.whole(op, "q_offset", q_offset, -(2**31))

        def visible(rows: slice, cols: slice) -> Bools:
            q_pos, kv_pos = np.ogrid[rows, cols]
            try:
                result = np.broadcast_to(function(q_pos + offset, kv_pos), (q_pos.size, kv_pos.size))
            except (TypeError, ValueError) as error:
                raise InvalidInput(
                    f"{op}: expected a function of (q_pos, kv_pos) that works on arrays ({error}); "
                    "write & | ~ and np.where in place of and, or, not and if"
                ) from error
            return checks.booleans(op, "the function's result", result)

        return assemble(grid, grid.from_elements(visible))

    @classmethod
    def from_csr(
        cls,
        row_ptr: ArrayLike,
        col_idx: ArrayLike,
        shape: tuple[int, int] | int,
        block_size: BlockSize,
        bits: ArrayLike | None = None,
    ) -> BlockMask:
        """From the column indices of each row of blocks; `shape` counts elements.

        Blocks are wholly visible unless `bits`, booleans [len(col_idx), *block_size], is given. Unsorted columns are
        sorted, and a block that is named twice is the union of its entries.
        """
        op = "BlockMask.from_csr"
        grid = Grid(checks.pair(op, "shape", shape, 0), checks.pair(op, "block_size", block_size, 1))
        cols = checks.integers(op, "col_idx", col_idx)
        rows = _csr_rows(op, grid, checks.integers(op, "row_ptr", row_ptr), cols)
        _, first, group = np.unique(rows * grid.counts[1] + cols, return_index=True, return_inverse=True)
        rows, cols = rows[first], cols[first]
        if bits is None:
            return assemble(grid, [grid.full(rows, cols)])
        visible, expected = checks.booleans(op, "bits", bits), (len(group), *grid.block_size)
        if visible.shape != expected and (visible.size or len(group)):
            raise InvalidInput(f"{op}: expected bits of shape {expected}, got {visible.shape}")
        given = packed.pack(visible.reshape(expected)[:, : grid.block[0], : grid.block[1]])
        words = given[first]
        repeats = np.flatnonzero(first[group] != np.arange(len(group)))
        np.bitwise_or.at(words, group[repeats], given[repeats])
        heights, widths = grid.extents(rows, cols)
        words &= packed.span(np.zeros_like(widths), widths, grid.block[1])[:, None]
        words[np.arange(grid.block[0]) >= heights[:, None]] = 0
        return assemble(grid, [grid.classify(rows, cols, words)])

    def to_dense(self) -> Bools:
        """Booleans [queries, keys], true where the key is visible."""
        return dense_window(self, 0, self.shape[0], 0, self.shape[1])

    @cached_property
    def sparsity(self) -> float:
        """The masked share of elements."""
        full = self._pattern == FULL
        rows = np.repeat(np.arange(len(self.row_ptr) - 1), np.diff(self.row_ptr))
        heights, widths = self._grid.extents(rows[full], self.col_idx[full].astype(np.int64))
        visible = int((heights * widths).sum() + packed.count(self._words).sum())
        return 1 - visible / (self.shape[0] * self.shape[1]) if all(self.shape) else 0.0

    @property
    def block_sparsity(self) -> float:
        """The share of blocks that are empty, and so are never read."""
        down, across = self._grid.counts
        return 1 - len(self.col_idx) / (down * across) if down and across else 0.0

    @property
    def nbytes(self) -> int:
        """The size of the mask as it is stored."""
        return sum(array.nbytes for array in (self.row_ptr, self.col_idx, self._pattern, self._words))

    def picture(self, size: int = 32) -> str:
        """The mask as text, in at most `size` cells each way. The darker a cell, the more of it is visible."""
        return pictures.text(self, checks.whole("BlockMask.picture", "size", size, 1))

    def __repr__(self) -> str:
        return (
            f"BlockMask(shape={self.shape}, block_size={self.block_size}, blocks={len(self.col_idx)}, "
            f"partial={len(self._words)}, sparsity={self.sparsity:.1%})"
        )

    def __str__(self) -> str:
        return f"{self!r}\n{self.picture()}"

    def _repr_svg_(self) -> str:
        return pictures.svg(self)


def _csr_rows(op: str, grid: Grid, row_ptr: Ints, cols: Ints) -> Ints:
    """Check a CSR structure, and give the block row of each entry."""
    down, across = grid.counts
    if len(row_ptr) != down + 1:
        raise InvalidInput(
            f"{op}: expected row_ptr to have {down + 1} entries for {grid.shape[0]} rows in blocks of "
            f"{grid.block_size[0]}, got {len(row_ptr)}"
        )
    if row_ptr[0] != 0 or row_ptr[-1] != len(cols):
        raise InvalidInput(
            f"{op}: expected row_ptr to run from 0 to len(col_idx) = {len(cols)}, got {row_ptr[0]} to {row_ptr[-1]}"
        )
    counts = np.diff(row_ptr)
    if (counts < 0).any():
        i = int(np.argmax(counts < 0))
        raise InvalidInput(f"{op}: expected row_ptr never to decrease, got {row_ptr[i]} then {row_ptr[i + 1]} at {i}")
    outside = (cols < 0) | (cols >= across)
    if outside.any():
        i = int(np.argmax(outside))
        raise InvalidInput(f"{op}: expected col_idx in range 0 to {across - 1}, got col_idx[{i}] = {cols[i]}")
    return np.repeat(np.arange(down), counts)


def assemble(grid: Grid, pieces: Sequence[Blocks]) -> BlockMask:
    """The mask made of disjoint sets of blocks."""
    nothing = np.zeros(0, np.int64)
    pieces = [grid.full(nothing, nothing), *pieces]
    bases = np.cumsum([0, *(len(piece.words) for piece in pieces[:-1])])
    patterns = [np.where(p.pattern == FULL, FULL, p.pattern + base) for p, base in zip(pieces, bases, strict=True)]
    rows, cols = np.concatenate([p.rows for p in pieces]), np.concatenate([p.cols for p in pieces])
    order = np.argsort(rows * grid.counts[1] + cols, kind="stable")
    row_ptr = np.searchsorted(rows[order], np.arange(grid.counts[0] + 1)).astype(np.int32)
    col_idx, pattern = cols[order].astype(np.int32), np.concatenate(patterns)[order].astype(np.int32)
    words = np.concatenate([piece.words for piece in pieces])
    for array in (row_ptr, col_idx, pattern, words):
        array.flags.writeable = False
    return BlockMask(grid.shape, grid.block_size, row_ptr, col_idx, pattern, words)
