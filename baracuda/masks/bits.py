"""Rows of booleans packed into 32-bit words: column c is bit c % 32 of word c // 32."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arithmetic import ceil_div

Words = NDArray[np.uint32]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]

FULL = -1  # the pattern of a block whose every element is visible
_LOW_BITS = np.array([(1 << count) - 1 for count in range(33)], np.uint32)


def word_count(columns: int) -> int:
    return ceil_div(columns, 32)


def pack(visible: Bools) -> Words:
    packed = np.zeros((*visible.shape[:-1], 4 * word_count(visible.shape[-1])), np.uint8)
    packed[..., : ceil_div(visible.shape[-1], 8)] = np.packbits(visible, axis=-1, bitorder="little")
    return packed.view(np.uint32)


def unpack(words: Words, columns: int) -> Bools:
    as_bytes = np.ascontiguousarray(words).view(np.uint8)
    return np.unpackbits(as_bytes, axis=-1, count=columns, bitorder="little").view(np.bool_)


def span(start: Ints, end: Ints, columns: int) -> Words:
    """Rows of `columns` bits with those in [start, end) set. Adds the word axis."""
    first = np.arange(0, columns, 32, dtype=np.int32)
    below_end = _LOW_BITS.take(np.minimum(end, columns)[..., None] - first, mode="clip")
    words: Words = below_end & ~_LOW_BITS.take(start[..., None] - first, mode="clip")
    return words


def count(blocks: Words) -> Ints:
    """The number of set bits in each of [blocks, rows, words]."""
    counts: Ints = np.bitwise_count(blocks).sum(axis=(1, 2), dtype=np.int64)
    return counts


def runs(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Concatenate range(start, start + count) for each pair: (the pair that each value came from, the values)."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(counts) + counts)[owner]
