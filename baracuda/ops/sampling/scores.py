"""Validation and the launches of log-probabilities: `topk` finds the likeliest, and one block a row scores them."""

import functools
from typing import Any

from ...backends import Array
from ...dtypes import F32, I32, DType
from ...kernel import Buffer, Kernel, Scalar
from ...layouts import whole_number
from ..call import Call
from ..overlap import apart_from
from ..sort.launch import record as record_ranking
from ..sort.spec import Ranking
from . import host, rows

_THREADS = {"cuda": 1024, "wgpu": 256}


@functools.cache
def logprobs_kernel(backend: str, dtype: DType) -> Kernel:
    arguments: list[Buffer | Scalar] = [
        Buffer("logits", dtype),
        *(Buffer(name, I32) for name in ("ids", "top_ids")),
        *(Buffer(name, F32, write=True) for name in ("chosen", "top")),
        Scalar("row_stride", "index"),
        *(Scalar(name) for name in ("row_count", "vocabulary", "k")),
    ]
    return Kernel("sampling/logprobs", arguments, threads=_THREADS[backend])


def record(call: Call, given: Any, token_ids: Any, k: int, outs: tuple[Any, ...]) -> tuple[Array, Array, Array]:
    logits = rows.view(call, "logits", given, "rows", "vocabulary")
    batch, vocabulary = logits.shape
    if (k := whole_number(call.op, "k", k)) > vocabulary:
        raise call.error(f"expected k from 0 to the vocabulary's {vocabulary} tokens, got {k}")
    if (found := call.view("ids", token_ids).shape) != (batch,):
        raise call.error(f"expected ids of shape {(batch,)}, got {found}")
    chosen = call.output("the out of the ids' values", outs[0], (batch,), F32)
    top = call.output("the out of the largest values", outs[1], (batch, k), F32)
    top_ids = call.output("the out of their ids", outs[2], (batch, k), I32)
    ids = apart_from(call, call.indices("ids", token_ids, -1, vocabulary), chosen, top, top_ids)
    logits = call.input("logits", logits, layout="any" if logits.strides[1] == 1 else "packed")
    logits = apart_from(call, logits, chosen, top, top_ids)
    if call.on_cpu:
        call.compute(host.logprobs, logits, ids, chosen, top, top_ids)
        return chosen, top, top_ids
    record_ranking(call, Ranking(logits, top_ids, True))
    for part in rows.row_ranges(call, logits, top):
        count = part.stop - part.start
        call.launch(
            logprobs_kernel(call.limits.backend, logits.dtype),
            count,
            logits=logits[part],
            ids=ids[part],
            top_ids=top_ids[part] if k else None,
            chosen=chosen[part],
            top=top[part] if k else None,
            row_stride=logits.strides[0],
            row_count=count,
            vocabulary=vocabulary,
            k=k,
        )
    return chosen, top, top_ids
