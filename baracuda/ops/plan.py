"""What all plans share: their memory, and runs that are prepared once for each signature and then only submitted."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from .. import backends, dtypes
from ..backends import Array
from ..errors import Error, InvalidInput, Unsupported
from .call import Call
from .repeat import Memo, unwrapped

P = TypeVar("P", bound="Plan")


@dataclass(frozen=True)
class PlanInfo:
    """What a plan was built for and what it will run."""

    configuration: dict[str, Any]
    backend: str
    kernels: tuple[str, ...]
    accumulator: str = "float32"
    deterministic: bool = True


@dataclass
class _Memory:
    """All that a captured graph must keep alive. Growing replaces it, so a graph keeps what it was given."""

    scratch: list[Array] = field(default_factory=list)
    own: tuple[Any, ...] = ()


class Plan(ABC):
    """A subclass validates and compiles in its constructor and `update`, and its `run` calls `_run`."""

    def __init__(self, op: str, device: Any) -> None:
        self._op = op
        self.device = backends.device(device)
        self._memory = _Memory()
        self._memo = Memo()
        self._closed = False

    @property
    @abstractmethod
    def info(self) -> PlanInfo: ...

    @abstractmethod
    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        """Validate, add the launches to `call`, and return an array from `call.output` for each of `outs`."""

    @property
    def workspace_bytes(self) -> int:
        """The device memory that the plan holds."""
        return sum(array.nbytes for array in (*self._memory.scratch, *self._memory.own))

    def close(self) -> None:
        """Let go of the plan's memory. A graph that captured a run keeps what it needs."""
        self._closed = True
        self._memory = _Memory()
        self._forget_launches()

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        # Its arrays are views of one another, and its launches hold their addresses.
        raise Unsupported("a plan or a cache cannot be copied or pickled; build another")

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidInput(f"{self._op}: the plan is closed")

    def _own(self, *arrays: Any) -> None:
        """Name the device arrays that the plan itself holds, in place of those named before."""
        self._memory = _Memory(self._memory.scratch, arrays)
        self._forget_launches()

    def _forget_launches(self) -> None:
        """To be called when an update changes what `_record` would do."""
        self._memo.clear()

    def _accepts(self, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> bool:
        """Whether `_run` would take these arguments. Nothing runs."""
        try:
            self._check_open()
            self._record(Call(self._op, self.device, None, *inputs), inputs, outs)
        except Error:
            return False
        return True

    def _run(self, inputs: tuple[Any, ...], outs: tuple[Any, ...], stream: Any) -> Any:
        """`inputs` holds every array and scalar that the launches depend on; a None in `outs` is allocated."""
        values = (*inputs, *outs)
        results = self._memo.replay(len(outs), values, stream, self._submit, self._memory)
        if results is NotImplemented:
            results = self._memo.record(len(outs), values, lambda: self._record_and_run(inputs, outs, stream), self)
        return results

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        self.device.submit(launches, stream, keep)

    def _record_and_run(self, inputs: tuple[Any, ...], outs: tuple[Any, ...], stream: Any) -> Any:
        self._check_open()
        inputs = unwrapped(inputs)
        call = Call(self._op, self.device, stream, *inputs)
        taken, handle = itertools.count(), call.stream
        call.allocate_scratch = lambda nbytes: self._scratch(next(taken), nbytes, handle)
        call.submit = self._submit
        arrays = self._record(call, inputs, outs)
        call.keep.append(self._memory)
        return call.finish(*arrays)

    def _scratch(self, index: int, nbytes: int, stream: int | None) -> Array:
        """Runs follow one another, so the n-th scratch array of each can be the same memory."""
        scratch = self._memory.scratch
        if index == len(scratch) or scratch[index].nbytes < nbytes:
            grown = self.device.empty(nbytes, dtypes.U8, stream=stream)
            self._memory = _Memory([*scratch[:index], grown, *scratch[index + 1 :]], self._memory.own)
            self._forget_launches()
        return self._memory.scratch[index]
