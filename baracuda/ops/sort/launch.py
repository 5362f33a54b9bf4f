"""Adding a sort's launches to a call."""

from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import Array
from ..call import Call
from . import host, kernels
from .spec import Ranking

# Rows go in groups whose arrays each fit this, and a binding. It bounds the scratch memory.
_GROUP_BYTES = 128 << 20
# A binding may start this far before its array.
_BINDING_SLACK = 512


def record(call: Call, ranking: Ranking) -> None:
    if not ranking.indices.size:
        return
    if call.on_cpu:
        call.compute(host.rank, ranking)
        return
    x, limits = ranking.x, call.limits
    rows, width = x.shape
    selects = ranking.descending and kernels.can_select(x.dtype, width, ranking.keep, limits)
    tile = kernels.sort_tile(x.dtype, width, limits)
    tiles = ceil_div(width, tile.size)
    run_items = 0 if tiles == 1 else min(width, tiles * ranking.keep)
    run_words = run_items * kernels.item_words(x.dtype)
    row_bytes = max(4 * run_words, 4 * ranking.keep, max(width, abs(x.strides[0])) * x.dtype.itemsize)
    step = min(rows, max(1, min(_GROUP_BYTES, limits.binding_bytes - _BINDING_SLACK) // row_bytes))
    scratch = [call.scratch(step * run_words, dtypes.U32) for _ in range(min(tiles - 1, 2))]
    for first in range(0, rows, step):
        part = ranking if step == rows else ranking[first : first + step]
        if selects:
            _select(call, part)
        else:
            _merge_sort(call, part, tile, scratch, run_items)
            if part.weights is not None:
                values = _arguments(part) | {"x": part.x}
                call.launch(kernels.softmax_kernel(x.dtype), part.x.shape[0], **values)


def _arguments(ranking: Ranking) -> dict[str, Any]:
    raw = dtypes.bits(ranking.x.dtype)
    return {
        "x": ranking.x.view(raw),
        "indices": ranking.indices,
        "values": None if ranking.values is None else ranking.values.view(raw),
        "weights": ranking.weights,
        "x_stride": ranking.x.strides[0],
        "rows": ranking.x.shape[0],
        "width": ranking.x.shape[1],
        "keep": ranking.keep,
        "has_values": ranking.values is not None,
        "descending": ranking.descending,
        "renormalize": ranking.renormalize,
    }


def _select(call: Call, ranking: Ranking) -> None:
    (rows, width), lanes = ranking.x.shape, kernels.select_lanes(call.limits)
    items = max(4, kernels.lanes_for(width, lanes, width))
    kernel = kernels.select_kernel(ranking.x.dtype, lanes, items, ranking.weights is not None)
    call.launch(kernel, ceil_div(rows * lanes, kernel.threads), **_arguments(ranking))


def _merge_sort(call: Call, ranking: Ranking, tile: kernels.Tile, scratch: list[Array], run_items: int) -> None:
    """Each launch but the last writes runs into scratch, `run_items` to a row. A run covers `span` values of x."""
    dtype, (rows, width) = ranking.x.dtype, ranking.x.shape
    values = _arguments(ranking) | {"runs_stride": run_items}
    span, lanes = tile.size, kernels.lanes_for(width, tile.items, tile.threads)
    blocks = ceil_div(rows * ceil_div(width, span) * lanes, tile.threads)
    runs = scratch[0] if scratch else None
    call.launch(kernels.tile_kernel(dtype, tile), blocks, **values, runs=runs, lanes=lanes, is_last=span >= width)
    tile, backwards = kernels.merge_tile(dtype, call.limits), True
    while span < width:
        is_last = 2 * span >= width
        halves, runs = scratch[0], None if is_last else scratch[1]
        blocks = rows * ceil_div(width, 2 * span) * ceil_div(min(2 * span, ranking.keep), tile.size)
        kernel = kernels.merge_kernel(dtype, tile)
        call.launch(kernel, blocks, **values, halves=halves, runs=runs, span=span, is_last=is_last, backwards=backwards)
        span, scratch, backwards = 2 * span, scratch[::-1], not backwards
