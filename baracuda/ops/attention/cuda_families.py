"""The CUDA attention kernels, and their tile sizes for a problem and a card."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import dtypes
from ...backends import Limits
from ...errors import Unsupported
from ...kernel import Kernel, Scalar, TensorMap
from . import boxes
from .family import Family, arguments, constants, heads_in_tile, merge_arguments
from .spec import Spec

NAMES = ("plain", "mma", "hopper")

# The driver takes this much shared memory for each block, which a multiprocessor has beyond one block's limit.
_RESERVED_BYTES = 1024
_ROW_BYTES = 16


class _Tile(NamedTuple):
    rows: int
    heads: int
    keys: int
    # A block makes this many columns of the output, and `parts` blocks make them all.
    columns: int
    parts: int


def _round_up(n: int, unit: int) -> int:
    return n + -n % unit


def _tile(spec: Spec, rows: int, keys: int, most_columns: int, column_unit: int) -> _Tile:
    parts = -(-spec.v_head_dim // most_columns)
    return _Tile(
        rows, heads_in_tile(spec.group, rows), keys, _round_up(-(-spec.v_head_dim // parts), column_unit), parts
    )


def _tile_facts_bytes(spec: Spec, keys: int) -> int:
    return 80 + 4 * keys * ((spec.k_token_scales is not None) + (spec.v_token_scales is not None) + spec.positions)


def _warp_results_bytes(tile: _Tile) -> int:
    return 16 * tile.rows * (tile.columns + 10)


def _saturating(spec: Spec, limits: Limits, tile: _Tile) -> int:
    """Measured for 16 rows on keys and values of 256 bytes. Other shapes move fewer bytes in a step's time."""
    row_bytes = min((spec.head_dim + tile.columns) * spec.kv_dtype.itemsize, 512)
    return int(0.55 * limits.multiprocessors * tile.rows / 16 * 512 / row_bytes)


