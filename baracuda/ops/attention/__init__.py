"""Attention over dense, ragged and paged keys."""

from .api import attention, cascade_attention, paged_attention, ragged_attention
from .plan import AttentionPlan

__all__ = ["AttentionPlan", "attention", "cascade_attention", "paged_attention", "ragged_attention"]
