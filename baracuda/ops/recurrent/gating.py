"""The gates of the gated delta rule."""

from functools import partial
from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import Array
from ...errors import InvalidInput
from ..call import Call, arrays_in
from ..repeat import remembered
from . import host, spec
from .launch import launch

_THREADS = 128


@remembered
def gdn_gating(
    b: Any, a: Any, a_log: Any, dt_bias: Any, *, out: Any = None, device: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """`beta = sigmoid(b)` and `g = -exp(a_log) * softplus(a + dt_bias)`, both in float32. Returns (beta, g).

    b and a are [..., H]; a_log and dt_bias are [H].
    """
    call = Call("gdn_gating", device, stream, b, a, a_log, dt_bias, *arrays_in(out))
    b = call.view("b", b)
    if not b.shape:
        raise call.error("expected b of shape [..., H], got a scalar")
    a, heads = spec.shaped(call, "a", a, b.shape), b.shape[-1]
    spec.check_limit(call, "an element count", b.size, spec.MAX_EXTENT, minimum=0)
    a_log, dt_bias = spec.per_head(call, "a_log", a_log, heads), spec.per_head(call, "dt_bias", dt_bias, heads)
    beta, g = (call.output(f"out[{i}]", given, b.shape, dtypes.F32) for i, given in enumerate(call.outs(out, 2)))
    b, a = (spec.place(call, name, x, beta, g) for name, x in (("b", b), ("a", a)))
    record_gating(call, b, a, a_log, dt_bias, beta, g)
    beta, g = call.finish(beta, g)
    return beta, g


def record_gating(call: Call, b: Array, a: Array, a_log: Array, dt_bias: Array, beta: Array, g: Array) -> None:
    heads = b.shape[-1]
    if call.on_cpu:
        call.launches.append(partial(host.gating, b, a, a_log, dt_bias, beta, g))
    elif b.size:
        launch(
            call,
            "gating",
            ceil_div(b.size, _THREADS),
            reads={"b": _as_rows(call, b), "a": _as_rows(call, a), "a_log": a_log, "dt_bias": dt_bias},
            writes={"beta": _as_rows(call, beta), "g": _as_rows(call, g)},
            scalars={"rows": b.size // heads, "heads": heads},
            threads=_THREADS,
        )


def _as_rows(call: Call, x: Array) -> Array:
    try:
        return x.reshape(-1, x.shape[-1])
    except InvalidInput:
        return call.input("an input", x).reshape(-1, x.shape[-1])
