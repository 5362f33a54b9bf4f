"""How many ways to split each query tile's keys, so that the device stays full. The scheduling kernels follow it."""

import math

import numpy as np

from ....arithmetic import ceil_div
from ....dtypes import HostArray
from ..kernels.family import Family
from ..spec import Spec

MAX_SPLITS = 128
# With batch_invariant, keys are split every so many, whatever the batch.
INVARIANT_KEYS = 512
INVARIANT_SPLITS = 32
MAX_WAVES = 3
# In key tiles: starting and finishing a block, and writing and merging its partial result.
BLOCK_OVERHEAD = 2
MERGE_OVERHEAD = 4
# A last wave is worth cutting if its blocks take more than one in this many of a fair share.
TAIL_SHARE = 12

# Rates of one H100 multiprocessor. They only decide how a mixed batch shares the chip.
FLOPS = 4.5e12
BYTES_ALONE = 38e9
BYTES_SHARE = 23e9
# Decodes can move in when the matrix work ends, but not the reverse, so that ends after this part of the time.
MATRIX_FINISH = 0.8


def choose_splits(key_tiles: HostArray, family: Family, resident: int) -> HostArray:
    """`key_tiles` is in descending order."""
    blocks = len(key_tiles) * family.blocks_per_item
    fair = max(int(key_tiles.sum()) * family.blocks_per_item / resident, 1.0)
    max_splits = _within(key_tiles // family.min_span, MAX_SPLITS)

    def cut(waves: int) -> HostArray:
        # Rounding down keeps the pieces within that many waves.
        return _within((key_tiles * (waves / fair) + 1e-6).astype(np.int64), max_splits)

    if blocks <= resident:
        if not family.matrix_bound:
            return cut(1) if _merging_pays(key_tiles, cut(1), family) else np.ones_like(key_tiles)
        choices = [cut(waves) for waves in range(1, MAX_WAVES + 1)]
        return min(choices, key=lambda splits: _duration(key_tiles, splits, family.blocks_per_item, resident))
    splits = _within(np.ceil(key_tiles / fair).astype(np.int64), max_splits)
    # Against the tail effect, a last wave that would leave most of the device idle is cut to fill it.
    last_wave = int(splits.sum()) * family.blocks_per_item % resident
    tiles = ceil_div(last_wave, family.blocks_per_item)
    if 0 < 2 * last_wave <= resident and tiles <= len(key_tiles) and TAIL_SHARE * key_tiles[-tiles] > fair:
        ways = resident // (tiles * family.blocks_per_item)
        splits[-tiles:] = np.maximum(splits[-tiles:], np.minimum(ways, max_splits[-tiles:]))
    return splits


def _within(splits: HostArray, max_splits: HostArray | int) -> HostArray:
    """From 1 to `max_splits`, in a third of the time that np.clip takes."""
    bounded: HostArray = np.minimum(np.maximum(splits, 1), max_splits)
    return bounded


def _merging_pays(key_tiles: HostArray, splits: HostArray, family: Family) -> bool:
    """Where a few blocks already reach most of the memory's rate, splitting gains less than the merge costs."""
    if family.saturating is None or key_tiles[0] > 16 * MERGE_OVERHEAD:
        return True
    streaming = int(key_tiles.sum()) * family.blocks_per_item / family.saturating
    return bool(max(streaming, ceil_div(key_tiles[0], splits[0])) + MERGE_OVERHEAD < key_tiles[0])


def _duration(key_tiles: HostArray, splits: HostArray, blocks_per_item: int, resident: int) -> int:
    waves = math.ceil(int(splits.sum()) * blocks_per_item / resident)
    merging = MERGE_OVERHEAD if splits[0] > 1 else 0
    return waves * (int(ceil_div(key_tiles, splits).max()) + BLOCK_OVERHEAD + merging)


def max_pieces(family: Family, tiles: int) -> int:
    """A bound on the items that `choose_splits` makes out of those of so many tiles that it splits."""
    one_wave = family.resident // family.blocks_per_item
    only_one = tiles <= one_wave and not family.matrix_bound
    return one_wave + 1 if only_one else (MAX_WAVES + 1) * (one_wave + 1)


def key_tile_work(spec: Spec, family: Family) -> int:
    """What one block spends on a key tile: operations if the family is persistent, and otherwise bytes."""
    elements = family.keys * (spec.head_dim + spec.v_head_dim)
    return elements * (2 * family.rows if family.persistent else spec.kv_dtype.itemsize)


def matrix_workers(flops: float, other_bytes: float, multiprocessors: int) -> int:
    """How many multiprocessors the matrix-bound work takes, leaving the rest to stream the decodes' keys."""
    busy = flops / FLOPS
    together = max(other_bytes / BYTES_SHARE, busy + other_bytes / BYTES_ALONE) / multiprocessors
    return min(multiprocessors, math.ceil(busy / (MATRIX_FINISH * together))) if flops else multiprocessors


def invariant_span(family: Family) -> int:
    return min(INVARIANT_KEYS // family.keys, family.max_span)
