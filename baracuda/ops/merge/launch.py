"""The merge kernel and its launch."""

import functools
import math
from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import Array
from ...dtypes import F32, DType, HostArray
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from . import host
from .states import State

_THREADS = 128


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


def record(call: Call, stacks: list[State], out: Any, lse_out: Any, live: Array | None = None) -> State:
    """Add the merge to `call`. `live` holds how many of the leading states count."""
    first, rest = stacks[0], stacks[-1]
    shape, dtype = first.out.shape[1:], first.out.dtype
    result = State(call.output("out", out, shape, dtype), call.output("the lse's out", lse_out, shape[:-1], F32))
    if call.on_cpu:
        call.compute(_merge_on_host, stacks, live, *result)
        return result
    inputs = {"first": first.out, "first_lse": first.lse, "rest": rest.out, "rest_lse": rest.lse}
    rows, width = result.lse.size, shape[-1]
    call.launch(
        merge_kernel(dtype, width, live is not None),
        ceil_div(rows * _geometry(dtype, width)[1], _THREADS),
        **{name: array if array.size else None for name, array in inputs.items()},
        live=live,
        out=result.out if width else None,
        lse=result.lse,
        rows=rows,
        width=width,
        states=sum(len(stack.out) for stack in stacks),
    )
    return result


def _merge_on_host(stacks: list[State], live: HostArray | None, out: HostArray, lse: HostArray) -> None:
    states = [state for stack in stacks for state in zip(stack.out.host, stack.lse.host, strict=True)]
    host.merge(states if live is None else states[: live[0]], out, lse)
