"""How Hopper's copy engine sees K and V. It takes about as long over a small box as a large one, so boxes are few."""

import math

from ... import dtypes
from ...backends import Array
from ...kernel import TensorMap
from .spec import Spec

# A panel is 128 bytes of each row, swizzled in groups of 8 rows.
_PANEL_BYTES = 128
_PANEL = _PANEL_BYTES // 2
_GROUP = 8


def box_keys(spec: Spec) -> int:
    """The keys in a box, or 0 if pages are too small for any."""
    return 0 if spec.page_size % _GROUP else math.gcd(spec.page_size, 32)


def takes_whole_rows(spec: Spec) -> bool:
    """Whether a box holds all panels of its keys. Otherwise it holds one, and may overhang the array."""
    return spec.page_size > 0 and not (spec.page_size % _GROUP or spec.head_dim % _PANEL or spec.v_head_dim % _PANEL)


def tensor_maps(spec: Spec) -> list[TensorMap]:
    keys = box_keys(spec) or 1
    if not takes_whole_rows(spec):
        return [TensorMap(name, (1, keys, 1, _PANEL)) for name in ("k_map", "v_map")]
    dims = {"k_map": spec.head_dim, "v_map": spec.v_head_dim}
    return [
        TensorMap(name, (1, keys // _GROUP, dim // _PANEL, _GROUP, _PANEL_BYTES // 8)) for name, dim in dims.items()
    ]


def mapped_view(spec: Spec, stored: Array, spare: Array) -> Array:
    """`stored` is [pages, tokens, heads, D]. With no keys every load is out of bounds, and `spare` stands in."""
    whole_rows = takes_whole_rows(spec)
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
