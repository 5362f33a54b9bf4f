"""The ways to solve an attention problem through the public API, with poisoned outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..backends import Device
from ..dtypes import F32
from ..errors import Unsupported
from ..layouts import PageTable
from ..ops import attention as ops
from ..ops.attention import kernels
from .attention_problem import Data, Problem
from .checker import Case, Comparison, poisoned

# (device, data, extra options) -> (out, lse)
Path = Callable[..., Any]


def _arguments(device: Device, data: Data, form: Any) -> tuple[list[Any], dict[str, Any]]:
    """q, k and v on the device, and the options."""
    arrays = {name: device.array(x) if np.ndim(x) else x for name, x in data.arranged(form).items()}
    if data.problem.latent:
        arrays["v"] = arrays["k"][..., : data.problem.v_dim]
    if data.problem.out_dtype:
        arrays["out_dtype"] = data.problem.out_dtype
    rows = (len(data.problem.lens), data.problem.q_lens[0]) if form == "dense" else data.q.shape[:1]
    shape = (*rows, *data.out_shape[1:])
    out = poisoned(device, shape, data.out_dtype), poisoned(device, shape[:-1], F32)
    qkv = [device.array(data.q.reshape(*rows, *data.q.shape[1:])), arrays.pop("k"), arrays.pop("v")]
    return qkv, {**data.options, **arrays, "layout": data.problem.layout, "return_lse": True, "out": out}


def dense(device: Device, data: Data, **extra: Any) -> Any:
    (q, k, v), options = _arguments(device, data, "dense")
    return ops.attention(q, k, v, **options, **extra)


def ragged(device: Device, data: Data, **extra: Any) -> Any:
    (q, k, v), options = _arguments(device, data, "ragged")
    return ops.ragged_attention(q, k, v, data.problem.q_lens, data.problem.kv_lens, **options, **extra)


def paged(device: Device, data: Data, **extra: Any) -> Any:
    (q, k, v), options = _arguments(device, data, "paged")
    return ops.paged_attention(q, k, v, data.table, data.problem.q_lens, **options, **extra)


def device_table(device: Device, data: Data, spare_columns: int = 0, **extra: Any) -> Any:
    """With `spare_columns`, the table is a slice of a wider one."""
    (q, k, v), options = _arguments(device, data, "paged")
    lengths = device.array(data.problem.kv_lens, "int32")
    ids = device.array(np.pad(data.block_table, ((0, 0), (0, spare_columns))))[:, : data.block_table.shape[1]]
    table = PageTable.from_block_table(ids, lengths, data.problem.page_size)
    return ops.paged_attention(q, k, v, table, data.problem.q_lens, **options, **extra)


def device_metadata(device: Device, data: Data, keys: str = "block_table", in_plan: bool = False, **extra: Any) -> Any:
    """With every length on the device. `keys` is "block_table", "csr" or "ragged"."""
    problem = data.problem
    (q, k, v), options = _arguments(device, data, "ragged" if keys == "ragged" else "paged")
    q_lens, kv_lens = (device.array(lengths, "int32") for lengths in (problem.q_lens, problem.kv_lens))
    described: Any = kv_lens
    if keys == "block_table":
        described = PageTable.from_block_table(device.array(data.block_table), kv_lens, problem.page_size)
    elif keys == "csr":
        csr = data.table.indptr, data.table.indices, (data.table.lengths - 1) % problem.page_size + 1
        indptr, indices, last_page_len = map(device.array, csr)
        described = PageTable.from_csr(indptr, indices, last_page_len, problem.page_size)
    if np.ndim(options.get("causal", False)):
        options["causal"] = device.array(options["causal"])
    if in_plan:
        return _through_a_plan(device, data, (q, k, v), options | extra, (described, q_lens), (described, q_lens))
    if keys == "ragged":
        return ops.ragged_attention(q, k, v, q_lens, described, **options, **extra)
    return ops.paged_attention(q, k, v, described, q_lens, **options, **extra)


def cascade(device: Device, data: Data, **extra: Any) -> Any:
    (q, k, v), options = _arguments(device, data, "paged")
    return ops.cascade_attention(q, k, v, data.table, data.problem.q_lens, **options, **extra)


def chunked(device: Device, data: Data, **extra: Any) -> Any:
    """With a budget so small that any device must split the problem."""
    (q, k, v), options = _arguments(device, data, "dense")
    return ops.chunked_attention(q, k, v, max_ms=0.02, **options, **extra)


def planned(device: Device, data: Data, rerun: bool = False, **extra: Any) -> Any:
    """Through a plan with spare capacity, built for another batch and then updated.

    With `rerun` the second run is judged, which finds the counters and scratch as the first left them.
    """
    qkv, options = _arguments(device, data, "paged")
    first = Data(replace(data.problem, lens=[(1, 3)], shared=())).table, None
    return _through_a_plan(device, data, qkv, options | extra, first, (data.table, data.problem.q_lens), rerun)


def _through_a_plan(
    device: Device, data: Data, qkv: Any, options: dict[str, Any], first: Any, batch: Any, rerun: bool = False
) -> Any:
    problem, (out, lse) = data.problem, options.pop("out")
    by_layer = {name: options.pop(name) for name in ("q_scale", "k_scale", "v_scale", "sinks") if name in options}
    with ops.AttentionPlan(
        *first,
        num_heads=problem.heads,
        num_kv_heads=problem.kv_heads,
        head_dim=problem.dim,
        v_head_dim=problem.v_dim,
        dtype=problem.dtype,
        kv_dtype=problem.kv_dtype,
        max_seqs=len(problem.lens) + 3,
        max_q_tokens=len(data.q) + 5,
        max_pages=len(data.table.indices) + 7 if isinstance(first[0], PageTable) else None,
        device=device,
        **options,
    ) as plan:
        table, q_lens = batch
        plan.update(table, q_lens, options.get("mask"))
        if rerun:
            plan.run(*qkv, **by_layer)
        return plan.run(*qkv, out=out, lse_out=lse, **by_layer)


def solve(problem: Problem, path: Path, every_family: bool, device: Device) -> Iterator[Comparison]:
    data = Data(problem, fp8_products=device.limits.arch == 90)
    yield from data.judge("default", *path(device, data))
    for family in kernels.names(device.backend) if every_family else ():
        with contextlib.suppress(Unsupported):  # not every family serves every card and problem
            yield from data.judge(family, *path(device, data, kernel=family))


def case(name: str, problem: Problem, path: Path = paged, *, every_family: bool = False) -> Case:
    return Case(f"attention/{name}", partial(solve, problem, path, every_family))
