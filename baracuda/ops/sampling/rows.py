"""The arrays whose last axis is the vocabulary."""

from collections.abc import Iterator
from typing import Any

from ...backends import Array
from ...dtypes import F32, INTEGERS
from ..call import Call, has_layout

MAX_VOCABULARY = 1 << 20
# What a binding may lose to the alignment of its two ends.
_BINDING_SLACK = 512


def view(call: Call, name: str, x: Any, *axes: str) -> Array:
    """Logits or probabilities where they lie. Host ones may also be float64 or integers."""
    array = call.view(name, x)
    if call.is_host_value(array) and array.dtype in INTEGERS:
        array = call.view(name, array.host.astype(F32))
    array = call.floats(name, array)
    check_shape(call, name, array, *axes)
    return array


def check_shape(call: Call, name: str, array: Array, *axes: str) -> None:
    if array.ndim != len(axes):
        raise call.error(f"expected {name} of shape [{', '.join(axes)}], got {array.shape}")
    if not 1 <= array.shape[-1] <= MAX_VOCABULARY:
        raise call.error(f"expected a vocabulary of 1 to {MAX_VOCABULARY} tokens, got {name} of shape {array.shape}")


def in_quads(vocabulary: int) -> bool:
    """Whether kernels load four tokens at once. It follows from the vocabulary, so a plan knows it when built."""
    return vocabulary % 4 == 0


def place(call: Call, name: str, array: Array) -> Array:
    """`array` on the device, where it lies if the kernels can address it."""
    fits = has_layout(array, "rows") if in_quads(array.shape[-1]) else array.strides[-1] == 1
    return call.input(name, array, layout="any" if fits else "packed")


def row_ranges(call: Call, *arrays: Array) -> Iterator[slice]:
    """The batch in parts, none of which spans more of these arrays than the device can bind."""
    rows = len(arrays[0])
    row_bytes = max(max(abs(array.strides[0]) * array.dtype.itemsize, array[:1].span()[1]) for array in arrays)
    max_rows = max(1, (call.limits.binding_bytes - _BINDING_SLACK) // max(1, row_bytes))
    return (slice(first, min(first + max_rows, rows)) for first in range(0, rows, max_rows))
