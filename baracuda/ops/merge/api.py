"""The public merges. A state is an attention output [..., D] with its natural log-sum-exp [...]."""

from typing import Any

from ..call import Call
from ..repeat import remembered
from .launch import record
from .states import flatten, place


@remembered
def merge_state(
    out_a: Any, lse_a: Any, out_b: Any, lse_b: Any, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """The (out, lse) of attention over the union of two disjoint sets of keys.

    A state whose lse is -inf is empty, whatever its output holds. `out=(out_a, lse_a)` merges in place.
    """
    return _merge("merge_state", (out_a, lse_a, out_b, lse_b), False, out, device, stream)


@remembered
def merge_states(outs: Any, lses: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """The (out, lse) of any number of states, stacked on axis 0 or given as lists of arrays."""
    return _merge("merge_states", *flatten("merge_states", outs, lses), out, device, stream)


def _merge(op: str, arrays: tuple[Any, ...], is_stack: bool, out: Any, device: Any, stream: Any) -> Any:
    call = Call(op, device, stream, *arrays, *(out if isinstance(out, list | tuple) else ()))
    merged, lse = call.outs(out, 2)
    return call.finish(*record(call, place(call, arrays, is_stack), merged, lse))
