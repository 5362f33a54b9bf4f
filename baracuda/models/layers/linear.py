"""A linear layer whose weight may be quantised, and split at an adapter's binding limit."""

from collections.abc import Iterator
from dataclasses import dataclass

import baracuda as bc


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, for a weight in blocks of rows."""

    blocks: tuple[bc.Array | bc.Weight, ...]
    bias: bc.Array | None = None

    def __call__(self, x: bc.Array, out: bc.Array) -> None:
        # Without matrix units, integer products are far faster. A float32 model is never rounded.
        activations = "int8" if x.device.backend == "wgpu" and x.dtype.itemsize == 2 else None
        for block, bias, part in self.parts(out):
            bc.dense.linear(x, block, bias=bias, out=part, activations=activations)

    def parts(self, out: bc.Array) -> Iterator[tuple[bc.Array | bc.Weight, bc.Array | None, bc.Array]]:
        """Each block, with its columns of the bias and of `out`."""
        if len(self.blocks) == 1:  # Making views is a good part of a cpu step's time.
            yield self.blocks[0], self.bias, out
            return
        first = 0
        for block in self.blocks:
            columns = slice(first, first + block.shape[0])
            yield block, None if self.bias is None else self.bias[columns], out[:, columns]
            first = columns.stop
