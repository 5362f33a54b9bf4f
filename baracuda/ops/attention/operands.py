"""The arrays of one run, checked against the plan and brought into one form."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ..alignment import is_vectorizable
from ..call import Call, Layout
from ..overlap import apart_from
from .batch import Batch, DeviceBatch
from .spec import LARGEST, Options, Spec, finite_number, scales_dtype


@dataclass(frozen=True)
class Scale:
    """real value = stored value x scale, in at most one of three forms."""

    scalar: float = 1.0
    # One for each KV head.
    heads: Array | None = None
    # [pages or batch, tokens, heads]
    tokens: Array | None = None


@dataclass(frozen=True)
class Operands:
    """q and out are [batch, tokens, heads, D]; k and v are [pages or batch, tokens, kv heads, D]."""

    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    sinks: Array | None
    slopes: Array | None
    # The arrays that `Call.finish` returns.
    results: tuple[Array, ...]

    def specialise(self, spec: Spec) -> Spec:
        q, k, v = (None if x.tokens is None else x.tokens.dtype for x in (self.q_scale, self.k_scale, self.v_scale))
        v_in_k = is_view_of_lanes(self.v, self.k) if self.k.size else spec.v_in_k
        if q is spec.q_token_scales and k is spec.k_token_scales and v is spec.v_token_scales and v_in_k == spec.v_in_k:
            return spec
        return replace(spec, v_in_k=v_in_k, q_token_scales=q, k_token_scales=k, v_token_scales=v)

    def drop_spare_lanes(self, call: Call) -> None:
        """To follow the attention, which has written to scratch if V was widened."""
        result = _token_major(self.results[0], "NHD", 4)
        if result.shape != self.out.shape:
            call.copy(self.out[..., : result.shape[-1]], result)

    def pool_size(self, spec: Spec) -> int:
        return self.k.shape[0 if spec.page_size else 1]

    @property
    def q_rows(self) -> int:
        return self.q.shape[0] * self.q.shape[1]


def is_view_of_lanes(v: Array, k: Array) -> bool:
    """Whether `v` is `k[..., :n]`."""
    if (v.device, v.dtype, v.ndim, v.shape[:-1]) != (k.device, k.dtype, k.ndim, k.shape[:-1]) or v.shape > k.shape:
        return False
    same_steps = all(n < 2 or a == b for n, a, b in zip(v.shape, v.strides, k.strides, strict=True))
    # Empty arrays have no place to tell by.
    return (v.address == k.address and same_steps) or (not k.size and v.shape < k.shape)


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


def _keys_and_values(call: Call, k: Array, v: Array, written: tuple[Array, ...]) -> tuple[Array, Array]:
    """Where K has to be copied, a V that is a view of it follows."""
    placed = apart_from(call, _stored(call, "k", k), *written)
    if not is_view_of_lanes(v, k):
        return placed, apart_from(call, _stored(call, "v", v), *written)
    return placed, v if placed is k else placed.strided(v.shape, placed.strides)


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
    each_row = stored.shape[:-1]
    shapes = dict.fromkeys([(kv_heads,), each_row[-1:] if name == "q_scale" else each_row, each_row])
    if array.shape not in shapes:
        listed = " or ".join(map(str, shapes))
        raise call.error(f"expected {name} to be a scalar or of shape {listed}, got {array.shape}")
    # WGSL may have to pack the scales with other arrays, which takes them contiguous.
    in_place = array.dtype in dtypes.FLOATS and call.limits.backend != "wgpu"
    placed = call.input(name, array, layout="any") if in_place else call.values(name, array, scales_dtype(array))
    if array.ndim == 1:
        _check_finite(call, name, array)
        placed = placed.strided(each_row, (*[0] * (len(each_row) - 1), *placed.strides))
    return Scale(tokens=_token_major(placed, layout, 3))


def _check_finite(call: Call, name: str, array: Array) -> None:
    if call.is_host_value(array):
        values = array.host.astype(np.float64)
        if bad := values[~((abs(values) <= LARGEST) | (np.isneginf(values) & (name == "sinks")))].tolist():
            raise call.error(f"expected {name} to be finite in float32, got {bad[0]}")


def _per_head(call: Call, name: str, given: Any, heads: int) -> Array | None:
    if given is None:
        return None
    array = call.view(name, given)
    _check_shape(call, name, array, (heads,))
    _check_finite(call, name, array)
    return call.values(name, array, dtypes.F32)


def upload_option(call: Call, name: str, given: Any, heads: int) -> Any:
    """An option's host values as a float or a device array; its device arrays as they are."""
    if given is None or not call.is_host_value(array := call.view(name, given)):
        return given
    if name.endswith("_scale") and array.ndim > 1:
        return call.values(name, array, scales_dtype(array))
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
    q_scale, k_scale, v_scale, sinks, slopes = inputs[3:]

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
    _check_shape(call, "v", v, (*k.shape[:-1], spec.out_dim))
    if spec.spare_lanes:
        if not is_view_of_lanes(v, k):
            raise call.error(f"expected v to be k[..., :{spec.out_dim}], since its head dim is no multiple of 8")
        v = k.strided((*k.shape[:-1], spec.v_head_dim), k.strides)
    pool = _token_major(k, options.layout, 4).shape[0 if spec.page_size else 1]
    if batch.pool_needed > pool and spec.page_size:
        raise call.error(f"expected page ids below {pool}, the number of pages in k, got {batch.pool_needed - 1}")
    if batch.pool_needed > pool:
        raise call.error(f"expected k to have {batch.pool_needed} tokens, got {pool}")

    layout: Layout = "any" if spec.spare_lanes else "rows"
    result = call.output("out", outs[0], (*q.shape[:-1], spec.out_dim), spec.out_dtype, layout)
    out = call.scratch((*q.shape[:-1], spec.v_head_dim), spec.out_dtype) if spec.spare_lanes else result
    lse = call.output("lse_out", outs[1], q.shape[:-1], dtypes.F32) if len(outs) > 1 else None
    written = () if outs[0] is None else (out,)
    q = apart_from(call, call.input("q", q, layout="rows"), *written)
    k, v = _keys_and_values(call, k, v, written)
    return Operands(
        q=_token_major(q, "NHD", 4),
        k=_token_major(k, options.layout, 4),
        v=_token_major(v, options.layout, 4),
        out=_token_major(out, "NHD", 4),
        lse=lse,
        q_scale=_scale(call, "q_scale", q_scale, q, spec.kv_heads, "NHD"),
        k_scale=_scale(call, "k_scale", k_scale, k, spec.kv_heads, options.layout),
        v_scale=_scale(call, "v_scale", v_scale, v, spec.kv_heads, options.layout),
        sinks=_per_head(call, "sinks", sinks, spec.heads),
        slopes=_per_head(call, "alibi_slopes", slopes, spec.heads),
        results=(result,) if lse is None else (result, lse),
    )
