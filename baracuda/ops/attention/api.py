"""The attention functions, for one batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import backends, dtypes
from ...backends import Array
from ...errors import InvalidInput
from ...expr import trace
from ...layouts import PageTable, integer_array, table_arrays
from ..call import Call, current_stream, find_device
from . import plan_cache
from .batch import Batch, DeviceBatch, make_batch
from .operands import is_view_of_lanes
from .plan import AttentionPlan
from .spec import Options, Spec

# Stands for the keys of `attention`, whose lengths are in their shape.
DENSE: Any = ...
_PLAN_ONLY = {"max_seqs", "max_q_tokens", "max_pages", "max_q_len", "dtype", "kv_dtype", "v_head_dim"}


def attention(
    q: Any, k: Any, v: Any, *, out: Any = None, device: Any = None, stream: Any = None, **options: Any
) -> Any:
    """Attention over one sequence [T, H, D] or a batch [B, T, H, D]."""
    return _attend("attention", (q, k, v), DENSE, None, out, device, stream, options)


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
    return _attend(op, (q, k, v), kv_lens, q_lens, out, device, stream, options)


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
    out, device, stream = options.pop("out", None), options.pop("device"), options.pop("stream", None)
    return _attend(op, (q, *pages), table, q_lens, out, device, stream, options, kv_dtype_stated=True)


def _paged(
    op: str, arrays: Sequence[Any], table: Any, q_lens: Any, out: Any, device: Any, stream: Any, options: dict[str, Any]
) -> Any:
    if not isinstance(table, PageTable):
        raise InvalidInput(f"{op}: expected a PageTable, got {type(table).__name__}")
    table.check_fresh(op)
    return _attend(op, arrays, table, q_lens, out, device, stream, options)


def _attend(
    op: str,
    arrays: Sequence[Any],
    keys: Any,
    q_lens: Any,
    out: Any,
    named_device: Any,
    stream: Any,
    given: dict[str, Any],
    kv_dtype_stated: bool = False,
) -> Any:
    """Find or build the plan for this problem and batch, and run it."""
    q, k, v = arrays
    device = backends.device_of(q) if named_device is None else None
    if device is None:
        metadata = table_arrays(keys).values() if type(keys) is PageTable else [keys]
        device = find_device(op, named_device, (k, v, *metadata, q_lens))
    handle = current_stream(op, device, q, stream)
    if given.get("score_mod") is not None:
        given["score_mod"] = trace(given["score_mod"])
    # A graph needs scratch that no later call shares, and a caller's workspace must not be held on to.
    kept = given.get("workspace") is None and not device.is_capturing(handle)
    key = plan_cache.key(op, device, handle, arrays, keys, q_lens, given) if kept else None
    plan = plan_cache.plans.get(key)
    if plan is None:
        call, kernel, workspace = (
            Call(op, device, stream, *arrays),
            given.pop("kernel", None),
            given.pop("workspace", None),
        )
        plan = AttentionPlan._for_call(
            call, *describe(call, arrays, keys, q_lens, given, kv_dtype_stated), kernel, workspace
        )
        plan_cache.keep(key, plan)
    outs = result_arrays(op, out, plan._options)
    return plan._run((q, k, v, *map(given.get, plan_cache.PER_RUN), 0), outs, handle)


def result_arrays(op: str, out: Any, options: Options) -> tuple[Any, ...]:
    if not options.return_lse:
        return (out,)
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise InvalidInput(f"{op}: expected out to be a tuple of 2 arrays, got {type(out).__name__}")
    return (None, None) if out is None else tuple(out)


def describe(
    call: Call, arrays: Sequence[Any], keys: Any, q_lens: Any, given: dict[str, Any], kv_dtype_stated: bool = False
) -> tuple[Spec, Options, Batch | DeviceBatch]:
    """The problem that a function's arguments pose.

    Two float types among q, k and v are taken for a mistake, unless the caller has named the stored one.
    """
    q, k, v = (call.view(name, x) for name, x in zip("qkv", arrays, strict=True))
    paged, q_ranks = isinstance(keys, PageTable), (3, 4) if keys is DENSE else (3,)
    if q.ndim not in q_ranks:
        raise call.error(f"expected q to have {' or '.join(map(str, q_ranks))} axes, got shape {q.shape}")
    rank = 4 if paged else q.ndim
    if k.ndim != rank or k.shape[:-1] != v.shape[:-1] or k.shape[-1] != q.shape[-1] or k.dtype != v.dtype:
        raise call.error(
            f"expected k and v of one dtype with {rank} axes, alike but for the last, which for k is q's "
            f"{q.shape[-1]}; got {k.dtype.name} {k.shape} and {v.dtype.name} {v.shape}"
        )
    if q.dtype in dtypes.FLOATS and k.dtype not in (q.dtype, *dtypes.QUANTIZED) and not kv_dtype_stated:
        raise call.error(f"expected k and v to have q's dtype, {q.dtype.name}, or an 8-bit one; got {k.dtype.name}")
    if reserved := given.keys() & _PLAN_ONLY:
        raise call.error(f"expected {min(reserved)} only on an AttentionPlan")
    options = Options.parse(call.op, given)
    tokens, kv_heads = k.shape[-3:-1] if options.layout == "NHD" else k.shape[-2:-4:-1]
    shape = q.shape[-2], kv_heads, q.shape[-1], v.shape[-1]
    spec = Spec.parse(
        call.op, options, *shape, q.dtype, k.dtype, keys.page_size if paged else 0, is_view_of_lanes(v, k)
    )
    if keys is DENSE:
        count = q.shape[0] if q.ndim == 4 else 1
        keys, q_lens = [tokens] * count, [q.shape[-3]] * count
    return spec, options, make_batch(call.op, call.device, keys, q_lens, options, dense=q.ndim == 4, max_queries=len(q))


def _listed_attention(
    op: str, lists: Sequence[Any], stated: Sequence[Any], out: Any, device: Any, stream: Any, options: dict[str, Any]
) -> Any:
    if out is not None or not all(isinstance(x, list | tuple) and len(x) == len(lists[0]) for x in lists):
        raise InvalidInput(f"{op}: expected q, k and v to be lists of one length, with no out=")
    if not lists[0]:
        return ([], []) if options.get("return_lse") else []
    key_axis = int(options.get("layout") == "HND")
    q, q_lens = _concatenate(op, "q", lists[0], 0, stream)
    k, kv_lens = _concatenate(op, "k", lists[1], key_axis, stream)
    width = _width_of_views(op, *lists[1:])
    v, v_lens = _concatenate(op, "v", lists[2], key_axis, stream) if width is None else (k[..., :width], kv_lens)
    for given, actual in zip((*stated, v_lens), (q_lens, kv_lens, kv_lens), strict=True):
        if given is not None and (lengths := integer_array(op, "lengths", given).tolist()) != actual:
            raise InvalidInput(f"{op}: expected the lengths {actual}, got {lengths}")
    results = ragged_attention(q, k, v, q_lens, kv_lens, device=device, stream=stream, **options)
    ends = np.cumsum(q_lens).tolist()

    def split(packed: Any) -> list[Any]:
        return [packed[end - n : end] for end, n in zip(ends, q_lens, strict=True)]

    return tuple(map(split, results)) if options.get("return_lse") else split(results)


def _width_of_views(op: str, keys: Sequence[Any], values: Sequence[Any]) -> int | None:
    """n, if each of the values is its keys' `[..., :n]`."""
    pairs = [(backends.view(v, f"{op}: v"), backends.view(k, f"{op}: k")) for k, v in zip(keys, values, strict=True)]
    widths = {v.shape[-1] if is_view_of_lanes(v, k) else None for v, k in pairs}
    return widths.pop() if len(widths) == 1 else None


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
