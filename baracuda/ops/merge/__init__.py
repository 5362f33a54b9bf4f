"""Merging the attention states of disjoint sets of keys."""

from .api import MergePlan, merge_state, merge_states

__all__ = ["MergePlan", "merge_state", "merge_states"]
