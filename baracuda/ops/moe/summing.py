"""Adding up the results of each token's experts."""

import functools
import math
from typing import Any

import numpy as np

from ...arithmetic import ceil_div
from ...backends import Array
from ...dtypes import F32, FLOATS, DType, HostArray
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from ..dense.host import sigmoid
from ..overlap import apart_from
from ..repeat import remembered

_THREADS = 256
_MAX_TOPK = 1 << 14


@remembered
def moe_sum(
    parts: Any, *, shared: Any = None, shared_gate: Any = None, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """[T, topk, N] from `moe_gemm`, summed over topk in f32 and in a fixed order: [T, N] in the same dtype.

    `shared` [T, N] is a shared expert's result, added too: times `sigmoid(shared_gate)`, [T] or [T, 1], if given.
    """
    call = Call("moe_sum", device, stream, parts, shared, shared_gate, out)
    view = call.floats("parts", parts)
    if view.ndim != 3 or view.shape[1] > _MAX_TOPK:
        raise call.error(f"expected parts [T, topk, N] with topk at most {_MAX_TOPK}, got shape {view.shape}")
    tokens, topk, n = view.shape
    result = call.output("out", out, (tokens, n), view.dtype)
    source = apart_from(call, call.input("parts", view), result)
    if shared is None and shared_gate is not None:
        raise call.error("expected shared for shared_gate to multiply, got None")
    shared = None if shared is None else _shared(call, shared, result)
    gate = None if shared_gate is None else _gate(call, shared_gate, result)
    if call.on_cpu:
        call.compute(_sum_on_host, source, shared, gate, result)
    else:
        size = view.dtype.itemsize
        width = math.gcd(n, 16 // size) if call.limits.backend == "cuda" else 4 // size
        blocks = ceil_div(result.size, width * _THREADS)
        kernel = sum_kernel(view.dtype, width, shared is not None, None if gate is None else gate.dtype)
        more = {"shared_out": shared, "gate": gate, "gate_stride": 0 if gate is None else gate.strides[0]}
        call.launch(kernel, blocks, parts=source, out=result, count=result.size, n=n, topk=topk, **more)
    return call.finish(result)


def _shared(call: Call, shared: Any, result: Array) -> Array:
    view = call.floats("shared", shared)
    if (view.shape, view.dtype) != (result.shape, result.dtype):
        raise call.error(f"expected shared of shape {result.shape} in {result.dtype.name}, got {view}")
    placed = call.input("shared", view)
    # A thread reads only the elements that it writes.
    return placed if placed.key == result.key else apart_from(call, placed, result)


def _gate(call: Call, gate: Any, result: Array) -> Array:
    view, tokens = call.view("shared_gate", gate), len(result)
    if view.shape not in ((tokens,), (tokens, 1)):
        raise call.error(f"expected shared_gate of shape ({tokens},) or ({tokens}, 1), got {view.shape}")
    is_float = view.dtype in FLOATS
    placed = call.input("shared_gate", view, layout="any") if is_float else call.values("shared_gate", view, F32)
    return apart_from(call, placed.strided((tokens,), placed.strides[:1]), result)


@np.errstate(over="ignore", invalid="ignore")
def _sum_on_host(parts: HostArray, shared: HostArray | None, gate: HostArray | None, out: HostArray) -> None:
    sums = parts.astype(F32, copy=False).sum(axis=1)
    if shared is not None:
        sums += shared.astype(F32, copy=False) * (1 if gate is None else sigmoid(gate.astype(F32))[:, None])
    out[...] = sums


@functools.cache
def sum_kernel(dtype: DType, width: int, adds: bool, gate: DType | None) -> Kernel:
    """A thread writes `width` neighbouring elements."""
    arguments: list[Buffer | Scalar] = [Buffer("parts", dtype), Buffer("out", dtype, write=True)]
    arguments += [Scalar(name, "index") for name in ("count", "n", "topk")]
    arguments += [Buffer("shared_out", dtype)] * adds
    arguments += [] if gate is None else [Buffer("gate", gate), Scalar("gate_stride", "index")]
    constants: dict[str, Any] = {"dtype": dtype, "width": width, "adds": adds, "gated": gate is not None}
    return Kernel("moe/sum", arguments, threads=_THREADS, overlaps_previous=True, **constants)
