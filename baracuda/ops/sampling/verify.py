"""Validation and the launches of chain verification."""

import functools
from typing import Any, NamedTuple

from ...arithmetic import ceil_div
from ...backends import Array
from ...dtypes import F32, I32, U32, DType
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from . import host, rows, settings
from .philox import Purpose
from .settings import RANDOMNESS

MAX_DRAFTS = 1024
_THREADS = 256
# The tokens of one block.
_SPAN = 4096
# What a block leaves: its two winners with their scores, the accepted drafts, and whether it met a bad value.
_PARTIAL_WORDS = 6
_SIZES = [Scalar(name) for name in ("row_count", "drafts", "spans")]


class Chain(NamedTuple):
    """The caller's arguments."""

    target_probs: Any
    draft_probs: Any
    draft_ids: Any
    uniforms: Any
    seed: Any
    step: Any


@functools.cache
def residual_kernel(target: DType, draft: DType) -> Kernel:
    arguments = [
        Buffer("target_probs", target),
        Buffer("draft_probs", draft),
        *(Buffer(name, dtype) for name, dtype in (("draft_ids", I32), ("uniforms", F32))),
        Buffer("partials", U32, write=True),
        *settings.arguments(*RANDOMNESS),
        *(Scalar(f"{name}_{axis}_stride", "index") for name in ("target", "draft") for axis in ("row", "place")),
        *(Scalar(name) for name in ("first_row", "vocabulary", "has_draft_probs", "has_uniforms")),
        *_SIZES,
    ]
    return Kernel("sampling/residual", arguments, threads=_THREADS, span=_SPAN, Purpose=Purpose)


@functools.cache
def emit_kernel() -> Kernel:
    results = (Buffer(name, I32, write=True) for name in ("ids", "accepted"))
    return Kernel("sampling/emit", [Buffer("partials", U32), Buffer("draft_ids", I32), *results, *_SIZES], threads=32)


def partials_shape(batch: int, vocabulary: int) -> tuple[int, int, int]:
    return batch, ceil_div(vocabulary, _SPAN), _PARTIAL_WORDS


def _uniforms(call: Call, given: Any, shape: tuple[int, int]) -> Array:
    array = call.view("uniforms", given)
    if array.shape != shape:
        raise call.error(f"expected uniforms of shape {shape}, one for each draft, got {array.shape}")
    if call.is_host_value(array):
        for wrong in array.host[~((array.host >= 0) & (array.host <= 1))][:1]:
            raise call.error(f"expected uniforms from 0 to 1, got {wrong}")
    return call.values("uniforms", array, F32)


def _placed(call: Call, name: str, probs: Array) -> Array:
    return call.input(name, probs, layout="any" if probs.strides[-1] == 1 else "packed")


def view_probs(call: Call, chain: Chain) -> tuple[Array, Array | None]:
    target = rows.view(call, "target_probs", chain.target_probs, "rows", "drafts + 1", "vocabulary")
    if chain.draft_probs is None:
        return target, None
    return target, rows.view(call, "draft_probs", chain.draft_probs, "rows", "drafts", "vocabulary")


def record(call: Call, chain: Chain, ids_out: Any, accepted_out: Any) -> tuple[Array, Array]:
    target, draft = view_probs(call, chain)
    batch, drafts, vocabulary = target.shape[0], target.shape[1] - 1, target.shape[2]
    if (found := call.view("draft_ids", chain.draft_ids).shape) != (batch, drafts):
        raise call.error(f"expected draft_ids [B, n] and target_probs [B, n + 1, V], got {found} and {target.shape}")
    if drafts > MAX_DRAFTS:
        raise call.error(f"expected at most {MAX_DRAFTS} drafts a row, got {drafts}")
    partials = call.scratch(partials_shape(batch, vocabulary), U32)
    if draft is not None:
        if draft.shape != (batch, drafts, vocabulary):
            raise call.error(f"expected draft_probs of shape {(batch, drafts, vocabulary)}, got {draft.shape}")
        draft = _placed(call, "draft_probs", draft)
    target = _placed(call, "target_probs", target)
    draft_ids = call.indices("draft_ids", chain.draft_ids, -1, vocabulary)
    uniforms = None if chain.uniforms is None else _uniforms(call, chain.uniforms, (batch, drafts))
    chosen = settings.read(call, batch, RANDOMNESS, (chain.seed, chain.step))
    ids = call.output("the ids' out", ids_out, (batch, drafts + 1), I32)
    accepted = call.output("the counts' out", accepted_out, (batch,), I32)
    if call.on_cpu:
        call.compute(host.verify_chain, target, draft_ids, draft, uniforms, chosen, ids, accepted)
        return ids, accepted
    probs = {"target": target, "draft": draft}
    values = settings.launch_values(chosen) | {"vocabulary": vocabulary, "drafts": drafts, "spans": partials.shape[1]}
    values |= {"has_draft_probs": int(draft is not None), "has_uniforms": int(uniforms is not None)}
    for name, array in probs.items():
        values[f"{name}_row_stride"], values[f"{name}_place_stride"] = (0, 0) if array is None else array.strides[:2]
    residual = residual_kernel(target.dtype, target.dtype if draft is None else draft.dtype)
    inputs = {"target_probs": target, "draft_probs": draft, "draft_ids": draft_ids, "uniforms": uniforms}
    for part in rows.row_ranges(call, *(array for array in probs.values() if array is not None)):
        values |= {name: None if array is None else array[part] for name, array in inputs.items()}
        values |= {"partials": partials[part], "first_row": part.start, "row_count": part.stop - part.start}
        call.launch(residual, values["row_count"] * values["spans"], **values)
        call.launch(emit_kernel(), values["row_count"], ids=ids[part], accepted=accepted[part], **values)
    return ids, accepted
