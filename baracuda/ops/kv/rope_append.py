"""RoPE and the append to pages in one launch, for a model's attention layers. It is not public."""

import functools
from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import ALIGNMENT, Array
from ...dtypes import DType, HostArray
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from ..dense import host as dense_host
from ..repeat import remembered
from . import host

_THREADS = 256
_AXES = "page", "token", "head"


def can_rope_append(qkv: Array, table: Array, k_pages: Array, v_pages: Array) -> bool:
    """Every lane turns, each half of a head is whole vectors, and the pages store the rows as they are."""
    width = qkv.shape[-1]
    return (
        qkv.dtype == k_pages.dtype == v_pages.dtype
        and qkv.dtype in dtypes.FLOATS
        and width == table.shape[-1] == k_pages.shape[-1] == v_pages.shape[-1]
        and width * qkv.dtype.itemsize % (2 * ALIGNMENT) == 0
    )


@functools.cache
def _kernel(dtype: DType, head_dim: int) -> Kernel:
    arguments: list[Buffer | Scalar] = [
        *(Buffer(name, dtype, write=True, word="vec4<u32>") for name in ("qkv", "k_pages", "v_pages")),
        *(Buffer(name, dtypes.I32) for name in ("positions", "slots")),
        Buffer("table", dtypes.F32),
        *(Scalar(f"{side}_{axis}_stride", "index") for side in "kv" for axis in _AXES),
        *(Scalar(name, "u32") for name in ("num_rows", "q_heads", "kv_heads", "length", "page_size", "num_slots")),
    ]
    lanes = ALIGNMENT // dtype.itemsize
    runs = head_dim // (2 * lanes)
    return Kernel(
        "kv/rope_append", arguments, threads=_THREADS, overlaps_previous=True, dtype=dtype, lanes=lanes, runs=runs
    )


def _on_host(
    qkv: HostArray, positions: HostArray, table: HostArray, k_pages: HostArray, v_pages: HostArray, slots: HostArray
) -> None:
    kv_heads = k_pages.shape[2]
    qk = qkv[:, :-kv_heads]
    dense_host.rope(qk, positions, table, False, qk)
    host.append(qk[:, -kv_heads:], k_pages, slots, 1.0)
    host.append(qkv[:, -kv_heads:], v_pages, slots, 1.0)


@remembered
def rope_append(
    qkv: Array, positions: Array, table: Array, k_pages: Array, v_pages: Array, slots: Array, *, stream: Any = None
) -> None:
    """For the q, k and v heads of `qkv` `[T, heads, D]`: rotates q in place, and appends the rotated k, and v.

    It is `dense.rope` and then `append_kv` on NHD pages, but what it leaves in the k heads of `qkv` is undefined.
    """
    call = Call("rope_append", None, stream, qkv)
    (tokens, heads, width), (num_pages, page_size, kv_heads, _) = qkv.shape, k_pages.shape
    q_heads = heads - 2 * kv_heads
    if not can_rope_append(qkv, table, k_pages, v_pages) or k_pages.shape != v_pages.shape or q_heads < 0:
        raise call.error(f"expected heads, a table and pages that agree, got {qkv}, {table}, {k_pages} and {v_pages}")
    qkv, table = call.inout("qkv", qkv), call.input("table", table, (dtypes.F32,))
    k_pages, v_pages = call.inout("k_pages", k_pages, layout="rows"), call.inout("v_pages", v_pages, layout="rows")
    positions = call.values("positions", positions, dtypes.I32, (tokens,))
    slots = call.values("slots", slots, dtypes.I32, (tokens,))
    if call.on_cpu:
        call.compute(_on_host, qkv, positions, table, k_pages, v_pages, slots)
    else:
        call.launch(
            _kernel(qkv.dtype, width),
            ceil_div(qkv.nbytes // (2 * ALIGNMENT), _THREADS),
            qkv=qkv,
            k_pages=k_pages,
            v_pages=v_pages,
            positions=positions,
            slots=slots,
            table=table,
            **{f"k_{axis}_stride": step for axis, step in zip(_AXES, k_pages.strides, strict=False)},
            **{f"v_{axis}_stride": step for axis, step in zip(_AXES, v_pages.strides, strict=False)},
            num_rows=tokens * heads,
            q_heads=q_heads,
            kv_heads=kv_heads,
            length=len(table),
            page_size=page_size,
            num_slots=num_pages * page_size,
        )
    call.finish()
