"""The public merges. A state is an attention output [..., D] with its natural log-sum-exp [...]."""

from typing import Any

from ... import dtypes
from ...backends import Array
from ...errors import InvalidInput
from ...kernel import compile_all
from ...layouts import whole_number
from ..call import Call
from ..plan import Plan, PlanInfo
from . import plan


def merge_state(
    out_a: Any, lse_a: Any, out_b: Any, lse_b: Any, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """The (out, lse) of attention over the union of two disjoint sets of keys.

    A state whose lse is -inf is empty, whatever its output holds. `out=(out_a, lse_a)` merges in place.
    """
    return _merge("merge_state", (out_a, lse_a, out_b, lse_b), False, out, device, stream)


def merge_states(outs: Any, lses: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """The (out, lse) of any number of states, stacked on axis 0 or given as lists of arrays."""
    return _merge("merge_states", *_flatten("merge_states", outs, lses), out, device, stream)


def _flatten(op: str, outs: Any, lses: Any) -> tuple[tuple[Any, ...], bool]:
    """Outputs and lses in turn, and whether they are one stack."""
    if not (isinstance(outs, list | tuple) and outs and hasattr(outs[0], "shape")):
        return (outs, lses), True
    if not hasattr(lses, "__len__") or len(lses) != len(outs):
        raise InvalidInput(f"{op}: expected an lse for each of {len(outs)} outputs, got {lses!r:.60}")
    return tuple(array for i, part in enumerate(outs) for array in (part, lses[i])), False


def _stacks(call: Call, arrays: tuple[Any, ...], is_stack: bool) -> list[plan.State]:
    return plan.stacked(call, *arrays) if is_stack else plan.gather(call, arrays[::2], arrays[1::2])


def _merge(op: str, arrays: tuple[Any, ...], is_stack: bool, out: Any, device: Any, stream: Any) -> Any:
    call = Call(op, device, stream, *arrays, *(out if isinstance(out, list | tuple) else ()))
    merged, lse = call.outs(out, 2)
    return call.finish(*plan.record(call, _stacks(call, arrays, is_stack), merged, lse))


class MergePlan(Plan):
    """`merge_states` for a serving loop: `num_states` states of any number of rows, with nothing compiled in `run`."""

    def __init__(self, num_states: int, *, head_dim: int, dtype: Any, device: Any = None) -> None:
        super().__init__("MergePlan", device)
        self._num_states = whole_number(self._op, "num_states", num_states, 1)
        self._head_dim = whole_number(self._op, "head_dim", head_dim, 1)
        self._dtype = dtypes.resolve(dtype, self._op)
        if self._dtype not in dtypes.FLOATS:
            raise InvalidInput(f"{self._op}: expected dtype to be {dtypes.names(dtypes.FLOATS)}, got {self._dtype}")
        self._kernels = [] if self.device.backend == "cpu" else [plan.merge_kernel(self._dtype, self._head_dim, True)]
        compile_all(self.device, self._kernels)
        self._own(self.device.array([self._num_states], dtypes.I32))

    @property
    def info(self) -> PlanInfo:
        configuration = {"num_states": self._num_states, "head_dim": self._head_dim, "dtype": self._dtype.name}
        return PlanInfo(configuration, self.device.backend, tuple(kernel.name for kernel in self._kernels))

    def update(self, count: int) -> None:
        """Merge only the first `count` states from now on. A captured graph follows."""
        self._check_open()
        if whole_number(self._op, "count", count) > self._num_states:
            raise InvalidInput(f"{self._op}: expected a count of at most {self._num_states}, got {count}")
        self._memory.own[0].set(count)

    def can_implement(self, outs: Any, lses: Any) -> bool:
        try:
            arrays, is_stack = _flatten(self._op, outs, lses)
        except InvalidInput:
            return False
        return self._accepts((*arrays, is_stack), (None, None))

    def run(self, outs: Any, lses: Any, *, out: Any = None, lse_out: Any = None, stream: Any = None) -> Any:
        """Returns (out, lse). The states are stacked on axis 0, or lists of arrays."""
        arrays, is_stack = _flatten(self._op, outs, lses)
        return self._run((*arrays, is_stack), (out, lse_out), stream)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        stacks = _stacks(call, inputs[:-1], inputs[-1])
        found = sum(len(stack.out) for stack in stacks), stacks[0].out.shape[-1], stacks[0].out.dtype.name
        planned = self._num_states, self._head_dim, self._dtype.name
        if found != planned:
            raise call.error(f"expected (states, head dim, dtype) to be {planned}, got {found}")
        return plan.record(call, stacks, outs[0], outs[1], self._memory.own[0])
