"""The router of DeepSeek-V3: sigmoid scores, a bias that only steers the choice, and groups of experts."""

import functools
from dataclasses import dataclass

import numpy as np

from ...arithmetic import round_up
from ...backends import Array
from ...dtypes import F32, I32, DType, HostArray
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from .host import order_codes

# A row lies in shared memory, and each expert is compared with every other.
MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Router:
    groups: int
    top_groups: int
    renormalize: bool
    scale: float


def record(call: Call, router: Router, x: Array, bias: Array | None, weights: Array, indices: Array) -> None:
    """x is [rows, experts] with contiguous rows; the results are [rows, k] and packed."""
    if not indices.size:
        return
    if call.on_cpu:
        call.compute(_on_host, router, x, bias, weights, indices)
        return
    rows, experts = x.shape
    threads = min(round_up(experts, 32), 1024 if call.limits.backend == "cuda" else 256)
    groups = router.groups if router.top_groups < router.groups else 1
    call.launch(
        _kernel(x.dtype, None if bias is None else bias.dtype, experts, groups, threads),
        rows,
        x=x,
        bias=bias,
        weights=weights,
        indices=indices,
        x_stride=x.strides[0],
        rows=rows,
        keep=indices.shape[1],
        top_groups=router.top_groups,
        renormalize=router.renormalize,
        scale=router.scale,
    )


@functools.cache
def _kernel(dtype: DType, bias: DType | None, experts: int, groups: int, threads: int) -> Kernel:
    arrays = [Buffer("x", dtype), Buffer("weights", F32, write=True), Buffer("indices", I32, write=True)]
    arrays += [] if bias is None else [Buffer("bias", bias)]
    counts = [Scalar(name, "u32") for name in ("rows", "keep", "top_groups")]
    return Kernel(
        "sort/sigmoid",
        [*arrays, Scalar("x_stride", "index"), *counts, Scalar("renormalize"), Scalar("scale", "f32")],
        threads=threads,
        overlaps_previous=True,
        experts=experts,
        groups=groups,
        biased=bias is not None,
    )


def _descending(x: HostArray) -> HostArray:
    return np.argsort(~order_codes(x), kind="stable")


@np.errstate(over="ignore", invalid="ignore")
def _on_host(router: Router, x: HostArray, bias: HostArray | None, weights: HostArray, indices: HostArray) -> None:
    scores = 1 / (1 + np.exp(-x.astype(F32)))
    merits = scores if bias is None else scores + bias.astype(F32)
    order = _descending(merits)
    if router.top_groups < router.groups:
        members = merits.reshape(len(x), router.groups, -1)
        group_ranks = np.argsort(_descending(np.sort(members)[..., -2:].sum(axis=-1)))
        is_open = np.take_along_axis(group_ranks, order // members.shape[2], axis=1) < router.top_groups
        order = order[is_open].reshape(len(x), -1)
    indices[...] = order[:, : indices.shape[1]]
    kept = np.take_along_axis(scores, indices, axis=1)
    weights[...] = router.scale * (kept / (kept.sum(axis=1, keepdims=True) + 1e-20) if router.renormalize else kept)
