"""An NVIDIA GPU: CuPy's memory pool and streams, and the driver API for copies and launches."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from baracuda import dtypes
from baracuda.dtypes import HostArray
from baracuda.errors import InvalidInput, Unsupported

from ..base import Array, Device, Graph, Limits, Places, Program, Rebinder, check_recorder
from ..foreign import cuda_index, from_torch_type, library
from ..signature import KernelSource
from .calls import check, current
from .capture import hold_for_graph, is_capturing, outside_capture, release_dead_graphs
from .compiler import cached_cubin, target_for
from .memory import Memory, Quarantine
from .program import CudaLaunch, CudaProgram

OLDEST_ARCH = 75
# The cards that a newer one can stand in for: the arch, and the shared memory that a block may have.
_HELD_TO = {"sm75": (75, 64 << 10), "sm89": (89, 99 << 10)}
# The names of one GPU share its memory.
_quarantines: dict[int, Quarantine] = {}
# The threads that are inside `capture`.
_recorders: set[int] = set()
# A thread keeps a few small blocks of scratch, since CuPy's pool takes about as long as a launch.
_SPARE_BYTES = 1 << 20
_MAX_SPARES = 8


def count() -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise Unsupported(
            f"no NVIDIA GPU with a driver for this install was found ({error}); "
            "the extra, baracuda[cuda12] or baracuda[cuda13], must not be newer than the driver"
        ) from error


def open_device(index: int, held_to: str) -> Device:
    return CudaDevice(index, held_to)


@functools.lru_cache(maxsize=256)
def _as_cupy_stream(handle: int, index: int) -> Any:
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class _Spares(threading.local):
    def __init__(self) -> None:
        self.blocks: dict[tuple[int, int], Array] = {}
        self.of_graph: dict[tuple[int | None, int], Array] | None = None  # while the thread is inside `capture`


class CudaDevice(Device):
    def __init__(self, index: int, held_to: str = "") -> None:
        super().__init__()
        self.index = index
        self.name = "cuda" + (f"-{held_to}" if held_to else "") + (f":{index}" if index else "")
        self.dlpack_device = (2, index)
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self._card_arch = properties["major"] * 10 + properties["minor"]
        card_shared_bytes = properties["sharedMemPerBlockOptin"]
        arch, shared_bytes = _HELD_TO.get(held_to, (self._card_arch, card_shared_bytes))
        self.description = f"{properties['name'].decode()} (sm_{self._card_arch})"
        if self._card_arch < (needed := arch if held_to else OLDEST_ARCH):
            remedy = "" if held_to else "; use wgpu"
            raise Unsupported(f"it needs sm_{needed} or newer, found {self.description}{remedy}")
        target_for(self._card_arch)  # a card that NVRTC cannot serve is not opened
        self.description += f", held to sm_{arch}'s limits" if held_to else ""
        self.limits = Limits(
            "cuda",
            multiprocessors=properties["multiProcessorCount"],
            shared_bytes=min(shared_bytes, card_shared_bytes),
            threads=properties["maxThreadsPerBlock"],
            arch=arch,
            f16=True,
            subgroups=True,
        )
        self._quarantine = _quarantines.setdefault(index, Quarantine())
        self._spares = _Spares()
        check(driver.cuInit(0))
        self._context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))
        self._context_handle = int(self._context)
        with current(self._context), outside_capture():
            self._side_stream = cupy.cuda.Stream(non_blocking=True)

    def cupy_stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def torch_stream(self) -> int:
        # The public current_stream() builds an object, which costs as much as a launch.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.index))

    def resolve_stream(self, stream: Any, op: str) -> int:
        if stream is None:
            # An Array belongs to neither library, so it follows whichever has left the default stream.
            handle: int = cupy.cuda.get_current_stream(self.index).ptr
            torch = sys.modules.get("torch")
            return self.torch_stream() if not handle and torch and torch.cuda.is_initialized() else handle
        if isinstance(stream, int) and not isinstance(stream, bool) and 0 <= stream < 2**64:
            return stream
        for attribute in ("cuda_stream", "ptr"):
            if hasattr(stream, attribute):
                return int(getattr(stream, attribute))
        if hasattr(stream, "__cuda_stream__"):
            return int(stream.__cuda_stream__()[1])
        raise InvalidInput(f"{op}: expected a CuPy or torch stream, or a stream handle, got {stream!r}")

    def submit(self, launches: Sequence[Any], stream: int | None, keep: object) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != self._context_handle:
            with current(self._context):
                return self.submit(launches, stream, keep)
        handle = self.resolve_stream(None, "") if stream is None else stream
        if handle and is_capturing(handle):
            hold_for_graph(handle, keep)
            for launch in launches:
                launch.run(handle)
            return
        if _recorders and threading.get_ident() in _recorders:
            raise Unsupported(
                "capture: an op on another stream would run now and be missing from the graph. "
                "Ops on torch tensors run on torch's stream; capture those with torch.cuda.graph"
            )
        try:
            for launch in launches:
                launch.run(handle)
        finally:
            self._quarantine.note_work(handle)

    def scratch(self, index: int, nbytes: int, stream: int | None) -> Array:
        if (own := self._spares.of_graph) is not None:
            # A graph keeps all its scratch, so without this a model's would hold as much again for each layer.
            if (stream, index) not in own or own[stream, index].nbytes < nbytes:
                own[stream, index] = super().scratch(index, nbytes, stream)
            return own[stream, index]
        # A thread's calls on one stream follow one another, but a graph may run at any time.
        if nbytes > _SPARE_BYTES or stream is None or (stream and is_capturing(stream)):
            return super().scratch(index, nbytes, stream)
        blocks = self._spares.blocks
        if (block := blocks.get((stream, index))) is None:
            if len(blocks) >= _MAX_SPARES:
                blocks.clear()
            block = blocks[stream, index] = super().scratch(index, _SPARE_BYTES, stream)
        return block

    def rebinder(self, launch: CudaLaunch, values: Mapping[str, Any], places: Places, scalars: Set[str]) -> Rebinder:
        return launch.program.rebinder(launch, places, scalars)

    def is_capturing(self, stream: int | None) -> bool:
        return is_capturing(self.resolve_stream(None, "") if stream is None else stream)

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

    def read_later(self, arrays: Sequence[Array]) -> Callable[[], list[HostArray]]:
        copies = [self.allocate(array.shape, array.dtype, None) for array in arrays]
        with self._on(None) as (handle, _):
            for array, copy in zip(arrays, copies, strict=True):
                if array.size:
                    check(driver.cuMemcpyDtoDAsync(copy.address, array.address, array.nbytes, handle))
            self._quarantine.note_work(handle)
        wait = self.fence(handle)

        def read() -> list[HostArray]:
            # On the side stream, the host waits for none of the work that was queued since.
            wait(self._side_stream.ptr)
            return [self.read(copy, self._side_stream.ptr) for copy in copies]

        return read

    def synchronize(self) -> None:
        with current(self._context):
            check(driver.cuCtxSynchronize())
            release_dead_graphs()
            self._quarantine.release()

    def capture(self, record: Callable[[], Any]) -> Graph:
        check_recorder(record)
        if threading.get_ident() in _recorders:
            raise Unsupported("another graph cannot be captured while a graph is being captured")
        self.synchronize()
        with current(self._context), cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                _recorders.add(threading.get_ident())
                self._spares.of_graph = {}
                result = record()
            finally:
                self._spares.of_graph = None
                _recorders.discard(threading.get_ident())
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

    def borrow(self, x: Any, what: str, stream: int | None = None) -> Array | None:
        if isinstance(x, Array):
            if x.device.dlpack_device != self.dlpack_device:
                return None
            return x if x.device is self else Array(self, x.owner, x.address, x.shape, x.dtype, x.strides)
        if cuda_index(x) != self.index:
            return None
        if library(x) == "torch":
            return Array(self, x, x.data_ptr(), tuple(x.shape), from_torch_type(x.dtype), x.stride())
        if library(x) != "cupy":
            # The exchange makes the array ready for use on this stream.
            with self._on(stream) as (handle, _), _as_cupy_stream(handle, self.index):
                x = cupy.from_dlpack(x) if hasattr(x, "__dlpack__") else cupy.asarray(x)
        dtype = dtypes.resolve(x.dtype, what)
        return Array(self, x, x.data.ptr, x.shape, dtype, tuple(step // dtype.itemsize for step in x.strides))

    def _on(self, stream: int | None) -> AbstractContextManager[tuple[int, bool]]:
        """This device made current; gives the stream's handle and whether it is capturing."""
        handle = self.resolve_stream(stream, "")
        if int(driver.cuCtxGetCurrent()[1]) == self._context_handle and not is_capturing(handle):
            return nullcontext((handle, False))
        return self._switched_to(handle)

    @contextmanager
    def _switched_to(self, handle: int) -> Iterator[tuple[int, bool]]:
        with current(self._context):
            capturing = is_capturing(handle)
            with outside_capture() if capturing else nullcontext():
                yield handle, capturing

    def _allocate(self, nbytes: int, stream: int | None) -> tuple[Any, int]:
        handle = self.resolve_stream(None, "") if stream is None else stream
        if self._quarantine.dropped or self._quarantine.waiting:
            with current(self._context):
                self._quarantine.release()
        try:
            try:
                return self._allocate_on(nbytes, handle)
            except cupy.cuda.memory.OutOfMemoryError:
                with current(self._context):
                    release_dead_graphs()
                    self._quarantine.release(wait=True)
                return self._allocate_on(nbytes, handle)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise Unsupported(f"{self.name} has no room for an array of {nbytes} bytes: {error}") from error

    def _allocate_on(self, nbytes: int, handle: int) -> tuple[Memory, int]:
        if (
            not handle
            and cupy.cuda.runtime.getDevice() == self.index
            and not cupy.cuda.get_current_stream(self.index).ptr
        ):
            pointer = cupy.cuda.alloc(nbytes)
            return Memory(pointer, 0, self._quarantine), pointer.ptr
        with self._on(handle) as (_, capturing):
            with self._side_stream if capturing else _as_cupy_stream(handle, self.index) as home:
                pointer = cupy.cuda.alloc(nbytes)
            memory = Memory(pointer, home.ptr, self._quarantine)
            if capturing:
                hold_for_graph(handle, memory)
        return memory, pointer.ptr

    def _clear(self, array: Array, stream: int | None) -> None:
        if array.size:
            with self._on(stream) as (handle, capturing):
                check(driver.cuMemsetD8Async(array.address, 0, array.nbytes, handle))
                if not capturing:
                    self._quarantine.note_work(handle)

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
            self._quarantine.note_work(handle)

    def _fill_new(self, array: Array, raw: HostArray, stream: int | None) -> None:
        with self._on(stream) as (handle, capturing):
            self._copy_in(array.address, raw, self._side_stream.ptr if capturing else handle)
            if capturing:
                check(driver.cuStreamSynchronize(self._side_stream.ptr))
            else:
                self._quarantine.note_work(handle)

    def _copy_in(self, address: int, raw: HostArray, handle: int) -> None:
        # The driver stages pageable memory before it returns, but reads pinned memory later. A view might be
        # of the caller's pinned memory, so it is copied first.
        base = raw.base if isinstance(raw.base, np.ndarray) else raw
        staged = raw if base.flags.owndata else raw.copy()
        check(driver.cuMemcpyHtoDAsync(address, staged.ctypes.data, staged.nbytes, handle))

    def _compile(self, source: KernelSource) -> Program:
        cubin = cached_cubin(source.text, source.name, self._card_arch)
        with current(self._context), outside_capture():
            return CudaProgram(source, cubin, self.limits.arch, self._context)
