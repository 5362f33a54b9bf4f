"""What the CUDA attention kernels share: a tile's shape, the sizes of the templates' structs, and occupancy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ....arithmetic import ceil_div, round_up
from ....backends import Limits
from ....kernel import Kernel, Scalar, TensorMap
from ..spec import Spec
from .family import Family, arguments, constants, heads_in_tile

WARPS = 4
FLOAT_BYTES = 4
# Each template asserts that its shared memory is within the sum made of these.
ROW_BYTES = 16
_EDGE_BYTES, _SLICE_BYTES, _MAX_SLICES = 16, 16, 4
# The driver takes this much shared memory for each block, which a multiprocessor has beyond one block's limit.
_RESERVED_BYTES = 1024
_MAX_WAVES = 4


class Tile(NamedTuple):
    rows: int
    heads: int
    keys: int
    # A block makes this many columns of the output, and `parts` blocks make them all.
    columns: int
    parts: int

    @classmethod
    def of(cls, spec: Spec, rows: int, keys: int, max_columns: int, column_unit: int) -> "Tile":
        parts = ceil_div(spec.v_head_dim, max_columns)
        columns = round_up(ceil_div(spec.v_head_dim, parts), column_unit)
        return cls(rows, heads_in_tile(spec.group, rows), keys, columns, parts)


def tile_metadata_bytes(spec: Spec, keys: int) -> int:
    return _EDGE_BYTES + _MAX_SLICES * _SLICE_BYTES + FLOAT_BYTES * keys * spec.words_per_key


def warp_results_bytes(tile: Tile) -> int:
    row_max_and_sum, padded_columns = 2, tile.columns + 8
    return WARPS * tile.rows * FLOAT_BYTES * (row_max_and_sum + padded_columns)


def family_if_it_fits(
    name: str,
    spec: Spec,
    limits: Limits,
    tile: Tile,
    shared_bytes: int,
    max_blocks: int,
    template: dict[str, Any],
    threads: int = 32 * WARPS,
    maps: Sequence[TensorMap] = (),
    **traits: Any,
) -> Family | None:
    """`max_blocks` is how many a multiprocessor has registers for."""
    blocks = min(max_blocks, (limits.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES))
    if not blocks:
        return None
    kernel = Kernel(
        f"attention/{name}",
        [*maps, *arguments(spec), Scalar("work_words")],
        threads=threads,
        shared_bytes=shared_bytes,
        min_blocks=blocks,
        overlaps_previous=True,
        tile=tile,
        shared_limit=shared_bytes,
        **constants(spec),
        **template,
    )
    return Family(
        name,
        kernel,
        tile.rows,
        tile.heads,
        tile.keys,
        blocks_per_item=spec.heads // tile.heads * tile.parts,
        resident=blocks * limits.multiprocessors,
        min_span=max((512 if tile.rows > 32 else 128) // tile.keys, 1),
        matrix_bound=tile.rows > 32,
        max_grid=_MAX_WAVES * blocks * limits.multiprocessors,
        **traits,
    )