def _family(
    name: str,
    spec: Spec,
    limits: Limits,
    tile: _Tile,
    shared_bytes: int,
    most_blocks: int,
    maps: Sequence[TensorMap] = (),
    **template: Any,
) -> Family | None:
    """None if its tiles do not fit the card. `most_blocks` is how many a multiprocessor has registers for."""
    blocks = min(most_blocks, (limits.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES))
    if not blocks:
        return None
    kernel = Kernel(
        f"attention/{name}",
        [*maps, *arguments(spec), Scalar("work_words")],
        threads=384 if name == "hopper" else 128,
        shared_bytes=shared_bytes,
        min_blocks=blocks,
        overlaps_previous=True,
        tile=tile,
        shared_room=shared_bytes,
        **constants(spec),
        **template,
    )
    return Family(
        name,
        kernel,
        tile.rows,
        tile.heads,
        tile.keys,
        blocks_an_item=spec.heads // tile.heads * tile.parts,
        resident=blocks * limits.multiprocessors,
        least_span=max((512 if tile.rows > 32 else 128) // tile.keys, 1),
        saturating=_saturating(spec, limits, tile) if name == "mma" else None,
        matrix_bound=tile.rows > 32,
        persistent=name == "hopper",
    )


def _plain(spec: Spec, limits: Limits, rows: int) -> Family | None:
    tile = _tile(spec, rows, keys=128, most_columns=128, column_unit=128)
    shared_bytes = rows * _ROW_BYTES + max(4 * rows * (spec.head_dim + tile.keys), _warp_results_bytes(tile))
    return _family("plain", spec, limits, tile, shared_bytes, most_blocks=4 if rows <= 4 else 2)


def _mma(spec: Spec, limits: Limits, rows: int, keys: int, stages: int, most_blocks: int = 2) -> Family | None:
    size = spec.kv_dtype.itemsize
    tile, padded_dim = _tile(spec, rows, keys, 256, 32 // size), _round_up(spec.head_dim, 32 // size)
    own_keys = rows <= 32
    ring = stages * keys * (_round_up(size * padded_dim, 128) + _round_up(size * tile.columns, 128))
    joining = _warp_results_bytes(tile) if own_keys else 0
    shared_bytes = (
        rows * (_ROW_BYTES + 2 * padded_dim + 16) + stages * _tile_facts_bytes(spec, keys) + max(ring, joining)
    )
    shape = {"slice": keys // 4, "stages": stages, "padded_dim": padded_dim, "own_keys": own_keys}
    return _family("mma", spec, limits, tile, shared_bytes, most_blocks, (), **shape)


def _mma_for_few_rows(spec: Spec, limits: Limits, rows: int) -> Family | None:
    # Loads stay in flight through a third block where rows are short, or else a third stage if two blocks still fit.
    short = max(spec.head_dim, spec.v_head_dim) * spec.kv_dtype.itemsize <= 128 and rows == 16
    blocks = 3 if short else 2
    deep = None if short or rows > 16 else _mma(spec, limits, rows, 64, 3, blocks)
    if deep and deep.resident == blocks * limits.multiprocessors:
        return deep
    return _mma(spec, limits, rows, 64, 2, blocks) or _mma(spec, limits, rows, 64, 1, blocks)


def _mma_for_many_rows(spec: Spec, limits: Limits) -> Family | None:
    heights = (128, 64) if spec.v_head_dim <= 128 else (64,)
    shapes = [(rows, keys, stages) for stages in (2, 1) for rows in heights for keys in (64, 32)]
    return next(filter(None, (_mma(spec, limits, *shape) for shape in shapes)), None)


def _hopper(spec: Spec, limits: Limits) -> Family | None:
    if limits.arch != 90 or spec.kv_dtype.itemsize != 2 or max(spec.head_dim, spec.v_head_dim) > 256:
        return None
    loads = {"box": boxes.box_keys(spec), "whole_rows": boxes.takes_whole_rows(spec)}
    padded_dim = _round_up(spec.head_dim, 64)
    shapes = [(128, 2, 2), (128, 1, 2)] if spec.v_head_dim <= 128 else []
    for keys, q_stages, stages in (*shapes, (64, 2, 2), (64, 1, 2)):
        tile = _tile(spec, 128, keys, 256, 64)
        facts = 4 * (128 + tile.rows * _ROW_BYTES + _tile_facts_bytes(spec, keys)) + 256
        shared_bytes = 2 * (q_stages * tile.rows * padded_dim + stages * keys * (padded_dim + tile.columns)) + facts
        shape = {"slice": 32, "q_stages": q_stages, "stages": stages, **loads}
        if family := _family("hopper", spec, limits, tile, shared_bytes, 1, boxes.tensor_maps(spec), **shape):
            return family
    return None


def families(spec: Spec, limits: Limits, forced: str | None) -> tuple[Family, ...]:
    found: list[Family | None] = []
    if forced != "plain" and limits.arch >= 80 and spec.dtype != dtypes.F32:
        if forced != "hopper":
            found += [
                _mma_for_few_rows(spec, limits, rows) for rows in (16, 32) if rows == 16 or spec.v_head_dim <= 128
            ]
        hopper = None if forced == "mma" else _hopper(spec, limits)
        found.append(hopper or (None if forced == "hopper" else _mma_for_many_rows(spec, limits)))
    if not any(found) and forced in (None, "plain"):
        found = [_plain(spec, limits, rows) for rows in (4, 16)]
    if not any(found):
        raise Unsupported(
            f"kernel {forced!r} cannot serve {spec.dtype.name} queries over {spec.kv_dtype.name} keys "
            f"with head dims {spec.head_dim} and {spec.v_head_dim} on sm_{limits.arch}"
        )
    return tuple(filter(None, found))


def merge_kernel(spec: Spec, limits: Limits) -> Kernel:
    return Kernel("attention/merge", merge_arguments(spec), threads=128, overlaps_previous=True, **constants(spec))
