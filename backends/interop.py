"""Other libraries' arrays: viewing them in place, and making results of the same kind."""

import sys
from typing import Any

from baracuda.dtypes import DType

from .base import Array, Device, HostValue
from .foreign import cuda_index, host_values, library, torch_type
from .host import HOST
from .registry import device_of_gpu
from .strided import Shape


class ArrayKind:
    """How results reach the caller. This base kind is `Array` itself."""

    on_host = False

    def stream(self, device: Device) -> int | None:
        """The stream on which the caller's library is working."""
        return device.resolve_stream(None, "")

    def empty(self, device: Device, shape: Shape, dtype: DType, stream: int | None) -> Any:
        """A new result for kernels to fill."""
        return device.allocate(shape, dtype, stream)

    def address(self, result: Any) -> int:
        return result.address  # type: ignore[no-any-return]

    def deliver(self, result: Any, stream: int | None) -> Any:
        """What the caller gets, once the kernels that fill a result are queued."""
        return result


class _NumPy(ArrayKind):
    on_host = True

    def deliver(self, result: Any, stream: int | None) -> Any:
        return result.host if result.device is HOST else result.device.read(result, stream)


class _HostTorch(_NumPy):
    def deliver(self, result: Any, stream: int | None) -> Any:
        torch, host = sys.modules["torch"], super().deliver(result, stream)
        return torch.from_numpy(host.view(f"i{host.itemsize}")).view(getattr(torch, host.dtype.name))


class _CuPy(ArrayKind):
    def stream(self, device: Any) -> int | None:
        return int(device.cupy_stream())

    def empty(self, device: Any, shape: Shape, dtype: DType, stream: int | None) -> Any:
        return device.expose(device.allocate(shape, dtype, stream))

    def address(self, result: Any) -> int:
        return result.data.ptr  # type: ignore[no-any-return]


class _CudaTorch(ArrayKind):
    def address(self, result: Any) -> int:
        return result.data_ptr()  # type: ignore[no-any-return]

    def stream(self, device: Any) -> int | None:
        return int(device.torch_stream())

    def empty(self, device: Any, shape: Shape, dtype: DType, stream: int | None) -> Any:
        torch, index = sys.modules["torch"], device.index
        if stream == device.torch_stream():
            return torch.empty(shape, dtype=torch_type(dtype), device=index)
        # torch orders the reuse of memory only on the stream that was current when it was allocated.
        with torch.cuda.stream(
            torch.cuda.ExternalStream(stream, index) if stream else torch.cuda.default_stream(index)
        ):
            return torch.empty(shape, dtype=torch_type(dtype), device=index)


class _DLPack(ArrayKind):
    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    def deliver(self, result: Any, stream: int | None) -> Any:
        return self._namespace.from_dlpack(result)


_ARRAY, _NUMPY, _HOST_TORCH, _CUPY, _CUDA_TORCH = ArrayKind(), _NumPy(), _HostTorch(), _CuPy(), _CudaTorch()


def kind_of(x: Any) -> ArrayKind:
    if isinstance(x, Array):
        return _NUMPY if isinstance(x, HostValue) else _ARRAY
    if library(x) == "torch":
        return _CUDA_TORCH if x.is_cuda else _HOST_TORCH
    if library(x) == "cupy":
        return _CUPY
    if cuda_index(x) is not None:
        return _DLPack(x.__array_namespace__()) if hasattr(x, "__array_namespace__") else _ARRAY
    return _NUMPY


def device_of(x: Any) -> Device | None:
    """None for anything but a device array."""
    if isinstance(x, Array):
        return None if isinstance(x, HostValue) else x.device
    return None if x is None or (index := cuda_index(x)) is None else device_of_gpu(index)


def view(x: Any, what: str, stream: int | None = None) -> Array:
    """`x` where it lies, with no copy; host arrays, lists and scalars come as arrays on the cpu device."""
    if isinstance(x, Array):
        return x
    index = cuda_index(x)
    if index is None:
        return HOST.wrap(host_values(x, what))
    array = device_of_gpu(index).borrow(x, what, stream)
    assert array is not None
    return array
