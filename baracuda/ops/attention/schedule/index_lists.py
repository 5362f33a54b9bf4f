"""Putting a batch's page ids, lengths and positions where the kernels find them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .... import dtypes
from ....arithmetic import ceil_div
from ....backends import Array, Device
from ....kernel import Buffer, Kernel, Scalar
from ...call import Call
from ..batch import IndexList
from ..spec import MAX_LENGTH
from ..work_list import HEADER, LISTS, Writer

_THREADS = 256


@functools.cache
def copy_kernel(dtype: dtypes.DType) -> Kernel:
    indices = ("count", "width", "row_stride", "column_stride", "offset_at", "fingerprint_at")
    arguments: list[Buffer | Scalar] = [
        Buffer("source", dtype),
        Buffer("work", dtypes.I32, write=True),
        *(Scalar(name, "index") for name in indices),
        Scalar("fingerprint"),
    ]
    return Kernel("attention/copy_list", arguments, threads=_THREADS, wide=dtype == dtypes.I64, max_length=MAX_LENGTH)


class CopiedList(NamedTuple):
    """A graph's copy outlives the batch, so it asks the header whether it is still wanted, and where."""

    place: int
    array: Array

    @property
    def fingerprint(self) -> int:
        return hash(self.array.key) % MAX_LENGTH + 1

    def record(self, call: Call, work: Array) -> None:
        array = self.array
        call.launch(
            copy_kernel(array.dtype),
            ceil_div(array.size, _THREADS),
            source=array,
            work=work,
            count=array.size,
            width=array.shape[-1],
            row_stride=array.strides[0],
            column_stride=array.strides[-1],
            offset_at=HEADER[LISTS[self.place]],
            fingerprint_at=HEADER["fingerprints"] + self.place,
            fingerprint=self.fingerprint,
        )


@dataclass(frozen=True)
class IndexLists:
    """The batch's index lists that are the caller's device arrays, so that each run sees their current values."""

    # CUDA reads these where they lie: (place in the header, flat array).
    in_place: tuple[tuple[int, Array], ...]
    # The rest are copied into the work list by each run.
    copied: tuple[CopiedList, ...]

    @property
    def kernels(self) -> set[Kernel]:
        """Those that any arrays of these types could need."""
        return {copy_kernel(array.dtype) for _, array in (*self.in_place, *self.copied)}

    def point(self, words: dtypes.HostArray, work: Array) -> None:
        for at, array in self.in_place:
            words[at : at + 2] = np.array([(array.address - work.address) // 4], np.int64).view(np.int32)


def add_index_lists(writer: Writer, device: Device, **lists: IndexList | None) -> IndexLists:
    in_place, copied = [], []
    for name, values in lists.items():
        if isinstance(values, np.ndarray):
            writer.header[HEADER[name] : HEADER[name] + 3] = writer.add(values), 0, 1
    for name, values in lists.items():
        at = HEADER[name]
        if not isinstance(values, Array):
            continue
        if device.backend == "cuda" and (stride := _flat_stride(values)):
            wide = values.dtype == dtypes.I64
            writer.header[at + 2 : at + 4] = stride * (2 if wide else 1), wide
            in_place.append((at, values))
        else:
            writer.header[at : at + 3] = writer.reserve(values.size), 0, 1
            copied.append(CopiedList(LISTS.index(name), values))
            writer.header[HEADER["fingerprints"] + copied[-1].place] = copied[-1].fingerprint
    return IndexLists(tuple(in_place), tuple(copied))


def _flat_stride(array: Array) -> int:
    """The one stride that walks the array in row-major order, or 0 if there is none."""
    if array.is_contiguous:
        return 1
    return max(array.strides[-1], 0) if array.ndim == 1 or array.strides[0] == array.shape[1] * array.strides[1] else 0
