"""Adding each pair's expert's bias to a grouped GEMM's result. A pass of its own serves every GEMM kernel."""

import functools
import math

import numpy as np

from ...arithmetic import ceil_div
from ...backends import Array
from ...dtypes import F32, I32, DType, HostArray
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from ..gemm.spec import Grouping

_THREADS = 256


def record_bias(call: Call, bias: Array, grouping: Grouping, scales: Array | None, out: Array) -> None:
    """`out[pair] += scales[pair] * bias[expert of pair]`, for packed bias [E, N] and out [pairs, N]."""
    if call.on_cpu:
        call.compute(_on_host, bias, grouping.expert_ids, grouping.pairs, scales, out)
        return
    rows, n = out.shape
    width = math.gcd(n, 16 // out.dtype.itemsize if call.limits.backend == "cuda" else 4 // out.dtype.itemsize)
    kernel = _kernel(out.dtype, bias.dtype, None if scales is None else scales.dtype, grouping.pairs is not None, width)
    arrays = {"out": out, "bias": bias, "expert_ids": grouping.expert_ids, "pairs": grouping.pairs, "scales": scales}
    call.launch(kernel, ceil_div(out.size, width * _THREADS), **arrays, rows=rows, n=n, experts=len(bias))


@np.errstate(over="ignore", invalid="ignore")
def _on_host(
    bias: HostArray, ids: HostArray, pairs: HostArray | None, scales: HostArray | None, out: HostArray
) -> None:
    pairs = np.arange(ids.size) if pairs is None else pairs
    valid = (ids >= 0) & (ids < len(bias)) & (pairs >= 0) & (pairs < ids.size)
    rows, added = pairs[valid], bias[ids[valid]].astype(F32)
    out[rows] = out[rows].astype(F32) + (added if scales is None else added * scales[rows, None].astype(F32))


@functools.cache
def _kernel(dtype: DType, bias: DType, scales: DType | None, is_sorted: bool, width: int) -> Kernel:
    """A thread takes `width` neighbouring elements."""
    word = "atomic<u32>" if dtype.itemsize * width < 4 else None
    arrays = [Buffer("out", dtype, write=True, word=word), Buffer("bias", bias), Buffer("expert_ids", I32)]
    arrays += [Buffer("pairs", I32)] * is_sorted + ([] if scales is None else [Buffer("scales", scales)])
    return Kernel(
        "moe/bias",
        [*arrays, Scalar("n", "index"), Scalar("rows"), Scalar("experts")],
        threads=_THREADS,
        overlaps_previous=True,
        dtype=dtype,
        bias_type=bias,
        scaled=scales is not None,
        is_sorted=is_sorted,
        width=width,
    )
