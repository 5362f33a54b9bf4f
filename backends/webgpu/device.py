"""A WebGPU adapter through wgpu."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import wgpu

from baracuda.dtypes import HostArray
from baracuda.errors import Unsupported

from ..base import Array, Device, Graph, Limits, Places, Program, Rebinder, check_recorder
from ..signature import KernelSource
from .memory import OFFSET_BITS, OFFSET_MASK, Block, Pool
from .program import Dispatch, WebGpuProgram
from .queue import Encoded, Queue
from .staging import Staging

_FLOOR = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
}
# In order of preference, each with a guess at how many workgroups it runs side by side.
_MULTIPROCESSORS = {"DiscreteGPU": 128, "IntegratedGPU": 32, "VirtualGPU": 32, "Unknown": 32, "CPU": 4}
# Copies go in pieces, which bounds the staging memory.
_COPY_BYTES = 64 << 20
# A larger write goes through a staging buffer of ours.
_DIRECT_BYTES = 256 << 10
# Staging memory is only given back once a submit has ended, so writes wait when they hold this much. Each takes a page.
_MAX_STAGED_BYTES = 16 << 20
_PAGE_BYTES = 4096
# wgpu takes memory from the driver in heaps of up to this size.
_HEAP_BYTES = 256 << 20
T = TypeVar("T")


@functools.cache
def _adapters() -> list[Any]:
    kinds = list(_MULTIPROCESSORS)
    return sorted(
        filter(_computes, wgpu.gpu.enumerate_adapters_sync()),
        key=lambda adapter: (kinds.index(_kind(adapter)), adapter.info["backend_type"].startswith("OpenGL")),
    )


def _computes(adapter: Any) -> bool:
    """OpenGL before 4.3 has no compute shaders, and reports limits of 0 for them."""
    needed = ("max-storage-buffers-per-shader-stage", "max-compute-invocations-per-workgroup")
    return all(adapter.limits.get(name, 0) > 0 for name in needed)


def _kind(adapter: Any) -> str:
    kind = adapter.info["adapter_type"]
    return kind if kind in _MULTIPROCESSORS else "Unknown"


def count() -> int:
    if not _adapters():
        raise Unsupported(
            "wgpu found no adapter that can compute; install a Vulkan, Metal, DirectX 12 or OpenGL 4.3 driver"
        )
    return len(_adapters())


def open_device(index: int, held_to: str) -> Device:
    try:
        return WebGpuDevice(index, floor=bool(held_to))
    except (wgpu.GPUError, RuntimeError) as error:
        raise Unsupported(f"{_adapters()[index].info['device']} could not be opened: {error}") from error


class WebGpuDevice(Device):
    _copy_unit = 4

    def __init__(self, index: int, floor: bool) -> None:
        super().__init__()
        adapter = _adapters()[index]
        self.name = ("wgpu-floor" if floor else "wgpu") + (f":{index}" if index else "")
        self.description = f"{adapter.info['device']} ({adapter.info['backend_type']})"
        self.dlpack_device = (15, index)
        features = [] if floor else [name for name in ("shader-f16", "subgroup") if name in adapter.features]
        lowered = {name: min(value, adapter.limits[name]) for name, value in _FLOOR.items()} if floor else {}
        self._gpu = adapter.request_device_sync(required_features=features, required_limits=lowered)
        granted = self._gpu.limits
        self._largest_buffer = granted["max-buffer-size"]
        self.limits = Limits(
            "wgpu",
            multiprocessors=_MULTIPROCESSORS[_kind(adapter)],
            shared_bytes=granted["max-compute-workgroup-storage-size"],
            threads=granted["max-compute-invocations-per-workgroup"],
            f16="shader-f16" in features,
            subgroups="subgroup" in features,
            software=_kind(adapter) == "CPU",
            integer_dots=adapter.info["backend_type"] in ("Vulkan", "D3D12") and _kind(adapter) != "CPU",
            bindings=granted["max-storage-buffers-per-shader-stage"],
            # Kernels index elements with a u32, and the smallest element is a byte.
            binding_bytes=min(granted["max-storage-buffer-binding-size"], self._largest_buffer, 2**32 - 1) // 16 * 16,
        )
        self._queue = Queue(self._gpu)
        self._blocks: dict[int, Block] = {}
        self._pool = Pool(self._gpu, self._queue.is_pending, self._forget)
        self._recording: tuple[list[Dispatch], list[object]] | None = None
        self._staging = Staging(self._gpu)
        self._staged_bytes = 0

    @property
    def submits(self) -> int:
        """How many command buffers of dispatches have been submitted."""
        return self._queue.submits

    def submit(self, launches: Sequence[Any], stream: int | None, keep: object) -> None:
        with self._lock:
            if self._recording is None:
                self._queue.add(launches)
            else:
                self._recording[0].extend(launches)
                self._recording[1].append(keep)

    @contextmanager
    def batch(self) -> Iterator[None]:
        with self._lock:
            self._queue.open_batches += 1
        try:
            yield
        finally:
            with self._lock:
                self._queue.open_batches -= 1
                self._queue.add(())

    def synchronize(self) -> None:
        with self._lock:
            self._queue.flush()
            self._pool.collect()
            self._wait()

    def capture(self, record: Callable[[], Any]) -> Graph:
        check_recorder(record)
        with self._lock:
            self._refuse_while_recording("another graph cannot be captured")
            dispatches, keep = self._recording = ([], [])
            try:
                result = record()
            finally:
                self._recording = None
        return Graph(functools.partial(self._replay, dispatches, keep, []), result)

    def is_capturing(self, stream: int | None) -> bool:
        if self._recording is None:
            return False
        with self._lock:  # which another thread holds while it records
            return self._recording is not None

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        with self._lock:
            recording, self._recording = self._recording, None
            try:
                yield
            finally:
                self._recording = recording

    def weighed(self, launch: Dispatch, share: float) -> Dispatch:
        return launch._replace(share=share)

    def rebinder(self, launch: Dispatch, values: Mapping[str, Any], places: Places, scalars: Set[str]) -> Rebinder:
        return launch.program.rebinder(launch, values, places, scalars)

    def shared_buffers(self, addresses: list[int], more: list[int]) -> object:
        # An input in the buffer of an output is bound as writable, which takes another pipeline.
        serials = [address >> OFFSET_BITS for address in addresses + more]
        return list(map(serials.index, serials))

    def _replay(self, dispatches: list[Dispatch], keep: object, ahead: list[Encoded]) -> None:
        with self._lock:
            if self._recording is None:
                self._queue.replay(dispatches, ahead)
            else:
                self.submit(dispatches, None, keep)

    def _refuse_while_recording(self, what: str) -> None:
        if self._recording is not None:
            raise Unsupported(f"{what} while a graph is being captured")

    def _forget(self, block: Block) -> None:
        # Dropped rather than destroyed: wgpu frees a buffer once the work that uses it has ended.
        if self._queue.is_pending(block):
            self._queue.flush()
        for program, ranges in list(block.bound_in):
            program.drop_bind_group(ranges)
        del self._blocks[block.serial]

    def _wait(self) -> None:
        """For all that is submitted, after which wgpu frees the buffers that were dropped."""
        self._gpu.queue.submit([])
        self._gpu._poll_wait()
        self._staged_bytes = 0

    def _with_room(self, what: str, nbytes: int, make: Callable[[int], T]) -> T:
        """Call something that makes a buffer, and if that fails, call it again with the pool emptied."""

        def attempt() -> T:
            # A software driver crashes when the host refuses it memory, so the host is asked first.
            if self.limits.software and nbytes > _DIRECT_BYTES:
                np.empty(nbytes + _HEAP_BYTES, np.uint8)
            return make(nbytes)

        with suppress(wgpu.GPUError, MemoryError):
            return attempt()
        self._pool.empty()
        self._wait()
        try:
            return attempt()
        except (wgpu.GPUError, MemoryError) as error:
            raise Unsupported(f"{self.name} has no room for {what} of {nbytes} bytes: {error}") from error

    def _allocate(self, nbytes: int, stream: int | None) -> tuple[Any, int]:
        if nbytes > self._largest_buffer:
            raise Unsupported(f"{self.name} holds at most {self._largest_buffer} bytes in an array, got {nbytes}")
        with self._lock:
            lease = self._with_room("an array", nbytes, self._pool.lease)
            self._blocks[lease.block.serial] = lease.block
            if self._recording is not None:
                self._recording[1].append(lease)
        return lease, lease.block.serial << OFFSET_BITS

    def _clear(self, array: Array, stream: int | None) -> None:
        with self._lock:
            self._refuse_while_recording("zeros cannot be made")
            encoder = self._gpu.create_command_encoder()
            encoder.clear_buffer(self._settled(array.owner))
            self._gpu.queue.submit([encoder.finish()])

    def _settled(self, owner: Any) -> Any:
        """The owner's buffer, once every dispatch that names it is in the queue."""
        if self._queue.is_pending(owner.block):
            self._queue.flush()
        return owner.block.buffer

    def _read_bytes(self, owner: Any, address: int, size: int, stream: int | None) -> HostArray:
        raw = np.empty(size, np.uint8)
        with self._lock:
            self._refuse_while_recording("results cannot come back to the host")
            buffer = self._settled(owner)
            piece = min(size, _COPY_BYTES)
            staging = self._with_room("a read-back", piece, self._staging.for_reading)
            self._staging.read(staging, buffer, address & OFFSET_MASK, raw)
            self._staged_bytes = 0
        return raw

    def _write_bytes(self, owner: Any, address: int, raw: HostArray, stream: int | None) -> None:
        with self._lock:
            self._refuse_while_recording("an array cannot be set, nor a plan updated,")
            self._copy_in(owner, address, raw)

    def _fill_new(self, array: Array, raw: HostArray, stream: int | None) -> None:
        with self._lock:
            self._copy_in(array.owner, array.address, np.pad(raw, (0, -raw.size % 4)) if raw.size % 4 else raw)

    def _copy_in(self, owner: Any, address: int, raw: HostArray) -> None:
        buffer, offset = self._settled(owner), address & OFFSET_MASK
        if raw.size <= _DIRECT_BYTES:
            self._gpu.queue.write_buffer(buffer, offset, raw)
        else:
            piece = min(raw.size, _COPY_BYTES)
            self._staging.write(self._with_room("an upload", piece, self._staging.for_writing), buffer, offset, raw)
        self._staged_bytes += max(raw.size, _PAGE_BYTES)
        if self._staged_bytes >= _MAX_STAGED_BYTES:
            self._wait()

    def _compile(self, source: KernelSource) -> Program:
        with self._lock:
            return WebGpuProgram(self._gpu, self.limits, source, self._queue.uniforms, self._blocks)
