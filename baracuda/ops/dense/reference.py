"""The dense ops in plain float64."""

from typing import Any

import numpy as np

from ...dtypes import HostArray, resolve
from ..plain import plain, wide

__all__ = ["cast", "embedding", "linear", "rms_norm", "rope", "silu_gate"]


def embedding(ids: Any, table: Any) -> HostArray:
    """An id outside the table gives zeros."""
    ids, table = plain(ids).astype(np.int64), wide(table)
    known = (ids >= 0) & (ids < len(table))
    return np.where(known[..., None], table[ids * known], 0.0)


def linear(x: Any, weight: Any, *, bias: Any = None, residual: Any = None) -> HostArray:
    """x @ weight.T + bias + residual."""
    return wide(x) @ wide(weight).T + sum(wide(added) for added in (bias, residual) if added is not None)


def rms_norm(x: Any, weight: Any, *, eps: float = 1e-6) -> HostArray:
    values: HostArray = wide(x)
    return np.asarray(values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + eps) * wide(weight))


def rope(x: Any, positions: Any, table: Any) -> HostArray:
    """Lanes i and i + D/2 are one complex number. A position outside the table leaves its token as it is."""
    positions, table = plain(positions).astype(np.int64), wide(table)
    known = (positions >= 0) & (positions < len(table))
    cos, sin = np.split(table[positions * known], 2, axis=-1)
    real, imaginary = np.split(wide(x), 2, axis=-1)
    turned = (real + 1j * imaginary) * np.where(known[..., None], cos + 1j * sin, 1)[..., None, :]
    return np.concatenate([turned.real, turned.imag], axis=-1)


def silu_gate(gate: Any, up: Any) -> HostArray:
    values = wide(gate)
    return np.asarray(values * np.exp(-np.logaddexp(0, -values)) * wide(up))


def cast(x: Any, dtype: Any) -> HostArray:
    return wide(x).astype(resolve(dtype, "cast")).astype(np.float64)
