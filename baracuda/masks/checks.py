"""Validation of what the mask constructors are given."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import InvalidInput
from ..layouts import unwrapped
from .bits import Bools, Ints

DEFAULT_BLOCK = 128
BlockSize = int | tuple[int, int]


def whole(op: str, name: str, value: Any, minimum: int = 0) -> int:
    value = unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value < 2**31:
        raise InvalidInput(f"{op}: expected {name} to be an integer from {minimum} to 2^31 - 1, got {value!r}")
    return value


def pair(op: str, name: str, value: Any, minimum: int) -> tuple[int, int]:
    """(rows, columns), from a pair or from one number for both."""
    value = unwrapped(value)
    both = tuple(value) if isinstance(value, tuple | list | np.ndarray) else (value, value)
    if len(both) != 2:
        raise InvalidInput(f"{op}: expected {name} to be an integer or (rows, columns), got {value!r}")
    return whole(op, name, both[0], minimum), whole(op, name, both[1], minimum)


def _array(op: str, name: str, value: Any) -> np.ndarray[Any, Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{op}: expected {name} to be a rectangular array on the host ({error})") from error


def integers(op: str, name: str, value: Any) -> Ints:
    array = _array(op, name, value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidInput(f"{op}: expected {name} to be a list of integers, got {array.dtype} of shape {array.shape}")
    return array.astype(np.int64)


def booleans(op: str, name: str, value: Any) -> Bools:
    """Floats are refused: 0 means visible in an additive mask and hidden in a multiplicative one."""
    array = _array(op, name, value)
    if array.size and array.dtype != np.bool_ and (array.dtype.kind not in "iu" or (array >> 1).any()):
        raise InvalidInput(
            f"{op}: expected {name} to hold booleans (or the integers 0 and 1), true where a key is visible, "
            f"got other {array.dtype} values; for an additive mask pass `mask == 0`"
        )
    return array.astype(np.bool_, copy=False)
