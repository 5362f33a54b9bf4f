"""An NVIDIA GPU: CuPy's memory pool and streams, and the driver API for copies and launches."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from baracuda.dtypes import HostArray
from baracuda.errors import InvalidInput, Unsupported

from ..array import Array
from ..base import Device, Graph, Limits, Program
from ..signature import KernelSource
from .calls import check
from .capture import hold_for_graph, is_capturing, outside_capture, release_dead_graphs
from .compiler import cached_cubin
from .program import CudaProgram

OLDEST_ARCH = 75


def count() -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise Unsupported(
            f"no NVIDIA GPU with a driver for this install was found ({error}); "
            "the extra, baracuda[cuda12] or baracuda[cuda13], must not be newer than the driver"
        ) from error


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.name = f"cuda:{index}" if index else "cuda"
        self.dlpack_device = (2, index)
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        arch = properties["major"] * 10 + properties["minor"]
        self.description = f"{properties['name'].decode()} (sm_{arch})"
        if arch < OLDEST_ARCH:
            raise Unsupported(f"device: CUDA needs sm_{OLDEST_ARCH} or newer, found {self.description}; use wgpu")
        self.limits = Limits(
            "cuda",
            multiprocessors=properties["multiProcessorCount"],
            shared_bytes=properties["sharedMemPerBlockOptin"],
            threads=properties["maxThreadsPerBlock"],
            arch=arch,
            f16=True,
            subgroups=True,
        )
        check(driver.cuInit(0))
        self._context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))
        self._context_handle = int(self._context)
        with self._current(), outside_capture():
            self._side_stream = cupy.cuda.Stream(non_blocking=True)

    def cupy_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def torch_stream(self) -> int:
        # The public current_stream() builds an object, which costs as much as a launch.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.index))

    def resolve_stream(self, stream: Any, op: str) -> int:
        if stream is None:
            # An Array belongs to neither library, so it follows whichever has left the default stream.
            handle = self.cupy_stream()
            torch = sys.modules.get("torch")
            return self.torch_stream() if not handle and torch and torch.cuda.is_initialized() else handle
        if isinstance(stream, int):
            return stream
        for attribute in ("cuda_stream", "ptr"):
            if hasattr(stream, attribute):
                return int(getattr(stream, attribute))
        if hasattr(stream, "__cuda_stream__"):
            return int(stream.__cuda_stream__()[1])
        raise InvalidInput(f"{op}: expected a CuPy or torch stream, or a stream handle, got {stream!r}")

    def submit(self, launches: Sequence[Any], stream: int | None, keep: object) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self._context_handle:
            with self._current():
                return self.submit(launches, stream, keep)
        handle = self.resolve_stream(None, "") if stream is None else stream
        if handle and is_capturing(handle):
            hold_for_graph(handle, keep)
        for launch in launches:
            launch.run(handle)

    def is_capturing(self, stream: int | None) -> bool:
        return is_capturing(self.resolve_stream(stream, ""))

    def fence(self, stream: int | None) -> Callable[[int | None], None]:
        with self._on(stream) as (handle, capturing):
            if capturing:
                return lambda _: None
            event = cupy.cuda.Event(disable_timing=True)
            check(driver.cuEventRecord(event.ptr, handle))

        def wait(other: int | None) -> None:
            with self._on(other) as (handle, capturing):
                # A graph cannot depend on work outside it, so the host waits instead.
                check(
                    driver.cuEventSynchronize(event.ptr)
                    if capturing
                    else driver.cuStreamWaitEvent(handle, event.ptr, 0)
                )

        return wait

    def synchronize(self) -> None:
        with self._current():
            check(driver.cuCtxSynchronize())
        release_dead_graphs()

    def capture(self, record: Callable[[], Any]) -> Graph:
        self.synchronize()
        with self._current(), cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                result = record()
            finally:
                graph = stream.end_capture()

        def replay() -> None:
            with self._on(None) as (handle, _):
                check(driver.cuGraphLaunch(graph.graphExec, handle))

        return Graph(replay, result)

    def expose(self, array: Array) -> Any:
        start, size = array.span()
        memory = cupy.cuda.UnownedMemory(start, size, array.owner, self.index)
        pointer = cupy.cuda.MemoryPointer(memory, array.address - start)
        strides = tuple(step * array.dtype.itemsize for step in array.strides)
        return cupy.ndarray(array.shape, array.dtype, pointer, strides)

    def import_foreign(self, x: Any, stream: int | None) -> Any:
        """A CuPy view of a DLPack or CUDA-array-interface array, ready for use on `stream`."""
        with self._on(stream) as (handle, _), self._as_cupy_stream(handle):
            return cupy.from_dlpack(x) if hasattr(x, "__dlpack__") else cupy.asarray(x)

    @contextmanager
    def _current(self) -> Iterator[None]:
        check(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            check(driver.cuCtxPopCurrent())

    def _on(self, stream: int | None) -> AbstractContextManager[tuple[int, bool]]:
        """This device made current; gives the stream's handle and whether it is capturing."""
        handle = self.resolve_stream(stream, "")
        if int(driver.cuCtxGetCurrent()[1]) == self._context_handle and not is_capturing(handle):
            return nullcontext((handle, False))
        return self._switched_to(handle)

    @contextmanager
    def _switched_to(self, handle: int) -> Iterator[tuple[int, bool]]:
        with self._current():
            capturing = is_capturing(handle)
            with outside_capture() if capturing else nullcontext():
                yield handle, capturing

    def _as_cupy_stream(self, handle: int) -> Any:
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))

    def _allocate(self, nbytes: int, stream: int | None) -> tuple[Any, int]:
        try:
            usual = not stream and cupy.cuda.runtime.getDevice() == self.index and not self.resolve_stream(None, "")
            memory = cupy.cuda.alloc(nbytes) if usual else self._allocate_on(nbytes, stream)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise Unsupported(f"{self.name} has no room for an array of {nbytes} bytes: {error}") from error
        return memory, memory.ptr

    def _allocate_on(self, nbytes: int, stream: int | None) -> Any:
        # CuPy's pool hands freed memory only to the stream that allocated it, which orders its reuse.
        with self._on(stream) as (handle, capturing):
            with self._side_stream if capturing else self._as_cupy_stream(handle):
                memory = cupy.cuda.alloc(nbytes)
            if capturing:
                hold_for_graph(handle, memory)
        return memory

    def _clear(self, array: Array, stream: int | None) -> None:
        if array.size:
            with self._on(stream) as (handle, _):
                check(driver.cuMemsetD8Async(array.address, 0, array.nbytes, handle))

    def _read_bytes(self, owner: Any, address: int, size: int, stream: int | None) -> HostArray:
        raw = np.empty(size, np.uint8)
        with self._on(stream) as (handle, capturing):
            if capturing:
                raise Unsupported("results cannot come back to the host while a graph is being captured")
            check(driver.cuMemcpyDtoHAsync(raw.ctypes.data, address, size, handle))
            check(driver.cuStreamSynchronize(handle))
        return raw

    def _write_bytes(self, owner: Any, address: int, raw: HostArray, stream: int | None) -> None:
        with self._on(stream) as (handle, capturing):
            if capturing:
                raise Unsupported("an array cannot be set, nor a plan updated, while a graph is being captured")
            self._copy_in(address, raw, handle)

    def _fill_new(self, array: Array, raw: HostArray, stream: int | None) -> None:
        with self._on(stream) as (handle, capturing):
            self._copy_in(array.address, raw, self._side_stream.ptr if capturing else handle)
            if capturing:
                check(driver.cuStreamSynchronize(self._side_stream.ptr))

    def _copy_in(self, address: int, raw: HostArray, handle: int) -> None:
        # The driver stages pageable memory before it returns, but reads pinned memory later. A view might be
        # of the caller's pinned memory, so it is copied first.
        base = raw.base if isinstance(raw.base, np.ndarray) else raw
        staged = raw if base.flags.owndata else raw.copy()
        check(driver.cuMemcpyHtoDAsync(address, staged.ctypes.data, staged.nbytes, handle))

    def _compile(self, source: KernelSource) -> Program:
        cubin = cached_cubin(source.text, source.name, self.limits.arch)
        with self._current(), outside_capture():
            return CudaProgram(source, cubin, self.limits.arch)
