"""Validation and the launches of token masks and logit bias."""

import functools
from typing import Any

import numpy as np

from ...arithmetic import ceil_div
from ...backends import Array
from ...dtypes import F32, I32, I64, U32, DType
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from . import host
from .penalties import pool_lines
from .rows import check_shape, row_ranges

_THREADS = 256
# The tokens of one block.
_SPAN = 2048


def _kernel(stem: str, dtype: DType, *own: Buffer | Scalar) -> Kernel:
    arguments = [
        Buffer("logits", dtype, write=True, word="atomic<u32>" if dtype.itemsize < 4 else None),
        *own,
        *(Scalar(name, "index") for name in ("row_stride", "token_stride")),
        *(Scalar(name) for name in ("row_count", "vocabulary")),
    ]
    return Kernel(f"sampling/{stem}", arguments, threads=_THREADS, dtype=dtype, span=_SPAN)


@functools.cache
def mask_kernel(dtype: DType) -> Kernel:
    return _kernel(
        "mask", dtype, Buffer("bitmask", I32), Buffer("lines", I32), Scalar("line_count"), Scalar("has_lines")
    )


@functools.cache
def bias_kernel(dtype: DType) -> Kernel:
    return _kernel("bias", dtype, Buffer("ids", I32), Buffer("biases", F32), Scalar("width"))


def _logits(call: Call, given: Any) -> Array:
    logits = call.inout_floats("logits", given)
    check_shape(call, "logits", logits, "rows", "vocabulary")
    return logits


def _launch(call: Call, kernel: Kernel, logits: Array, blocks_per_row: int, **own: Any) -> None:
    (count, vocabulary), (row_stride, token_stride) = logits.shape, logits.strides
    own |= {"row_count": count, "vocabulary": vocabulary, "row_stride": row_stride, "token_stride": token_stride}
    call.launch(kernel, count * blocks_per_row, logits=logits, **own)


def _words(call: Call, given: Any, vocabulary: int) -> Array:
    words = call.view("bitmask", given)
    # A list's words may be signed or not, and the usual cast of indices would saturate them.
    if call.is_host_value(words) and words.dtype == I64:
        for wrong in words.host[(words.host < -(2**31)) | (words.host >= 2**32)][:1]:
            raise call.error(f"expected bitmask to hold words of 32 bits, got {wrong}")
        words = call.view("bitmask", words.host.astype(U32))
    words = call.view("bitmask", words, (I32, U32))
    if words.shape[1:] != (width := ceil_div(vocabulary, 32),):
        raise call.error(f"expected bitmask of shape [rows, {width}] for {vocabulary} tokens, got {words.shape}")
    return words


def record_mask(call: Call, given: Any, bitmask: Any, rows: Any) -> Array:
    logits = _logits(call, given)
    words = _words(call, bitmask, logits.shape[1])
    lines = pool_lines(call, rows, len(logits), "bitmask", words)
    words = call.input("bitmask", words).view(I32)
    if call.on_cpu:
        call.compute(host.apply_token_mask, logits, words, lines)
        return logits
    for part in row_ranges(call, logits):
        own = words[part] if lines is None else words
        _launch(
            call,
            mask_kernel(logits.dtype),
            logits[part],
            ceil_div(logits.shape[1], _SPAN),
            bitmask=own,
            lines=None if lines is None else lines[part],
            line_count=len(own),
            has_lines=int(lines is not None),
        )
    return logits


def record_bias(call: Call, given: Any, token_ids: Any, values: Any) -> Array:
    logits = _logits(call, given)
    ids, biases = call.view("ids", token_ids), call.view("values", values)
    if ids.ndim != 2 or len(ids) != len(logits):
        raise call.error(f"expected ids of shape [{len(logits)}, n], got {ids.shape}")
    if call.is_host_value(ids):
        ranked = np.sort(ids.host)
        for wrong in ranked[:, 1:][(ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] >= 0)][:1]:
            raise call.error(f"expected each id once in a row, got {wrong} twice")
    if call.is_host_value(biases):
        for wrong in biases.host[~(biases.host.astype(np.float64) <= np.finfo(F32).max)][:1]:
            raise call.error(f"expected values that are finite or -inf, got {wrong}")
    ids, biases = call.indices("ids", ids, -1, logits.shape[1]), call.values("values", biases, F32, ids.shape)
    if call.on_cpu:
        call.compute(host.apply_logit_bias, logits, ids, biases)
        return logits
    width = ids.shape[1]
    for part in row_ranges(call, logits, ids):
        own = {"ids": ids[part], "biases": biases[part], "width": width}
        _launch(call, bias_kernel(logits.dtype), logits[part], ceil_div(width, _THREADS), **own)
    return logits
