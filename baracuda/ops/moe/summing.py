"""Adding up the results of each token's experts."""

import functools
import math
from typing import Any

import numpy as np

from ...arithmetic import ceil_div
from ...dtypes import F32, DType, HostArray
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from ..overlap import apart_from
from ..repeat import remembered

_THREADS = 256
_MAX_TOPK = 1 << 14


@remembered
def moe_sum(parts: Any, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """[T, topk, N] from `moe_gemm`, summed over topk in f32 and in a fixed order: [T, N] in the same dtype."""
    call = Call("moe_sum", device, stream, parts, out)
    view = call.floats("parts", parts)
    if view.ndim != 3 or view.shape[1] > _MAX_TOPK:
        raise call.error(f"expected parts [T, topk, N] with topk at most {_MAX_TOPK}, got shape {view.shape}")
    tokens, topk, n = view.shape
    result = call.output("out", out, (tokens, n), view.dtype)
    source = apart_from(call, call.input("parts", view), result)
    if call.on_cpu:
        call.compute(_sum_on_host, source, result)
    else:
        size = view.dtype.itemsize
        width = math.gcd(n, 16 // size) if call.limits.backend == "cuda" else 4 // size
        blocks = ceil_div(result.size, width * _THREADS)
        call.launch(sum_kernel(view.dtype, width), blocks, parts=source, out=result, count=result.size, n=n, topk=topk)
    return call.finish(result)


@np.errstate(over="ignore", invalid="ignore")
def _sum_on_host(parts: HostArray, out: HostArray) -> None:
    out[...] = parts.astype(F32, copy=False).sum(axis=1)


@functools.cache
def sum_kernel(dtype: DType, width: int) -> Kernel:
    """A thread writes `width` neighbouring elements."""
    arrays = [Buffer("parts", dtype), Buffer("out", dtype, write=True)]
    scalars = [Scalar(name, "index") for name in ("count", "n", "topk")]
    return Kernel("moe/sum", [*arrays, *scalars], threads=_THREADS, overlaps_previous=True, dtype=dtype, width=width)
