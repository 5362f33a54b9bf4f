"""Merging attention states by the definition, in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..plain import wide

__all__ = ["merge_state", "merge_states"]

State = tuple[NDArray[np.float64], NDArray[np.float64]]


def merge_states(outs: ArrayLike, lses: ArrayLike) -> State:
    """The state of the union of the key sets whose states are stacked on axis 0."""
    values, logs = wide(outs), wide(lses)
    row_max = logs.max(axis=0, initial=-np.inf)
    probs = np.exp(logs - np.where(row_max == -np.inf, 0, row_max))
    row_sum = np.maximum(probs.sum(axis=0), 1)  # below 1 only where every part is empty
    values = np.where(logs[..., None] == -np.inf, 0, values)
    return ((probs / row_sum)[..., None] * values).sum(axis=0), row_max + np.log(row_sum)


def merge_state(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> State:
    """The state of the union of two key sets."""
    return merge_states([wide(out_a), wide(out_b)], [wide(lse_a), wide(lse_b)])
