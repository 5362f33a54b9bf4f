"""Sorting and top-k: every key type, at widths on each side of a tile and of a merge pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ... import dtypes
from ...backends import Device
from ...dtypes import BF16, F16, F32, F64, I32, I64, U8, U32, DType, HostArray
from ...ops.sort import argsort, reference, sort, topk, topk_sigmoid, topk_softmax
from ..checker import Case, Comparison, poisoned


def _keys(shape: tuple[int, int], dtype: DType) -> HostArray:
    """Random bit patterns, a third of them replaced by the type's extremes, so that ties are many."""
    rng = np.random.default_rng(shape)
    keys = rng.integers(0, 256, (shape[0], shape[1] * dtype.itemsize), np.uint8).view(dtype)
    if dtype in dtypes.INTEGERS:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        extremes = np.array([least, least + 1, 0, 1, most - 1, most], dtype)
    else:
        info = ml_dtypes.finfo(dtype)
        sizes = np.array([0, info.smallest_subnormal, 1, 1 + info.eps, info.max, np.inf, np.nan], dtype)
        extremes = np.concatenate([sizes, -sizes])
    np.copyto(keys, extremes[rng.integers(0, extremes.size, shape)], where=rng.random(shape) < 1 / 3)
    return keys


def _same_bits(label: str, got: HostArray, x: HostArray, indices: HostArray) -> Comparison:
    raw = dtypes.bits(x.dtype)
    return Comparison(label, got.view(raw), np.take_along_axis(x.view(raw), indices, axis=1))


@np.errstate(invalid="ignore")
def _order(x: HostArray, descending: bool) -> HostArray:
    return reference.argsort(x, descending)


def sorts(device: Device, *, dtype: DType, shapes: list[tuple[int, int]]) -> Iterator[Comparison]:
    for shape in shapes:
        x = _keys(shape, dtype)
        keys, indices = device.array(x), poisoned(device, shape, I32)
        yield Comparison(f"argsort of {shape}", argsort(keys, out=indices).numpy(), _order(x, False))
        sort(keys, descending=True, in_place=True, out=(None, indices))
        yield Comparison(f"indices of {shape}", indices.numpy(), _order(x, True))
        yield _same_bits(f"values of {shape}", keys.numpy(), x, _order(x, True))


def topks(device: Device, *, dtype: DType, sizes: list[tuple[int, int, int]]) -> Iterator[Comparison]:
    for rows, width, k in sizes:
        x = _keys((rows, width), dtype)
        # Else the top of every wide row would be nothing but ties.
        x[::2] = np.random.default_rng(k).uniform(-100, -1, x[::2].shape).astype(np.float32)
        out = poisoned(device, (rows, k), dtype), poisoned(device, (rows, k), I32)
        values, indices = topk(device.array(x), k, out=out)
        exact = _order(x, True)[:, :k]
        yield Comparison(f"indices of {k} in {width}", indices.numpy(), exact)
        yield _same_bits(f"values of {k} in {width}", values.numpy(), x, exact)


def _logits(rows: int, width: int, dtype: DType) -> HostArray:
    x = 3 * np.random.default_rng(width).standard_normal((rows, width), np.float32)
    x[0], x[1], x[2, 1:], x[3, ::3], x[4, -1] = np.nan, -np.inf, -np.inf, np.inf, np.nan
    x[5] = np.sign(x[5]) * float(ml_dtypes.finfo(dtype).max)
    x[6] -= 1000
    return x.astype(dtype)


@np.errstate(invalid="ignore", over="ignore")
def _plain_weights(x: HostArray, indices: HostArray, renormalize: bool) -> HostArray:
    largest = x.max(axis=1, keepdims=True)
    terms = np.where(x == largest, largest > -np.inf, np.exp(x - largest))
    kept = np.take_along_axis(terms, indices, axis=1)
    return np.asarray(kept / np.maximum((kept if renormalize else terms).sum(axis=1, keepdims=True), 1))


def topk_softmaxes(device: Device, *, dtype: DType, sizes: list[tuple[int, int, int]]) -> Iterator[Comparison]:
    for rows, width, k in sizes:
        x = _logits(rows, width, dtype)
        for renormalize in (True, False):
            out = poisoned(device, (rows, k), F32), poisoned(device, (rows, k), I32)
            weights, indices = topk_softmax(device.array(x), k, renormalize, out=out)
            exact, order = reference.topk_softmax(x, k, renormalize)
            label = f"{k} in {width}, renormalize={renormalize}"
            yield Comparison(f"indices of {label}", indices.numpy(), order)
            plain = _plain_weights(x.astype(F32), order, renormalize)
            yield Comparison(f"weights of {label}", weights.numpy(), exact, plain)


