"""Checks on the numbers that reach a kernel as float32."""

from numbers import Real
from typing import Any

import numpy as np

from .call import Call

_F32 = np.finfo(np.float32)


def finite(call: Call, name: str, value: Any) -> float:
    is_number: bool = isinstance(value, Real)
    if not (is_number and abs(value) <= float(_F32.max)):
        raise call.error(f"expected {name} to be a number within float32's range, got {value!r:.60}")
    return float(value)


def positive(call: Call, name: str, value: Any) -> float:
    if finite(call, name, value) < float(_F32.tiny):
        raise call.error(f"expected {name} to be positive, got {value!r}")
    return float(value)
