"""`append_kv` for a serving loop."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...errors import InvalidInput
from ...kernel import compile_all
from ...layouts import lives_on_device, whole_number
from ..call import Call, find_device
from ..plan import Plan, PlanInfo
from .append import record_append
from .kernels import append_kernel
from .spec import (
    ROW_TYPES,
    check_fresh,
    check_layout,
    host_slots,
    pool_spec,
    spec_of_pages,
)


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
        # Only a run shows whether V comes too.
        dims = [(spec.head_dim,), tuple(spec.dims.values())]
        self._kernels = [] if on_cpu else [append_kernel(self._dtype, spec.kv_dtype, own, dtypes.I32) for own in dims]
        compile_all(self.device, self._kernels)

    @property
    def info(self) -> PlanInfo:
        configuration = dict(asdict(self._spec), dtype=self._dtype, layout=self._layout, max_tokens=self._max_tokens)
        return PlanInfo(configuration, self.device.backend, tuple(kernel.name for kernel in self._kernels[:1]))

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
        k, v = call.view("k", k, (self._dtype,)), None if v is None else call.view("v", v, (self._dtype,))
        spec = spec_of_pages(call, k_pages, v_pages, self._layout)
        if spec not in (self._spec, replace(self._spec, v_head_dim=None)):
            raise call.error(f"expected the planned pages, {self._spec}, got {spec}")
        if k.ndim and count <= len(k) <= (self._max_tokens or 0):
            count = len(k)
        record_append(call, spec, self._layout, k, v, k_pages, v_pages, self._slots[:count], k_scale, v_scale)
        return ()
