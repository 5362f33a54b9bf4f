"""Attention on mma.sync, for sm_80 and newer."""

from collections.abc import Iterable

from ....arithmetic import round_up
from ....backends import Limits
from ....dtypes import F32
from ..spec import Spec
from .cuda import ROW_BYTES, WARPS, Tile, family_if_it_fits, tile_metadata_bytes, warp_results_bytes
from .family import AttentionKernel, Family

NAME = "mma"
# K's and V's rows are swizzled in lines of this many bytes, and Q's are padded against bank conflicts.
_LINE_BYTES, _Q_PADDING_BYTES = 128, 16


def _why_not(spec: Spec, limits: Limits) -> str | None:
    if limits.arch < 80:
        return f"it needs sm_80 or newer, and this is sm_{limits.arch}"
    return "it takes 16-bit queries" if spec.dtype == F32 else None


def _saturating(spec: Spec, limits: Limits, tile: Tile) -> int:
    """Measured for 16 rows on keys and values of 256 bytes. Other shapes move fewer bytes in a key tile's time."""
    row_bytes = min((spec.head_dim + tile.columns) * spec.kv_dtype.itemsize, 512)
    return int(0.55 * limits.multiprocessors * tile.rows / 16 * 512 / row_bytes)


def _family(spec: Spec, limits: Limits, rows: int, keys: int, stages: int, max_blocks: int = 2) -> Family | None:
    size, own_keys = spec.kv_dtype.itemsize, rows <= 32
    tile, padded_dim = Tile.of(spec, rows, keys, 256, 32 // size), round_up(spec.head_dim, 32 // size)
    k = stages * keys * round_up(size * padded_dim, _LINE_BYTES)
    v = stages * keys * round_up(size * tile.columns, _LINE_BYTES)
    results = warp_results_bytes(tile) if own_keys else 0
    q = rows * (spec.wide_dtype.itemsize * padded_dim + _Q_PADDING_BYTES)
    shared_bytes = max(k + v, results) + q + rows * ROW_BYTES + stages * tile_metadata_bytes(spec, keys)
    template = {"slice": keys // WARPS, "stages": stages, "padded_dim": padded_dim, "own_keys": own_keys}
    saturating = _saturating(spec, limits, tile)
    return family_if_it_fits(NAME, spec, limits, tile, shared_bytes, max_blocks, template, saturating=saturating)


def _with_few_rows(spec: Spec, limits: Limits, rows: int) -> Family | None:
    # Loads stay in flight through a third block where rows are short, or else a third stage if two blocks still fit.
    short = max(spec.head_dim, spec.v_head_dim) * spec.kv_dtype.itemsize <= 128 and rows == 16
    blocks = 3 if short else 2
    deep = None if short or rows > 16 else _family(spec, limits, rows, 64, 3, blocks)
    if deep and deep.resident == blocks * limits.multiprocessors:
        return deep
    return _family(spec, limits, rows, 64, 2, blocks) or _family(spec, limits, rows, 64, 1, blocks)


def _few_rows(spec: Spec, limits: Limits) -> Iterable[Family]:
    heights = (16, 32) if spec.v_head_dim <= 128 else (16,)
    return filter(None, (_with_few_rows(spec, limits, rows) for rows in heights))


def _many_rows(spec: Spec, limits: Limits) -> Iterable[Family]:
    heights = (128, 64) if spec.v_head_dim <= 128 else (64,)
    shapes = [(rows, keys, stages) for stages in (2, 1) for rows in heights for keys in (64, 32)]
    return list(filter(None, (_family(spec, limits, *shape) for shape in shapes)))[:1]


FEW_ROWS = AttentionKernel(NAME, "cuda", _few_rows, _why_not)
MANY_ROWS = AttentionKernel(NAME, "cuda", _many_rows, _why_not)
