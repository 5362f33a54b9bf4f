"""Checks on the arguments that the recurrent ops share."""

import math
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...errors import Unsupported
from ..call import Call, Layout, Shape
from ..overlap import apart_from

# A state row or column lives in the registers of one warp.
MAX_STATE_DIM = 256
MAX_CONV_WIDTH = 16
MAX_SEQUENCES = 1 << 20
# Token positions and the rows of a convolution are counted in 32 bits.
MAX_EXTENT = 1 << 30
# Added to the squared length of q and of k before they are normalised, as in Qwen3-Next.
QK_EPS = 1e-6


def activations(call: Call, name: str, x: Any, axes: str) -> Array:
    """A view of one of an op's main inputs, whose axes are named as in "B, T, H, P"."""
    array = call.floats(name, x)
    if array.ndim != axes.count(",") + 1:
        raise call.error(f"expected {name} of shape [{axes}], got {array.shape}")
    return array


def shaped(call: Call, name: str, x: Any, shape: Shape) -> Array:
    """A view of an input of any number type that must have this shape."""
    array = call.view(name, x)
    if array.shape != shape:
        raise call.error(f"expected {name} of shape {shape}, got {array.shape}")
    return array


def float_type(array: Array) -> dtypes.DType:
    """The type in which an input is used: lists, float64 and integers become float32."""
    return array.dtype if array.dtype in dtypes.FLOATS else dtypes.F32


def place(call: Call, name: str, array: Array, *results: Array, layout: Layout = "any") -> Array:
    """An input on the device. One that may share memory with a result is copied, so that `out=` may be an input."""
    if array.dtype not in dtypes.FLOATS:
        return call.values(name, array, dtypes.F32)
    return apart_from(call, call.input(name, array, layout=layout), *results)


def per_head(call: Call, name: str, x: Any, count: int) -> Array:
    """A parameter with one value for each head or channel, contiguous on the device."""
    array = shaped(call, name, x, (count,))
    if array.dtype in dtypes.FLOATS and array.is_contiguous:
        return call.input(name, array, layout="any")
    return call.values(name, array, float_type(array))


def group_size(call: Call, heads: int, of: str, shared_heads: int, shared: str) -> int:
    if not shared_heads or heads % shared_heads:
        raise call.error(
            f"expected the heads of {of} to be a multiple of those of {shared}, got {heads} and {shared_heads}"
        )
    return heads // shared_heads


def number(call: Call, name: str, x: Any) -> float:
    """A host scalar. Beyond float32's range it becomes the nearest finite value."""
    array = call.view(name, x)
    if array.shape or not call.is_host_value(array) or math.isnan(array.host):
        raise call.error(f"expected {name} to be a number on the host, got {x!r}")
    largest = float(np.finfo(np.float32).max)
    return min(max(float(array.host), -largest), largest)


def check_limit(call: Call, what: str, value: int, maximum: int, minimum: int = 1) -> None:
    if value < minimum:
        raise call.error(f"expected {what} of at least {minimum}, got {value}")
    if value > maximum:
        raise Unsupported(f"{call.op}: expected {what} of at most {maximum}, got {value}")
