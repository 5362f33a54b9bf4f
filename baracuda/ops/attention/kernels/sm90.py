"""Attention on wgmma with TMA, for many rows on Hopper.

TMA takes about as long over a small tile as a large one, so a TMA tile holds whole rows of K or V where it can.
"""

import math
from functools import partial
from itertools import islice, product
from typing import NamedTuple

from .... import dtypes
from ....arithmetic import round_up
from ....backends import Array, Limits
from ....kernel import TensorMap
from ..spec import Spec
from .cuda import ROW_BYTES, Tile, family_if_it_fits, tile_metadata_bytes
from .family import AttentionKernel, Family, Values

NAME = "hopper"
_WARPGROUP, _GROUP_ROWS = 128, 64
# A panel is 128 bytes of each row, swizzled in groups of 8 rows.
PANEL_BYTES, GROUP = 128, 8
_WORK_STAGES = 4
_WORK_TILE_BYTES, _BARRIER_BYTES = 128, 320


class _Shape(NamedTuple):
    rows: int
    keys: int
    q_stages: int
    stages: int
    # For 8-bit tiles that wait to be widened.
    narrow_stages: int = 0


def _dims(spec: Spec) -> dict[str, int]:
    return {"k": spec.head_dim, "v": spec.v_head_dim}


def _why_not(spec: Spec, limits: Limits) -> str | None:
    if limits.arch != 90:
        return f"it needs sm_90, and this is sm_{limits.arch}"
    if spec.dtype == dtypes.F32:
        return "it takes 16-bit and FP8 queries"
    if any(dim * spec.kv_dtype.itemsize % 16 for dim in _dims(spec).values()):
        return "it takes rows of keys and values that are multiples of 16 bytes"
    return "it takes head dims up to 256" if max(spec.head_dim, spec.v_head_dim) > 256 else None


def _tma_keys(spec: Spec) -> int:
    """The keys in a TMA tile, or 0 if pages are too small for any."""
    return 0 if spec.page_size % GROUP else math.gcd(spec.page_size, 32)


def _takes_whole_rows(spec: Spec) -> bool:
    """Whether a TMA tile holds all panels of its keys. Otherwise it holds one, and may overhang the array."""
    whole_panels = not any(dim * spec.kv_dtype.itemsize % PANEL_BYTES for dim in _dims(spec).values())
    return whole_panels and spec.page_size > 0 and spec.page_size % GROUP == 0


