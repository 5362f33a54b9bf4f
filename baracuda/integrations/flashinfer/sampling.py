"""Samplers. They draw from the same distributions as FlashInfer's, but not the same tokens for a seed."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

import baracuda as bc

Number: TypeAlias = Tensor | float
Count: TypeAlias = Tensor | int


def softmax(logits: Tensor, temperature: Number | None = None, enable_pdl: bool | None = None) -> Tensor:
    return bc.filter_probs(logits, temperature=1.0 if temperature is None else temperature)


def top_p_renorm_probs(probs: Tensor, top_p: Number, is_deterministic: bool = False) -> Tensor:
    return bc.filter_probs(probs.log(), top_p=top_p)


def top_k_renorm_probs(probs: Tensor, top_k: Count) -> Tensor:
    kept = _top_k(probs, top_k, 0).float()
    return (kept / kept.sum(-1, keepdim=True)).to(probs.dtype)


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
    stream = _stream(logits, generator, seed, offset)
    return _draw(bc.sample, logits, indices, check_nan, False, stream)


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
    stream = _stream(probs, generator, seed, offset)
    return _draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream)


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
    stream = _stream(probs, generator, seed, offset)
    return _draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream, top_p=top_p)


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
    stream = _stream(probs, generator, seed, offset)
    return _draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream, top_k=top_k)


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
    stream = _stream(probs, generator, seed, offset)
    return _draw(bc.sample_probs, probs, indices, check_nan, return_valid, stream, min_p=min_p)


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
    joint, stream = _is_joint(filter_apply_order), _stream(logits, generator, seed, offset)
    return _draw(bc.sample, logits, indices, check_nan, False, stream, top_k=top_k, top_p=top_p, joint=joint)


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
    joint, stream = _is_joint(filter_apply_order), _stream(probs, generator, seed, offset)
    return _draw(
        bc.sample_probs, probs, indices, check_nan, return_valid, stream, top_k=top_k, top_p=top_p, joint=joint
    )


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
    stream = _stream(target_probs, generator, seed, offset)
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
    width = rows.shape[-1]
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


def _stream(
    like: Tensor, generator: torch.Generator | None, seed: Count | None, offset: Count | None
) -> dict[str, Any]:
    """One seed and step for the batch: of a tensor, FlashInfer too reads only the first element."""
    if seed is None:
        seed = torch.randint(2**62, (), generator=generator, device=(generator or like).device).to(like.device)
    values = {"seed": seed, "step": 0 if offset is None else offset}
    return {name: value.flatten()[0] if isinstance(value, Tensor) else value for name, value in values.items()}


def _draw(
    sample: Callable[..., Tensor],
    rows: Tensor,
    indices: Tensor | None,
    check_nan: bool,
    return_valid: bool,
    stream: dict[str, Any],
    **filters: Any,
) -> Any:
    """A row with nothing to draw gives token 0, and is not valid."""
    if check_nan and rows.isnan().any():
        raise bc.InvalidInput("sampling: expected no NaN under check_nan=True, got some")
    if indices is not None:
        # A filter has a value for each row, or else for each draw.
        for name, values in filters.items():
            if isinstance(values, Tensor) and values.shape == rows.shape[:1]:
                filters[name] = values[indices]
        rows = rows[indices]
    drawn = sample(rows, **stream, **filters)
    tokens = drawn.clamp(min=0).to(torch.int32 if indices is None else indices.dtype)
    return (tokens, drawn >= 0) if return_valid else tokens
