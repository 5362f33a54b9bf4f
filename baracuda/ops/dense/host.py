"""The dense ops for the cpu device, in f32 NumPy. For one token their cost is the number of NumPy calls."""

import numpy as np

from ...dtypes import F32, HostArray

# Abramowitz and Stegun's formula 7.1.26, highest power first: erfc to within 1.5e-7. NumPy has no erf.
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _wide(x: HostArray) -> HostArray:
    return x.astype(F32, copy=False)


def embedding(ids: HostArray, scale: float, out: HostArray, *blocks: HostArray) -> None:
    out[...] = 0
    first = 0
    for block in blocks:
        inside = (ids >= first) & (ids < first + len(block))
        rows = block[ids[inside] - first]
        out[inside] = rows if scale == 1 else scale * _wide(rows)
        first += len(block)


def rms_norm(
    x: HostArray,
    weight: HostArray,
    eps: float,
    residual: HostArray | None,
    x_scale: float,
    weight_offset: float,
    gate: HostArray | None,
    gate_first: bool,
    out: HostArray,
) -> None:
    if residual is not None:
        x = np.add(residual, x if x_scale == 1 else x_scale * _wide(x), out=residual, casting="unsafe")
    wide, factors = _wide(x), _wide(weight) + weight_offset if weight_offset else _wide(weight)
    if gate is not None and gate_first:
        wide = wide * _silu(_wide(gate))
    elif gate is not None:
        factors = factors * _silu(_wide(gate))
    mean_square = np.add.reduce(wide * wide, axis=-1, keepdims=True) / x.shape[-1]
    np.multiply(wide / np.sqrt(mean_square + eps), factors, out=out, casting="unsafe")


def rope(x: HostArray, positions: HostArray, table: HostArray, interleaved: bool, out: HostArray) -> None:
    known = positions.view(np.uint32) < len(table)
    if known.all():
        out[...] = _rotated(_wide(x), table[positions], interleaved)
    else:
        wide = x.astype(F32)
        wide[known] = _rotated(wide[known], table[positions[known]], interleaved)
        out[...] = wide


def _rotated(x: HostArray, rows: HostArray, interleaved: bool) -> HostArray:
    half = x.shape[-1] // 2
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    cos, sin = rows[:, None, :half], rows[:, None, half:]
    turned = [low * cos - high * sin, high * cos + low * sin]
    return np.stack(turned, axis=-1).reshape(x.shape) if interleaved else np.concatenate(turned, axis=-1)


def sigmoid(x: HostArray) -> HostArray:
    # Neither exponent is positive, so nothing overflows.
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _silu(x: HostArray) -> HostArray:
    return np.asarray(x * sigmoid(x))


def _normal_cdf(x: HostArray) -> HostArray:
    t, series = 1 / (1 + 0.3275911 * 0.5**0.5 * np.abs(x)), np.zeros_like(x)
    for term in _ERFC_TERMS:
        series = (series + term) * t
    tail = 0.5 * series * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


def silu_gate(gate: HostArray, up: HostArray, out: HostArray) -> None:
    np.multiply(_silu(_wide(gate)), _wide(up), out=out, casting="unsafe")


@np.errstate(over="ignore", invalid="ignore")
def glu(
    gate: HostArray, up: HostArray, activation: str, alpha: float, limit: float | None, up_offset: float, out: HostArray
) -> None:
    gate, up = _wide(gate), _wide(up)
    if limit is not None:
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit)
    if activation == "sigmoid":
        activated = sigmoid(gate)
    elif activation == "silu":
        activated = gate * sigmoid(alpha * gate)
    elif activation == "gelu":
        activated = gate * _normal_cdf(gate)
    else:
        activated = gate * sigmoid((8 / np.pi) ** 0.5 * gate * (1 + 0.044715 * gate * gate))
    np.multiply(activated, up + up_offset, out=out, casting="unsafe")


@np.errstate(over="ignore", invalid="ignore")
def soft_cap(x: HostArray, cap: float | None, scale: float, out: HostArray) -> None:
    scaled = scale * _wide(x)
    out[...] = scaled if cap is None else cap * np.tanh(scaled / cap)
