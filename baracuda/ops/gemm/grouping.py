"""Sorting a grouped GEMM's token-expert pairs by expert, on the device."""

import functools

from ...backends import Array
from ...dtypes import I32
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from . import host
from .spec import Grouping


@functools.cache
def _kernel(threads: int) -> Kernel:
    written = [Buffer(name, I32, write=True) for name in ("pairs", "sorted_ids", "offsets")]
    arguments = [Buffer("ids", I32, word="vec4<i32>"), *written]
    return Kernel(
        "gemm/sort_pairs", [*arguments, Scalar("rows"), Scalar("experts")], threads=threads, overlaps_previous=True
    )


def record_sort(call: Call, ids: Array, pairs: Array, sorted_ids: Array, offsets: Array) -> None:
    """A stable sort of flat `ids`. Those that name no expert come last, as -1."""
    if call.on_cpu:
        call.compute(host.sort_pairs, ids, pairs, sorted_ids, offsets)
        return
    kernel = _kernel(1024 if call.limits.backend == "cuda" and ids.size > 4096 else 256)
    arrays = {"ids": ids, "pairs": pairs, "sorted_ids": sorted_ids, "offsets": offsets}
    call.launch(kernel, offsets.size, **arrays, rows=ids.size, experts=offsets.size - 1)


def sorted_grouping(call: Call, ids: Array, experts: int) -> Grouping:
    """The sorted form of flat `ids`, in scratch memory."""
    pairs, sorted_ids, offsets = (call.scratch(size, I32) for size in (ids.size, ids.size, experts + 1))
    record_sort(call, ids, pairs, sorted_ids, offsets)
    return Grouping(sorted_ids, pairs, offsets)
