"""Merging attention states, each an output `v` with its base-2 lse `s`."""

import torch
from torch import Tensor

import baracuda as bc

from ._conventions import LOG2_E


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Two states: [tokens, heads, D] with [tokens, heads]."""
    v, s = bc.merge_state(v_a, _natural(s_a), v_b, _natural(s_b))
    return v, s.mul_(LOG2_E)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into (v, s), for the tokens where `mask` is true."""
    if mask is not None and mask.shape != s.shape[:1]:
        raise bc.InvalidInput(f"merge_state_in_place: expected mask of shape [{len(s)}], got {list(mask.shape)}")
    merged_v, merged_s = merge_state(v, s, v_other, s_other)
    v.copy_(merged_v if mask is None else torch.where(mask.bool()[:, None, None], merged_v, v))
    s.copy_(merged_s if mask is None else torch.where(mask.bool()[:, None], merged_s, s))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Any number of states, stacked on axis 1: [tokens, states, heads, D] with [tokens, states, heads]."""
    merged_v, merged_s = bc.merge_states(v.transpose(0, 1), _natural(s).transpose(0, 1))
    return merged_v, merged_s.mul_(LOG2_E)


def _natural(s: Tensor) -> Tensor:
    return s.float() / LOG2_E
