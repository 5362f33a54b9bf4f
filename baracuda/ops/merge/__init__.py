"""Merging the attention states of disjoint sets of keys."""

from .api import merge_state, merge_states
from .plan import MergePlan

__all__ = ["MergePlan", "merge_state", "merge_states"]
