"""What all plans share: a run's launches are prepared once for each set of arrays, and then only submitted."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from .. import backends, dtypes
from ..backends import Array, ArrayKind, identity
from ..dtypes import DType
from ..errors import Error, InvalidInput
from .call import Call

_MAX_REPLAYS = 2048
P = TypeVar("P", bound="Plan")


@dataclass(frozen=True)
class PlanInfo:
    """What a plan was built for and what it will run."""

    configuration: dict[str, Any]
    backend: str
    kernels: tuple[str, ...]
    accumulator: str = "float32"
    deterministic: bool = True


class _Known(NamedTuple):
    """For one set of inputs: the results' kind and forms, and the launches for each set of results."""

    kind: ArrayKind
    forms: list[tuple[tuple[int, ...], DType]]
    replays: dict[Hashable, list[Any]]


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
        self._known: dict[Hashable, _Known] = {}
        self._replay_count = 0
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

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidInput(f"{self._op}: the plan is closed")

    def _own(self, *arrays: Any) -> None:
        """Name the device arrays that the plan itself holds, in place of those named before."""
        self._memory = _Memory(self._memory.scratch, arrays)
        self._forget_launches()

    def _forget_launches(self) -> None:
        """To be called when an update changes what `_record` would do."""
        self._known.clear()
        self._replay_count = 0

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
        key = (*map(identity, inputs), len(outs))
        known = self._known.get(key)
        if known is not None:
            kind, forms, replays = known
            handle = kind.stream(self.device) if stream is None else self.device.resolve_stream(stream, self._op)
            for out in outs:
                if out is None:
                    made = [kind.empty(self.device, *forms[i], handle) if x is None else x for i, x in enumerate(outs)]
                    outs = tuple(made)
                    break
            launches = replays.get((*map(identity, outs),))
            if launches is not None:
                keep = (self._memory, inputs, outs) if type(inputs[0]) is Array else self._memory
                self._submit(launches, handle, keep)
                return outs if len(outs) > 1 else outs[0] if outs else None
        return self._record_and_run(key, inputs, outs, stream)

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        self.device.submit(launches, stream, keep)

    def _record_and_run(self, key: Hashable, inputs: tuple[Any, ...], outs: tuple[Any, ...], stream: Any) -> Any:
        self._check_open()
        call = Call(self._op, self.device, stream, *inputs)
        taken, handle = itertools.count(), call.stream
        call.allocate_scratch = lambda nbytes: self._scratch(next(taken), nbytes, handle)
        call.submit = self._submit
        arrays = self._record(call, inputs, outs)
        call.keep.append(self._memory)
        handed = call.finish(*arrays)
        if call.replayable and not any(type(part) is object for part in key):  # type: ignore[attr-defined]
            if self._replay_count >= _MAX_REPLAYS:
                self._forget_launches()
            made = handed if len(arrays) > 1 else (handed,) * len(arrays)
            forms = [(array.shape, array.dtype) for array in arrays]
            known = self._known.setdefault(key, _Known(call.kind, forms, {}))
            known.replays[(*map(identity, made),)] = call.launches
            self._replay_count += 1
        return handed

    def _scratch(self, index: int, nbytes: int, stream: int | None) -> Array:
        """Runs follow one another, so the n-th scratch array of each can be the same memory."""
        scratch = self._memory.scratch
        if index == len(scratch) or scratch[index].nbytes < nbytes:
            grown = self.device.empty(nbytes, dtypes.U8, stream=stream)
            self._memory = _Memory([*scratch[:index], grown, *scratch[index + 1 :]], self._memory.own)
            self._forget_launches()
        return self._memory.scratch[index]
