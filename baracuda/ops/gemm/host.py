"""GEMMs on the cpu backend, in f32."""

import numpy as np

from ...dtypes import F32, HostArray
from .spec import Gemm, Grouping
from .weights import Weights

# Narrow weights are decoded this many at a time, so that they stay in the cache.
_TILE_ELEMENTS = 1 << 18


def sort_pairs(ids: HostArray, pairs: HostArray, sorted_ids: HostArray, offsets: HostArray) -> None:
    experts = offsets.size - 1
    groups = np.minimum(ids.view(np.uint32), experts)
    pairs[:] = np.argsort(groups, kind="stable")
    sorted_ids[:] = np.where(groups[pairs] < experts, ids[pairs], -1)
    offsets[:] = np.searchsorted(groups[pairs], np.arange(experts + 1))


@np.errstate(over="ignore", invalid="ignore")
def multiply(gemm: Gemm) -> None:
    x = gemm.x.host.astype(F32, copy=False)
    sums = _times(x, gemm.weights, 0) if gemm.grouping is None else _grouped(x, gemm, gemm.grouping)
    if gemm.grouping is None and gemm.row_scales is not None:
        sums *= gemm.row_scales.host[:, None]
    for added in (gemm.bias, gemm.residual):
        if added is not None:
            sums += added.host.astype(F32, copy=False)
    if gemm.gated:
        gate, up = sums[:, : gemm.out.shape[1]], sums[:, gemm.out.shape[1] :]
        sums = gate / (1 + np.exp(-gate)) * up
    gemm.out.host[...] = sums


def _grouped(x: HostArray, gemm: Gemm, grouping: Grouping) -> HostArray:
    sums, ids = np.zeros(gemm.out.shape, F32), grouping.expert_ids.host
    pairs = np.arange(ids.size) if grouping.pairs is None else grouping.pairs.host
    valid = (ids >= 0) & (ids < gemm.weights.shape[0]) & (pairs >= 0) & (pairs < ids.size)
    for expert in np.unique(ids[valid]):
        rows = pairs[valid & (ids == expert)]
        scales = 1 if gemm.row_scales is None else gemm.row_scales.host[rows, None].astype(F32)
        sums[rows] = _times(x[rows // gemm.rows_per_x], gemm.weights, expert) * scales
    return sums


def _times(x: HostArray, weights: Weights, expert: int) -> HostArray:
    if weights.data.dtype == F32:
        whole: HostArray = x @ weights.data.host[expert].T
        return whole
    _, n, k = weights.shape
    sums, step = np.empty((len(x), n), F32), max(64, _TILE_ELEMENTS // max(k, 1))
    for start in range(0, n, step):
        columns = slice(start, start + step)
        sums[:, columns] = x @ weights.decode(expert, columns).T
    return sums
