"""Putting x's columns in the order in which a weight stores its own, so that each of its groups is a run of K."""

import functools

from ...arithmetic import ceil_div, round_up
from ...backends import Array
from ...dtypes import I32, DType, HostArray
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call

_THREADS = 256


@functools.cache
def _kernel(dtype: DType) -> Kernel:
    buffers = Buffer("x", dtype), Buffer("order", I32), Buffer("out", dtype, write=True)
    scalars = Scalar("rows", "u32"), Scalar("k", "u32"), Scalar("x_stride", "index")
    return Kernel("gemm/reorder", [*buffers, *scalars], threads=_THREADS, dtype=dtype)


def _on_host(x: HostArray, order: HostArray, out: HostArray) -> None:
    out[...] = x[:, order]


def reordered(call: Call, x: Array, order: Array) -> Array:
    """`x[:, order]`, in scratch memory whose rows are whole pairs."""
    rows, k = x.shape
    out = call.scratch((rows, round_up(k, 2)), x.dtype)
    if call.on_cpu:
        call.compute(_on_host, x, order, out[:, :k])
    else:
        blocks = ceil_div(out.size // 2, _THREADS)
        call.launch(_kernel(x.dtype), blocks, x=x, order=order, out=out, rows=rows, k=k, x_stride=x.strides[0])
    return out[:, :k]
