"""What every backend provides."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from baracuda import dtypes
from baracuda.dtypes import DType, HostArray
from baracuda.errors import InvalidInput, Unsupported

from .array import Array
from .signature import KernelSource

Grid = int | tuple[int, ...]


@dataclass(frozen=True)
class Limits:
    """All that a planner may know about a device."""

    backend: Literal["cuda", "wgpu", "cpu"]
    # WebGPU does not report this, so for wgpu it is a guess from the kind of adapter.
    multiprocessors: int = 1
    shared_bytes: int = 0
    threads: int = 1
    # The compute capability times ten; 0 outside CUDA.
    arch: int = 0
    f16: bool = False
    subgroups: bool = False
    software: bool = False
    bindings: int = 1 << 30
    binding_bytes: int = 1 << 62


class Program(Protocol):
    """A compiled kernel."""

    def prepare(self, grid: Grid, values: Mapping[str, Any]) -> Any:
        """Pack one launch, for `Device.submit`. The launch does not keep its arrays alive."""


@dataclass(frozen=True)
class Graph:
    """Recorded ops. `replay()` runs them again on the same arrays; `result` is what the recording returned."""

    replay: Callable[[], Any]
    result: Any


class Device(ABC):
    """A place where arrays live and kernels run. A `stream` is a CUDA handle, with None for the current one."""

    name: str
    description: str
    limits: Limits
    dlpack_device: tuple[int, int]

    def __init__(self) -> None:
        self.programs: dict[KernelSource, Program] = {}

    @property
    def backend(self) -> str:
        return self.limits.backend

    def __repr__(self) -> str:
        return f"<baracuda device {self.name}: {self.description}>"

    def empty(self, shape: Any, dtype: Any = "float32", *, stream: int | None = None) -> Array:
        """An array whose elements are not set."""
        extents = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        if min(extents, default=0) < 0:
            raise InvalidInput(f"empty: expected no negative extent, got {extents}")
        resolved = dtypes.resolve(dtype, "empty")
        owner, address = self._allocate(math.prod(extents) * resolved.itemsize, stream)
        return Array(self, owner, address, extents, resolved)

    def zeros(self, shape: Any, dtype: Any = "float32", *, stream: int | None = None) -> Array:
        array = self.empty(shape, dtype, stream=stream)
        self._clear(array, stream)
        return array

    def array(self, x: Any, dtype: Any = None, *, stream: int | None = None) -> Array:
        """Copy host values to this device. An array that is already here is viewed, not copied."""
        from .interop import view

        wanted = None if dtype is None else dtypes.resolve(dtype, "array")
        source = view(np.asarray(x) if wanted is not None and isinstance(x, list | tuple) else x, "array")
        if source.device.backend == "cpu":
            return self.upload(source.host.astype(wanted or source.dtype, copy=False), stream)
        if source.device is not self or (wanted is not None and wanted != source.dtype):
            raise InvalidInput(
                f"array: cannot move or cast {source!r} for {self.name}; go through the host with .numpy()"
            )
        return source

    def upload(self, host: HostArray, stream: int | None = None) -> Array:
        """A new array with these values. Unlike `write`, this may happen while a graph is being captured."""
        array = self.empty(host.shape, host.dtype, stream=stream)
        self.fill_new(array, host, stream)
        return array

    def fill_new(self, array: Array, host: HostArray, stream: int | None = None) -> None:
        """The second half of `upload`, for an array just made."""
        if host.size:
            self._fill_new(array, _raw_bytes(host), stream)

    def read(self, array: Array, stream: int | None = None) -> HostArray:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        start, raw = self._read_around(array, stream)
        return np.asarray(_elements(array, raw, start), order="C")

    def write(self, array: Array, host: HostArray, stream: int | None = None) -> None:
        if not array.size:
            return
        if array.is_contiguous and not (array.address | array.nbytes) % self._copy_unit:
            start, raw = array.address, _raw_bytes(host)
        else:
            start, raw = self._read_around(array, stream)
            _elements(array, raw, start)[...] = host
        self._write_bytes(array.owner, start, raw, stream)

    def program(self, source: KernelSource) -> Program:
        if source not in self.programs:
            self.programs[source] = self._compile(source)
        return self.programs[source]

    def resolve_stream(self, stream: Any, op: str) -> int | None:
        if stream is not None:
            raise InvalidInput(f"{op}: stream= is for CUDA devices, got {stream!r} on {self.name}")
        return None

    def fence(self, stream: int | None) -> Callable[[int | None], None]:
        """Mark the work queued on a stream so far; the result makes another stream wait for it."""
        return lambda _: None

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Gather the ops inside into as few submits as the backend can."""
        yield

    def is_capturing(self, stream: int | None) -> bool:
        return False

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """On wgpu, the ops inside run at once, even while a graph is being captured."""
        yield

    def weighed(self, launch: Any, share: float) -> Any:
        """The launch, marked as taking this part of the time that one submit may take."""
        return launch

    def expose(self, array: Array) -> Any:
        """The same memory as the backend's own array type."""
        raise Unsupported(f"arrays on {self.name} cannot be shared with other libraries; copy with .numpy()")

    @abstractmethod
    def submit(self, launches: Sequence[Any], stream: int | None, keep: object) -> None:
        """Queue prepared launches. If a graph captures them, `keep` lives as long as the graph."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    @abstractmethod
    def capture(self, record: Callable[[], Any]) -> Graph:
        """Record the ops that `record` calls on device arrays, without running them on a GPU."""

    _copy_unit = 1

    def _read_around(self, array: Array, stream: int | None) -> tuple[int, HostArray]:
        low, size = array.span()
        start = low - low % self._copy_unit
        size += low - start
        return start, self._read_bytes(array.owner, start, size + -size % self._copy_unit, stream)

    def _fill_new(self, array: Array, raw: HostArray, stream: int | None) -> None:
        self._write_bytes(array.owner, array.address, raw, stream)

    @abstractmethod
    def _allocate(self, nbytes: int, stream: int | None) -> tuple[Any, int]:
        """An owner that frees the memory when dropped, and an address that is a multiple of 16."""

    @abstractmethod
    def _clear(self, array: Array, stream: int | None) -> None: ...

    @abstractmethod
    def _read_bytes(self, owner: Any, address: int, size: int, stream: int | None) -> HostArray: ...

    @abstractmethod
    def _write_bytes(self, owner: Any, address: int, raw: HostArray, stream: int | None) -> None: ...

    @abstractmethod
    def _compile(self, source: KernelSource) -> Program: ...


def _raw_bytes(host: HostArray) -> HostArray:
    return np.ascontiguousarray(host).reshape(-1).view(np.uint8)


def _elements(array: Array, raw: HostArray, start: int) -> HostArray:
    dtype: DType = array.dtype
    strides = tuple(step * dtype.itemsize for step in array.strides)
    return np.ndarray(array.shape, dtype, raw.data, array.address - start, strides)
