"""The cpu device: its arrays are NumPy's memory, and ops run their NumPy versions on it."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from baracuda import dtypes
from baracuda.dtypes import HostArray
from baracuda.errors import Unsupported

from .base import Array, Device, Graph, HostValue, Limits, Program
from .foreign import check_host_room
from .signature import KernelSource
from .strided import ALIGNMENT


class _Allocation(np.ndarray[Any, Any]):
    """Bytes that know their address, which NumPy is slow to tell."""

    start: int


class HostDevice(Device):
    name = "cpu"
    description = "NumPy"
    limits = Limits("cpu")
    dlpack_device = (1, 0)

    def wrap(self, host: HostArray, address: int | None = None) -> Array:
        size = host.itemsize
        strides = tuple([step // size for step in host.strides])
        array = HostValue(self, host, address or host.ctypes.data, host.shape, host.dtype, strides)
        array.exposed = host
        return array

    def expose(self, array: Array) -> HostArray:
        if self.watch.reads is not None:
            self.watch.reads.append(array)
        if array.exposed is None:
            array.exposed = self._as_numpy(array)
        return array.exposed  # type: ignore[no-any-return]

    def _as_numpy(self, array: Array) -> HostArray:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        owner, size = array.owner, array.dtype.itemsize
        strides = [step * size for step in array.strides]
        if type(owner) is _Allocation:
            return np.ndarray(array.shape, array.dtype, owner, array.address - owner.start, strides)
        interface = {
            "version": 3,
            "data": (array.address, not owner.flags.writeable),
            "shape": array.shape,
            "strides": tuple(strides),
            "typestr": dtypes.bits(array.dtype).str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(array.dtype)

    def read(self, array: Array, stream: int | None = None) -> HostArray:
        check_host_room(array.nbytes)
        with self.room_for("a copy of an array"):
            return self.expose(array).copy()

    def write(self, array: Array, host: HostArray, stream: int | None = None) -> None:
        self.expose(array)[...] = host

    def submit(self, launches: Sequence[Any], stream: int | None, keep: object) -> None:
        for step in launches:
            step()

    def synchronize(self) -> None:
        pass

    def capture(self, record: Callable[[], Any]) -> Graph:
        raise Unsupported("capture: the cpu device has no graphs; call the ops directly")

    def _allocate(self, nbytes: int, stream: int | None) -> tuple[Any, int]:
        check_host_room(nbytes)
        try:
            memory = _Allocation(nbytes + ALIGNMENT, np.uint8)
        except MemoryError as error:
            raise Unsupported(f"cpu has no room for an array of {nbytes} bytes") from error
        start = memory.start = memory.ctypes.data
        return memory, start + -start % ALIGNMENT

    def _clear(self, array: Array, stream: int | None) -> None:
        array.owner.fill(0)

    def _read_bytes(self, owner: Any, address: int, size: int, stream: int | None) -> HostArray:
        return self.read(Array(self, owner, address, (size,), dtypes.U8))

    def _write_bytes(self, owner: Any, address: int, raw: HostArray, stream: int | None) -> None:
        self.write(Array(self, owner, address, raw.shape, dtypes.U8), raw)

    def _compile(self, source: KernelSource) -> Program:
        raise Unsupported(f"{source.name}: the cpu device runs no kernels")


HOST = HostDevice()
