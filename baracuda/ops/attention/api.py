"""The attention functions, for one batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import backends, dtypes
from ...backends import Array
from ...errors import InvalidInput
from ...layouts import PageTable, integer_array
from ..call import Call
from .one_shot import attend_once


def view_arrays(
    call: Call, arrays: Sequence[Any], q_ranks: Sequence[int], kv_rank: int | None, kv_dtype_stated: bool = False
) -> list[Array]:
    """q, k and v, checked as far as building a plan needs. With no `kv_rank`, k and v have q's.

    Two float types among them are taken for a mistake, unless the caller has named the stored one.
    """
    q, k, v = (call.view(name, x) for name, x in zip("qkv", arrays, strict=True))
    if q.ndim not in q_ranks:
        raise call.error(f"expected q to have {' or '.join(map(str, q_ranks))} axes, got shape {q.shape}")
    rank = kv_rank or q.ndim
    if k.ndim != rank or k.shape[:-1] != v.shape[:-1] or k.shape[-1] != q.shape[-1] or k.dtype != v.dtype:
        raise call.error(
            f"expected k and v of one dtype with {rank} axes, alike but for the last, which for k is q's "
            f"{q.shape[-1]}; got {k.dtype.name} {k.shape} and {v.dtype.name} {v.shape}"
        )
    if q.dtype in dtypes.FLOATS and k.dtype not in (q.dtype, *dtypes.QUANTIZED) and not kv_dtype_stated:
        raise call.error(f"expected k and v to have q's dtype, {q.dtype.name}, or an 8-bit one; got {k.dtype.name}")
    return [q, k, v]


def dense_lengths(q: Array, k: Array, options: dict[str, Any]) -> tuple[Any, Any]:
    """The lengths of the keys and of the queries."""
    batch = q.shape[0] if q.ndim == 4 else 1
    return [k.shape[-2 if str(options.get("layout")) == "HND" else -3]] * batch, [q.shape[-3]] * batch


def attention(
    q: Any, k: Any, v: Any, *, out: Any = None, device: Any = None, stream: Any = None, **options: Any
) -> Any:
    """Attention over one sequence [T, H, D] or a batch [B, T, H, D]."""
    call = Call("attention", device, stream, q, k, v)
    views = view_arrays(call, (q, k, v), (3, 4), None)
    return attend_once(call, (q, k, v), views, *dense_lengths(views[0], views[1], options), out, options)


def ragged_attention(
    q: Any,
    k: Any,
    v: Any,
    q_lens: Any = None,
    kv_lens: Any = None,
    *,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """Attention over sequences packed along the token axis. Lists with an array for each sequence give lists."""
    op = "ragged_attention"
    if isinstance(q, list | tuple) and (not q or hasattr(q[0], "shape")):
        return _listed_attention(op, (q, k, v), (q_lens, kv_lens), out, device, stream, options)
    if kv_lens is None or isinstance(kv_lens, PageTable):
        raise InvalidInput(f"{op}: expected kv_lens, the number of keys in each sequence, got {kv_lens!r}")
    call = Call(op, device, stream, q, k, v)
    return attend_once(call, (q, k, v), view_arrays(call, (q, k, v), (3,), 3), kv_lens, q_lens, out, options)


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    table: PageTable,
    q_lens: Any = None,
    *,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """Attention of packed queries over the pages that the table names. With no `q_lens`, one query a sequence."""
    return _paged("paged_attention", (q, k_pages, v_pages), table, q_lens, out, device, stream, options)


def cascade_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    table: PageTable,
    q_lens: Any = None,
    *,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """Paged attention that reads each shared prefix once. `levels=[(sequences, shared tokens), ...]` states them."""
    options = {"cascade": True, **options}
    return _paged("cascade_attention", (q, k_pages, v_pages), table, q_lens, out, device, stream, options)


def cached_attention(
    op: str, q: Any, pages: Sequence[Array], table: PageTable, q_lens: Any, options: dict[str, Any]
) -> Any:
    """`paged_attention` for a cache, whose dtype is its own choice."""
    call, arrays = Call(op, options.pop("device"), options.pop("stream", None), q), (q, *pages)
    views = view_arrays(call, arrays, (3,), 4, kv_dtype_stated=True)
    return attend_once(call, arrays, views, table, q_lens, options.pop("out", None), options)


def _paged(
    op: str, arrays: Sequence[Any], table: Any, q_lens: Any, out: Any, device: Any, stream: Any, options: dict[str, Any]
) -> Any:
    if not isinstance(table, PageTable):
        raise InvalidInput(f"{op}: expected a PageTable, got {type(table).__name__}")
    call = Call(op, device, stream, *arrays, table.block_table, table.device_lengths)
    return attend_once(call, arrays, view_arrays(call, arrays, (3,), 4), table, q_lens, out, options)


def _listed_attention(
    op: str, lists: Sequence[Any], stated: Sequence[Any], out: Any, device: Any, stream: Any, options: dict[str, Any]
) -> Any:
    if out is not None or not all(isinstance(x, list | tuple) and len(x) == len(lists[0]) for x in lists):
        raise InvalidInput(f"{op}: expected q, k and v to be lists of one length, with no out=")
    if not lists[0]:
        return ([], []) if options.get("return_lse") else []
    key_axis = int(options.get("layout") == "HND")
    (q, q_lens), (k, kv_lens), (v, v_lens) = (
        _concatenate(op, name, parts, axis, stream)
        for name, parts, axis in zip("qkv", lists, (0, key_axis, key_axis), strict=True)
    )
    for given, actual in zip((*stated, v_lens), (q_lens, kv_lens, kv_lens), strict=True):
        if given is not None and (lengths := integer_array(op, "lengths", given).tolist()) != actual:
            raise InvalidInput(f"{op}: expected the lengths {actual}, got {lengths}")
    results = ragged_attention(q, k, v, q_lens, kv_lens, device=device, stream=stream, **options)
    ends = np.cumsum(q_lens).tolist()

    def split(packed: Any) -> list[Any]:
        return [packed[end - n : end] for end, n in zip(ends, q_lens, strict=True)]

    return tuple(map(split, results)) if options.get("return_lse") else split(results)


def _concatenate(op: str, name: str, parts: Sequence[Any], axis: int, stream: Any) -> tuple[Any, list[int]]:
    """The parts joined where they lie, as their own kind of array, and their lengths."""
    on_host = all(backends.kind_of(part).on_host for part in parts)
    call = Call(op, "cpu" if on_host else None, None if on_host else stream, *parts)
    first = call.view(name, parts[0])
    views = [call.input(name, part, (first.dtype,), "any") for part in parts]
    if first.ndim != 3 or len({(*view.shape[:axis], *view.shape[axis + 1 :]) for view in views}) > 1:
        raise call.error(
            f"expected each {name} to have 3 axes and differ only in tokens, got {[v.shape for v in views]}"
        )
    lengths = [view.shape[axis] for view in views]
    joined = call.output(name, None, (*first.shape[:axis], sum(lengths), *first.shape[axis + 1 :]), first.dtype)
    for view, end in zip(views, np.cumsum(lengths).tolist(), strict=True):
        call.copy(view, joined[(*[slice(None)] * axis, slice(end - view.shape[axis], end))])
    return call.finish(joined), lengths
