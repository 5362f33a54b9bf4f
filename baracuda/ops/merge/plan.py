"""Validation and the launch of a merge."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import dtypes
from ...backends import Array
from ...dtypes import F32, DType
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from . import host

_THREADS = 128


class State(NamedTuple):
    """Outputs [..., D] and their lse [...]."""

    out: Array
    lse: Array


def _geometry(dtype: DType, width: int) -> tuple[int, int]:
    """The elements that a thread moves at once, and the threads of a row."""
    vector = math.gcd(width, 16 // dtype.itemsize)
    return vector, min(32, 1 << max(0, width // vector - 1).bit_length())


@functools.cache
def _kernel(dtype: DType, vector: int, lanes: int, counted: bool) -> Kernel:
    arguments: list[Buffer | Scalar] = [
        *(Buffer(name, dtype) for name in ("first", "rest")),
        *(Buffer(name, F32) for name in ("first_lse", "rest_lse")),
        Buffer("live", dtypes.I32),
        # With an odd width, two rows of 16-bit elements share a word.
        Buffer("out", dtype, write=True, word="atomic<u32>" if vector * dtype.itemsize < 4 else None),
        Buffer("lse", F32, write=True),
        Scalar("rows", "index"),
        Scalar("width"),
        Scalar("states"),
    ]
    return Kernel("merge/states", arguments, threads=_THREADS, dtype=dtype, vector=vector, lanes=lanes, counted=counted)


def merge_kernel(dtype: DType, width: int, counted: bool) -> Kernel:
    """A `counted` kernel reads from the device how many of the states to merge."""
    return _kernel(dtype, *_geometry(dtype, width), counted)


def _state(call: Call, out: Any, lse: Any, least_axes: int) -> State:
    values, logs = call.view("the outputs", out, dtypes.FLOATS), call.view("the lse", lse)
    if values.ndim < least_axes or logs.shape != values.shape[:-1]:
        expected = "[states, ..., D] and lse [states, ...]" if least_axes > 1 else "[..., D] and lse [...]"
        raise call.error(f"expected outputs {expected}, got {values.shape} and {logs.shape}")
    return State(call.input("the outputs", values), call.values("the lse", logs, F32))


def gather(call: Call, outs: Sequence[Any], lses: Sequence[Any]) -> list[State]:
    """Separate states on the device, as one or two stacks."""
    first, *rest = (_state(call, out, lse, 1) for out, lse in zip(outs, lses, strict=True))
    for other in rest:
        if (other.out.shape, other.out.dtype) != (first.out.shape, first.out.dtype):
            raise call.error(f"expected outputs of one shape and dtype, got {first.out!r} and {other.out!r}")
    if len(rest) < 2 or call.on_cpu:
        return [State(state.out[None], state.lse[None]) for state in (first, *rest)]
    stack = State(*(call.scratch((len(rest), *array.shape), array.dtype) for array in first))
    for i, state in enumerate(rest):
        call.copy(state.out, stack.out[i])
        call.copy(state.lse, stack.lse[i])
    return [State(first.out[None], first.lse[None]), stack]


def stacked(call: Call, outs: Any, lses: Any) -> list[State]:
    """States stacked on axis 0, in the form that `gather` gives."""
    stack = _state(call, outs, lses, 2)
    return [State(stack.out[:1], stack.lse[:1]), State(stack.out[1:], stack.lse[1:])]


def record(call: Call, stacks: list[State], out: Any, lse_out: Any, live: Array | None = None) -> State:
    """Add the merge to `call`. `live` holds how many of the leading states count."""
    first, rest = stacks[0], stacks[-1]
    shape, dtype = first.out.shape[1:], first.out.dtype
    result = State(call.output("out", out, shape, dtype), call.output("the lse's out", lse_out, shape[:-1], F32))
    if call.on_cpu:
        states = [state for stack in stacks for state in zip(stack.out.host, stack.lse.host, strict=True)]
        count = len(states) if live is None else live.host[0]
        call.launches.append(lambda: host.merge(states[:count], result.out.host, result.lse.host))
        return result
    inputs = {"first": first.out, "first_lse": first.lse, "rest": rest.out, "rest_lse": rest.lse}
    rows, width = result.lse.size, shape[-1]
    call.launch(
        merge_kernel(dtype, width, live is not None),
        -(-rows * _geometry(dtype, width)[1] // _THREADS),
        **{name: array if array.size else None for name, array in inputs.items()},
        live=live,
        out=result.out if width else None,
        lse=result.lse,
        rows=rows,
        width=width,
        states=sum(len(stack.out) for stack in stacks),
    )
    return result
