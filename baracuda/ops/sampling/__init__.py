"""Choosing tokens: sampling, speculative verification and penalties."""

from .api import apply_penalties, count_tokens, filter_probs, sample, sample_probs, verify_chain
from .plan import PenaltyPlan, SamplingPlan, VerifyPlan

__all__ = [
    "PenaltyPlan",
    "SamplingPlan",
    "VerifyPlan",
    "apply_penalties",
    "count_tokens",
    "filter_probs",
    "sample",
    "sample_probs",
    "verify_chain",
]
