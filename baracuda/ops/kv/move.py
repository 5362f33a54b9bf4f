"""Batched moves of rows, which are pages or tokens, in every bank of a pool at once."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from ... import dtypes
from ...backends import Array
from ...layouts import Int32s
from ..call import Call
from . import host
from .kernels import MOVES_AT_ONCE, move_launch

# Some software adapters cut an invocation's loops short.
_MAX_RUN = 4096


def record_moves(
    call: Call,
    pools: Iterable[tuple[Array, Array]],
    sources: Int32s,
    targets: Int32s,
    *,
    swap: bool = False,
    in_order: bool = False,
) -> None:
    """For each (source, dest) pair of `[banks, rows, width]` arrays, `dest[:, targets] = source[:, sources]`.

    A target may be the source of an earlier move only if they go `in_order`, and never that of a later one.
    """
    if not len(sources):
        return
    pairs = np.empty((len(sources), 2), np.int32)
    pairs[:, 0], pairs[:, 1] = sources, targets
    moves = call.device.upload(pairs, call.stream)
    for source, dest in pools:
        source, dest = source.view(dtypes.U16), dest.view(dtypes.U16)
        if call.on_cpu:
            call.launches.append(partial(host.move_rows, source.host, dest.host, sources, targets, swap))
            continue
        for part in [moves[at : at + _MAX_RUN] for at in range(0, len(moves), _MAX_RUN)] if in_order else [moves]:
            kernel, grid, values = move_launch(source, dest, part, len(part) if in_order else MOVES_AT_ONCE, swap)
            call.launch(kernel, grid, **values)
