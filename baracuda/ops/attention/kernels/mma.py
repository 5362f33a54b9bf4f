"""Attention on mma.sync, for sm_80 and newer."""

from collections.abc import Iterable
from dataclasses import replace

from ....arithmetic import round_up
from ....backends import Limits
from ....dtypes import F32
from ..spec import MAX_HEAD_DIM, Spec
from .cuda import FLOAT_BYTES, ROW_BYTES, WARPS, Tile, family_if_it_fits, tile_metadata_bytes, warp_results_bytes
from .family import AttentionKernel, Family

NAME = "mma"
# K's and V's rows are swizzled in lines of this many bytes, and Q's are padded against bank conflicts.
_LINE_BYTES, _Q_PADDING_BYTES = 128, 16
# A warp has registers for this many columns of the output.
_MAX_COLUMNS = 256


def _why_not(spec: Spec, limits: Limits) -> str | None:
    if limits.arch < 80:
        return f"it needs sm_80 or newer, and this is sm_{limits.arch}"
    return "it takes 16-bit queries" if spec.dtype == F32 else None


def _saturating(spec: Spec, limits: Limits, tile: Tile) -> int:
    """Measured for 16 rows on keys and values of 256 bytes. Other shapes move fewer bytes in a key tile's time."""
    row_bytes = min((spec.head_dim + tile.columns * (not spec.v_in_k)) * spec.kv_dtype.itemsize, 512)
    return int(0.55 * limits.multiprocessors * tile.rows / 16 * 512 / row_bytes)


def _family(spec: Spec, limits: Limits, rows: int, keys: int, stages: int, max_blocks: int = 2) -> Family | None:
    size, own_keys = spec.kv_dtype.itemsize, rows <= 32
    tile, padded_dim = Tile.of(spec, rows, keys, _MAX_COLUMNS, 32 // size), round_up(spec.head_dim, 32 // size)
    k = stages * keys * round_up(size * padded_dim, _LINE_BYTES)
    v = 0 if spec.v_in_k else stages * keys * round_up(size * tile.columns, _LINE_BYTES)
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


def _is_latent(spec: Spec) -> bool:
    return spec.v_in_k and spec.head_dim > _MAX_COLUMNS


def _latent_families(spec: Spec, limits: Limits, rows: int) -> list[Family]:
    """Four warps for each 16 rows, and a ring of the same bytes whatever the keys' type."""
    size, keys = spec.kv_dtype.itemsize, 32
    tile, padded_dim = Tile.of(spec, rows, keys, MAX_HEAD_DIM, _LINE_BYTES // size), round_up(spec.head_dim, 32 // size)
    stages, threads = 4 // size, 32 * WARPS * rows // 16
    ring = stages * (keys * round_up(size * padded_dim, _LINE_BYTES) + tile_metadata_bytes(spec, keys))
    shared_bytes = ring + rows * (WARPS * keys * FLOAT_BYTES + ROW_BYTES)
    template = {"slice": keys // WARPS, "stages": stages, "padded_dim": padded_dim}
    family = family_if_it_fits("mma_latent", spec, limits, tile, shared_bytes, 256 // threads, template, threads)
    return [replace(family, name=NAME, matrix_bound=rows > 16)] if family else []


def _few_rows(spec: Spec, limits: Limits) -> Iterable[Family]:
    if _is_latent(spec):
        return _latent_families(spec, limits, 16)
    heights = (16, 32) if spec.v_head_dim <= 128 else (16,)
    return filter(None, (_with_few_rows(spec, limits, rows) for rows in heights))


def _many_rows(spec: Spec, limits: Limits) -> Iterable[Family]:
    if _is_latent(spec):
        return _latent_families(spec, limits, 32)
    heights = (128, 64) if spec.v_head_dim <= 128 else (64,)
    shapes = [(rows, keys, stages) for stages in (2, 1) for rows in heights for keys in (64, 32)]
    return list(filter(None, (_family(spec, limits, *shape) for shape in shapes)))[:1]


FEW_ROWS = AttentionKernel(NAME, "cuda", _few_rows, _why_not)
MANY_ROWS = AttentionKernel(NAME, "cuda", _many_rows, _why_not)
