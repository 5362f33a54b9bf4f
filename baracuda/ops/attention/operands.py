"""The arrays of one run, checked against the plan and brought into one form."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ..alignment import is_vectorizable
from ..call import Call
from ..overlap import apart_from
from .batch import Batch, DeviceBatch
from .spec import LARGEST, Options, Spec, finite_number


@dataclass(frozen=True)
class Scale:
    """real value = stored value x scale, in at most one of three forms."""

    scalar: float = 1.0
    heads: Array | None = None
    # [pages or batch, tokens, kv heads]
    tokens: Array | None = None


@dataclass(frozen=True)
class Operands:
    """q and out are [batch, tokens, heads, D]; k and v are [pages or batch, tokens, kv heads, D]."""

    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array | None
    k_scale: Scale
    v_scale: Scale
    sinks: Array | None
    slopes: Array | None
    # The arrays that `Call.finish` returns.
    results: tuple[Array, ...]

    def specialise(self, spec: Spec) -> Spec:
        k, v = (None if scale.tokens is None else scale.tokens.dtype for scale in (self.k_scale, self.v_scale))
        if k is spec.k_token_scales and v is spec.v_token_scales:
            return spec
        return replace(spec, k_token_scales=k, v_token_scales=v)

    def pool_size(self, spec: Spec) -> int:
        return self.k.shape[0 if spec.page_size else 1]

    @property
    def q_rows(self) -> int:
        return self.q.shape[0] * self.q.shape[1]


def _token_major(array: Array, layout: str, rank: int) -> Array:
    """With the leading axis present, and tokens before heads."""
    if array.ndim < rank:
        array = array.strided((1, *array.shape), (0, *array.strides))
    return array.transpose(0, 2, 1, *range(3, rank)) if layout == "HND" else array


def _check_shape(call: Call, name: str, array: Array, wanted: tuple[int | str, ...]) -> None:
    if array.ndim != len(wanted) or any(n != m for n, m in zip(array.shape, wanted, strict=True) if isinstance(m, int)):
        raise call.error(f"expected {name} of shape [{', '.join(map(str, wanted))}], got {list(array.shape)}")


def _stored(call: Call, name: str, array: Array) -> Array:
    """K or V in place if every row is aligned to what the kernels load at once: 16 bytes, or 8 if the rows are."""
    aligned = call.on_cpu or is_vectorizable(array, math.gcd(16 // array.dtype.itemsize, array.shape[-1]), min_stride=0)
    return call.input(name, array, layout="any" if aligned else "packed")


def _scale(call: Call, name: str, given: Any, stored: Array, kv_heads: int, layout: str) -> Scale:
    if given is None:
        return Scale()
    array = call.view(name, given)
    if array.size == 1 and array.ndim <= 1 and call.is_host_value(array):
        return Scale(finite_number(call.op, name, array.host.item()))
    if array.shape in ((), (1,), (kv_heads,)):
        return Scale(
            heads=_per_head(call, name, array if array.size > 1 else array.strided((kv_heads,), (0,)), kv_heads)
        )
    if array.shape != stored.shape[:-1]:
        raise call.error(
            f"expected {name} to be a scalar or of shape {(kv_heads,)} or {stored.shape[:-1]}, got {array.shape}"
        )
    # WGSL may have to pack the scales with other arrays, which takes them contiguous.
    in_place = array.dtype in dtypes.FLOATS and call.limits.backend != "wgpu"
    dtype = array.dtype if array.dtype in dtypes.FLOATS else dtypes.F32
    placed = call.input(name, array, layout="any") if in_place else call.values(name, array, dtype)
    return Scale(tokens=_token_major(placed, layout, 3))


def _per_head(call: Call, name: str, given: Any, heads: int) -> Array | None:
    if given is None:
        return None
    array = call.view(name, given)
    _check_shape(call, name, array, (heads,))
    if call.is_host_value(array):
        values = array.host.astype(np.float64)
        if bad := values[~((abs(values) <= LARGEST) | (np.isneginf(values) & (name == "sinks")))].tolist():
            raise call.error(f"expected {name} to be finite in float32, got {bad[0]}")
    return call.values(name, array, dtypes.F32)


def upload_option(call: Call, name: str, given: Any, heads: int) -> Any:
    """An option's host values as a float or a device array; its device arrays as they are."""
    if given is None or not call.is_host_value(array := call.view(name, given)):
        return given
    if name.endswith("_scale") and array.ndim > 1:
        return call.values(name, array, array.dtype if array.dtype in dtypes.FLOATS else dtypes.F32)
    if name.endswith("_scale") and array.size == 1:
        return finite_number(call.op, name, array.host.item())
    return _per_head(call, name, array, heads)


