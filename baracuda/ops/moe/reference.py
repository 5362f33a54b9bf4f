"""Routing and expert products in plain float64 NumPy."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..plain import plain, wide
from .routing import Routing

__all__ = ["moe_gemm", "moe_route", "moe_sum"]


def moe_route(expert_ids: ArrayLike, num_experts: int) -> Routing:
    """Each expert's pairs in turn, then those with no expert."""
    ids = plain(expert_ids)
    flat = np.where((ids >= 0) & (ids < num_experts), ids.astype(np.int64), -1).ravel()
    groups = [np.flatnonzero(flat == expert) for expert in (*range(num_experts), -1)]
    pairs = np.concatenate(groups).astype(np.int32)
    offsets = np.cumsum([0, *map(len, groups[:-1])], dtype=np.int32)
    return Routing(pairs, flat[pairs].astype(np.int32), offsets, ids.shape, num_experts)


def moe_gemm(
    x: ArrayLike,
    weights: Any,
    expert_ids: Any,
    topk_weights: ArrayLike | None = None,
    transposed: bool = False,
    *,
    bias: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """out[t, s] = (weights[e] @ x[t(, s)] + bias[e]) * topk_weights[t, s] for e = expert_ids[t, s], or zeros."""
    if isinstance(expert_ids, Routing):
        unsorted = np.argsort(plain(expert_ids.sorted_token_ids))
        expert_ids = plain(expert_ids.expert_ids)[unsorted].reshape(expert_ids.shape)
    ids, inputs, matrices = plain(expert_ids), wide(x), plain(weights)
    matrices = matrices.swapaxes(1, 2) if transposed else matrices
    inputs = np.broadcast_to(inputs[:, None] if inputs.ndim == 2 else inputs, (*ids.shape, inputs.shape[-1]))
    scales = np.ones(ids.shape) if topk_weights is None else wide(topk_weights)
    biases = np.zeros(matrices.shape[:2]) if bias is None else wide(bias)
    out = np.zeros((*ids.shape, matrices.shape[1]))
    for expert, matrix in enumerate(matrices):
        chosen = ids == expert
        if chosen.any():
            out[chosen] = (inputs[chosen] @ wide(matrix).T + biases[expert]) * scales[chosen, None]
    return out


def moe_sum(
    parts: ArrayLike, *, shared: ArrayLike | None = None, shared_gate: ArrayLike | None = None
) -> NDArray[np.float64]:
    """[T, topk, N] summed over topk, plus sigmoid(shared_gate) * shared."""
    share = 1.0 if shared_gate is None else np.exp(-np.logaddexp(0.0, -wide(shared_gate))).reshape(-1, 1)
    return np.asarray(wide(parts).sum(axis=1) + (0.0 if shared is None else share * wide(shared)))
