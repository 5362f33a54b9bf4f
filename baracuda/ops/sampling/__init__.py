"""Choosing tokens: sampling, speculative verification, penalties, masks and log-probabilities."""

from .api import (
    apply_logit_bias,
    apply_penalties,
    apply_token_mask,
    count_tokens,
    filter_probs,
    logprobs,
    sample,
    sample_probs,
    verify_chain,
)
from .plan import PenaltyPlan, SamplingPlan, VerifyPlan

__all__ = [
    "PenaltyPlan",
    "SamplingPlan",
    "VerifyPlan",
    "apply_logit_bias",
    "apply_penalties",
    "apply_token_mask",
    "count_tokens",
    "filter_probs",
    "logprobs",
    "sample",
    "sample_probs",
    "verify_chain",
]
