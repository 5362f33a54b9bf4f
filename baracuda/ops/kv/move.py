"""Batched moves of rows, which are pages or tokens, in every bank of a pool at once."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from ... import dtypes
from ...backends import Array
from ...layouts import Int32s
from ..call import Call
from . import host
from .kernels import move_launch


def record_moves(call: Call, pools: Iterable[tuple[Array, Array]], sources: Int32s, targets: Int32s) -> None:
    """For each (source, dest) pair of `[banks, rows, width]` arrays, `dest[:, targets] = source[:, sources]`.

    The moves have no order, so no target may be among the sources.
    """
    if not len(sources):
        return
    pairs = np.empty((len(sources), 2), np.int32)
    pairs[:, 0], pairs[:, 1] = sources, targets
    moves = call.device.upload(pairs, call.stream)
    for source, dest in pools:
        source, dest = source.view(dtypes.U16), dest.view(dtypes.U16)
        if call.on_cpu:
            call.launches.append(partial(host.move_rows, source.host, dest.host, sources, targets))
        else:
            kernel, grid, values = move_launch(source, dest, moves)
            call.launch(kernel, grid, **values)
