"""What every backend provides: a device, and arrays on it."""

from __future__ import annotations

import itertools
import math
import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from baracuda import dtypes
from baracuda.dtypes import DType, HostArray
from baracuda.errors import InvalidInput, Unsupported

from .foreign import cuda_index, host_values
from .signature import KernelSource
from .strided import Shape, Strided

Grid = int | tuple[int, ...]
# NumPy's limits, which hold for every device because any array may be read back.
_MAX_AXES = 64
_MAX_BYTES = 2**62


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
    # WGSL's dot product of four bytes is an instruction, and not emulated.
    integer_dots: bool = False
    bindings: int = 1 << 30
    binding_bytes: int = 1 << 62


class Program(Protocol):
    """A compiled kernel."""

    def prepare(self, grid: Grid, values: Mapping[str, Any]) -> Any:
        """Pack one launch, for `Device.submit`. The launch does not keep its arrays alive."""


class Sources(Protocol):
    """A repeated call's arrays with their addresses, and its changing kernel arguments."""

    arrays: list[Any]
    addresses: list[int]
    scalars: dict[str, Any]


# For each array argument that moves: an index into `Sources`, and the offset in bytes from that array's address.
Places = Mapping[str, tuple[int, int]]
Rebinder = Callable[[Sources], Any]


@dataclass(frozen=True)
class Graph:
    """Recorded ops. `replay()` runs them again on the same arrays; `result` is what the recording returned."""

    replay: Callable[[], Any]
    result: Any


class Array(Strided):
    """An array on a baracuda device. Slices, transposes and reshapes are views; strides count elements."""

    __slots__ = ()
    device: Device

    def numpy(self) -> HostArray:
        """A copy on the host. It waits for the current stream."""
        return self.device.read(self)

    def set(self, values: Any) -> None:
        """Overwrite the elements with host values, broadcast and cast, after the work already queued."""
        host = host_values(values.numpy() if isinstance(values, Array) else values, "set", self.dtype)
        try:
            host = np.broadcast_to(host, self.shape)
        except ValueError as error:
            raise InvalidInput(f"set: expected values of shape {self.shape}: {error}") from error
        with self.device.room_for("a copy of the values"):
            self.device.write(self, host)

    @property
    def host(self) -> HostArray:
        """The elements themselves as a NumPy view. Only for arrays on the cpu device."""
        return self.device.expose(self)  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, as with NumPy: an address means nothing to a copy of the memory or to another process."""
        return Device.array, (self.device, self.numpy())

    def __copy__(self) -> Array:
        return self.strided(self.shape, self.strides)

    def __dlpack__(self, **options: Any) -> Any:
        return self.device.expose(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device


class HostValue(Array):
    """A view of the caller's list or host array. Unlike an Array on the cpu device, an op validates and uploads it."""

    __slots__ = ()


class _Watch(threading.local):
    # While this is a list, it gathers the arrays whose elements the thread looks at on the host.
    reads: list[Array] | None = None


