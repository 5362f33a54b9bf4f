"""Embedding, RMSNorm, RoPE, the SiLU gate and casts, at widths that are and are not whole vectors."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...backends import Device
from ...dtypes import BF16, F16, F32, SHORT_NAMES, DType, HostArray
from ...ops import dense
from ...ops.dense import reference
from ..checker import Case, Comparison, poisoned


def _normal(seed: int, shape: tuple[int, ...], dtype: DType, spread: float = 1.0) -> HostArray:
    return (spread * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def _rounded_once(label: str, got: object, exact: HostArray, dtype: DType) -> Comparison:
    """These ops sum too little to need more than the rounding of their result."""
    return Comparison(label, got, exact, exact.astype(dtype))


def _embedding(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    table, ids = _normal(0, (50, width), dtype), np.array([[49, 0, -1, 20], [19, 50, 7, 2**30]], np.int32)
    whole = device.array(table)
    for label, given in [("one table", whole), ("blocks", (device.array(table[:20]), device.array(table[20:])))]:
        got = dense.embedding(device.array(ids), given, out=poisoned(device, (2, 4, width), dtype))
        yield Comparison(label, got, reference.embedding(ids, table))


def _rms_norm(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    # Squares of these overflow f16.
    x, before, weight = _normal(0, (5, width), dtype, 300), _normal(1, (5, width), dtype), _normal(2, (width,), dtype)
    x[3] = 0
    got = dense.rms_norm(device.array(x), weight, eps=1e-5, out=poisoned(device, x.shape, dtype))
    yield _rounded_once("alone", got, reference.rms_norm(x, weight, eps=1e-5), dtype)
    residual, total = device.array(before), (before.astype(F32) + x.astype(F32)).astype(dtype)
    got = dense.rms_norm(device.array(x), weight, eps=0.5, residual=residual, out=poisoned(device, x.shape, dtype))
    yield Comparison("the residual", residual, total)
    yield _rounded_once("with a residual", got, reference.rms_norm(total, weight, eps=0.5), dtype)


def _rms_norm_of_heads(device: Device) -> Iterator[Comparison]:
    host, weight = _normal(0, (7, 6, 128), BF16), _normal(1, (128,), F32)
    fused = device.array(host)
    dense.rms_norm(fused[:, 1:4], weight, out=fused[:, 1:4])
    yield _rounded_once("the heads", fused[:, 1:4], reference.rms_norm(host[:, 1:4], weight), BF16)
    yield Comparison("their neighbours", fused.numpy()[:, [0, 4, 5]], host[:, [0, 4, 5]])


def _rope(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    host, positions = _normal(0, (6, 5, width), dtype), np.array([0, 1, 4095, -1, 4096, 77], np.int32)
    table = dense.rope_table(10000.0 ** (-np.arange(0, width, 2) / width), 4096)
    exact, fused = reference.rope(host[:, :4], positions, table), device.array(host)
    got = dense.rope(fused[:, :4], device.array(positions), table, out=poisoned(device, exact.shape, dtype))
    yield _rounded_once("into another array", got, exact, dtype)
    dense.rope(fused[:, :4], device.array(positions), table, out=fused[:, :4])
    yield _rounded_once("in place", fused[:, :4], exact, dtype)
    yield Comparison("the neighbouring head", fused[:, 4], host[:, 4])


def _silu_gate(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    for label, spread in [("usual values", 3), ("beyond the range of exp", 300)]:
        host = np.concatenate([_normal(0, (9, width), dtype, spread), _normal(1, (9, width), dtype)], axis=1)
        fused = device.array(host)
        got = dense.silu_gate(fused[:, :width], fused[:, width:], out=poisoned(device, (9, width), dtype))
        yield _rounded_once(label, got, reference.silu_gate(host[:, :width], host[:, width:]), dtype)


def _cast(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    host = _normal(0, (3, 2 * width), dtype, 30)
    for wanted in (F32, BF16, F16):
        got = dense.cast(device.array(host)[:, width:], wanted, out=poisoned(device, (3, width), wanted))
        yield _rounded_once(f"to {wanted.name}", got, reference.cast(host[:, width:], wanted), wanted)


CASES = [
    Case(f"dense/{run.__name__[1:]}-{SHORT_NAMES[dtype]}-{width}", partial(run, dtype, width))
    for run, widths in [
        (_embedding, (576, 72, 7)),
        (_rms_norm, (576, 10240, 33)),
        (_rope, (64, 128, 6)),
        (_silu_gate, (1536, 1000, 13)),
        (_cast, (576, 72, 7)),
    ]
    for dtype, width in zip((F32, BF16, F16), widths, strict=True)
] + [Case("dense/rms_norm-heads-in-place", _rms_norm_of_heads)]
