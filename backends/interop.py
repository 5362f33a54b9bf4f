"""Other libraries' arrays: viewing them in place, and making results of the same kind."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from baracuda import dtypes
from baracuda.dtypes import DType, HostArray
from baracuda.errors import InvalidInput

from .array import Array, HostValue, Shape
from .base import Device
from .host import HOST
from .registry import device as open_device

_DLPACK_CUDA = 2
_torch_dtype: Callable[[Any], DType] = functools.cache(dtypes.resolve)


class ArrayKind:
    """How results reach the caller. This base kind is `Array` itself."""

    on_host = False

    def stream(self, device: Device) -> int | None:
        """The stream on which the caller's library is working."""
        return device.resolve_stream(None, "")

    def empty(self, device: Device, shape: Shape, dtype: DType, stream: int | None) -> Any:
        """A new result for kernels to fill."""
        return device.empty(shape, dtype, stream=stream)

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
        return device.expose(device.empty(shape, dtype, stream=stream))


class _CudaTorch(ArrayKind):
    def stream(self, device: Any) -> int | None:
        return int(device.torch_stream())

    def empty(self, device: Any, shape: Shape, dtype: DType, stream: int | None) -> Any:
        return sys.modules["torch"].empty(shape, dtype=_torch_type(dtype), device=device.index)


class _DLPack(ArrayKind):
    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    def deliver(self, result: Any, stream: int | None) -> Any:
        return self._namespace.from_dlpack(result)


_ARRAY, _NUMPY, _HOST_TORCH, _CUPY, _CUDA_TORCH = ArrayKind(), _NumPy(), _HostTorch(), _CuPy(), _CudaTorch()


@functools.cache
def _torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@functools.cache
def _library(cls: type) -> str:
    for module, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if module in sys.modules and issubclass(cls, getattr(sys.modules[module], name)):
            return module
    return ""


def _is_foreign_cuda(x: Any) -> bool:
    if hasattr(x, "__dlpack_device__"):
        return bool(x.__dlpack_device__()[0] == _DLPACK_CUDA)
    return hasattr(x, "__cuda_array_interface__")


def kind_of(x: Any) -> ArrayKind:
    if isinstance(x, Array):
        return _NUMPY if isinstance(x, HostValue) else _ARRAY
    library = _library(type(x))  # type: ignore[arg-type]
    if library == "torch":
        return _CUDA_TORCH if x.is_cuda else _HOST_TORCH
    if library == "cupy":
        return _CUPY
    if _is_foreign_cuda(x):
        return _DLPack(x.__array_namespace__()) if hasattr(x, "__array_namespace__") else _ARRAY
    return _NUMPY


def identity(x: Any) -> Hashable:
    """A key that is equal for arguments that give the same launches. It is on the hot path of every plan."""
    if x is None:
        return None
    cls: Any = type(x)
    if cls is Array:
        return x.key  # type: ignore[no-any-return]
    if cls is float or cls is int or cls is bool:
        return x  # type: ignore[no-any-return]
    library = _library(cls)
    if library == "torch":
        # A host tensor's values, which may have changed, can be part of a launch.
        return (x.data_ptr(), x.shape, x.stride(), x.dtype) if x.is_cuda else object()
    if library == "cupy":
        return (x.data.ptr, x.shape, x.strides, x.dtype, cls)
    return x.item() if isinstance(x, np.generic) else object()


def view(x: Any, what: str, stream: int | None = None) -> Array:
    """`x` where it lies, with no copy; host arrays, lists and scalars come as arrays on the cpu device."""
    if isinstance(x, Array):
        return x
    library = _library(type(x))  # type: ignore[arg-type]
    if library == "torch":
        dtype = _torch_dtype(x.dtype)
        if x.is_cuda:
            return Array(open_device(f"cuda:{x.get_device()}"), x, x.data_ptr(), tuple(x.shape), dtype, x.stride())
        if not x.is_cpu:
            raise InvalidInput(f"{what}: expected a CPU or CUDA tensor, got one on {x.device}")
        return HOST.wrap(x.detach().view(_torch_type(np.dtype(f"i{dtype.itemsize}"))).numpy().view(dtype))
    if library == "cupy":
        dtype = dtypes.resolve(x.dtype, what)
        strides = tuple(step // dtype.itemsize for step in x.strides)
        return Array(open_device(f"cuda:{x.device.id}"), x, x.data.ptr, x.shape, dtype, strides)
    if _is_foreign_cuda(x):
        cuda: Any = open_device(f"cuda:{x.__dlpack_device__()[1]}" if hasattr(x, "__dlpack__") else "cuda")
        return view(cuda.import_foreign(x, stream), what)
    return HOST.wrap(_host_array(x, what))


def _host_array(x: Any, what: str) -> HostArray:
    try:
        host = np.from_dlpack(x) if hasattr(x, "__dlpack__") and not hasattr(x, "__array__") else np.asarray(x)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{what}: expected an array of numbers: {error}") from error
    if host.dtype not in dtypes.SHORT_NAMES:
        raise InvalidInput(f"{what}: expected an array of numbers, got {type(x).__name__} of {host.dtype}")
    if host.dtype == dtypes.F64 and isinstance(x, list | tuple):
        return host.astype(np.float32)
    return host if host.flags.aligned else host.copy()
