"""Sorting on the cpu backend: by the integer codes that the kernels use, with the softmax in f32."""

import numpy as np

from ... import dtypes
from ...dtypes import HostArray
from .spec import Ranking


def rank(ranking: Ranking) -> None:
    x = ranking.x.host
    codes = ~order_codes(x) if ranking.descending else order_codes(x)
    indices = np.argsort(codes, kind="stable")[:, : ranking.keep]
    ranking.indices.host[...] = indices
    if ranking.values is not None:
        ranking.values.host[...] = np.take_along_axis(x, indices, axis=1)
    if ranking.weights is not None:
        logits = x.astype(np.float32)
        kept = np.take_along_axis(logits, indices, axis=1)
        ranking.weights.host[...] = _softmax(kept, kept if ranking.renormalize else logits)


def order_codes(x: HostArray) -> HostArray:
    """Integers in the order of the values. The two zeros have one code, and every NaN has the largest."""
    if x.dtype in dtypes.INTEGERS:
        return x
    bits = x.view(f"i{x.itemsize}")
    largest = np.iinfo(bits.dtype).max
    magnitude = bits & largest
    is_nan = magnitude > np.array(np.inf, x.dtype).view(bits.dtype)
    return np.where(is_nan, largest, np.where(bits < 0, -magnitude, magnitude))


@np.errstate(invalid="ignore", over="ignore")
def _softmax(kept: HostArray, summed: HostArray) -> HostArray:
    row_max = kept[:, :1]
    numerators, summands = (np.where(a == row_max, 1, np.exp(a - row_max)) for a in (kept, summed))
    return np.where(row_max == -np.inf, 0, numerators / summands.sum(axis=1, keepdims=True))
