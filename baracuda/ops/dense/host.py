"""The dense ops for the cpu device, in f32 NumPy. For one token their cost is the number of NumPy calls."""

import numpy as np

from ...dtypes import F32, HostArray


def _wide(x: HostArray) -> HostArray:
    return x.astype(F32, copy=False)


def embedding(ids: HostArray, out: HostArray, *blocks: HostArray) -> None:
    out[...] = 0
    first = 0
    for block in blocks:
        inside = (ids >= first) & (ids < first + len(block))
        out[inside] = block[ids[inside] - first]
        first += len(block)


def rms_norm(x: HostArray, weight: HostArray, eps: float, residual: HostArray | None, out: HostArray) -> None:
    wide = _wide(x if residual is None else np.add(residual, x, out=residual))
    mean_square = np.add.reduce(wide * wide, axis=-1, keepdims=True) / x.shape[-1]
    np.multiply(wide / np.sqrt(mean_square + eps), _wide(weight), out=out, casting="unsafe")


def rope(x: HostArray, positions: HostArray, table: HostArray, out: HostArray) -> None:
    known = positions.view(np.uint32) < len(table)
    if known.all():
        out[...] = _rotated(_wide(x), table[positions])
    else:
        wide = x.astype(F32)
        wide[known] = _rotated(wide[known], table[positions[known]])
        out[...] = wide


def _rotated(x: HostArray, rows: HostArray) -> HostArray:
    half = x.shape[-1] // 2
    low, high, cos, sin = x[..., :half], x[..., half:], rows[:, None, :half], rows[:, None, half:]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def silu_gate(gate: HostArray, up: HostArray, out: HostArray) -> None:
    wide = _wide(gate)
    # Neither exponent is positive, so nothing overflows.
    sigmoid = np.exp(np.minimum(wide, 0)) / (1 + np.exp(-np.abs(wide)))
    np.multiply(wide * sigmoid, _wide(up), out=out, casting="unsafe")
