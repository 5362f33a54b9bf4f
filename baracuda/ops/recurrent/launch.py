"""Launches whose argument lists follow from their arrays: each array NAME brings NAME_stride0, NAME_stride1, ..."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from ... import dtypes
from ...backends import Argument, Array
from ...dtypes import DType
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call

# The elements that a thread moves at once, unless a kernel says otherwise.
RUN = 4
_PACKABLE = ("a", "d", "dt_bias", "token_slots")
# The kernels of a decode step, which on CUDA start while the launch before them ends.
_OVERLAPPING = ("conv_edge", "conv_walk", "delta_recurrent", "delta_step", "gating", "scan", "sequences")


class _Operand(NamedTuple):
    name: str
    dtype: DType
    rank: int
    written: bool
    # None for an array that is read one element at a time.
    wide: bool | None


def launch(
    call: Call,
    template: str,
    grid: int,
    *,
    reads: Mapping[str, Array | None],
    writes: Mapping[str, Array],
    scalars: Mapping[str, int | float],
    runs: Mapping[str, bool] | None = None,
    **constants: Any,
) -> None:
    """Add a launch of recurrent/`template`. An array that is None is left out of the kernel.

    `runs` names the arrays that the kernel moves in runs, and says for each whether those are wide.
    """
    if not grid:
        return
    values: dict[str, Any] = dict(scalars)
    operands = []
    for name, array in (*reads.items(), *writes.items()):
        if array is not None:
            operands.append(_Operand(name, array.dtype, array.ndim, name in writes, (runs or {}).get(name)))
            values[name] = array
            values.update(zip(_stride_names(name, array.ndim), array.strides, strict=True))
    types = tuple((name, "f32" if isinstance(value, float) else "i32") for name, value in scalars.items())
    call.launch(_kernel(template, tuple(operands), types, **constants), grid, **values)


@functools.cache
def _stride_names(name: str, rank: int) -> tuple[str, ...]:
    return tuple(f"{name}_stride{axis}" for axis in range(rank))


@functools.cache
def _kernel(
    template: str,
    operands: Collection[_Operand],
    scalars: Collection[tuple[str, Literal["i32", "f32"]]],
    **constants: Any,
) -> Kernel:
    packable = [o.name for o in operands if o.name in _PACKABLE and o.rank == 1]
    # The table takes the last binding of WebGPU's floor, so it must make room for the tokens' slots.
    packable += ["table"] * ("token_slots" in packable)
    arguments: list[Argument] = [
        *(Buffer(o.name, o.dtype, o.written, _word(o), packable=o.name in packable) for o in operands),
        *(Scalar(stride, "index") for o in operands for stride in _stride_names(o.name, o.rank)),
        *(Scalar(*scalar) for scalar in scalars),
    ]
    return Kernel(
        f"recurrent/{template}",
        arguments,
        overlaps_previous=template in _OVERLAPPING,
        types={o.name: o.dtype for o in operands},
        ranks={o.name: o.rank for o in operands},
        written=[o.name for o in operands if o.written],
        run_arrays=[o.name for o in operands if o.wide is not None],
        wide=[o.name for o in operands if o.wide],
        **constants,
    )


def _word(operand: _Operand) -> str | None:
    if operand.wide:
        return "vec4<f32>" if operand.dtype == dtypes.F32 else "vec2<u32>"
    # A narrow element shares its word with one that another thread, or nobody, writes.
    return "atomic<u32>" if operand.written and operand.dtype.itemsize < 4 else None
