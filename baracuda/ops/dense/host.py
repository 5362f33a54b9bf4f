"""The dense ops for the cpu device, in f32 NumPy."""

import numpy as np

from ...dtypes import F32, HostArray


def embedding(ids: HostArray, blocks: list[HostArray], out: HostArray) -> None:
    out[...] = 0
    first = 0
    for block in blocks:
        inside = (ids >= first) & (ids < first + len(block))
        out[inside] = block[ids[inside] - first]
        first += len(block)


def rms_norm(x: HostArray, weight: HostArray, eps: float, residual: HostArray | None, out: HostArray) -> None:
    if residual is not None:
        residual[...] = residual.astype(F32) + x.astype(F32)
        x = residual
    wide = x.astype(F32)
    mean_square = np.square(wide).sum(axis=-1, keepdims=True) / np.float32(x.shape[-1])
    out[...] = wide / np.sqrt(mean_square + np.float32(eps)) * weight.astype(F32)


def rope(x: HostArray, positions: HostArray, table: HostArray, out: HostArray) -> None:
    half = x.shape[-1] // 2
    known = (positions >= 0) & (positions < len(table))
    wide = x.astype(F32)
    rows, low, high = table[positions[known]][:, None], wide[known, :, :half], wide[known, :, half:]
    cos, sin = rows[..., :half], rows[..., half:]
    wide[known] = np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
    out[...] = wide


def silu_gate(gate: HostArray, up: HostArray, out: HostArray) -> None:
    wide = gate.astype(F32)
    decay = np.exp(-np.abs(wide))
    out[...] = wide * (np.where(wide < 0, decay, np.float32(1)) / (1 + decay)) * up.astype(F32)
