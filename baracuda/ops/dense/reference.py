"""The dense ops in plain float64."""

from typing import Any

import numpy as np

from ...dtypes import HostArray, resolve

__all__ = ["cast", "embedding", "rms_norm", "rope", "silu_gate"]


def embedding(ids: Any, table: Any) -> HostArray:
    """An id outside the table gives zeros."""
    ids, table = np.asarray(ids, np.int64), np.asarray(table, np.float64)
    known = (ids >= 0) & (ids < len(table))
    return np.where(known[..., None], table[ids * known], 0.0)


def rms_norm(x: Any, weight: Any, *, eps: float = 1e-6) -> HostArray:
    wide: HostArray = np.asarray(x, np.float64)
    return np.asarray(wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + eps) * np.asarray(weight, np.float64))


def rope(x: Any, positions: Any, table: Any) -> HostArray:
    """Lanes i and i + D/2 are one complex number. A position outside the table leaves its token as it is."""
    positions, table = np.asarray(positions, np.int64), np.asarray(table, np.float64)
    known = (positions >= 0) & (positions < len(table))
    cos, sin = np.split(table[positions * known], 2, axis=-1)
    real, imaginary = np.split(np.asarray(x, np.float64), 2, axis=-1)
    turned = (real + 1j * imaginary) * np.where(known[..., None], cos + 1j * sin, 1)[..., None, :]
    return np.concatenate([turned.real, turned.imag], axis=-1)


def silu_gate(gate: Any, up: Any) -> HostArray:
    wide = np.asarray(gate, np.float64)
    return np.asarray(wide * np.exp(-np.logaddexp(0, -wide)) * np.asarray(up, np.float64))


def cast(x: Any, dtype: Any) -> HostArray:
    return np.asarray(x, np.float64).astype(resolve(dtype, "cast")).astype(np.float64)
