"""Attention in f32 on CUDA cores, for f32 queries and for cards before sm_80."""

from collections.abc import Iterator

from ....backends import Limits
from ..spec import Spec
from .cuda import FLOAT_BYTES, ROW_BYTES, Tile, family_if_it_fits, warp_results_bytes
from .family import AttentionKernel, Family

NAME = "plain"


def _families(spec: Spec, limits: Limits) -> Iterator[Family]:
    for rows, max_blocks in ((4, 4), (16, 2)):
        tile = Tile.of(spec, rows, keys=128, max_columns=128, column_unit=128)
        q, probs = FLOAT_BYTES * rows * spec.head_dim, FLOAT_BYTES * rows * tile.keys
        shared_bytes = rows * ROW_BYTES + max(q + probs, warp_results_bytes(tile))
        if family := family_if_it_fits(NAME, spec, limits, tile, shared_bytes, max_blocks, {}):
            yield family


KERNEL = AttentionKernel(NAME, "cuda", _families)
