"""Appending keys and values to pages: the op and its plan."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...errors import InvalidInput
from ...kernel import compile_all
from ...layouts import lives_on_device, whole_number
from ..call import Call, Layout, find_device
from ..plan import Plan, PlanInfo
from . import host
from .plan import append_kernel, append_launch
from .spec import (
    CHUNK,
    ROW_TYPES,
    PoolSpec,
    as_nhd,
    check_divisors,
    check_fresh,
    check_layout,
    check_rows,
    host_slots,
    pool_spec,
    spec_of_pages,
)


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
    bf16 arrays of the pages' shape less D, which this fills in.
    """
    call = Call("append_kv", device, stream, k_pages, v_pages, k, v)
    spec = spec_of_pages(call.op, call.view("k_pages", k_pages), call.view("v_pages", v_pages), layout)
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
    slots = call.values("slots", slots, dtypes.I32)
    if slots.ndim != 1:
        raise call.error(f"expected 1-D slots, got shape {slots.shape}")
    k, v = call.view("k", k), call.view("v", v)
    check_rows(call.op, spec, k, v, len(slots))
    as_they_are = k.dtype == v.dtype and k.dtype in ROW_TYPES
    sides = {}
    for side, rows, pages, scale in ("k", k, k_pages, k_scale), ("v", v, v_pages, v_scale):
        rows = call.input(side, rows, layout=_layout(rows)) if as_they_are else call.values(side, rows, dtypes.F32)
        pages = call.view(f"{side}_pages", pages)
        scale = _scale(call, spec, f"{side}_scale", scale, pages, layout)
        pages = as_nhd(call.op, call.inout(f"{side}_pages", pages, layout=_layout(pages)), layout)
        sides[side] = rows, pages, scale
        if call.on_cpu:
            scales = scale.host if isinstance(scale, Array) else np.array(scale, np.float32)
            call.launches.append(partial(host.append, rows.host, pages.host, slots.host, scales))
    if not call.on_cpu:
        kernel, grid, values = append_launch(spec, slots, sides)
        call.launch(kernel, grid, **values)


def _layout(array: Array) -> Layout:
    """The kernels take any strides that keep chunks whole and aligned; other arrays go through a copy."""
    alignment = min(CHUNK * array.dtype.itemsize, 16)
    steps = [step * array.dtype.itemsize for n, step in zip(array.shape[:-1], array.strides, strict=False) if n > 1]
    aligned = array.strides[-1] == 1 and all(step >= 0 and step % alignment == 0 for step in (array.address, *steps))
    return "any" if aligned else "packed"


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


class AppendPlan(Plan):
    """`append_kv` for serving: `update` the slots once a step, `run` once a layer.

    With `max_tokens`, the slots keep one address and are padded with -1, so a captured graph stays valid across
    updates, and k and v may have padding rows up to that many.
    """

    def __init__(
        self,
        slots: Any,
        *,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: Any,
        kv_dtype: Any = None,
        v_head_dim: int | None = None,
        layout: str = "NHD",
        max_tokens: int | None = None,
        device: Any = None,
    ) -> None:
        op = "AppendPlan"
        super().__init__(op, find_device(op, device, [slots]))
        self._dtype = dtypes.resolve(dtype, op)
        if self._dtype not in ROW_TYPES:
            raise InvalidInput(f"{op}: expected a dtype out of {dtypes.names(ROW_TYPES)}, got {self._dtype.name}")
        check_layout(op, layout)
        self._layout = layout
        v_head_dim = head_dim if v_head_dim is None else v_head_dim
        kv_dtype = dtype if kv_dtype is None else kv_dtype
        spec = self._spec = pool_spec(op, num_pages, page_size, num_kv_heads, head_dim, v_head_dim, kv_dtype)
        self._max_tokens = None if max_tokens is None else whole_number(op, "max_tokens", max_tokens, 1)
        self._slots = self.device.empty(self._max_tokens or 0, dtypes.I32)
        self._own(self._slots)
        self.update(slots)
        on_cpu = self.device.backend == "cpu"
        self._kernels = [] if on_cpu else [append_kernel(self._dtype, spec.kv_dtype, spec.head_dim, spec.v_head_dim)]
        compile_all(self.device, self._kernels)

    @property
    def info(self) -> PlanInfo:
        configuration = dict(asdict(self._spec), dtype=self._dtype, layout=self._layout, max_tokens=self._max_tokens)
        return PlanInfo(configuration, self.device.backend, tuple(kernel.name for kernel in self._kernels))

    def update(self, slots: Any, *, stream: Any = None) -> None:
        """Takes the next step's slots. Device slots are copied on the device."""
        self._check_open()
        call = Call(self._op, self.device, stream, slots)
        on_device = lives_on_device(slots)
        given = call.values("slots", slots, dtypes.I32) if on_device else host_slots(self._op, self._spec, slots)
        if given.ndim != 1 or len(given) > (self._max_tokens or len(given)):
            raise call.error(f"expected 1-D slots within max_tokens={self._max_tokens}, got shape {given.shape}")
        if len(given) > len(self._slots):
            self._slots = self.device.empty(2 * len(given), dtypes.I32, stream=call.stream)
            self._own(self._slots)
        padded = np.full(self._max_tokens or len(given), -1, np.int32)
        if isinstance(given, Array):
            call.copy(given, self._slots[: len(given)])
        else:
            padded[: len(given)] = given
        self.device.write(self._slots[: len(padded)], padded, call.stream)
        call.finish()
        self._source, self._count = slots, len(given)

    def can_implement(
        self, k: Any, v: Any, k_pages: Any, v_pages: Any, *, k_scale: Any = None, v_scale: Any = None
    ) -> bool:
        return self._accepts((k, v, k_pages, v_pages, k_scale, v_scale, self._count), ())

    def run(
        self,
        k: Any,
        v: Any,
        k_pages: Any,
        v_pages: Any,
        *,
        k_scale: Any = None,
        v_scale: Any = None,
        stream: Any = None,
    ) -> None:
        check_fresh(self._op, self._source)
        self._run((k, v, k_pages, v_pages, k_scale, v_scale, self._count), (), stream)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        k, v, k_pages, v_pages, k_scale, v_scale, count = inputs
        k, v = call.view("k", k, (self._dtype,)), call.view("v", v, (self._dtype,))
        spec = spec_of_pages(call.op, call.view("k_pages", k_pages), call.view("v_pages", v_pages), self._layout)
        if spec != self._spec:
            raise call.error(f"expected the planned pages, {self._spec}, got {spec}")
        if k.ndim and count <= len(k) <= (self._max_tokens or 0):
            count = len(k)
        record_append(call, spec, self._layout, k, v, k_pages, v_pages, self._slots[:count], k_scale, v_scale)
        return ()
