"""Appending keys and values to pages."""

from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...layouts import lives_on_device
from ..alignment import is_vectorizable
from ..call import Call, Layout
from ..repeat import remembered_with
from ..signature import Varying
from . import host
from .kernels import append_launch
from .spec import (
    CHUNK,
    ROW_TYPES,
    PoolSpec,
    as_nhd,
    check_divisors,
    check_unstored,
    checked_rows,
    host_slots,
    spec_of_pages,
)

_MIN_SCALE, _MAX_SCALE = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)


def _mark_scales(options: dict[str, Any]) -> None:
    """An FP8 model has other scales in each layer."""
    for name, argument in ("k_scale", "k_divisor"), ("v_scale", "v_divisor"):
        scale = options.get(name)
        if type(scale) is float and _MIN_SCALE <= scale <= _MAX_SCALE:
            options[name] = Varying(scale, {argument: scale})


@remembered_with(_mark_scales)
def append_kv(
    k: Any,
    v: Any,
    k_pages: Any,
    v_pages: Any,
    slots: Any,
    *,
    layout: str = "NHD",
    k_scale: Any = None,
    v_scale: Any = None,
    device: Any = None,
    stream: Any = None,
) -> None:
    """Stores row `t` of k and v, `[T, kv_heads, D]`, at `slots[t] = page * page_size + offset`; -1 skips it.

    FP8 pages store `x / scale`, saturated, with a scalar scale or one for each head. For INT8 pages the scales are
    bf16 arrays of the pages' shape less D, which this fills in. With None for v and v_pages, K is stored alone.
    """
    call = Call("append_kv", device, stream, k_pages, v_pages, k, v)
    spec = spec_of_pages(call, k_pages, v_pages, layout)
    if not lives_on_device(slots):
        slots = host_slots(call.op, spec, slots)
    record_append(call, spec, layout, k, v, k_pages, v_pages, slots, k_scale, v_scale)
    call.finish()


def record_append(
    call: Call,
    spec: PoolSpec,
    layout: str,
    k: Any,
    v: Any,
    k_pages: Any,
    v_pages: Any,
    slots: Any,
    k_scale: Any,
    v_scale: Any,
) -> None:
    """Adds an append to pages that match `spec`. Host `slots` must have been validated."""
    slots = _place_slots(call, call.view("slots", slots))
    if slots.ndim != 1:
        raise call.error(f"expected 1-D slots, got shape {slots.shape}")
    check_unstored(call.op, spec, v_scale=v_scale)
    new = checked_rows(call, spec, k, v, len(slots))
    as_they_are = all(rows.dtype == new["k"].dtype and rows.dtype in ROW_TYPES for rows in new.values())
    sides = {}
    for (side, rows), pages, scale in zip(new.items(), (k_pages, v_pages), (k_scale, v_scale), strict=False):
        rows = call.input(side, rows, layout=_layout(rows)) if as_they_are else call.values(side, rows, dtypes.F32)
        pages = call.view(f"{side}_pages", pages)
        scale = _scale(call, spec, f"{side}_scale", scale, pages, layout)
        pages = as_nhd(call.op, call.inout(f"{side}_pages", pages, layout=_layout(pages)), layout)
        sides[side] = rows, pages, scale
        if call.on_cpu:
            call.compute(host.append, rows, pages, slots, scale)
    if not call.on_cpu:
        kernel, grid, values = append_launch(spec, slots, sides)
        call.launch(kernel, grid, **values)


def _place_slots(call: Call, slots: Array) -> Array:
    """CUDA reads int32 and int64 device slots where they lie, which saves each layer the launch of a cast."""
    in_place = call.limits.backend == "cuda" and not call.is_host_value(slots) and slots.is_contiguous
    if in_place and slots.dtype in (dtypes.I32, dtypes.I64):
        return call.input("slots", slots, layout="any")
    return call.values("slots", slots, dtypes.I32)


def _layout(array: Array) -> Layout:
    """The kernels take any strides that keep chunks whole and aligned; other arrays go through a copy."""
    return "any" if is_vectorizable(array, CHUNK, min_stride=0) else "packed"


def _scale(call: Call, spec: PoolSpec, name: str, scale: Any, pages: Array, layout: str) -> Array | float:
    if spec.kv_dtype == dtypes.I8:
        scales = call.inout(f"{name}, which INT8 pages need,", scale, (dtypes.BF16,), "any")
        if scales.shape != pages.shape[:-1]:
            raise call.error(f"expected {name} of shape {pages.shape[:-1]}, got {scales.shape}")
        return as_nhd(call.op, scales, layout)
    if scale is None:
        return 1.0
    if spec.kv_dtype not in dtypes.QUANTIZED:
        raise call.error(f"expected {name} only with 8-bit pages, got it with {spec.kv_dtype.name}")
    scales = call.view(name, scale)
    if call.is_host_value(scales):
        check_divisors(call.op, name, scales.host)
        if isinstance(scale, int | float | np.generic):
            return float(scale)
    return call.values(name, scales, dtypes.F32, (spec.num_kv_heads,))
