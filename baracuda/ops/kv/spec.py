"""What an append is, and all of its validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...dtypes import DType
from ...errors import InvalidInput
from ...layouts import Int32s, checked_int32, integer_array, whole_number

# A thread moves this many elements at once.
CHUNK = 8
PAGE_TYPES = (*dtypes.FLOATS, *dtypes.QUANTIZED)
ROW_TYPES = (*dtypes.FLOATS, dtypes.E4M3, dtypes.E5M2)


@dataclass(frozen=True)
class PoolSpec:
    """One layer's K and V pages."""

    num_pages: int
    page_size: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    kv_dtype: DType

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size


def pool_spec(
    op: str, num_pages: Any, page_size: Any, num_kv_heads: Any, head_dim: Any, v_head_dim: Any, kv_dtype: Any
) -> PoolSpec:
    spec = PoolSpec(
        whole_number(op, "num_pages", num_pages),
        whole_number(op, "page_size", page_size, 1),
        whole_number(op, "num_kv_heads", num_kv_heads, 1),
        whole_number(op, "head_dim", head_dim, 1),
        whole_number(op, "v_head_dim", v_head_dim, 1),
        dtypes.resolve(kv_dtype, op),
    )
    for dim in spec.head_dim, spec.v_head_dim:
        if dim % CHUNK:
            raise InvalidInput(f"{op}: expected a head dim that is a multiple of {CHUNK}, got {dim}")
    if spec.kv_dtype not in PAGE_TYPES:
        raise InvalidInput(f"{op}: expected pages of {dtypes.names(PAGE_TYPES)}, got {spec.kv_dtype.name}")
    if spec.num_slots >= 2**31:
        raise InvalidInput(f"{op}: expected fewer than 2**31 slots, got {num_pages} pages of {page_size}")
    return spec


def spec_of_pages(op: str, k_pages: Array, v_pages: Array, layout: str) -> PoolSpec:
    if k_pages.ndim != 4 or (k_pages.shape[:-1], k_pages.dtype) != (v_pages.shape[:-1], v_pages.dtype):
        raise InvalidInput(
            f"{op}: expected 4-D k_pages and v_pages that differ in the head dim at most, got {k_pages} and {v_pages}"
        )
    num_pages, page_size, heads, head_dim = as_nhd(op, k_pages, layout).shape
    return pool_spec(op, num_pages, page_size, heads, head_dim, v_pages.shape[-1], k_pages.dtype)


def check_layout(op: str, layout: str) -> None:
    if not isinstance(layout, str) or layout not in ("NHD", "HND"):
        raise InvalidInput(f"{op}: expected layout 'NHD' or 'HND', got {layout!r}")


def as_nhd(op: str, pages: Array, layout: str) -> Array:
    """Pages, or their scales, with the token axis before the head axis."""
    check_layout(op, layout)
    return pages if layout == "NHD" else pages.transpose(0, 2, 1, *range(3, pages.ndim))


def check_rows(op: str, spec: PoolSpec, k: Array, v: Array, tokens: int) -> None:
    for name, rows, dim in ("k", k, spec.head_dim), ("v", v, spec.v_head_dim):
        if rows.shape != (tokens, spec.num_kv_heads, dim):
            raise InvalidInput(f"{op}: expected {name} of shape {(tokens, spec.num_kv_heads, dim)}, got {rows.shape}")
        if rows.dtype not in (*ROW_TYPES, dtypes.F64):
            raise InvalidInput(f"{op}: expected {name} to hold floats, got {rows.dtype.name}")


def check_fresh(op: str, slots: Any) -> None:
    """A cache's own slots know when they have gone stale."""
    if hasattr(slots, "check_fresh"):
        slots.check_fresh(op)


def host_slots(op: str, spec: PoolSpec, slots: Any) -> Int32s:
    check_fresh(op, slots)
    checked = checked_int32(op, "slots", integer_array(op, "slots", slots), -1)
    written = np.sort(checked[checked >= 0])
    if written.size and written[-1] >= spec.num_slots:
        raise InvalidInput(f"{op}: expected slots from -1 to {spec.num_slots - 1}, got {written[-1]}")
    if (repeated := written[1:][written[1:] == written[:-1]]).size:
        raise InvalidInput(f"{op}: expected each slot once, got {repeated[0]} again")
    return checked


def check_divisors(op: str, name: str, scales: Any) -> None:
    with np.errstate(over="ignore"):
        values = np.asarray(scales).astype(np.float32)
    # Some GPUs flush smaller numbers to zero.
    usable = np.isfinite(values) & (values >= np.finfo(np.float32).smallest_normal)
    if not usable.all():
        raise InvalidInput(f"{op}: expected {name} to be positive and finite in float32, got {values[~usable].flat[0]}")
