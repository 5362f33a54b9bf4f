"""The layout that the GEMM kernels address: rows that are contiguous, at any stride and alignment."""

from ...backends import Array
from ..call import Call


def has_contiguous_rows(array: Array) -> bool:
    return array.strides[-1] == 1 or array.shape[-1] <= 1


def place_rows(call: Call, name: str, array: Array) -> Array:
    """`array` on the device, copied only if its rows are not contiguous."""
    return call.input(name, array, layout="any" if has_contiguous_rows(array) else "packed")
