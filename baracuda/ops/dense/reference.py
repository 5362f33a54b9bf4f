"""The dense ops in plain float64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...dtypes import HostArray, resolve
from ..plain import plain, wide

__all__ = ["cast", "embedding", "glu", "linear", "rms_norm", "rope", "silu_gate", "soft_cap"]


def embedding(ids: Any, table: Any, *, scale: float = 1.0) -> HostArray:
    """An id outside the table gives zeros."""
    ids, table = plain(ids).astype(np.int64), wide(table)
    known = (ids >= 0) & (ids < len(table))
    return np.where(known[..., None], scale * table[ids * known], 0.0)


def linear(x: Any, weight: Any, *, bias: Any = None, residual: Any = None) -> HostArray:
    """x @ weight.T + bias + residual."""
    return wide(x) @ wide(weight).T + sum(wide(added) for added in (bias, residual) if added is not None)


def rms_norm(
    x: Any, weight: Any, *, eps: float = 1e-6, weight_offset: float = 0.0, gate: Any = None, gate_first: bool = False
) -> HostArray:
    gated = 1.0 if gate is None else wide(gate) * _sigmoid(wide(gate))
    values = wide(x) * gated if gate_first else wide(x)
    normed = values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + eps) * (wide(weight) + weight_offset)
    return np.asarray(normed if gate_first else normed * gated)


def rope(x: Any, positions: Any, table: Any, *, rotary_dim: int | None = None, interleaved: bool = False) -> HostArray:
    """Two lanes are one complex number. A position outside the table does not rotate its token."""
    values = wide(x).copy()
    positions, table = plain(positions).astype(np.int64), wide(table)
    known = (positions >= 0) & (positions < len(table))
    cos, sin = np.split(table[positions * known], 2, axis=-1)
    lanes = np.arange(values.shape[-1] if rotary_dim is None else rotary_dim)
    real, imaginary = (lanes[0::2], lanes[1::2]) if interleaved else np.split(lanes, 2)
    turns = np.where(known[..., None], cos + 1j * sin, 1)[..., None, :]
    turned = (values[..., real] + 1j * values[..., imaginary]) * turns
    values[..., real], values[..., imaginary] = turned.real, turned.imag
    return values


def silu_gate(gate: Any, up: Any) -> HostArray:
    return glu(gate, wide(up))


def glu(
    gate: Any,
    up: Any = None,
    *,
    activation: str = "silu",
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> HostArray:
    """activation(gate) * (up + up_offset). Without `up`, gate holds both."""
    gate = wide(gate)
    if up is None:
        gate, up = (gate[..., 0::2], gate[..., 1::2]) if interleaved else np.split(gate, 2, axis=-1)
    bound = np.inf if limit is None else limit
    g = np.minimum(gate, bound)
    activations: dict[str, Callable[[], Any]] = {
        "silu": lambda: g * _sigmoid(alpha * g),
        "gelu": lambda: g / 2 * np.vectorize(math.erfc, [np.float64])(-g / math.sqrt(2)),
        "gelu_tanh": lambda: g / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))),
        "sigmoid": lambda: _sigmoid(g),
    }
    return np.asarray(activations[activation]() * (wide(up).clip(-bound, bound) + up_offset))


def soft_cap(x: Any, cap: float | None, *, scale: float = 1.0) -> HostArray:
    return np.asarray(scale * wide(x) if cap is None else cap * np.tanh(scale * wide(x) / cap))


def _sigmoid(x: HostArray) -> HostArray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def cast(x: Any, dtype: Any) -> HostArray:
    return wide(x).astype(resolve(dtype, "cast")).astype(np.float64)
