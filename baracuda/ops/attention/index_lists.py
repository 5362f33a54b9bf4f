"""Putting a batch's page ids, lengths and positions where the kernels find them."""

from dataclasses import dataclass

import numpy as np

from ... import dtypes
from ...backends import Array, Device
from .batch import Batch
from .work import HEADER, Writer

_LISTS = ("pages", "lengths", "q_positions", "kv_positions")


@dataclass(frozen=True)
class IndexLists:
    """The batch's index lists that are the caller's device arrays, so that each run sees their current values."""

    # CUDA reads these where they lie: (place in the header, flat array).
    in_place: tuple[tuple[int, Array], ...]
    # The rest are copied into the work list by each run: (array, offset).
    copied: tuple[tuple[Array, int], ...]

    def point(self, words: dtypes.HostArray, work: Array) -> None:
        for at, array in self.in_place:
            words[at : at + 2] = np.array([(array.address - work.address) // 4], np.int64).view(np.int32)


def add_index_lists(writer: Writer, batch: Batch, device: Device) -> IndexLists:
    in_place, copied = [], []
    lists = (batch.pages, batch.device_lengths, batch.q_positions, batch.kv_positions)
    for name, values in zip(_LISTS, lists, strict=True):
        at = HEADER[name]
        if values is None:
            continue
        if not isinstance(values, Array):
            writer.header[at : at + 3] = writer.add(values), 0, 1
        elif device.backend == "cuda" and (stride := _flat_stride(values)):
            wide = values.dtype == dtypes.I64
            writer.header[at + 2 : at + 4] = stride * (2 if wide else 1), wide
            in_place.append((at, values))
        else:
            writer.header[at : at + 3] = writer.add(np.zeros(values.size, np.int32)), 0, 1
            copied.append((values, int(writer.header[at])))
    return IndexLists(tuple(in_place), tuple(copied))


def _flat_stride(array: Array) -> int:
    """The one stride that walks the array in row-major order, or 0 if there is none."""
    if array.is_contiguous:
        return 1
    return max(array.strides[-1], 0) if array.ndim == 1 or array.strides[0] == array.shape[1] * array.strides[1] else 0
