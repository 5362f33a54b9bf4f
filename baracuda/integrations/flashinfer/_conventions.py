"""FlashInfer's ways of stating things, turned into baracuda's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

import baracuda as bc

from ... import dtypes
from ...dtypes import DType, HostArray
from ...layouts import integer_array

LOG2_E = math.log2(math.e)
# These differ only in speed, so baracuda's choice of kernel serves for each.
_BACKENDS = ("auto", "fa2", "fa3")


def refuse(op: str, **options: Any) -> None:
    """Raises for the first of these options that is switched on."""
    for name, value in options.items():
        if not (value is None or (isinstance(value, int | list | tuple | dict) and not value)):
            raise bc.Unsupported(f"{op}: {name} is not supported")


def check_backend(op: str, backend: str) -> None:
    if backend not in _BACKENDS:
        raise bc.Unsupported(f"{op}: backend={backend!r} is not supported; expected one of {', '.join(_BACKENDS)}")


def check_layout(op: str, kv_layout: str) -> None:
    if kv_layout not in ("NHD", "HND"):
        raise bc.InvalidInput(f"{op}: expected kv_layout 'NHD' or 'HND', got {kv_layout!r}")


def output_dtype(op: str, name: str, wanted: Any) -> DType | None:
    if wanted is None:
        return None
    if (dtype := dtypes.resolve(wanted, op)) not in dtypes.FLOATS:
        raise bc.Unsupported(f"{op}: {name}={wanted} is not supported; expected {dtypes.names(dtypes.FLOATS)}")
    return dtype


def on_host(values: Any) -> Any:
    """Reads an array back, and so waits for the device."""
    if isinstance(values, bc.Array):
        return values.numpy()
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def snapshot(values: Any) -> Any:
    """A table on the device is read at each run, but what `plan` was given is the caller's to overwrite."""
    return values.clone() if isinstance(values, Tensor) and values.is_cuda else values


def lengths(op: str, name: str, indptr: Any, from_zero: bool = True) -> HostArray:
    offsets = integer_array(op, name, on_host(indptr)).astype(np.int64)
    steps = np.diff(offsets)
    if not len(offsets) or offsets[0] < 0 or (from_zero and offsets[0]) or steps.min(initial=0) < 0:
        start = "0" if from_zero else "0 or more"
        raise bc.InvalidInput(f"{op}: expected {name} to start at {start} and never fall, got {offsets}")
    return steps


def paged_lengths(op: str, indptr: Any, last_page_len: Any, page_size: int) -> HostArray:
    """From host arrays."""
    pages, last = lengths(op, "indptr", indptr, from_zero=False), integer_array(op, "last_page_len", last_page_len)
    return np.where(pages > 0, (pages - 1) * page_size + last, 0)


def split_cache(op: str, cache: Any, kv_layout: str) -> tuple[Tensor, Tensor]:
    """K and V pages from a pair, or from one tensor with K and V on axis 1. Pages of 1 may lack the token axis."""
    if isinstance(cache, Tensor) and cache.ndim in (4, 5) and cache.shape[1] == 2:
        cache = cache.unbind(1)
    if not isinstance(cache, tuple | list) or len(cache) != 2:
        given = tuple(cache.shape) if isinstance(cache, Tensor) else type(cache).__name__
        raise bc.InvalidInput(f"{op}: expected paged_kv_cache to be (k, v) or [pages, 2, ...], got {given}")
    k, v = cache
    token_axis = 1 if kv_layout == "NHD" else 2
    return (k.unsqueeze(token_axis), v.unsqueeze(token_axis)) if k.ndim == 3 else (k, v)


