"""RMSNorm with its weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import baracuda as bc


@dataclass(frozen=True)
class RMSNorm:
    weight: bc.Array
    eps: float

    @classmethod
    def with_offset(cls, weight: bc.Array, eps: float, offset: float) -> "RMSNorm":
        """The offset is added once, here, and in float32."""
        return cls(weight.device.array(weight.numpy().astype(np.float32) + offset) if offset else weight, eps)

    def __call__(self, x: bc.Array, out: bc.Array, **options: Any) -> None:
        """`options` are those of `dense.rms_norm`."""
        bc.dense.rms_norm(x, self.weight, eps=self.eps, out=out, **options)
