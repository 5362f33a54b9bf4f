"""Masks for the common patterns. None of them forms the n x n array."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from ..layouts import switch
from . import checks
from .bits import Bools, Ints
from .block_mask import BlockMask, assemble
from .blocks import Grid
from .checks import DEFAULT_BLOCK, BlockSize
from .trees import checked_parents, subtree_spans


def _square(op: str, n: int, block_size: BlockSize) -> tuple[Grid, Ints]:
    n = checks.whole(op, "n", n)
    return Grid((n, n), checks.pair(op, "block_size", block_size, 1)), np.arange(n)


def _band(op: str, row: Ints, window: int, causal: bool) -> tuple[Ints, Ints]:
    window, causal = checks.whole(op, "window", window), switch(op, "causal", causal)
    return np.maximum(row - window, 0), row + 1 if causal else np.minimum(row + window + 1, len(row))


def dense(n: int, *, block_size: BlockSize = DEFAULT_BLOCK) -> BlockMask:
    """Every query sees every key."""
    grid, row = _square("masks.dense", n, block_size)
    return assemble(grid, grid.from_ranges([(np.zeros_like(row), np.full_like(row, n))]))


def causal(n: int, *, block_size: BlockSize = DEFAULT_BLOCK) -> BlockMask:
    """Query i sees the keys j <= i."""
    grid, row = _square("masks.causal", n, block_size)
    return assemble(grid, grid.from_ranges([(np.zeros_like(row), row + 1)]))


def sliding(n: int, window: int, causal: bool = True, *, block_size: BlockSize = DEFAULT_BLOCK) -> BlockMask:
    """Query i sees itself and the `window` keys before it, and unless `causal` the `window` keys after it."""
    grid, row = _square("masks.sliding", n, block_size)
    return assemble(grid, grid.from_ranges([_band("masks.sliding", row, window, causal)]))


def global_local(
    n: int, global_tokens: int, window: int, causal: bool = False, *, block_size: BlockSize = DEFAULT_BLOCK
) -> BlockMask:
    """A query sees a key if either is among the first `global_tokens`, or they are at most `window` apart."""
    op = "masks.global_local"
    grid, row = _square(op, n, block_size)
    count, causal = checks.whole(op, "global_tokens", global_tokens), switch(op, "causal", causal)
    end = np.minimum(row + 1, count) if causal else np.where(row < count, len(row), count)
    return assemble(grid, grid.from_ranges([(np.zeros_like(row), end), _band(op, row, window, causal)]))


def tree(
    prompt_len: int, parents: ArrayLike, *, nodes_only: bool = False, block_size: BlockSize = DEFAULT_BLOCK
) -> BlockMask:
    """A causal prompt, then a tree of draft tokens. A node sees the prompt, its ancestors and itself.

    `parents[i]` is the index of an earlier node, or -1 for a root. `nodes_only` leaves out the prompt's rows, which
    verification does not use and which grow with the square of its length.
    """
    op = "masks.tree"
    prompt, nodes_only = checks.whole(op, "prompt_len", prompt_len), switch(op, "nodes_only", nodes_only)
    enter, leave = subtree_spans(checked_parents(op, parents))
    prompt_rows = 0 if nodes_only else prompt
    grid = Grid((prompt_rows + len(enter), prompt + len(enter)), checks.pair(op, "block_size", block_size, 1))

    def visible(rows: slice, cols: slice) -> Bools:
        # A key is visible to the tokens inside its span. The prompt is a chain above the roots.
        query = np.arange(rows.start, rows.stop)[:, None] - prompt_rows
        key = np.arange(cols.start, cols.stop) - prompt
        seen: Bools = (key < 0) & (key <= query)
        if len(enter):
            place = enter.take(query, mode="clip")
            inside = (enter.take(key, mode="clip") <= place) & (place < leave.take(key, mode="clip"))
            seen |= inside & (key >= 0) & (query >= 0)
        return seen

    # Only the corner that holds nodes is worked out by element: above it is a triangle, and left of it all is visible.
    top = prompt_rows // grid.block[0]
    row = np.arange(top * grid.block[0])
    left = (prompt if nodes_only else len(row)) // grid.block[1]
    rows, cols = np.mgrid[top : grid.counts[0], :left]
    triangle = grid.from_ranges([(np.zeros_like(row), row + 1)])
    return assemble(grid, [*triangle, grid.full(rows.ravel(), cols.ravel()), *grid.from_elements(visible, top, left)])