def custom_masks(op: str, flat: Any, packed: Any, q_lens: Any, kv_lens: Any) -> list[bc.BlockMask] | None:
    """From each sequence's [queries, keys] booleans end to end, or from their bits, which start on whole bytes."""
    if flat is None and packed is None:
        return None
    if len(q_lens) != len(kv_lens):
        raise bc.InvalidInput(f"{op}: expected queries for {len(kv_lens)} sequences, got {len(q_lens)}")
    sizes = np.multiply(q_lens, kv_lens, dtype=np.int64)
    if packed is None:
        visible, reserved = np.ravel(on_host(flat)), sizes
    else:
        visible, reserved = np.unpackbits(on_host(packed), bitorder="little").view(np.bool_), sizes + -sizes % 8
    is_buffer = np.ndim(flat if packed is None else packed) == 1  # Servers pass one with room to spare.
    if len(visible) < reserved.sum() or (len(visible) > reserved.sum() and not is_buffer):
        name = "custom_mask" if packed is None else "packed_custom_mask"
        raise bc.InvalidInput(f"{op}: expected {name} to hold {reserved.sum()} bits, got {len(visible)}")
    return [
        bc.BlockMask.from_dense(visible[start : start + size].reshape(queries, keys))
        for start, size, queries, keys in zip(np.cumsum(reserved) - reserved, sizes, q_lens, kv_lens, strict=True)
    ]


def score_options(
    op: str,
    heads: int,
    causal: bool,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
) -> dict[str, Any]:
    options = {
        "causal": causal,
        "window_left": None if window_left is None or window_left < 0 else window_left,
        "soft_cap": None if logits_soft_cap is None or logits_soft_cap <= 0 else logits_soft_cap,
        "scale": sm_scale,
        "alibi_slopes": None,
        "score_mod": None,
    }
    if pos_encoding_mode == "NONE":
        return options
    if pos_encoding_mode != "ALIBI":
        raise bc.Unsupported(f"{op}: pos_encoding_mode={pos_encoding_mode!r} is not supported; rotate q and k first")
    # FlashInfer's bias differs from these by a constant for each query, which only a cap or an lse would show.
    if options["soft_cap"]:
        raise bc.Unsupported(f"{op}: logits_soft_cap is not supported with pos_encoding_mode='ALIBI'")
    if causal:
        return options | {"alibi_slopes": _alibi_slope(np.arange(heads), heads).tolist()}
    return options | {"score_mod": _signed_alibi(heads)}


def _alibi_slope(head: Any, heads: int) -> Any:
    """The ALiBi paper's slopes: a geometric series for a power of two, then every other term of the next series."""
    power = 1 << (int(heads).bit_length() - 1)
    return np.exp2(np.where(head < power, 2 * head + 2, 2 * (head - power) + 1) * (-4 / power))


@functools.cache
def _signed_alibi(heads: int) -> Callable[..., Any]:
    """FlashInfer's bias goes on rising past the query, where the native one falls again."""
    return lambda score, head, q_pos, kv_pos: score + _alibi_slope(head, heads) * (kv_pos - q_pos)


def check_lse(op: str, options: dict[str, Any]) -> None:
    if options["alibi_slopes"] or options["score_mod"]:
        raise bc.Unsupported(f"{op}: return_lse is not supported with pos_encoding_mode='ALIBI'")


def all_scales(op: str, q: Tensor, by_head: Sequence[Any], *scales: Any) -> dict[str, Any]:
    """q's, K's and V's. With FP8 queries FlashInfer takes a second three, `by_head`, in the place of JIT arguments."""
    if len(by_head) != 3 or q.element_size() != 1:
        refuse(op, jit_args=by_head)
        return dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    return {
        f"{name}_scale": b if a is None else a if b is None else a * b
        for name, a, b in zip("qkv", by_head, scales, strict=True)
    }


def fp8_scales(op: str, q: Tensor, scale_q: Any, scale_k: Any, scale_v: Any) -> tuple[Any, ...]:
    """`by_head`, from a call that names them. FlashInfer ignores them unless q is FP8."""
    if q.element_size() == 1:
        return scale_q, scale_k, scale_v
    refuse(op, scale_q=scale_q, scale_k=scale_k, scale_v=scale_v)
    return ()


def single_attention(op: str, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, **options: Any) -> Any:
    if not return_lse:
        return bc.attention(q, k, v, **options)
    check_lse(op, options)
    out, lse = bc.attention(q, k, v, return_lse=True, **options)
    return out, lse.mul_(LOG2_E)
