"""The cpu backend's merge: a running state in f32, to which one part is added at a time."""

from collections.abc import Iterable

import numpy as np

from ...dtypes import HostArray


def merge(states: Iterable[tuple[HostArray, HostArray]], out: HostArray, lse: HostArray) -> None:
    row_max = np.full(lse.shape, np.finfo(np.float32).min)
    row_sum, acc = np.zeros(lse.shape, np.float32), np.zeros(out.shape, np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        for part, part_lse in states:
            new_max = np.maximum(row_max, part_lse)
            rescale, prob = np.exp(row_max - new_max), np.exp(part_lse - new_max)
            values = np.where(np.isneginf(part_lse)[..., None], 0, part.astype(np.float32))
            acc = acc * rescale[..., None] + values * prob[..., None]
            row_max, row_sum = new_max, row_sum * rescale + prob
        out[...] = acc / np.maximum(row_sum, 1)[..., None]
        lse[...] = row_max + np.log(row_sum)