def gather_operands(
    call: Call,
    spec: Spec,
    options: Options,
    batch: Batch | DeviceBatch,
    max_queries: int | None,
    inputs: tuple[Any, ...],
    outs: tuple[Any, ...],
) -> Operands:
    """With `max_queries`, q may have padding rows up to that many, and unpaged k and v may have spare tokens."""
    q = call.view("q", inputs[0], (spec.dtype,))
    k, v = (call.view(name, x, (spec.kv_dtype,)) for name, x in zip("kv", inputs[1:3], strict=True))
    k_scale, v_scale, sinks, slopes = inputs[3:]

    batches: tuple[int | str, ...] = (batch.num_seqs,) if batch.dense else ()
    if isinstance(batch, DeviceBatch) and max_queries is None:
        max_queries = batch.max_queries
    padded = max_queries is not None or batch.dense
    _check_shape(call, "q", q, (*batches, "tokens" if padded else batch.total_queries, spec.heads, spec.head_dim))
    if max_queries is not None and not batch.total_queries <= q.shape[0] <= max_queries:
        fewest = "" if batch.total_queries == max_queries else f"from {batch.total_queries} to "
        raise call.error(f"expected q to have {fewest}{max_queries} rows, got {q.shape[0]}")
    tokens = spec.page_size or ("tokens" if padded else batch.pool_needed)
    middle = (tokens, spec.kv_heads) if options.layout == "NHD" else (spec.kv_heads, tokens)
    _check_shape(call, "k", k, (*(("pages",) if spec.page_size else batches), *middle, spec.head_dim))
    _check_shape(call, "v", v, (*k.shape[:-1], spec.v_head_dim))
    pool = _token_major(k, options.layout, 4).shape[0 if spec.page_size else 1]
    if batch.pool_needed > pool and spec.page_size:
        raise call.error(f"expected page ids below {pool}, the number of pages in k, got {batch.pool_needed - 1}")
    if batch.pool_needed > pool:
        raise call.error(f"expected k to have {batch.pool_needed} tokens, got {pool}")

    out = call.output("out", outs[0], (*q.shape[:-1], spec.v_head_dim), spec.dtype, "rows")
    lse = call.output("lse_out", outs[1], q.shape[:-1], dtypes.F32) if len(outs) > 1 else None
    placed = call.input("q", q, layout="rows"), _stored(call, "k", k), _stored(call, "v", v)
    q, k, v = placed if outs[0] is None else (apart_from(call, array, out) for array in placed)
    return Operands(
        q=_token_major(q, "NHD", 4),
        k=_token_major(k, options.layout, 4),
        v=_token_major(v, options.layout, 4),
        out=_token_major(out, "NHD", 4),
        lse=lse,
        k_scale=_scale(call, "k_scale", k_scale, k, spec.kv_heads, options.layout),
        v_scale=_scale(call, "v_scale", v_scale, v, spec.kv_heads, options.layout),
        sinks=_per_head(call, "sinks", sinks, spec.heads),
        slopes=_per_head(call, "alibi_slopes", slopes, spec.heads),
        results=(out,) if lse is None else (out, lse),
    )
