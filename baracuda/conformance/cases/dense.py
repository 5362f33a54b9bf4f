"""Embedding, RMSNorm, RoPE, gates, sums and casts, at widths that are and are not whole vectors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...backends import Device
from ...dtypes import BF16, F16, F32, SHORT_NAMES, DType, HostArray
from ...ops import dense
from ...ops.dense import reference
from ...quantized import Weight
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


def _scaled_embedding(device: Device) -> Iterator[Comparison]:
    table, ids = _normal(0, (50, 64), BF16), np.array([49, 0, -1, 20], np.int32)
    quantized = Weight.quantize(table, "int8", device=device)
    for label, given, values in [("floats", device.array(table), table), ("int8", quantized, quantized.numpy())]:
        got = dense.embedding(device.array(ids), given, scale=33.9, out=poisoned(device, (4, 64), BF16))
        yield _rounded_once(label, got, reference.embedding(ids, values, scale=33.9), BF16)


def _offset_norm(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    x, before, weight = _normal(0, (5, width), dtype, 3), _normal(1, (5, width), dtype), _normal(2, (width,), dtype)
    residual, out = device.array(before), poisoned(device, x.shape, dtype)
    dense.rms_norm(device.array(x), weight, residual=residual, x_scale=0.22, weight_offset=1, out=out)
    yield _rounded_once("the residual", residual, before.astype(np.float64) + 0.22 * x.astype(np.float64), dtype)
    yield _rounded_once("its norm", out, reference.rms_norm(residual.numpy(), weight, weight_offset=1), dtype)


def _gated_norm(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    host = _normal(0, (4, 6, width), dtype, 3)
    for gate_first, weight in [(False, _normal(1, (width,), dtype)), (True, _normal(2, (3, width), F32))]:
        fused = device.array(host)
        dense.rms_norm(fused[:, :3], weight, gate=fused[:, 3:], gate_first=gate_first, out=fused[:, :3])
        exact = reference.rms_norm(host[:, :3], weight, gate=host[:, 3:], gate_first=gate_first)
        yield _rounded_once(f"gate_first={gate_first}", fused[:, :3], exact, dtype)
        yield Comparison("the gate", fused[:, 3:], host[:, 3:])


def _partial_rope(dtype: DType, width: int, turning: int, interleaved: bool, device: Device) -> Iterator[Comparison]:
    host, positions = _normal(0, (6, 3, width), dtype), np.array([0, 1, 99, -1, 100, 77], np.int32)
    table = dense.rope_table(10000.0 ** (-np.arange(0, turning, 2) / turning), 100)
    exact, x = reference.rope(host, positions, table, rotary_dim=turning, interleaved=interleaved), device.array(host)
    for label, out in [("into another array", poisoned(device, host.shape, dtype)), ("in place", x)]:
        dense.rope(x, device.array(positions), table, rotary_dim=turning, interleaved=interleaved, out=out)
        yield _rounded_once(label, out, exact, dtype)


def _glu(dtype: DType, width: int, options: dict[str, Any], device: Device) -> Iterator[Comparison]:
    for label, spread in [("small values", 1), ("usual values", 5), ("beyond the range of exp", 50)]:
        host = _normal(0, (3, 2, 2 * width), dtype, spread)
        host[0, 0, 0] = host[1, 1, -1] = np.nan
        got = dense.glu(device.array(host), **options, out=poisoned(device, (3, 2, width), dtype))
        with np.errstate(invalid="ignore"):
            exact = reference.glu(host, **options)
        yield _rounded_once(label, got, exact, dtype)


def _output_gate(device: Device) -> Iterator[Comparison]:
    queries_and_gates, host = _normal(0, (5, 3, 128), BF16, 3), _normal(1, (5, 3, 64), BF16)
    attended = device.array(host)
    dense.glu(device.array(queries_and_gates)[..., 64:], attended, activation="sigmoid", out=attended)
    yield _rounded_once("out", attended, reference.glu(queries_and_gates[..., 64:], host, activation="sigmoid"), BF16)


def _soft_cap(dtype: DType, width: int, device: Device) -> Iterator[Comparison]:
    for cap, spread in [(30.0, 0.1), (30.0, 20), (0.5, 3000), (None, 20)]:
        x = _normal(0, (3, width), dtype, spread)
        x[0, 0] = np.nan
        got = dense.soft_cap(device.array(x), cap, scale=0.7, out=poisoned(device, x.shape, dtype))
        yield _rounded_once(f"cap={cap}, values near {spread}", got, reference.soft_cap(x, cap, scale=0.7), dtype)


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
]
_CLAMPED = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
CASES += [
    Case("dense/rms_norm-heads-in-place", _rms_norm_of_heads),
    Case("dense/embedding-scaled", _scaled_embedding),
    Case("dense/rms_norm-offset-bf16", partial(_offset_norm, BF16, 10240)),
    Case("dense/rms_norm-offset-f32", partial(_offset_norm, F32, 33)),
    Case("dense/rms_norm-gated-bf16", partial(_gated_norm, BF16, 128)),
    Case("dense/rms_norm-gated-f16", partial(_gated_norm, F16, 33)),
    Case("dense/rope-partial-bf16", partial(_partial_rope, BF16, 256, 64, False)),
    Case("dense/rope-partial-unaligned-f16", partial(_partial_rope, F16, 18, 16, False)),
    Case("dense/rope-interleaved-bf16", partial(_partial_rope, BF16, 64, 64, True)),
    Case("dense/rope-interleaved-partial-f16", partial(_partial_rope, F16, 16, 6, True)),
    Case("dense/glu-gelu-f32", partial(_glu, F32, 200, {"activation": "gelu"})),
    Case("dense/glu-gelu_tanh-f32", partial(_glu, F32, 200, {"activation": "gelu_tanh"})),
    Case("dense/glu-clamped-f16", partial(_glu, F16, 13, _CLAMPED)),
    Case("dense/glu-clamped-interleaved-bf16", partial(_glu, BF16, 360, {**_CLAMPED, "interleaved": True})),
    Case("dense/glu-interleaved-f16", partial(_glu, F16, 13, {"interleaved": True})),
    Case("dense/glu-sigmoid-in-place", _output_gate),
    Case("dense/soft_cap-f32", partial(_soft_cap, F32, 1001)),
    Case("dense/soft_cap-bf16", partial(_soft_cap, BF16, 1000)),
]