def _tensor_maps(spec: Spec) -> list[TensorMap]:
    keys, panel = _tma_keys(spec) or 1, PANEL_BYTES // spec.kv_dtype.itemsize
    if not _takes_whole_rows(spec):
        return [TensorMap(name, (1, keys, 1, panel)) for name in ("k_map", "v_map")]
    return [
        TensorMap(f"{name}_map", (1, keys // GROUP, dim // panel, GROUP, PANEL_BYTES // 8))
        for name, dim in _dims(spec).items()
    ]


def mapped_view(spec: Spec, stored: Array, spare: Array) -> Array:
    """`stored` is [pages, tokens, heads, D]. With no keys every load is out of bounds, and `spare` stands in."""
    whole_rows = _takes_whole_rows(spec)
    if not stored.size:
        words = spare[:4].view(dtypes.I64 if whole_rows else stored.dtype)
        return words[(None,) * (4 if whole_rows else 3)]
    if not whole_rows:
        return stored
    # A map has five axes at most, so heads lie along the last, which counts 8-byte words to reach further.
    pages, tokens, heads, dim = stored.shape
    size = stored.dtype.itemsize
    page_step, token_step, head_step = (step * size // 8 for step in stored.strides[:3])
    panel_step = PANEL_BYTES // 8
    shape = (pages, tokens // GROUP, dim * size // PANEL_BYTES, GROUP, (heads - 1) * head_step + panel_step)
    strides = (page_step, GROUP * token_step, panel_step, token_step, 1)
    return Array(stored.device, stored.owner, stored.address, shape, dtypes.I64, strides)


def _map_values(spec: Spec, values: Values) -> Values:
    return {f"{name}_map": mapped_view(spec, values[name], values["work"]) for name in "kv"}


def _widened(spec: Spec) -> str:
    """Which of "k" and "v" are stored in 8 bits and multiplied in 16."""
    return "" if spec.kv_dtype.itemsize == 2 else "v" if spec.dtype == dtypes.E4M3 else "kv"


def _prob_dtype(spec: Spec) -> dtypes.DType:
    """FP8 widens to float16 in a quarter of the instructions. Probs that carry values' scales keep their range."""
    fp8 = spec.kv_dtype in (dtypes.E4M3, dtypes.E5M2)
    return dtypes.F16 if fp8 and spec.v_token_scales is None else spec.wide_dtype


def _registers(spec: Spec, shape: _Shape) -> dict[str, int]:
    """For a thread of each kind of warpgroup. Over a block's warpgroups they add up to 512 at most."""
    if shape.rows == 3 * _GROUP_ROWS:
        return {"producer": 32, "consumer": 160}
    return {"producer": 56, "consumer": 208, "widener": 40} if _widened(spec) else {"producer": 56, "consumer": 224}


def _early_keys(spec: Spec, shape: _Shape) -> int:
    """The keys whose probs are made while PV still runs. None need be if PV is short, or a cap comes first."""
    return 0 if shape.rows == 3 * _GROUP_ROWS or spec.soft_cap else shape.keys // 4


def _metadata_stages(spec: Spec, shape: _Shape) -> int:
    """A power of two above `stages`, since the softmax reads a tile's metadata after its keys are released.

    Values' scales are read even after V is released. With a third narrow stage, that release is all that the loader
    of the fourth key tile from there waits for.
    """
    late_scales = spec.v_token_scales is not None and "k" in _widened(spec) and shape.narrow_stages > 2
    return 8 if shape.stages > 2 or late_scales else 4


def _shared_bytes(spec: Spec, shape: _Shape) -> int:
    def row_bytes(dim: int, dtype: dtypes.DType) -> int:
        return round_up(dim * dtype.itemsize, PANEL_BYTES)

    q_row, v_row = row_bytes(spec.head_dim, spec.dtype), row_bytes(spec.v_head_dim, spec.wide_dtype)
    narrow_row = max((row_bytes(_dims(spec)[name], spec.kv_dtype) for name in _widened(spec)), default=0)
    return (
        shape.q_stages * shape.rows * q_row
        + shape.keys * (shape.stages * (q_row + v_row) + shape.narrow_stages * narrow_row)
        + _WORK_STAGES * (_WORK_TILE_BYTES + shape.rows * ROW_BYTES)
        + _metadata_stages(spec, shape) * tile_metadata_bytes(spec, shape.keys)
        + _BARRIER_BYTES
    )


def _family(spec: Spec, limits: Limits, shape: _Shape) -> Family | None:
    widened = _widened(spec)
    template = {
        "slice": 32,
        "q_stages": shape.q_stages,
        "stages": shape.stages,
        "narrow_stages": shape.narrow_stages,
        "work_stages": _WORK_STAGES,
        "metadata_stages": _metadata_stages(spec, shape),
        "tma_keys": _tma_keys(spec),
        "whole_rows": _takes_whole_rows(spec),
        "widened": widened,
        "prob_dtype": _prob_dtype(spec),
        "registers": _registers(spec, shape),
        "early_keys": _early_keys(spec, shape),
    }
    return family_if_it_fits(
        NAME,
        spec,
        limits,
        Tile.of(spec, shape.rows, shape.keys, 256, 64),
        _shared_bytes(spec, shape),
        1,
        template,
        _WARPGROUP * (1 + shape.rows // _GROUP_ROWS + bool(widened)),
        _tensor_maps(spec),
        persistent=True,
        own_values=partial(_map_values, spec),
    )


def _shapes(spec: Spec) -> list[_Shape]:
    """The fastest first."""
    heights = (128, 64) if spec.v_head_dim <= 128 else (64,)
    if _widened(spec):
        choices = product((*heights, 32), (2, 1), (3, 2))
        return [_Shape(128, keys, q_stages, 2, narrow_stages) for keys, q_stages, narrow_stages in choices]
    # Short heads are bound by the softmax, which a third group overlaps. It leaves no registers for variants, and its
    # rows would straddle a mask's blocks.
    if max(_dims(spec).values()) <= 64 and not (spec.masked or spec.positions or spec.changes_scores):
        return [_Shape(3 * _GROUP_ROWS, keys=128, q_stages=2, stages=4)]
    return [_Shape(128, keys, q_stages, stages=2) for keys in heights for q_stages in (2, 1)]


def _families(spec: Spec, limits: Limits) -> list[Family]:
    return list(islice(filter(None, (_family(spec, limits, shape) for shape in _shapes(spec))), 1))


KERNEL = AttentionKernel(NAME, "cuda", _families, _why_not)
