"""Samplers. They draw from the same distributions as FlashInfer's, but not the same tokens for a seed."""

from typing import Any

import torch
from torch import Tensor

import baracuda as bc

from ._drawing import Count, Number, draw, in_range, random_stream


def softmax(logits: Tensor, temperature: Number | None = None, enable_pdl: bool | None = None) -> Tensor:
    return bc.filter_probs(logits, temperature=1.0 if temperature is None else temperature)


def top_p_renorm_probs(probs: Tensor, top_p: Number, is_deterministic: bool = False) -> Tensor:
    return bc.filter_probs(probs.float().log(), top_p=in_range("top_p", top_p))


def top_k_renorm_probs(probs: Tensor, top_k: Count) -> Tensor:
    kept = _top_k(probs, top_k, 0).float()
    return (kept / kept.sum(-1, keepdim=True)).to(probs.dtype)


top_p_renorm_prob, top_k_renorm_prob = top_p_renorm_probs, top_k_renorm_probs


def top_k_mask_logits(logits: Tensor, top_k: Count) -> Tensor:
    return _top_k(logits, top_k, -torch.inf)


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Count | None = None,
    offset: Count | None = None,
) -> Any:
    stream = random_stream(logits, generator, seed, offset)
    return draw(bc.sample, logits, indices, check_nan, False, stream)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Count | None = None,
    offset: Count | None = None,
    return_valid: bool = False,
) -> Any:
    stream = random_stream(probs, generator, seed, offset)
    return draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Number,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Count | None = None,
    offset: Count | None = None,
    return_valid: bool = False,
) -> Any:
    stream = random_stream(probs, generator, seed, offset)
    return draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream, top_p=top_p)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Count,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Count | None = None,
    offset: Count | None = None,
    return_valid: bool = False,
) -> Any:
    stream = random_stream(probs, generator, seed, offset)
    return draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream, by_draw=True, top_k=top_k)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Number,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Count | None = None,
    offset: Count | None = None,
    return_valid: bool = False,
) -> Any:
    stream = random_stream(probs, generator, seed, offset)
    return draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream, by_draw=True, min_p=min_p)


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Count,
    top_p: Number,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Count | None = None,
    offset: Count | None = None,
) -> Any:
    joint, stream = _is_joint(filter_apply_order), random_stream(logits, generator, seed, offset)
    return draw(bc.sample, logits, indices, check_nan, False, stream, top_k=top_k, top_p=top_p, joint=joint)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Count,
    top_p: Number,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Count | None = None,
    offset: Count | None = None,
    return_valid: bool = False,
) -> Any:
    joint, stream = _is_joint(filter_apply_order), random_stream(probs, generator, seed, offset)
    return draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream, top_k=top_k, top_p=top_p, joint=joint)


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: Count | None = None,
    offset: Count | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(tokens padded with -1, accepted, emitted). The two counts are added to the tensors given for them.

    `emitted` counts the drafts that stand. `accepted` also counts those from the first rejection on that pass a
    test of their own, and serves only to rate a draft model.
    """
    stream = random_stream(target_probs, generator, seed, offset)
    tokens, emitted = bc.verify_chain(draft_probs, draft_token_ids, target_probs, **stream)
    ids = draft_token_ids.long().clamp(0, target_probs.shape[-1] - 1)[..., None]
    chance = (target_probs.gather(-1, ids) / draft_probs.gather(-1, ids)).nan_to_num(0).clamp(max=1)
    # One coin for each draft, from the call's own stream so that a seed fixes these too.
    passed = bc.sample_probs(torch.cat([1 - chance, chance], -1).flatten(0, 1), **stream).view(draft_token_ids.shape)
    unused = torch.arange(ids.shape[1], device=ids.device) >= emitted[:, None]
    accepted = emitted + (passed * (unused & (draft_token_ids >= 0))).sum(-1, dtype=torch.int32)
    return (
        tokens,
        accepted if maybe_output_accepted_token_num is None else maybe_output_accepted_token_num.add_(accepted),
        emitted if maybe_output_emitted_draft_token_num is None else maybe_output_emitted_draft_token_num.add_(emitted),
    )


def _top_k(rows: Tensor, top_k: Count, others: float) -> Tensor:
    """The rows with every value below the k-th largest replaced. A k of 0 or less, or beyond the width, keeps all."""
    width, top_k = rows.shape[-1], in_range("top_k", top_k)
    if isinstance(top_k, Tensor):
        place = top_k.where(top_k > 0, width).clamp(max=width).long().expand(len(rows)) - 1
        cut = bc.sort(rows, descending=True)[0].gather(-1, place[:, None])
    elif 0 < top_k < width:
        cut = bc.topk(rows, top_k)[0][:, -1:]
    else:
        return rows.clone()
    return rows.masked_fill(rows < cut, others)


def _is_joint(order: str) -> bool:
    if order not in ("top_k_first", "joint"):
        raise bc.InvalidInput(f"sampling: expected filter_apply_order 'top_k_first' or 'joint', got {order!r}")
    return order == "joint"
