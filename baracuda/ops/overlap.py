"""Keeping a kernel's input out of the memory that it writes."""

from ..backends import Array
from .call import Call


def apart_from(call: Call, source: Array, *written: Array) -> Array:
    """`source`, or a packed copy of it if its span meets that of a written array."""
    start, size = source.span()
    if not any(start < low + length and low < start + size for low, length in (array.span() for array in written)):
        return source
    copy = call.scratch(source.shape, source.dtype)
    call.copy(source, copy)
    return copy