def _topk_sigmoid(dtype: DType, experts: int, k: int, options: dict[str, Any], device: Device) -> Iterator[Comparison]:
    rng = np.random.default_rng(experts)
    fused = (2 * rng.standard_normal((12, experts + 3))).astype(dtype)
    x = fused[:, 3:]
    x[0], x[1], x[2, ::3], x[3, -1], x[4, 1:] = 0, -np.inf, np.inf, np.nan, -np.inf
    # Biases far below zero tell a closed group from one whose scores are set to zero.
    bias = (0.2 * rng.standard_normal(experts) - 2).astype(F32) if "groups" in options else None
    for renormalize in (True, False):
        out = poisoned(device, (12, k), F32), poisoned(device, (12, k), I32)
        weights, indices = topk_sigmoid(device.array(fused)[:, 3:], k, renormalize, bias=bias, **options, out=out)
        exact, order = reference.topk_sigmoid(x, k, renormalize, bias=bias, **options)
        yield Comparison(f"indices, renormalize={renormalize}", indices.numpy(), order)
        yield Comparison(f"weights, renormalize={renormalize}", weights.numpy(), exact, exact.astype(F32))


# (rows, width)
_SORT = {
    F32: [(3, 1), (300, 7), (37, 129), (3, 1500), (2, 4353)],
    F16: [(2, 9001)],
    BF16: [(5, 333)],
    F64: [(9, 77), (2, 10001)],
    U8: [(3, 9003)],
    U32: [(5, 333)],
    I32: [(5, 333)],
    I64: [(2, 5003)],
}
# (rows, width, k)
_TOPK = {
    F32: [
        (21, 60, 4),
        (5, 300, 40),
    ],
    F16: [(9, 257, 3)],
    BF16: [(9, 128, 16)],
    I64: [(3, 5003, 5)],
}
_TOPK_SOFTMAX = {
    F32: [(21, 128, 8), (8, 5, 5)],
    F16: [(9, 33, 2)],
    BF16: [(9, 384, 8), (8, 200, 33)],
}
# dtype, experts, k, options
_TOPK_SIGMOID: list[tuple[DType, int, int, dict[str, Any]]] = [
    (F32, 256, 8, {"groups": 8, "top_groups": 4, "scale": 2.5}),
    (BF16, 1024, 5, {"groups": 512, "top_groups": 3}),
    (F16, 37, 6, {}),
]

CASES = [
    *(Case(f"sort/topk-sigmoid-{row[1]}", partial(_topk_sigmoid, *row)) for row in _TOPK_SIGMOID),
    *(Case(f"sort/sort-{dtypes.SHORT_NAMES[t]}", partial(sorts, dtype=t, shapes=s)) for t, s in _SORT.items()),
    *(Case(f"sort/topk-{dtypes.SHORT_NAMES[t]}", partial(topks, dtype=t, sizes=s)) for t, s in _TOPK.items()),
    *(
        Case(f"sort/topk-softmax-{dtypes.SHORT_NAMES[t]}", partial(topk_softmaxes, dtype=t, sizes=s))
        for t, s in _TOPK_SOFTMAX.items()
    ),
    # Rows of several tiles have a case each, since together they take racecheck too long.
    Case("sort/sort-f32-whole-tiles", partial(sorts, dtype=F32, shapes=[(2, 17408)])),
    Case("sort/sort-f32-three-passes", partial(sorts, dtype=F32, shapes=[(1, 35001)])),
    Case("sort/topk-f32-few-of-many", partial(topks, dtype=F32, sizes=[(2, 17501, 50)])),
    Case("sort/topk-f32-more-than-a-tile", partial(topks, dtype=F32, sizes=[(2, 17501, 9000)])),
    Case("sort/topk-softmax-f32-wide", partial(topk_softmaxes, dtype=F32, sizes=[(8, 5001, 300)])),
    Case("sort/topk-softmax-f16-wide", partial(topk_softmaxes, dtype=F16, sizes=[(8, 9001, 1)])),
]
