"""Reading other libraries' arrays and the caller's lists, with no device involved."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from baracuda import dtypes
from baracuda.dtypes import DType, HostArray
from baracuda.errors import InvalidInput, Unsupported

_DLPACK_CUDA = 2
# Windows has no sysconf, and needs none: it does not overcommit.
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") if hasattr(os, "sysconf") else sys.maxsize
from_torch_type: Callable[[Any], DType] = functools.cache(dtypes.resolve)


@functools.cache
def torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def library(x: Any) -> str:
    """Which of torch and CuPy `x` is an array of, or an empty string."""
    return _library(type(x))  # type: ignore[arg-type]


@functools.cache
def _library(cls: type) -> str:
    for module, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if module in sys.modules and issubclass(cls, getattr(sys.modules[module], name)):
            return module
    return ""


def is_dense(tensor: Any) -> bool:
    """A sparse or nested torch tensor has no strides."""
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def cuda_index(x: Any) -> int | None:
    """The number of the NVIDIA GPU that holds `x`, if one does."""
    if owner := library(x):
        return int(x.data.device_id) if owner == "cupy" else int(x.get_device()) if x.is_cuda else None
    if isinstance(x, np.ndarray | list | tuple | type):
        return None
    if hasattr(x, "__dlpack_device__"):
        kind, index = x.__dlpack_device__()
        return int(index) if kind == _DLPACK_CUDA else None
    return 0 if hasattr(x, "__cuda_array_interface__") else None


def check_host_room(nbytes: int) -> None:
    """A system that overcommits would grant more than it has, and kill the process when that is used."""
    if nbytes > _HOST_BYTES:
        raise Unsupported(f"the host has no room for an array of {nbytes} bytes: its memory is {_HOST_BYTES} bytes")


def host_array(x: Any, what: str, huge_integers: bool = False) -> HostArray:
    """A host array, list or scalar as NumPy's, with no copy if it is an aligned array.

    With `huge_integers`, numbers beyond 64 bits come as float64.
    """
    if library(x) == "torch":
        dtype = from_torch_type(x.dtype)
        if not x.is_cpu:
            raise InvalidInput(f"{what}: expected a CPU or CUDA tensor, got one on {x.device}")
        if not is_dense(x):
            raise InvalidInput(f"{what}: expected a dense tensor, got a sparse or nested one")
        bits: HostArray = x.detach().view(torch_type(np.dtype(f"i{dtype.itemsize}"))).numpy()
        return bits.view(dtype)
    try:
        host = np.from_dlpack(x) if hasattr(x, "__dlpack__") and not hasattr(x, "__array__") else np.asarray(x)
        if huge_integers and host.dtype == object and all(type(item) in (int, float) for item in host.flat):
            host = host.astype(dtypes.F64)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"{what}: expected an array of numbers: {error}") from error
    if host.dtype not in dtypes.SHORT_NAMES:
        raise InvalidInput(f"{what}: expected an array of numbers, got {type(x).__name__} of {host.dtype}")
    return host if host.flags.aligned else host.copy()


def host_values(x: Any, what: str, dtype: DType | None = None) -> HostArray:
    """`host_array` as `dtype`, which must have room for each integer. With none, a list of floats is float32."""
    host, is_list = host_array(x, what, huge_integers=dtype is not None), isinstance(x, list | tuple)
    if dtype is None:
        return host.astype(np.float32) if is_list and host.dtype == dtypes.F64 else host
    check_host_room(host.size * dtype.itemsize)
    if dtype in dtypes.INTEGERS and host.size and not np.can_cast(host.dtype, dtype):
        # NumPy makes floats of a list with integers on both sides of 2**63, which would lose their low bits.
        if isinstance(x, list | tuple | int) and host.dtype == dtypes.F64:
            host = np.array(x, object)
        elif host.dtype not in dtypes.INTEGERS:
            host = host.astype(dtypes.F64)
        limits = np.iinfo(dtype)
        for value in host.flat if host.dtype == object else (host.min().item(), host.max().item()):
            if not limits.min - 1 < value < limits.max + 1:
                raise InvalidInput(
                    f"{what}: expected {dtype.name} values from {limits.min} to {limits.max}, got {value}"
                )
    return host.astype(dtype, copy=False)
