"""Devices: they allocate, copy, compile and launch, and know no op."""

from .base import Array, Device, Graph, HostValue, Limits, Program
from .foreign import check_host_room, is_dense, library
from .host import HOST
from .interop import ArrayKind, device_of, kind_of, view
from .registry import device, devices, missing_backends
from .signature import Argument, Buffer, KernelSource, Scalar, TensorMap
from .strided import ALIGNMENT, packed_strides

__all__ = [
    "ALIGNMENT",
    "HOST",
    "Argument",
    "Array",
    "ArrayKind",
    "Buffer",
    "Device",
    "Graph",
    "HostValue",
    "KernelSource",
    "Limits",
    "Program",
    "Scalar",
    "TensorMap",
    "check_host_room",
    "device",
    "device_of",
    "devices",
    "is_dense",
    "kind_of",
    "library",
    "missing_backends",
    "packed_strides",
    "view",
]
