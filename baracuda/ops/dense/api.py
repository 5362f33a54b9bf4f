"""Embedding, RMSNorm, RoPE and casts. Arithmetic is f32 whatever the storage type."""

import sys
from numbers import Real
from typing import Any

import numpy as np

from ...backends import Array, check_host_room
from ...dtypes import F32, FLOATS, HostArray, names, resolve
from ...errors import InvalidInput
from ...layouts import INT32_MAX, unwrapped, whole_number
from ...quantized import Weight
from ..call import Call
from ..gemm.weights import array_of
from ..overlap import apart_from
from ..repeat import remembered
from ..scalars import finite
from . import host, kernels, quantized_table
from .rows import layout_for, rows_input, rows_like


@remembered
def embedding(
    ids: Any, table: Any, *, scale: float = 1.0, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """`scale * table[ids]`, for a table `[V, D]`. A device id that is out of range gives zeros.

    A table beyond an adapter's binding limit may be given as a tuple of blocks of its rows.
    A quantised `Weight` gives float32, or the float type of `out`.
    """
    given = table if isinstance(table, tuple) and table else (table,)
    call = Call("embedding", device, stream, *map(array_of, given), ids, out)
    scale = finite(call, "scale", scale)
    if any(isinstance(block, Weight) for block in given):
        return call.finish(quantized_table.look_up(call, ids, given, scale, out))
    blocks = [call.input("table", block, FLOATS, "rows") for block in given]
    dtype = blocks[0].dtype
    if any(block.ndim != 2 or (block.shape[1], block.dtype) != (blocks[0].shape[1], dtype) for block in blocks):
        raise call.error(f"expected a table [V, D], or blocks of one with the same D and dtype, got {blocks}")
    blocks = [block for block in blocks if len(block)] or blocks[:1]
    vocabulary, width = sum(map(len, blocks)), blocks[0].shape[1]
    ids = call.indices("ids", ids, 0, vocabulary)
    result = call.output("out", out, (*ids.shape, width), dtype, layout_for(ids.ndim + 1))
    if call.on_cpu:
        call.compute(host.embedding, ids, scale, result, *blocks)
    elif result.size:
        rows, first = kernels.Rows(call.limits.backend, dtype, width), 0
        values = dict(kernels.addressing(out=result), ids=ids, vocabulary=vocabulary, scale=scale)
        for block in blocks:
            part = {"table": block, "table_step": block.strides[0], "first": first, "end": first + len(block)}
            call.launch(kernels.embedding(rows, scale != 1), rows.grid(ids.size), **values, **part)
            first += len(block)
    return call.finish(result)


@remembered
def rms_norm(
    x: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    x_scale: float = 1.0,
    weight_offset: float = 0.0,
    gate: Any = None,
    gate_first: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset)` along the last axis, of at most 32,768 elements.

    `weight` is [D], or [H, D] for x [..., H, D]. With `residual`, `x_scale * x` is first added to it in place, and
    that sum is what is normalised. `silu(gate)` multiplies the result or, with `gate_first`, what is normalised.
    `out` may be `x`.
    """
    call = Call("rms_norm", device, stream, x, weight, residual, gate, out)
    x = rows_input(call, "x", x)
    width, weight = x.shape[-1], _norm_weight(call, weight, x, eps)
    x_scale, weight_offset = finite(call, "x_scale", x_scale), finite(call, "weight_offset", weight_offset)
    gate_first = call.flag("gate_first", gate_first)
    if x_scale != 1 and residual is None:
        raise call.error("expected a residual for x_scale * x to be added to, got None")
    if gate_first and gate is None:
        raise call.error("expected a gate with gate_first=True, got None")
    arrays = {"x": x}
    if gate is not None:
        arrays["gate"] = gate = rows_like(call, "gate", gate, "x", x)
    if residual is not None:
        arrays["residual"] = residual = call.inout("residual", residual, (x.dtype,), layout_for(x.ndim))
        if residual.shape != x.shape:
            raise call.error(f"expected residual of shape {x.shape}, got {residual.shape}")
    result = call.output("out", out, x.shape, x.dtype, layout_for(x.ndim))
    if call.on_cpu:
        call.compute(host.rms_norm, x, weight, float(eps), residual, x_scale, weight_offset, gate, gate_first, result)
    elif x.size:
        options = kernels.NormOptions(
            adds=residual is not None,
            scales_x=x_scale != 1,
            offsets_weight=weight_offset != 0,
            per_head=weight.ndim == 2,
            gating=None if gate is None else "before" if gate_first else "after",
        )
        kernel = kernels.rms_norm(kernels.Rows(call.limits.backend, x.dtype, width), weight.dtype, options)
        scalars = {"eps": float(eps), "x_scale": x_scale, "weight_offset": weight_offset, "heads": len(weight)}
        call.launch(kernel, x.size // width, **kernels.addressing(**arrays, out=result), weight=weight, **scalars)
    return call.finish(result)


def _norm_weight(call: Call, weight: Any, x: Array, eps: Any) -> Array:
    """Also checks the norm's width and eps."""
    placed, width = call.input("weight", weight, FLOATS), x.shape[-1]
    if placed.shape not in ((width,), x.shape[-2:]):
        raise call.error(f"expected weight of shape {(width,)}, or [H, D] for x [..., H, D], got {placed.shape}")
    if width > kernels.MAX_NORM_WIDTH:
        raise call.error(f"expected rows of at most {kernels.MAX_NORM_WIDTH} elements to normalise, got {width}")
    is_number: bool = isinstance(eps, Real)
    if not (is_number and 0 <= eps <= sys.float_info.max):
        raise call.error(f"expected eps to be a finite number that is not negative, got {eps!r}")
    return placed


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
def rope(
    x: Any,
    positions: Any,
    table: Any,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Rotate x `[T, H, D]` by `positions` `[T]`, pairing lanes i and i + D/2 as Llama does. `out` may be `x`.

    `interleaved` pairs lanes 2i and 2i + 1. With `rotary_dim`, only that many leading lanes turn, and it stands for D.
    A token whose device position lies outside the table is not rotated.
    """
    call = Call("rope", device, stream, x, positions, table, out)
    x = rows_input(call, "x", x)
    if x.ndim != 3 or x.shape[2] % 2:
        raise call.error(f"expected x of shape [T, H, D] with an even D, got {x.shape}")
    tokens, heads, head_dim = x.shape
    width = head_dim if rotary_dim is None else whole_number("rope", "rotary_dim", rotary_dim)
    if width % 2 or width > head_dim:
        raise call.error(f"expected an even rotary_dim of at most {head_dim}, got {width}")
    interleaved = call.flag("interleaved", interleaved)
    table = call.input("table", table, (F32,))
    if table.shape[1:] != (width,):
        raise call.error(f"expected a table of shape [positions, {width}], got {table.shape}")
    positions = call.indices("positions", positions, 0, len(table), (tokens,))
    result = call.output("out", out, x.shape, x.dtype, "rows")
    turned = result
    if width < head_dim:
        if x.size and x.key != result.key:
            call.copy(x[..., width:], result[..., width:])
        x, turned = x[..., :width], result[..., :width]
    if call.on_cpu:
        call.compute(host.rope, x, positions, table, interleaved, turned)
    elif x.size:
        half = kernels.Rows(call.limits.backend, x.dtype, width // 2, pitch=head_dim)
        values = dict(kernels.addressing(x=x, out=turned), positions=positions, table=table, length=len(table))
        call.launch(kernels.rope(half, interleaved), half.grid(tokens * heads), **values)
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
