"""`merge_states` for a serving loop."""

from typing import Any

from ... import dtypes
from ...backends import Array
from ...errors import InvalidInput
from ...kernel import compile_all
from ...layouts import whole_number
from ..call import Call
from ..plan import Plan, PlanInfo
from .launch import merge_kernel, record
from .states import flatten, place


class MergePlan(Plan):
    """`merge_states` for a serving loop: `num_states` states of any number of rows, with nothing compiled in `run`."""

    def __init__(self, num_states: int, *, head_dim: int, dtype: Any, device: Any = None) -> None:
        super().__init__("MergePlan", device)
        self._num_states = whole_number(self._op, "num_states", num_states, 1)
        self._head_dim = whole_number(self._op, "head_dim", head_dim, 1)
        self._dtype = dtypes.resolve(dtype, self._op)
        if self._dtype not in dtypes.FLOATS:
            raise InvalidInput(f"{self._op}: expected dtype to be {dtypes.names(dtypes.FLOATS)}, got {self._dtype}")
        self._kernels = [] if self.device.backend == "cpu" else [merge_kernel(self._dtype, self._head_dim, True)]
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
            arrays, is_stack = flatten(self._op, outs, lses)
        except InvalidInput:
            return False
        return self._accepts((*arrays, is_stack), (None, None))

    def run(self, outs: Any, lses: Any, *, out: Any = None, lse_out: Any = None, stream: Any = None) -> Any:
        """Returns (out, lse). The states are stacked on axis 0, or lists of arrays."""
        arrays, is_stack = flatten(self._op, outs, lses)
        return self._run((*arrays, is_stack), (out, lse_out), stream)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        stacks = place(call, inputs[:-1], inputs[-1])
        found = sum(len(stack.out) for stack in stacks), stacks[0].out.shape[-1], stacks[0].out.dtype.name
        planned = self._num_states, self._head_dim, self._dtype.name
        if found != planned:
            raise call.error(f"expected (states, head dim, dtype) to be {planned}, got {found}")
        return record(call, stacks, outs[0], outs[1], self._memory.own[0])
