"""Routing, expert products and the linear layer, through every GEMM kernel that a device has."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ... import dtypes
from ...backends import Device
from ...dtypes import BF16, F16, F32, DType, HostArray
from ...ops.dense import linear
from ...ops.dense import reference as dense_reference
from ...ops.gemm import kernels
from ...ops.gemm.spec import GemmDesc, GemmShape
from ...ops.moe import moe_gemm, moe_route, moe_sum, reference
from ..checker import Case, Comparison, poisoned


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> HostArray:
    return rng.standard_normal(shape, np.float32).astype(dtype)


def _kernels(device: Device, x_type: DType, rows: int, n: int, k: int) -> list[str | None]:
    """The op's own choice, then each kernel. Many rows would take a GEMV long."""
    desc = GemmDesc(x_type, x_type, x_type, aligned=n % 8 == 0 and k % 8 == 0)
    able = kernels.able(desc, GemmShape(rows, n, k), device.limits)
    return [None, *(kernel.name for kernel in able if kernel.name != "gemv" or rows <= 200)]


def linear_products(
    device: Device, *, types: tuple[DType, ...], size: tuple[int, ...], extras: str, every_family: bool = True
) -> Iterator[Comparison]:
    (x_type, weight_type, out_type), (rows, n, k), rng = types, size, np.random.default_rng(size)
    x, weight = _normal(rng, (rows, k), x_type), _normal(rng, (n, k), weight_type)
    bias = _normal(rng, (n,), weight_type) if "bias" in extras else None
    residual = _normal(rng, (rows, n), out_type) if "residual" in extras else None
    exact = dense_reference.linear(x, weight, bias=bias, residual=residual)
    plain = x.astype(F32) @ weight.astype(F32).T + sum(a.astype(F32) for a in (bias, residual) if a is not None)
    stored = device.array(weight.T.copy()).transpose() if "transposed" in extras else device.array(weight)
    for kernel in _kernels(device, x_type, rows, n, k) if every_family else [None]:
        out = poisoned(device, (rows, n), out_type) if residual is None else device.array(residual)
        linear(device.array(x), stored, bias=bias, residual=None if residual is None else out, out=out, kernel=kernel)
        yield Comparison(f"kernel={kernel}", out.numpy(), exact, plain.astype(out_type))


def _expert_ids(rng: np.random.Generator, tokens: int, topk: int, experts: int, extras: str) -> HostArray:
    """Expert 1 is left empty, and expert 0 gets more than its share."""
    ids = rng.integers(0, experts, (tokens, topk), dtype=np.int32)
    ids[ids == 1] = 0
    if "one-expert" in extras:
        ids[:] = experts - 1
    if "strays" in extras:
        ids.flat[::5] = np.resize([-1, experts, 2**31 - 1, -(2**31)], ids.flat[::5].shape)
    return ids


def expert_products(
    device: Device, *, dtype: DType, size: tuple[int, ...], extras: str, every_family: bool = True
) -> Iterator[Comparison]:
    (tokens, topk, experts, n, k), rng, transposed = size, np.random.default_rng(size), "transposed" in extras
    ids = _expert_ids(rng, tokens, topk, experts, extras)
    x = _normal(rng, (tokens, topk, k) if "per-pair" in extras else (tokens, k), dtype)
    weights = _normal(rng, (experts, k, n) if transposed else (experts, n, k), dtype)
    weights[1] = np.nan
    has_expert = (ids >= 0) & (ids < experts)
    scales = np.where(has_expert, rng.random(ids.shape, np.float32), np.nan) if "weighted" in extras else None
    bias = 4 * _normal(rng, (experts, n), dtype) if "bias" in extras else None
    exact = reference.moe_gemm(x, weights, ids, scales, transposed, bias=bias)
    plain = np.zeros(exact.shape, F32)
    for expert in np.unique(ids[has_expert]):
        (t, s), matrix = np.nonzero(ids == expert), weights[expert].astype(F32)
        sums = (x[t] if x.ndim == 2 else x[t, s]).astype(F32) @ (matrix if transposed else matrix.T)
        plain[t, s] = sums if scales is None else sums * scales[t, s, None]
        if bias is not None:
            added = bias[expert].astype(F32) * (1 if scales is None else scales[t, s, None])
            plain[t, s] = plain[t, s].astype(dtype).astype(F32) + added
    on_device = [device.array(array) for array in (x, weights, ids)]
    for kernel in _kernels(device, dtype, ids.size, n, k) if every_family and bias is None else [None]:
        for routing in (on_device[2], moe_route(on_device[2], experts)) if every_family else [on_device[2]]:
            out = poisoned(device, exact.shape, dtype)
            moe_gemm(on_device[0], on_device[1], routing, scales, transposed, bias=bias, out=out, kernel=kernel)
            yield Comparison(f"kernel={kernel}, {type(routing).__name__}", out.numpy(), exact, plain.astype(dtype))


