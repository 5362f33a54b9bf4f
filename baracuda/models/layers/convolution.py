"""The short causal convolution with which recurrent blocks begin."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import baracuda as bc

from ..tensors import computed
from .base import Batch
from .weights import Weights


@dataclass(frozen=True)
class Convolution:
    weight: bc.Array
    bias: bc.Array | None

    @classmethod
    def load(cls, weights: Weights, channels: int, width: int, *, bias: bool) -> "Convolution":
        taps = weights.array({"conv1d.weight": (channels, 1, width)}, partial(computed, function=lambda w: w[:, 0]))
        return cls(taps, weights.array({"conv1d.bias": (channels,)}) if bias else None)

    def __call__(self, batch: Batch, x: bc.Array, pool: bc.Array, out: bc.Array) -> None:
        """x and `out` are `[T, channels]`."""
        x, out = (batch.by_sequence(array).transpose(0, 2, 1) for array in (x, out))
        bc.causal_conv1d(x, self.weight, pool, self.bias, out=(out, None), **batch.sequences)


def split_columns(x: bc.Array, *widths: int) -> list[bc.Array]:
    return [x[:, start:end] for start, end in pairwise([0, *accumulate(widths)])]
