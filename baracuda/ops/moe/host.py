"""Routing and products on the cpu backend, in f32."""

import numpy as np

from ...dtypes import HostArray
from .spec import Product

# Narrow weights are widened this many at a time, which stays in the cache.
_TILE_ELEMENTS = 1 << 18


def route(ids: HostArray, pairs: HostArray, sorted_ids: HostArray, offsets: HostArray) -> None:
    experts = offsets.size - 1
    groups = np.minimum(ids.view(np.uint32), experts)
    pairs[:] = np.argsort(groups, kind="stable")
    sorted_ids[:] = np.where(groups[pairs] < experts, ids[pairs], -1)
    offsets[:] = np.searchsorted(groups[pairs], np.arange(experts + 1))


@np.errstate(over="ignore", invalid="ignore")
def multiply(product: Product) -> None:
    x, weights, assignment = product.x.host.astype(np.float32, copy=False), product.weights.host, product.assignment
    if assignment is None:
        sums = _times(x, weights[0])
    else:
        sums, ids = np.zeros(product.out.shape, np.float32), assignment.expert_ids.host
        pairs = np.arange(ids.size) if assignment.pairs is None else assignment.pairs.host
        valid = (ids >= 0) & (ids < len(weights)) & (pairs >= 0) & (pairs < ids.size)
        for expert in np.unique(ids[valid]):
            rows = pairs[valid & (ids == expert)]
            scales = 1 if product.scales is None else product.scales.host[rows, None].astype(np.float32)
            sums[rows] = _times(x[rows // product.rows_per_x], weights[expert]) * scales
    for added in (product.bias, product.residual):
        if added is not None:
            sums += added.host.astype(np.float32, copy=False)
    product.out.host[...] = sums


@np.errstate(over="ignore", invalid="ignore")
def add_up(parts: HostArray, out: HostArray) -> None:
    out[...] = parts.astype(np.float32, copy=False).sum(axis=1)


def _times(x: HostArray, weight: HostArray) -> HostArray:
    n, k = weight.shape
    sums = np.empty((len(x), n), np.float32)
    step = n if weight.dtype == np.float32 else max(64, _TILE_ELEMENTS // max(k, 1))
    for start in range(0, n, step):
        sums[:, start : start + step] = x @ weight[start : start + step].astype(np.float32, copy=False).T
    return sums
