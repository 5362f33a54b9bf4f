"""The kernels of a sort, and their sizes on a device.

A value and its index make one item, and items sort as unsigned integers, so that ties fall to the index. Blocks sort
tiles of items; passes then merge runs in pairs until a row is one run. A top-k keeps the first k of every run.
A few of the largest from a narrow row, as a router needs, are instead selected one by one in a single launch.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Argument, Limits
from ...dtypes import DType
from ...kernel import Buffer, Kernel, Scalar

THREADS = 256
_MAX_SELECT_ITEMS = 32


@dataclass(frozen=True)
class Tile:
    """A block's threads each hold `items`. The count is odd, so that their stretches start in different banks."""

    threads: int
    items: int

    @property
    def size(self) -> int:
        return self.threads * self.items


def item_words(dtype: DType) -> int:
    return 4 if dtype.itemsize == 8 else 2


def _shared_bytes(dtype: DType, tile: Tile) -> int:
    item_bytes = item_words(dtype) * dtypes.U32.itemsize
    return tile.size * item_bytes


def merge_tile(dtype: DType, limits: Limits) -> Tile:
    if limits.backend == "cuda":
        return Tile(128, 9 if dtype.itemsize == 8 else 17)
    # Within WebGPU's floor of 16 KiB.
    return Tile(THREADS, 3 if dtype.itemsize == 8 else 7)


def sort_tile(dtype: DType, width: int, limits: Limits) -> Tile:
    """Twice the threads save wide rows a pass through memory."""
    tile = Tile(THREADS, merge_tile(dtype, limits).items)
    doubled = Tile(2 * tile.threads, tile.items)
    fits = doubled.threads <= limits.threads and _shared_bytes(dtype, doubled) <= limits.shared_bytes
    return doubled if fits and width > tile.size else tile


def lanes_for(count: int, items: int, threads: int) -> int:
    """How many threads, a power of two, it takes to hold `count` with `items` each."""
    return min(threads, 1 << ((count - 1) // items).bit_length())


def select_lanes(limits: Limits) -> int:
    """The threads that select from one row. Each keeps one result, so this is also the largest k."""
    return 32 if limits.backend == "cuda" else 16


def can_select(dtype: DType, width: int, keep: int, limits: Limits) -> bool:
    lanes = select_lanes(limits)
    return dtype in dtypes.FLOATS and keep <= lanes and keep < width <= lanes * _MAX_SELECT_ITEMS


def _network(count: int) -> list[tuple[int, int]]:
    """Batcher's odd-even merge sort: the pairs of places to put in order, one after another."""
    pairs = []
    for level in range((count - 1).bit_length()):
        run = 1 << level
        for gap in (run >> shift for shift in range(level + 1)):
            lows = (low for low in range(count - gap) if (low - gap % run) // gap % 2 == 0)
            pairs += [(low, low + gap) for low in lows if low // (2 * run) == (low + gap) // (2 * run)]
    return pairs


def _key_constants(dtype: DType) -> dict[str, Any]:
    """`infinity` is its bit pattern, and 0 for integers."""
    infinity = 0 if dtype in dtypes.INTEGERS else int(np.array(np.inf, dtype).view(dtypes.bits(dtype)))
    return {"key": dtype, "raw": dtypes.bits(dtype), "infinity": infinity}


def _results(dtype: DType) -> list[Argument]:
    values = Buffer("values", dtypes.bits(dtype), write=True, word="atomic<u32>" if dtype.itemsize < 4 else None)
    arrays = [Buffer("x", dtypes.bits(dtype)), Buffer("indices", dtypes.I32, write=True), values]
    return [*arrays, Scalar("x_stride", "index"), *map(Scalar, ("rows", "width", "keep", "has_values"))]


def _runs(name: str, dtype: DType, write: bool) -> Buffer:
    return Buffer(name, dtypes.U32, write=write, word=f"vec{item_words(dtype)}<u32>")


def _sorting_kernel(stem: str, dtype: DType, tile: Tile, own: list[Argument]) -> Kernel:
    scalars = [Scalar("runs_stride", "index"), Scalar("descending"), Scalar("is_last")]
    return Kernel(
        f"sort/{stem}",
        [*_results(dtype), _runs("runs", dtype, write=True), *scalars, *own],
        threads=tile.threads,
        shared_bytes=_shared_bytes(dtype, tile),
        min_blocks=1024 // tile.threads,
        overlaps_previous=True,
        items=tile.items,
        network=_network(tile.items),
        **_key_constants(dtype),
    )


@functools.cache
def tile_kernel(dtype: DType, tile: Tile) -> Kernel:
    return _sorting_kernel("tile", dtype, tile, [Scalar("lanes")])


@functools.cache
def merge_kernel(dtype: DType, tile: Tile) -> Kernel:
    return _sorting_kernel(
        "merge", dtype, tile, [_runs("halves", dtype, write=False), Scalar("span"), Scalar("backwards")]
    )


@functools.cache
def select_kernel(dtype: DType, lanes: int, items: int, softmax: bool) -> Kernel:
    weights: list[Argument] = [Buffer("weights", dtypes.F32, write=True), Scalar("renormalize")] if softmax else []
    return Kernel(
        "sort/select",
        [*_results(dtype), *weights],
        threads=8 * lanes,
        overlaps_previous=True,
        lanes=lanes,
        items=items,
        network=_network(items),
        softmax=softmax,
        **_key_constants(dtype),
    )


@functools.cache
def softmax_kernel(dtype: DType) -> Kernel:
    arrays = [Buffer("x", dtype), Buffer("indices", dtypes.I32), Buffer("weights", dtypes.F32, write=True)]
    scalars = [Scalar("x_stride", "index"), *map(Scalar, ("rows", "width", "keep", "renormalize"))]
    return Kernel("sort/softmax", [*arrays, *scalars], threads=THREADS)
