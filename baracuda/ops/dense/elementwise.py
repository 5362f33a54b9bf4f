"""Gates and the soft cap. Arithmetic is f32 whatever the storage type."""

from typing import Any

from ..call import Call
from ..overlap import apart_from
from ..repeat import remembered
from ..scalars import finite, positive
from . import host, kernels
from .rows import layout_for, rows_input, rows_like, view_rows

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "sigmoid")


@remembered
def silu_gate(gate: Any, up: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """`gate * sigmoid(gate) * up`, for arrays of one shape and dtype. `out` may be either."""
    call = Call("silu_gate", device, stream, gate, up, out)
    gate = rows_input(call, "gate", gate)
    up = rows_like(call, "up", up, "gate", gate)
    result = call.output("out", out, gate.shape, gate.dtype, layout_for(gate.ndim))
    if call.on_cpu:
        call.compute(host.silu_gate, gate, up, result)
    elif gate.size:
        rows = kernels.Rows(call.limits.backend, gate.dtype, gate.shape[-1])
        values = kernels.addressing(gate=gate, up=up, out=result)
        call.launch(kernels.silu_gate(rows), rows.grid(gate.size // rows.width), **values)
    return call.finish(result)


@remembered
def glu(
    gate: Any,
    up: Any = None,
    *,
    activation: str = "silu",
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """A gated linear unit: `activation(gate) * (up + up_offset)`, for arrays of one shape. `out` may be either.

    `activation` is "silu", which is `gate * sigmoid(alpha * gate)`, "gelu", "gelu_tanh" or "sigmoid". `limit` first
    clamps gate from above, and up on both sides. Without `up`, the last axis of `gate` holds both: as two halves,
    or if `interleaved` in its even and odd places.
    """
    call = Call("glu", device, stream, gate, up, out)
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise call.error(f"expected activation to be one of {', '.join(_ACTIVATIONS)}, got {activation!r:.60}")
    alpha, up_offset = finite(call, "alpha", alpha), finite(call, "up_offset", up_offset)
    limit = None if limit is None else positive(call, "limit", limit)
    if alpha != 1 and activation != "silu":
        raise call.error(f"expected alpha only with activation='silu', got it with {activation!r}")
    gate, interleaved = view_rows(call, "gate", gate), call.flag("interleaved", interleaved)
    width = gate.shape[-1] if up is not None else gate.shape[-1] // 2
    if up is None and gate.shape[-1] % 2:
        raise call.error(f"expected up, or a gate [..., 2 * N] that holds both, got shape {gate.shape}")
    if up is not None and interleaved:
        raise call.error("expected up=None with interleaved=True, since gate then holds both")
    result = call.output("out", out, (*gate.shape[:-1], width), gate.dtype, layout_for(gate.ndim))
    if interleaved:
        both = apart_from(call, rows_input(call, "gate", gate), result)
        gate, up, arrays = both[..., 0::2], both[..., 1::2], {"both": both}
    else:
        if up is None:
            both = call.input("gate", gate, layout="any")
            gate, up = both[..., :width], both[..., width:]
        gate = rows_input(call, "gate", gate)
        up = rows_like(call, "up", up, "gate", gate)
        arrays = {"gate": gate, "up": up}
    if call.on_cpu:
        call.compute(host.glu, gate, up, activation, alpha, limit, up_offset, result)
    elif result.size:
        rows = kernels.Rows(call.limits.backend, result.dtype, width)
        kernel = kernels.glu(rows, activation, interleaved, limit is not None)
        values = dict(kernels.addressing(**arrays, out=result), alpha=alpha, limit=limit or 0.0, up_offset=up_offset)
        call.launch(kernel, rows.grid(result.size // width), **values)
    return call.finish(result)


@remembered
def soft_cap(
    x: Any, cap: float | None, *, scale: float = 1.0, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """`cap * tanh(scale * x / cap)`, or `scale * x` if `cap` is None. `out` may be `x`."""
    call = Call("soft_cap", device, stream, x, out)
    x, scale = rows_input(call, "x", x), finite(call, "scale", scale)
    cap = None if cap is None else positive(call, "cap", cap)
    result = call.output("out", out, x.shape, x.dtype, layout_for(x.ndim))
    if call.on_cpu:
        call.compute(host.soft_cap, x, cap, scale, result)
    elif x.size:
        rows = kernels.Rows(call.limits.backend, x.dtype, x.shape[-1])
        values = dict(kernels.addressing(x=x, out=result), cap=cap or 0.0, scale=scale)
        call.launch(kernels.soft_cap(rows, cap is not None), rows.grid(x.size // rows.width), **values)
    return call.finish(result)
