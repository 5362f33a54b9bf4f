"""Attention on wgmma with TMA, for many rows on Hopper.

TMA takes about as long over a small tile as a large one, so a TMA tile holds whole rows of K or V where it can.
"""

import math
from functools import partial

from .... import dtypes
from ....arithmetic import round_up
from ....backends import Array, Limits
from ....kernel import TensorMap
from ..spec import Spec
from .cuda import ROW_BYTES, Tile, family_if_it_fits, tile_metadata_bytes
from .family import AttentionKernel, Family, Values

NAME = "hopper"
_ROWS, _THREADS = 128, 384
# A panel is 128 bytes of each row, swizzled in groups of 8 rows.
_PANEL_BYTES, _PANEL, _GROUP = 128, 64, 8
_METADATA_STAGES = 4
_WORK_TILE_BYTES, _BARRIER_BYTES = 128, 256


def _why_not(spec: Spec, limits: Limits) -> str | None:
    if limits.arch != 90:
        return f"it needs sm_90, and this is sm_{limits.arch}"
    if spec.dtype.itemsize != 2 or spec.kv_dtype.itemsize != 2:
        return "it takes 16-bit queries and keys"
    return "it takes head dims up to 256" if max(spec.head_dim, spec.v_head_dim) > 256 else None


def _tma_keys(spec: Spec) -> int:
    """The keys in a TMA tile, or 0 if pages are too small for any."""
    return 0 if spec.page_size % _GROUP else math.gcd(spec.page_size, 32)


def _takes_whole_rows(spec: Spec) -> bool:
    """Whether a TMA tile holds all panels of its keys. Otherwise it holds one, and may overhang the array."""
    return spec.page_size > 0 and not (spec.page_size % _GROUP or spec.head_dim % _PANEL or spec.v_head_dim % _PANEL)


def _tensor_maps(spec: Spec) -> list[TensorMap]:
    keys = _tma_keys(spec) or 1
    if not _takes_whole_rows(spec):
        return [TensorMap(name, (1, keys, 1, _PANEL)) for name in ("k_map", "v_map")]
    dims = {"k_map": spec.head_dim, "v_map": spec.v_head_dim}
    return [
        TensorMap(name, (1, keys // _GROUP, dim // _PANEL, _GROUP, _PANEL_BYTES // 8)) for name, dim in dims.items()
    ]


def _mapped_view(spec: Spec, stored: Array, spare: Array) -> Array:
    """`stored` is [pages, tokens, heads, D]. With no keys every load is out of bounds, and `spare` stands in."""
    whole_rows = _takes_whole_rows(spec)
    if not stored.size:
        words = spare[:4].view(dtypes.I64 if whole_rows else stored.dtype)
        return words[(None,) * (4 if whole_rows else 3)]
    if not whole_rows:
        return stored
    # A map has five axes at most, so heads lie along the last, which counts 8-byte words to reach further.
    pages, tokens, heads, dim = stored.shape
    page_step, token_step, head_step = (step // 4 for step in stored.strides[:3])
    panel_step = _PANEL_BYTES // 8
    shape = (pages, tokens // _GROUP, dim // _PANEL, _GROUP, (heads - 1) * head_step + panel_step)
    strides = (page_step, _GROUP * token_step, panel_step, token_step, 1)
    return Array(stored.device, stored.owner, stored.address, shape, dtypes.I64, strides)


def _map_values(spec: Spec, values: Values) -> Values:
    return {f"{name}_map": _mapped_view(spec, values[name], values["work"]) for name in "kv"}


def _family(spec: Spec, limits: Limits, keys: int, q_stages: int, stages: int) -> Family | None:
    tile, size, padded_dim = Tile.of(spec, _ROWS, keys, 256, _PANEL), 2, round_up(spec.head_dim, _PANEL)
    q = q_stages * _ROWS * padded_dim * size
    k, v = stages * keys * padded_dim * size, stages * keys * tile.columns * size
    metadata = _METADATA_STAGES * (_WORK_TILE_BYTES + _ROWS * ROW_BYTES + tile_metadata_bytes(spec, keys))
    template = {
        "slice": 32,
        "q_stages": q_stages,
        "stages": stages,
        "metadata_stages": _METADATA_STAGES,
        "tma_keys": _tma_keys(spec),
        "whole_rows": _takes_whole_rows(spec),
    }
    return family_if_it_fits(
        NAME,
        spec,
        limits,
        tile,
        q + k + v + metadata + _BARRIER_BYTES,
        1,
        template,
        _THREADS,
        _tensor_maps(spec),
        persistent=True,
        own_values=partial(_map_values, spec),
    )


def _families(spec: Spec, limits: Limits) -> list[Family]:
    heights = (128, 64) if spec.v_head_dim <= 128 else (64,)
    shapes = [(keys, q_stages, 2) for keys in heights for q_stages in (2, 1)]
    return list(filter(None, (_family(spec, limits, *shape) for shape in shapes)))[:1]


KERNEL = AttentionKernel(NAME, "cuda", _families, _why_not)
