"""Pictures of a mask, for a terminal and for a notebook."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..arithmetic import ceil_div
from . import bits
from .bits import FULL
from .storage import StoredMask

_SHADES = "·░▒▓█"
_SVG_CELLS, _SVG_PIXELS = 64, 320


def _density(mask: StoredMask, size: int) -> NDArray[np.float64]:
    """The visible share of each cell, on a grid of at most size x size."""
    if not all(mask.shape):
        return np.zeros((0, 0))
    r, c = mask._grid.block
    row_edges, col_edges = (np.arange(min(size, n) + 1) * n // min(size, n) for n in mask.shape)
    cells = []
    for top, bottom in pairwise(row_edges.tolist()):
        seen_by = np.zeros((ceil_div(mask.shape[1], c), c), np.int64)  # how many of these rows see each key
        for block_row in range(top // r, ceil_div(bottom, r)):
            first, last = max(top - block_row * r, 0), min(bottom - block_row * r, r)
            entries = slice(*mask.row_ptr[block_row : block_row + 2])
            cols, pattern = mask.col_idx[entries], mask._pattern[entries]
            full = pattern == FULL
            seen_by[cols[full]] += last - first
            seen_by[cols[~full]] += bits.unpack(mask._words[pattern[~full], first:last], c).sum(axis=1)
        cells.append(np.add.reduceat(seen_by.reshape(-1)[: mask.shape[1]], col_edges[:-1]))
    shares: NDArray[np.float64] = np.array(cells) / np.outer(np.diff(row_edges), np.diff(col_edges))
    return shares


def text(mask: StoredMask, size: int) -> str:
    """Two characters a cell, which is about square. Only an empty cell is a dot, and only a full one is solid."""
    density = _density(mask, size)
    shades = np.ceil(density * 3).astype(int) + (density == 1)
    return "\n".join("".join(_SHADES[shade] * 2 if shade else "· " for shade in row).rstrip() for row in shades)


def svg(mask: StoredMask) -> str:
    density = _density(mask, _SVG_CELLS)
    rows, cols = density.shape
    pixels = _SVG_PIXELS // max(rows, cols, 1)
    cells = "".join(
        f'<rect x="{x}" y="{y}" width="1" height="1" opacity="{0.25 + 0.75 * density[y, x]:.2f}"/>'
        for y, x in np.argwhere(density)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{cols * pixels}" height="{rows * pixels}" '
        f'viewBox="0 0 {cols} {rows}" shape-rendering="crispEdges"><title>{mask!r}</title>'
        f'<rect width="{cols}" height="{rows}" fill="#eceff4"/><g fill="#1f5fa8">{cells}</g></svg>'
    )
