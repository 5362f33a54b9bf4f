"""The strided, casting copy with which a call brings device arrays into the form that its kernels need."""

import functools
from typing import Any

from .. import dtypes
from ..arithmetic import ceil_div
from ..backends import Array
from ..dtypes import DType
from ..kernel import Buffer, Kernel, Scalar

_THREADS = 256


@functools.cache
def _kernel(source: DType, dest: DType, rank: int) -> Kernel:
    fields = [f"{name}{axis}" for axis in range(rank) for name in ("extent", "source_stride", "dest_stride")]
    arguments: list[Buffer | Scalar] = [
        Buffer("source", source),
        # Narrow elements share a word, and a strided view may own only a part of it.
        Buffer("dest", dest, write=True, word="atomic<u32>" if dest.itemsize < 4 else None),
        *(Scalar(name, "index") for name in ("count", *fields)),
    ]
    return Kernel("copy/copy", arguments, threads=_THREADS, source_type=source, dest_type=dest, rank=rank)


def copy_launch(source: Array, dest: Array) -> tuple[Kernel, int, dict[str, Any]]:
    """The kernel, grid and arguments that copy `source` into `dest`, which has its shape."""
    if source.dtype == dest.dtype:
        source, dest = source.view(dtypes.bits(source.dtype)), dest.view(dtypes.bits(dest.dtype))
    # Axes that are adjacent in both views act as one.
    axes: list[tuple[int, int, int]] = []
    for extent, read, write in zip(dest.shape, source.strides, dest.strides, strict=True):
        if axes and axes[-1][1:] == (extent * read, extent * write):
            axes[-1] = (axes[-1][0] * extent, read, write)
        elif extent != 1:
            axes.append((extent, read, write))
    rank = 3 if len(axes) <= 3 else len(axes)
    values: dict[str, Any] = {"source": source, "dest": dest, "count": dest.size}
    for axis, (extent, read, write) in enumerate([(1, 0, 0)] * (rank - len(axes)) + axes):
        values |= {f"extent{axis}": extent, f"source_stride{axis}": read, f"dest_stride{axis}": write}
    return _kernel(source.dtype, dest.dtype, rank), ceil_div(dest.size, _THREADS), values
