"""Sorting and top-k in plain NumPy. Floats are compared as float64, integers as they are."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..plain import plain, wide

__all__ = ["argsort", "sort", "topk", "topk_sigmoid", "topk_softmax"]


def _exact(x: ArrayLike) -> NDArray[Any]:
    values = plain(x)
    return values if values.dtype.kind in "iu" else values.astype(np.float64)


def argsort(x: ArrayLike, descending: bool = False) -> NDArray[np.int32]:
    """The stable order of each row; NaN is largest."""
    values = _exact(x)
    if not descending:
        return np.argsort(values, axis=-1, kind="stable").astype(np.int32)
    # Reversing before and after keeps equal values in their first order.
    backwards = np.argsort(values[..., ::-1], axis=-1, kind="stable")[..., ::-1]
    return np.asarray(values.shape[-1] - 1 - backwards, np.int32)


def sort(x: ArrayLike, descending: bool = False) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Each row's values in order, and where they came from."""
    indices = argsort(x, descending)
    return np.take_along_axis(_exact(x), indices, axis=-1), indices


def topk(x: ArrayLike, k: int) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The k largest values of each row and their indices, lowest index first on ties."""
    values, indices = sort(x, descending=True)
    return values[..., :k], indices[..., :k]


def topk_softmax(x: ArrayLike, k: int, renormalize: bool = True) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """Softmax weights of the k largest logits. +inf logits share the mass; a row of -inf gives zeros."""
    logits, indices = sort(wide(x), descending=True)
    if renormalize:
        logits = logits[..., :k]
    largest = logits[..., :1]
    with np.errstate(invalid="ignore"):
        terms = np.exp(np.where(logits == largest, 0.0, logits - largest))
    weights = np.where(largest == -np.inf, 0.0, terms / terms.sum(axis=-1, keepdims=True))
    return weights[..., :k], indices[..., :k]


@np.errstate(invalid="ignore")
def topk_sigmoid(
    x: ArrayLike,
    k: int,
    renormalize: bool = True,
    *,
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """Sigmoid weights of the k best experts by sigmoid(x) + bias, among the groups whose two best sum highest."""
    scores = np.exp(-np.logaddexp(0.0, -wide(x)))
    merits = scores + (0.0 if bias is None else wide(bias))
    indices = np.zeros((*scores.shape[:-1], k), np.int32)
    for row in np.ndindex(scores.shape[:-1]):
        members = np.arange(scores.shape[-1]).reshape(groups, -1)
        best_groups = argsort(topk(merits[row][members], 2)[0].sum(axis=1), descending=True)[:top_groups]
        candidates = np.sort(members[best_groups], axis=None)
        indices[row] = candidates[topk(merits[row][candidates], k)[1]]
    weights = np.take_along_axis(scores, indices, axis=-1)
    return scale * weights / (weights.sum(axis=-1, keepdims=True) + 1e-20 if renormalize else 1.0), indices
