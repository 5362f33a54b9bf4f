"""Attention over dense, ragged and paged keys."""

from .api import attention, cascade_attention, paged_attention, ragged_attention
from .plan import AttentionPlan
from .watchdog.chunked import chunked_attention
from .watchdog.time_model import AttentionTimeModel

__all__ = [
    "AttentionPlan",
    "AttentionTimeModel",
    "attention",
    "cascade_attention",
    "chunked_attention",
    "paged_attention",
    "ragged_attention",
]
