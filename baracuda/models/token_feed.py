"""Passing one step's chosen tokens to the next on the device, so that it can be launched before they come back."""

from collections.abc import Sequence

import numpy as np

import baracuda as bc
from baracuda.ops.call import Call
from baracuda.ops.kv.host import move_rows
from baracuda.ops.kv.kernels import move_launch


class TokenFeed:
    """`prepare` uploads the moves; `run` then uses device arrays only, so a graph can replay it.

    The last element of `tokens` is spare. The kernel skips no move, so those that a step does not need go there.
    """

    def __init__(self, chosen: bc.Array, tokens: bc.Array) -> None:
        self._source, self._dest = (array.reshape(1, -1, 1).view("uint16") for array in (chosen, tokens))
        self._moves = chosen.device.empty((len(chosen), 2), "int32")
        self._spare = len(tokens) - 1

    def prepare(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """The next run sets `tokens[targets] = chosen[sources]`."""
        moves = np.full(self._moves.shape, (0, self._spare), np.int32)
        moves[: len(sources), 0], moves[: len(sources), 1] = sources, targets
        self._moves.set(moves)

    def run(self) -> None:
        call = Call("feed", None, None, self._moves)
        if call.on_cpu:
            call.compute(move_rows, self._source, self._dest, self._moves[:, 0], self._moves[:, 1])
        else:
            kernel, grid, values = move_launch(self._source, self._dest, self._moves)
            call.launch(kernel, grid, **values)
        call.finish()
