"""Validating the states of a merge, and stacking them on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import dtypes
from ...backends import Array
from ...dtypes import F32
from ...errors import InvalidInput
from ..call import Call


class State(NamedTuple):
    """Outputs [..., D] and their lse [...]."""

    out: Array
    lse: Array


def flatten(op: str, outs: Any, lses: Any) -> tuple[tuple[Any, ...], bool]:
    """Outputs and lses in turn, and whether they are one stack."""
    if not (isinstance(outs, list | tuple) and outs and hasattr(outs[0], "shape")):
        return (outs, lses), True
    if not hasattr(lses, "__len__") or len(lses) != len(outs):
        raise InvalidInput(f"{op}: expected an lse for each of {len(outs)} outputs, got {lses!r:.60}")
    return tuple(array for i, part in enumerate(outs) for array in (part, lses[i])), False


def place(call: Call, arrays: tuple[Any, ...], is_stack: bool) -> list[State]:
    """The arrays of `flatten` on the device."""
    return _stacked(call, *arrays) if is_stack else _gather(call, arrays[::2], arrays[1::2])


def _state(call: Call, out: Any, lse: Any, min_axes: int) -> State:
    values, logs = call.view("the outputs", out, dtypes.FLOATS), call.view("the lse", lse)
    if values.ndim < min_axes or logs.shape != values.shape[:-1]:
        expected = "[states, ..., D] and lse [states, ...]" if min_axes > 1 else "[..., D] and lse [...]"
        raise call.error(f"expected outputs {expected}, got {values.shape} and {logs.shape}")
    return State(call.input("the outputs", values), call.values("the lse", logs, F32))


def _gather(call: Call, outs: Sequence[Any], lses: Sequence[Any]) -> list[State]:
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


def _stacked(call: Call, outs: Any, lses: Any) -> list[State]:
    """States stacked on axis 0, in the form that `_gather` gives."""
    stack = _state(call, outs, lses, 2)
    return [State(stack.out[:1], stack.lse[:1]), State(stack.out[1:], stack.lse[1:])]
