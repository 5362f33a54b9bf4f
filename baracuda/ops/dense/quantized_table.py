"""An embedding from a quantised table: only the rows that are asked for are decoded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...backends import Array
from ...dtypes import F32, FLOATS
from ...quantized import Weight
from ..call import Call
from ..gemm.weights import Weights, as_one_expert, view_weights
from . import kernels
from .rows import layout_for


def look_up(call: Call, ids: Any, table: Sequence[Any], scale: float, out: Any) -> Array:
    """`table` is blocks of rows."""
    if not all(isinstance(block, Weight) and block.shape[1:] == table[0].shape[-1:] for block in table):
        raise call.error(f"expected a Weight [V, D], or blocks of one with the same D, got {table!r:.200}")
    blocks = [as_one_expert(view_weights(call, "table", block)) for block in table]
    if any(block.order is not None for block in blocks):
        raise call.error("expected a table whose groups are neighbouring columns, got one with a group_index")
    blocks = [block for block in blocks if block.shape[1]] or blocks[:1]
    vocabulary, width = sum(block.shape[1] for block in blocks), blocks[0].k
    ids = call.indices("ids", ids, 0, vocabulary)
    dtype = F32 if out is None else call.view("out", out, FLOATS).dtype
    result = call.output("out", out, (*ids.shape, width), dtype, layout_for(ids.ndim + 1))
    if call.on_cpu:
        call.launches.append(partial(_on_host, ids, scale, result, blocks))
    elif result.size:
        rows, first = kernels.Rows(call.limits.backend, dtype, width), 0
        values = dict(kernels.addressing(out=result), ids=ids, vocabulary=vocabulary, scale=scale)
        for part in (part for block in blocks for _, _, part in block.split(call.limits.binding_bytes)):
            kernel, end = kernels.quantized_embedding(rows, part.encoding, scale != 1), first + part.shape[1]
            call.launch(kernel, rows.grid(ids.size), **values, **part.launch_values(), first=first, end=end)
            first = end
    return result


def _on_host(ids: Array, scale: float, out: Array, blocks: list[Weights]) -> None:
    out.host[...] = 0
    first = 0
    for block in blocks:
        inside = (ids.host >= first) & (ids.host < first + block.shape[1])
        out.host[inside] = scale * block.decode(0, ids.host[inside] - first)
        first += block.shape[1]