class Device(ABC):
    """A place where arrays live and kernels run. A `stream` is a CUDA handle, with None for the current one."""

    name: str
    description: str
    limits: Limits
    dlpack_device: tuple[int, int]
    watch = _Watch()

    def __init__(self) -> None:
        self.programs: dict[KernelSource, Program] = {}
        self._lock = threading.RLock()

    @property
    def backend(self) -> str:
        return self.limits.backend

    def __repr__(self) -> str:
        return f"<baracuda device {self.name}: {self.description}>"

    def empty(self, shape: Any, dtype: Any = "float32", *, stream: int | None = None) -> Array:
        """An array whose elements are not set."""
        resolved = dtypes.resolve(dtype, "empty")
        extents = _extents(shape)
        if math.prod(extent or 1 for extent in extents) * resolved.itemsize > _MAX_BYTES:
            raise Unsupported(f"{self.name} has no room for an array of shape {extents}")
        return self.allocate(extents, resolved, None if stream is None else self.resolve_stream(stream, "empty"))

    def allocate(self, shape: Shape, dtype: DType, stream: int | None) -> Array:
        """`empty`, for arguments that are known to be valid."""
        owner, address = self._allocate(math.prod(shape) * dtype.itemsize, stream)
        return Array(self, owner, address, shape, dtype)

    def scratch(self, index: int, nbytes: int, stream: int | None) -> Array:
        """At least `nbytes` for the launches that this thread submits next, apart from those of another `index`."""
        return self.allocate((nbytes,), dtypes.U8, stream)

    def zeros(self, shape: Any, dtype: Any = "float32", *, stream: int | None = None) -> Array:
        array = self.empty(shape, dtype, stream=stream)
        self._clear(array, stream)
        return array

    def array(self, x: Any, dtype: Any = None, *, stream: int | None = None) -> Array:
        """Copy host values to this device. An array that is already here is viewed, not copied."""
        wanted = None if dtype is None else dtypes.resolve(dtype, "array")
        if type(x) is Array and x.device is self and (wanted is None or wanted == x.dtype):
            return x
        if isinstance(x, Array) and x.device.backend == "cpu":
            x = x.host
        if not isinstance(x, Array) and cuda_index(x) is None:
            with self.room_for("a copy of the values"):
                return self.upload(host_values(x, "array", wanted), stream)
        here = self.borrow(x, "array", stream)
        if here is None or (wanted is not None and wanted != here.dtype):
            raise InvalidInput(
                f"array: cannot move or cast a device's {type(x).__name__} of {x.dtype} for {self.name}; "
                "go through the host"
            )
        return here

    def borrow(self, x: Any, what: str, stream: int | None = None) -> Array | None:
        """A device array of any library as this device's, with no copy; None if it lies in other memory."""
        return x if isinstance(x, Array) and x.device is self else None

    @contextmanager
    def room_for(self, what: str) -> Iterator[None]:
        """Report a lack of host memory as any other lack of room."""
        try:
            yield
        except MemoryError as error:
            raise Unsupported(f"{self.name}: the host has no room for {what}: {error}") from error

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
        if self.watch.reads is not None:
            self.watch.reads.append(array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        with self.room_for("a copy of an array"):
            start, raw = self._read_around(array, stream)
            return np.asarray(_elements(array, raw, start), order="C")

    def read_later(self, arrays: Sequence[Array]) -> Callable[[], list[HostArray]]:
        """A function that gives these contiguous arrays as the work queued so far leaves them, whatever follows it."""
        values = [self.read(array) for array in arrays]
        return lambda: values

    def write(self, array: Array, host: HostArray, stream: int | None = None) -> None:
        if not array.size:
            return
        if array.is_contiguous and not (array.address | array.nbytes) % self._copy_unit:
            self._write_bytes(array.owner, array.address, _raw_bytes(host), stream)
            return
        with self._lock:  # The gaps are written back too, and they may be another thread's to set.
            start, raw = self._read_around(array, stream)
            _elements(array, raw, start)[...] = host
            self._write_bytes(array.owner, start, raw, stream)

    def program(self, source: KernelSource) -> Program:
        if source not in self.programs:
            self.programs.setdefault(source, self._compile(source))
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

    def rebinder(self, launch: Any, values: Mapping[str, Any], places: Places, scalars: Set[str]) -> Rebinder | None:
        """A function that gives the launch, prepared from `values`, for other arrays and other values of `scalars`.

        It keeps no array alive. What it returns must be submitted before it is called again.
        """
        return None

    def shared_buffers(self, addresses: list[int], more: list[int]) -> object:
        """Which of all these addresses are in one allocation, on a backend whose launches depend on that."""
        return None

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


def check_recorder(record: object) -> None:
    if not callable(record):
        raise InvalidInput(f"capture: expected a function that calls the ops, got {record!r:.60}")


def _extents(shape: Any) -> Shape:
    try:
        extents = tuple(map(operator.index, itertools.islice(shape, _MAX_AXES + 1) if np.iterable(shape) else (shape,)))
    except TypeError:
        raise InvalidInput(f"empty: expected a shape of whole numbers, got {shape!r:.60}") from None
    if min(extents, default=0) < 0 or len(extents) > _MAX_AXES:
        raise InvalidInput(f"empty: expected no negative extent and at most {_MAX_AXES} axes, got {extents}")
    return extents


def _raw_bytes(host: HostArray) -> HostArray:
    return np.ascontiguousarray(host).reshape(-1).view(np.uint8)


def _elements(array: Array, raw: HostArray, start: int) -> HostArray:
    dtype: DType = array.dtype
    strides = tuple(step * dtype.itemsize for step in array.strides)
    return np.ndarray(array.shape, dtype, raw.data, array.address - start, strides)
