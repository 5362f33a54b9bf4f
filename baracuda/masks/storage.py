"""How a mask is stored. Tiling and pictures read this, and `BlockMask` adds the public methods."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .bits import Words
from .blocks import Grid


@dataclass(frozen=True, eq=False, repr=False)
class StoredMask:
    """Block sparse rows (BSR). Empty blocks are not stored, and only partly visible ones have bits."""

    shape: tuple[int, int]
    block_size: tuple[int, int]
    row_ptr: NDArray[np.int32]
    col_idx: NDArray[np.int32]
    _pattern: NDArray[np.int32]  # for each stored block: FULL, or an index into _words
    _words: Words  # [partial blocks, block rows, words]

    @property
    def _grid(self) -> Grid:
        return Grid(self.shape, self.block_size)
