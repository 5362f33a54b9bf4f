"""The cpu backend's merge: a running state in f32, to which one part is added at a time."""

from collections.abc import Iterable

import numpy as np

from ...dtypes import HostArray


def merge(states: Iterable[tuple[HostArray, HostArray]], out: HostArray, lse: HostArray) -> None:
    top = np.full(lse.shape, np.finfo(np.float32).min)
    total, weighted = np.zeros(lse.shape, np.float32), np.zeros(out.shape, np.float32)
    with np.errstate(divide="ignore", over="ignore"):
        for part, part_lse in states:
            new_top = np.maximum(top, part_lse)
            kept, weight = np.exp(top - new_top), np.exp(part_lse - new_top)
            values = np.where(np.isneginf(part_lse)[..., None], 0, part.astype(np.float32))
            weighted = weighted * kept[..., None] + values * weight[..., None]
            top, total = new_top, total * kept + weight
        out[...] = weighted / np.maximum(total, 1)[..., None]
        lse[...] = top + np.log(total)
