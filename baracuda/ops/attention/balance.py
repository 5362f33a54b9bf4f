"""How many ways to split each tile's keys, so that the device stays full. A step is one key tile of one block."""

import math

import numpy as np

from ...dtypes import HostArray
from .family import Family

MAX_SPLITS = 128
# With batch_invariant, keys are split every so many, whatever the batch.
INVARIANT_KEYS = 512
INVARIANT_SPLITS = 32
_MAX_WAVES = 3
# In steps: starting and finishing a block, and writing and merging its partial result.
_BLOCK_OVERHEAD = 2
_MERGE_OVERHEAD = 4

# Rates of one H100 multiprocessor. They only decide how a mixed batch shares the chip.
_FLOPS = 4.5e12
_BYTES_ALONE = 38e9
_BYTES_SHARE = 23e9


def choose_splits(steps: HostArray, family: Family, resident: int, lengths_known: bool) -> HostArray:
    """`steps` is in descending order."""
    blocks = len(steps) * family.blocks_an_item
    fair = max(int(steps.sum()) * family.blocks_an_item / resident, 1.0)
    most = _within(steps // family.least_span, MAX_SPLITS)

    def cut(waves: int) -> HostArray:
        # Rounding down keeps the pieces within that many waves.
        return _within((steps * (waves / fair) + 1e-6).astype(np.int64), most)

    if not lengths_known:
        # Some sequences may be far longer than the rest, and a split with no keys costs little.
        return cut(1 if 4 * blocks <= resident else _MAX_WAVES)
    if blocks <= resident:
        if not family.matrix_bound:
            return cut(1) if _merging_pays(steps, cut(1), family) else np.ones_like(steps)
        choices = [cut(waves) for waves in range(1, _MAX_WAVES + 1)]
        return min(choices, key=lambda splits: _duration(steps, splits, family.blocks_an_item, resident))
    splits = _within(np.ceil(steps / fair).astype(np.int64), most)
    # A last wave that would leave most of the device idle is cut to fill it.
    last_wave = int(splits.sum()) * family.blocks_an_item % resident
    tiles = -(-last_wave // family.blocks_an_item)
    if 0 < 2 * last_wave <= resident and tiles <= len(steps) and 12 * steps[-tiles] > fair:
        ways = resident // (tiles * family.blocks_an_item)
        splits[-tiles:] = np.maximum(splits[-tiles:], np.minimum(ways, most[-tiles:]))
    return splits


def _within(splits: HostArray, most: HostArray | int) -> HostArray:
    """From 1 to `most`, in a third of the time that np.clip takes."""
    bounded: HostArray = np.minimum(np.maximum(splits, 1), most)
    return bounded


def _merging_pays(steps: HostArray, splits: HostArray, family: Family) -> bool:
    """Where a few blocks already draw most of the memory's rate, splitting gains less than the merge costs."""
    if family.saturating is None or steps[0] > 16 * _MERGE_OVERHEAD:
        return True
    streaming = int(steps.sum()) * family.blocks_an_item / family.saturating
    return bool(max(streaming, -(-steps[0] // splits[0])) + _MERGE_OVERHEAD < steps[0])


def _duration(steps: HostArray, splits: HostArray, blocks_an_item: int, resident: int) -> int:
    waves = math.ceil(int(splits.sum()) * blocks_an_item / resident)
    merging = _MERGE_OVERHEAD if splits[0] > 1 else 0
    return waves * (int((-(-steps // splits)).max()) + _BLOCK_OVERHEAD + merging)


def most_pieces(family: Family) -> int:
    """A bound on the items that `choose_splits` makes out of the tiles that it splits."""
    return (_MAX_WAVES + 1) * (family.resident // family.blocks_an_item + 1)


def matrix_workers(flops: float, other_bytes: float, multiprocessors: int) -> int:
    """How many multiprocessors the matrix-bound work takes, leaving the rest to stream the decodes' keys."""
    busy = flops / _FLOPS
    together = max(other_bytes / _BYTES_SHARE, busy + other_bytes / _BYTES_ALONE) / multiprocessors
    # The decodes can move in when the matrix work ends, but not the reverse, so that is made to end first.
    return min(multiprocessors, math.ceil(busy / (0.8 * together))) if flops else multiprocessors
