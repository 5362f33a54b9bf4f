"""Small arrays that the host refills for each step, at addresses that a captured graph can rely on."""

from typing import Any

import numpy as np

import baracuda as bc
from baracuda.arithmetic import round_up


class StepInputs:
    """Named arrays of one length in one buffer, so that a step uploads them with one copy."""

    def __init__(self, device: bc.Device, length: int, **dtypes: Any) -> None:
        self.length, aligned = length, round_up(length, 4)
        self._host = np.zeros(1, [(name, dtype, (aligned,)) for name, dtype in dtypes.items()])
        self._bytes = device.empty(self._host.nbytes, "uint8")
        self._arrays = {
            name: self._bytes[offset : offset + field.itemsize].view(field.base)
            for name, (field, offset, *_) in (self._host.dtype.fields or {}).items()
        }

    def upload(self, **values: Any) -> None:
        """Give each array these values, and -1 after them: ops skip an id, a slot or a row of -1."""
        self._host.view(np.int32).fill(-1)
        for name, column in values.items():
            self._host[name][0, : len(column)] = column
        self._bytes.set(self._host.view(np.uint8))

    def first(self, count: int, name: str) -> bc.Array:
        return self._arrays[name][:count]