def _route(device: Device, *, size: tuple[int, int, int], extras: str) -> Iterator[Comparison]:
    ids = _expert_ids(np.random.default_rng(size), *size, extras)
    out = tuple(poisoned(device, (count,), dtypes.I32) for count in (ids.size, ids.size, size[2] + 1))
    got, exact = moe_route(device.array(ids), size[2], out=out), reference.moe_route(ids, size[2])
    for name in ("sorted_token_ids", "expert_ids", "offsets"):
        yield Comparison(name, getattr(got, name).numpy(), getattr(exact, name))


def _sum(device: Device, *, dtype: DType, size: tuple[int, int, int]) -> Iterator[Comparison]:
    parts = _normal(np.random.default_rng(size), size, dtype)
    out = moe_sum(device.array(parts), out=poisoned(device, size[::2], dtype))
    yield Comparison("out", out.numpy(), reference.moe_sum(parts), parts.astype(F32).sum(axis=1).astype(dtype))


def _sum_with_shared(device: Device, *, dtype: DType, size: tuple[int, int, int]) -> Iterator[Comparison]:
    rng = np.random.default_rng(size)
    parts, shared, logits = _normal(rng, size, dtype), _normal(rng, size[::2], dtype), _normal(rng, (size[0], 5), F32)
    logits[:2, 4] = 1000, -1000
    for label, gate, placed in [("ungated", None, None), ("gated", logits[:, 4:], device.array(logits)[:, 4:])]:
        out, exact = device.array(shared), reference.moe_sum(parts, shared=shared, shared_gate=gate)
        moe_sum(device.array(parts), shared=out, shared_gate=placed, out=out)
        yield Comparison(label, out.numpy(), exact, exact.astype(dtype))


def _name(op: str, types: tuple[DType, ...], size: tuple[int, ...], extras: str) -> str:
    type_names = dict.fromkeys(dtypes.SHORT_NAMES[dtype] for dtype in types)
    return "-".join([f"moe/{op}", *type_names, "x".join(map(str, size)), *extras.split()])


# (x, weight, out), (T, N, K)
_LINEAR = [
    ((BF16, BF16, BF16), (1, 264, 2120), "residual"),
    ((F16, F16, F32), (3, 77, 131), "bias"),
    ((F32, F32, F32), (21, 200, 136), "bias residual"),
    ((F32, BF16, F32), (2, 72, 264), "transposed"),
    ((BF16, BF16, BF16), (50, 136, 2120), "bias residual"),
    # K so long that the ring of stages wraps in each block of a cluster.
    ((BF16, BF16, BF16), (50, 72, 9224), "bias residual"),
    ((F16, F16, F16), (70, 67, 45), "residual transposed"),
    ((F16, F16, F32), (150, 328, 200), "transposed"),
]
# dtype, (T, topk, E, N, K)
_GEMM = [
    (BF16, (1, 8, 40, 72, 264), "weighted"),
    (F16, (13, 3, 7, 136, 72), "strays weighted transposed"),
    (BF16, (200, 2, 4, 264, 200), "strays weighted"),
    (BF16, (200, 2, 4, 72, 904), "strays weighted"),
    (BF16, (170, 2, 3, 72, 136), "one-expert per-pair transposed"),
    (F16, (33, 2, 70, 35, 77), "strays per-pair"),
    (BF16, (20, 2, 3, 33, 19), "transposed weighted"),
    (F32, (45, 2, 5, 68, 52), "weighted per-pair"),
]
# The bias is added after the product, so these force no kernel.
_BIASED = [
    (BF16, (1, 8, 40, 72, 264), "bias weighted"),
    (F16, (33, 2, 70, 35, 77), "bias strays per-pair"),
    (F32, (45, 2, 5, 68, 52), "bias strays weighted per-pair"),
]
# (T, topk, E)
_ROUTE = [((1, 8, 128), ""), ((701, 7, 33), "strays"), ((300, 1, 5), "one-expert")]
# dtype, (T, topk, N)
_SUM = [(BF16, (9, 8, 264)), (F16, (5, 3, 77)), (F32, (7, 2, 66))]

CASES = [
    *(Case(_name("linear", t, s, e), partial(linear_products, types=t, size=s, extras=e)) for t, s, e in _LINEAR),
    *(
        Case(_name("gemm", (t,), s, e), partial(expert_products, dtype=t, size=s, extras=e))
        for t, s, e in _GEMM + _BIASED
    ),
    *(Case(_name("route", (), s, e), partial(_route, size=s, extras=e)) for s, e in _ROUTE),
    *(Case(_name("sum", (t,), s, ""), partial(_sum, dtype=t, size=s)) for t, s in _SUM),
    *(Case(_name("sum", (t,), s, "shared"), partial(_sum_with_shared, dtype=t, size=s)) for t, s in _SUM[:2]),
]
