"""Embedding, RMSNorm, RoPE, the SiLU gate and casts. Arithmetic is f32 whatever the storage type."""

import sys
from numbers import Real
from typing import Any

import numpy as np

from ...backends import Array, check_host_room
from ...dtypes import F32, FLOATS, HostArray, names, resolve
from ...errors import InvalidInput
from ...layouts import INT32_MAX, unwrapped
from ...quantized import Weight
from ..call import Call, Layout
from ..gemm.weights import array_of
from ..overlap import apart_from
from ..repeat import remembered
from . import host, kernels, quantized_table


@remembered
def embedding(ids: Any, table: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """`table[ids]`, for a table `[V, D]`. A device id that is out of range gives zeros.

    A table beyond an adapter's binding limit may be given as a tuple of blocks of its rows.
    A quantised `Weight` gives float32, or the float type of `out`.
    """
    given = table if isinstance(table, tuple) and table else (table,)
    call = Call("embedding", device, stream, *map(array_of, given), ids, out)
    if any(isinstance(block, Weight) for block in given):
        return call.finish(quantized_table.look_up(call, ids, given, out))
    blocks = [call.input("table", block, FLOATS, "rows") for block in given]
    dtype = blocks[0].dtype
    if any(block.ndim != 2 or (block.shape[1], block.dtype) != (blocks[0].shape[1], dtype) for block in blocks):
        raise call.error(f"expected a table [V, D], or blocks of one with the same D and dtype, got {blocks}")
    blocks = [block for block in blocks if len(block)] or blocks[:1]
    vocabulary, width = sum(map(len, blocks)), blocks[0].shape[1]
    ids = call.indices("ids", ids, 0, vocabulary)
    result = call.output("out", out, (*ids.shape, width), dtype, _layout(ids.ndim + 1))
    if call.on_cpu:
        call.compute(host.embedding, ids, result, *blocks)
    elif result.size:
        rows, first = kernels.Rows(call.limits.backend, dtype, width), 0
        values = dict(kernels.addressing(out=result), ids=ids, vocabulary=vocabulary)
        for block in blocks:
            part = {"table": block, "table_step": block.strides[0], "first": first, "end": first + len(block)}
            call.launch(kernels.embedding(rows), rows.grid(ids.size), **values, **part)
            first += len(block)
    return call.finish(result)


@remembered
def rms_norm(
    x: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis, of at most 32,768 elements. `out` may be `x`.

    With `residual`, x is first added to it in place, and that sum is what is normalised.
    """
    call = Call("rms_norm", device, stream, x, weight, residual, out)
    x = _rows_input(call, "x", x)
    width = x.shape[-1]
    weight = call.input("weight", weight, FLOATS)
    if weight.shape != (width,):
        raise call.error(f"expected weight of shape {(width,)}, got {weight.shape}")
    if width > kernels.MAX_NORM_WIDTH:
        raise call.error(f"expected rows of at most {kernels.MAX_NORM_WIDTH} elements, got {width}")
    if not (isinstance(eps, Real) and 0 <= eps <= sys.float_info.max):
        raise call.error(f"expected eps to be a finite number that is not negative, got {eps!r}")
    arrays = {"x": x}
    if residual is not None:
        arrays["residual"] = residual = call.inout("residual", residual, (x.dtype,), _layout(x.ndim))
        if residual.shape != x.shape:
            raise call.error(f"expected residual of shape {x.shape}, got {residual.shape}")
    result = call.output("out", out, x.shape, x.dtype, _layout(x.ndim))
    if call.on_cpu:
        call.compute(host.rms_norm, x, weight, float(eps), residual, result)
    elif x.size:
        kernel = kernels.rms_norm(kernels.Rows(call.limits.backend, x.dtype, width), weight.dtype, residual is not None)
        call.launch(kernel, x.size // width, **kernels.addressing(**arrays, out=result), weight=weight, eps=float(eps))
    return call.finish(result)


def rope_table(frequencies: Any, length: int) -> HostArray:
    """The table that `rope` reads: f32 `[length, D]`, a position's D/2 cosines and then its sines.

    `frequencies` are radians a position, usually `theta ** (-arange(0, D, 2) / D)`.
    """
    try:
        speeds, length = np.asarray(frequencies, np.float64), unwrapped(length)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"rope_table: expected frequencies to be numbers: {error}") from error
    if speeds.ndim != 1 or not (isinstance(length, int | float) and 0 <= length <= INT32_MAX):
        raise InvalidInput(f"rope_table: expected frequencies [D/2] and a length, got {speeds.shape} and {length!r}")
    check_host_room(5 * int(length) * speeds.nbytes)  # the angles, their cosines and sines, and those joined
    angles = np.outer(np.arange(length), speeds)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(F32)


@remembered
def rope(x: Any, positions: Any, table: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """Rotate x `[T, H, D]` by `positions` `[T]`, pairing lanes i and i + D/2 as Llama does. `out` may be `x`.

    A token whose device position lies outside the table is left as it is.
    """
    call = Call("rope", device, stream, x, positions, table, out)
    x = _rows_input(call, "x", x)
    if x.ndim != 3 or x.shape[2] % 2:
        raise call.error(f"expected x of shape [T, H, D] with an even D, got {x.shape}")
    tokens, heads, width = x.shape
    table = call.input("table", table, (F32,))
    if table.shape[1:] != (width,):
        raise call.error(f"expected a table of shape [positions, {width}], got {table.shape}")
    positions = call.indices("positions", positions, 0, len(table), (tokens,))
    result = call.output("out", out, x.shape, x.dtype, "rows")
    if call.on_cpu:
        call.compute(host.rope, x, positions, table, result)
    elif x.size:
        half = kernels.Rows(call.limits.backend, x.dtype, width // 2)
        values = dict(kernels.addressing(x=x, out=result), positions=positions, table=table, length=len(table))
        call.launch(kernels.rope(half), half.grid(tokens * heads), **values)
    return call.finish(result)


@remembered
def silu_gate(gate: Any, up: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """`gate * sigmoid(gate) * up`, for arrays of one shape and dtype. `out` may be either."""
    call = Call("silu_gate", device, stream, gate, up, out)
    gate, up = _rows_input(call, "gate", gate), _rows_input(call, "up", up)
    if (up.shape, up.dtype) != (gate.shape, gate.dtype):
        raise call.error(f"expected up of gate's shape and dtype, got {up} and {gate}")
    result = call.output("out", out, gate.shape, gate.dtype, _layout(gate.ndim))
    if call.on_cpu:
        call.compute(host.silu_gate, gate, up, result)
    elif gate.size:
        rows = kernels.Rows(call.limits.backend, gate.dtype, gate.shape[-1])
        values = kernels.addressing(gate=gate, up=up, out=result)
        call.launch(kernels.silu_gate(rows), rows.grid(gate.size // rows.width), **values)
    return call.finish(result)


@remembered
def cast(x: Any, dtype: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """A copy of x in another of the float types, rounded to nearest."""
    call = Call("cast", device, stream, x, out)
    x, wanted = call.input("x", x, FLOATS, "any"), resolve(dtype, "cast")
    if wanted not in FLOATS:
        raise call.error(f"expected dtype to be {names(FLOATS)}, got {wanted.name}")
    result = call.output("out", out, x.shape, wanted, "any")
    call.copy(apart_from(call, x, result), result)
    return call.finish(result)


def _layout(ndim: int) -> Layout:
    """The kernels follow the strides of two outer axes."""
    return "rows" if ndim <= 3 else "packed"


def _rows_input(call: Call, name: str, x: Any) -> Array:
    view = call.view(name, x, FLOATS)
    if not view.ndim:
        raise call.error(f"expected {name} to have at least one axis, got a scalar")
    return call.input(name, view, FLOATS, _layout(view.ndim))
