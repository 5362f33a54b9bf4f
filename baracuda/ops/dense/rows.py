"""Bringing the dense ops' arrays to the device as rows."""

from typing import Any

from ...backends import Array
from ...dtypes import FLOATS
from ..call import Call, Layout


def layout_for(ndim: int) -> Layout:
    """The kernels follow the strides of two outer axes."""
    return "rows" if ndim <= 3 else "packed"


def view_rows(call: Call, name: str, x: Any) -> Array:
    view = call.view(name, x, FLOATS)
    if not view.ndim:
        raise call.error(f"expected {name} to have at least one axis, got a scalar")
    return view


def rows_input(call: Call, name: str, x: Any) -> Array:
    view = view_rows(call, name, x)
    return call.input(name, view, FLOATS, layout_for(view.ndim))


def rows_like(call: Call, name: str, x: Any, other_name: str, other: Array) -> Array:
    """An input that must have the shape and dtype of another."""
    array = rows_input(call, name, x)
    if (array.shape, array.dtype) != (other.shape, other.dtype):
        raise call.error(f"expected {name} of {other_name}'s shape and dtype, got {array} and {other}")
    return array
