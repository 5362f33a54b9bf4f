"""Latent attention (MLA) on wgmma with TMA, for Hopper. V is read as a part of K, and few rows are padded to 64."""

import math
from dataclasses import replace
from functools import partial

from .... import dtypes
from ....backends import Limits
from ....kernel import TensorMap
from ..spec import Spec
from .cuda import FLOAT_BYTES, ROW_BYTES, Tile, family_if_it_fits, tile_metadata_bytes
from .family import AttentionKernel, Family, Values
from .sm90 import GROUP, NAME, PANEL_BYTES, mapped_view

_ROWS, _KEYS, _SLICE, _THREADS = 64, 64, 32, 512
_PANEL = PANEL_BYTES // 2
_STAGES, _WORK_STAGES, _FOUND_STAGES = 2, 3, 3
_WORK_TILE_BYTES, _BARRIER_BYTES, _PLACES_BYTES = 128, 320, 656
# A key tile is so much work that two are worth a split.
_MIN_SPAN = 2


def _why_not(spec: Spec, limits: Limits) -> str | None:
    if limits.arch != 90:
        return f"it needs sm_90, and this is sm_{limits.arch}"
    fits = spec.v_head_dim in (256, 512) and spec.head_dim > spec.v_head_dim and not spec.head_dim % _PANEL
    if spec.dtype == dtypes.F32 or not (spec.v_in_k and fits):
        return "latents need 16-bit or FP8 queries, and V as 256 or 512 lanes of a K wider by a multiple of 64"
    return None


def _tma_keys(spec: Spec) -> int:
    """The keys in a TMA tile, or 0 where threads load them."""
    usable = spec.page_size and not spec.page_size % GROUP and spec.kv_dtype.itemsize == 2
    return math.gcd(spec.page_size, _SLICE) if usable else 0


def _map_values(spec: Spec, values: Values) -> Values:
    unused = values["work"][:4].view(dtypes.I64)[(None,) * 4]
    view = mapped_view(spec, values["k"], values["work"]) if _tma_keys(spec) else unused
    return {"front_map": view, "back_map": view}


def _shared_bytes(spec: Spec) -> int:
    tiles = (_ROWS + _STAGES * _KEYS) * spec.head_dim * spec.wide_dtype.itemsize
    work = _WORK_STAGES * (_WORK_TILE_BYTES + _ROWS * ROW_BYTES)
    found = _FOUND_STAGES * (tile_metadata_bytes(spec, _KEYS) + _PLACES_BYTES)
    return tiles + work + found + (_STAGES + 1) * _ROWS * FLOAT_BYTES + _BARRIER_BYTES


def _families(key_bytes: int, spec: Spec, limits: Limits) -> list[Family]:
    if spec.kv_dtype.itemsize != key_bytes:
        return []
    front, groups = spec.v_head_dim // 2, max(_tma_keys(spec) // GROUP, 1)
    maps = [
        TensorMap(name, (1, groups, lanes // _PANEL, GROUP, PANEL_BYTES // 8))
        for name, lanes in (("front_map", front), ("back_map", spec.head_dim - front))
    ]
    stages = {"stages": _STAGES, "work_stages": _WORK_STAGES, "found_stages": _FOUND_STAGES}
    family = family_if_it_fits(
        "hopper_mla",
        spec,
        limits,
        Tile.of(spec, _ROWS, _KEYS, spec.v_head_dim, _PANEL),
        _shared_bytes(spec),
        1,
        {"slice": _SLICE, "tma_keys": _tma_keys(spec), **stages},
        _THREADS,
        maps,
        persistent=True,
        own_values=partial(_map_values, spec),
    )
    return [replace(family, name=NAME, min_span=_MIN_SPAN)] if family else []


# Over 16-bit keys it is the fastest even for few rows. Over 8-bit keys, mma.sync's few rows come before it.
OVER_16_BITS = AttentionKernel(NAME, "cuda", partial(_families, 2), _why_not)
OVER_8_BITS = AttentionKernel(NAME, "cuda", partial(_families, 1), _why_not)
