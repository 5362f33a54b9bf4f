"""Attention in f32 on CUDA cores, for f32 queries and for cards before sm_80."""

from collections.abc import Iterator

from ....backends import Limits
from ..spec import Spec
from .cuda import FLOAT_BYTES, ROW_BYTES, WARPS, Tile, family_if_it_fits, warp_results_bytes
from .family import AttentionKernel, Family

NAME = "plain"
_POINTER_BYTES = 8


def _families(spec: Spec, limits: Limits) -> Iterator[Family]:
    # Wide values are dealt among a block's warps, since each further block would compute the scores again.
    own_columns = spec.v_head_dim > 256
    for rows, max_blocks in ((4, 4), (16, 2)):
        tile = Tile.of(spec, rows, keys=128, max_columns=128 * (WARPS if own_columns else 1), column_unit=128)
        q, probs = FLOAT_BYTES * rows * spec.head_dim, FLOAT_BYTES * rows * tile.keys
        exchanged = 2 * WARPS * rows * FLOAT_BYTES + tile.keys * _POINTER_BYTES
        used = q + probs + exchanged if own_columns else max(q + probs, warp_results_bytes(tile))
        shared_bytes, template = rows * ROW_BYTES + used, {"own_columns": own_columns}
        if family := family_if_it_fits(NAME, spec, limits, tile, shared_bytes, max_blocks, template):
            yield family


KERNEL = AttentionKernel(NAME, "cuda", _families)
