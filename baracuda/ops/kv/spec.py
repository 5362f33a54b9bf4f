"""What an append is, and all of its validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...dtypes import DType
from ...errors import InvalidInput
from ...layouts import Int32s, checked_int32, integer_array, whole_number
from ..call import Call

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
    # None where K is stored alone.
    v_head_dim: int | None
    kv_dtype: DType

    @property
    def num_slots(self) -> int:
        return self.num_pages * self.page_size

    @property
    def dims(self) -> dict[str, int]:
        """The head dim of "k", and of "v" if that is stored."""
        return {"k": self.head_dim} | ({} if self.v_head_dim is None else {"v": self.v_head_dim})


def pool_spec(
    op: str, num_pages: Any, page_size: Any, num_kv_heads: Any, head_dim: Any, v_head_dim: Any, kv_dtype: Any
) -> PoolSpec:
    spec = PoolSpec(
        whole_number(op, "num_pages", num_pages),
        whole_number(op, "page_size", page_size, 1),
        whole_number(op, "num_kv_heads", num_kv_heads, 1),
        whole_number(op, "head_dim", head_dim, 1),
        None if v_head_dim is None else whole_number(op, "v_head_dim", v_head_dim, 1),
        dtypes.resolve(kv_dtype, op),
    )
    for dim in spec.dims.values():
        if dim % CHUNK:
            raise InvalidInput(f"{op}: expected a head dim that is a multiple of {CHUNK}, got {dim}")
    if spec.kv_dtype not in PAGE_TYPES:
        raise InvalidInput(f"{op}: expected pages of {dtypes.names(PAGE_TYPES)}, got {spec.kv_dtype.name}")
    if spec.num_slots >= 2**31:
        raise InvalidInput(f"{op}: expected fewer than 2**31 slots, got {num_pages} pages of {page_size}")
    return spec


def spec_of_pages(call: Call, k_pages: Any, v_pages: Any, layout: str) -> PoolSpec:
    k, v = call.view("k_pages", k_pages), None if v_pages is None else call.view("v_pages", v_pages)
    if k.ndim != 4 or (v is not None and (k.shape[:-1], k.dtype) != (v.shape[:-1], v.dtype)):
        raise call.error(f"expected 4-D k_pages and v_pages that differ in the head dim at most, got {k} and {v}")
    num_pages, page_size, heads, head_dim = as_nhd(call.op, k, layout).shape
    return pool_spec(call.op, num_pages, page_size, heads, head_dim, None if v is None else v.shape[-1], k.dtype)


def check_layout(op: str, layout: str) -> None:
    if not isinstance(layout, str) or layout not in ("NHD", "HND"):
        raise InvalidInput(f"{op}: expected layout 'NHD' or 'HND', got {layout!r}")


def as_nhd(op: str, pages: Array, layout: str) -> Array:
    """Pages, or their scales, with the token axis before the head axis."""
    check_layout(op, layout)
    return pages if layout == "NHD" else pages.transpose(0, 2, 1, *range(3, pages.ndim))


def check_unstored(op: str, spec: PoolSpec, **given: Any) -> None:
    """Where K is stored alone, nothing may be given for V."""
    for name, value in given.items():
        if spec.v_head_dim is None and value is not None:
            raise InvalidInput(f"{op}: expected {name} to be None, since there are no pages for V")


def checked_rows(call: Call, spec: PoolSpec, k: Any, v: Any, tokens: int) -> dict[str, Array]:
    """The new rows of each side that is stored."""
    check_unstored(call.op, spec, v=v)
    sides = {name: call.view(name, x) for name, x in zip(spec.dims, (k, v), strict=False)}
    for name, rows in sides.items():
        if rows.shape != (wanted := (tokens, spec.num_kv_heads, spec.dims[name])):
            raise call.error(f"expected {name} of shape {wanted}, got {rows.shape}")
        if rows.dtype not in (*ROW_TYPES, dtypes.F64):
            raise call.error(f"expected {name} to hold floats, got {rows.dtype.name}")
    return sides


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
