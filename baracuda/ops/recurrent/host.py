"""The cpu backend's recurrent ops, in f32 NumPy. Each takes one sequence and its state, and returns (y, state)."""

from collections.abc import Callable, Sequence

import numpy as np

from ...backends import Array
from ...dtypes import HostArray
from .sequences import Sequences
from .spec import QK_EPS
from .tiling import CHUNK

Pair = tuple[HostArray, HostArray]
# A decay below this is 0 in f32. Stopping here keeps running sums finite.
_LEAST_LOG_DECAY = -104.0


def run(
    layer: Callable[..., Pair], inputs: Sequence[Array], y: Array, states: Array, sequences: Sequences, update: bool
) -> None:
    """Apply `layer(state, *inputs)` to every sequence. The arrays have tokens on axis 1."""
    pool, token_slots = states.host, sequences.arrays.get("token_slots")
    for row, tokens, slot, resumes in sequences.on_host():
        if slot < 0:
            y.host[row, tokens] = 0
            continue
        state = pool[slot].astype(np.float32) if resumes else np.zeros(pool.shape[1:], np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            steps = [tokens] if token_slots is None else [slice(t, t + 1) for t in range(tokens.start, tokens.stop)]
            for step in steps:
                y.host[row, step], state = layer(state, *(x.host[row, step].astype(np.float32) for x in inputs))
                saved = -1 if token_slots is None else token_slots.host[row * sequences.tokens + step.start]
                if 0 <= saved < len(pool):
                    pool[saved] = state
            if update:
                pool[slot] = state


def floats(array: Array | None) -> HostArray:
    return np.zeros((), np.float32) if array is None else array.host.astype(np.float32)


def scan(
    state: HostArray,
    x: HostArray,
    dt: HostArray,
    b: HostArray,
    c: HostArray,
    *,
    a: Array,
    d: Array | None,
    dt_bias: Array | None,
    limits: tuple[float, float],
    chunked: bool,
) -> Pair:
    steps = _softplus(dt + floats(dt_bias)).clip(*limits)[..., None]
    log_decays, y = steps * floats(a)[:, None], floats(d)[..., None] * x
    if chunked:
        read, state = delta_chunked(state.mT, c, b, x, log_decays[..., 0], steps[..., 0], scale=1.0, corrects=False)
        return y + read, state.mT
    decays = np.exp(log_decays)
    # Heads that share b and c act as one tall state.
    grouped = state.reshape(b.shape[1], -1, b.shape[2])
    for t in range(len(x)):
        grouped *= np.broadcast_to(decays[t], x.shape[1:]).reshape(len(grouped), -1, 1)
        grouped += (steps[t] * x[t]).reshape(len(grouped), -1, 1) * b[t, :, None]
        y[t] += (grouped @ c[t, :, :, None]).reshape(x.shape[1:])
    return y, grouped.reshape(state.shape)


def with_unit_qk(state: HostArray, q: HostArray, k: HostArray, *rest: HostArray, layer: Callable[..., Pair]) -> Pair:
    return layer(state, *(x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + QK_EPS) for x in (q, k)), *rest)


def delta_recurrent(
    state: HostArray, q: HostArray, k: HostArray, v: HostArray, g: HostArray, beta: HostArray, *, scale: float
) -> Pair:
    q, k = (np.repeat(x, len(state) // x.shape[1], axis=1)[:, :, None] for x in (q, k))
    out = np.empty_like(v)
    for t in range(len(v)):
        state *= np.exp(g[t])[:, None, None]
        state += k[t].mT * (beta[t, :, None, None] * (v[t, :, None] - k[t] @ state))
        out[t] = scale * (q[t] @ state)[:, 0]
    return out, state


def delta_chunked(
    state: HostArray,
    q: HostArray,
    k: HostArray,
    v: HostArray,
    g: HostArray,
    beta: HostArray,
    *,
    scale: float,
    corrects: bool = True,
) -> Pair:
    """A chunk's corrections solve one triangular system, and the rest is matrix products. The scan makes none."""
    q, k = (np.repeat(x, len(state) // x.shape[1], axis=1) for x in (q, k))
    out = np.empty_like(v)
    for first in range(0, len(v), CHUNK):
        tokens = slice(first, first + CHUNK)
        queries, keys, values, gates, betas = (
            x[tokens].swapaxes(0, 1) for x in (q, k, v, g[..., None], beta[..., None])
        )
        # Differences of f32 sums would lose a weak decay that follows a strong one.
        sums = np.maximum(gates, _LEAST_LOG_DECAY).cumsum(axis=1, dtype=np.float64)
        decays, from_start = np.exp(sums - sums.mT).astype(np.float32), np.exp(sums).astype(np.float32)
        updates = betas * values
        if corrects:
            system = betas * decays * (keys @ keys.mT)
            updates -= betas * from_start * (keys @ state)
            for i in range(1, updates.shape[1]):
                updates[:, i, None] -= system[:, i, None, :i] @ updates[:, :i]
        attended = np.tril(decays * (queries @ keys.mT)) @ updates
        out[tokens] = scale * (from_start * (queries @ state) + attended).swapaxes(0, 1)
        state = from_start[:, -1:] * state + (keys.mT * decays[:, -1:]) @ updates
    return out, state


def conv(state: HostArray, x: HostArray, *, weight: Array, bias: Array | None, silu: bool) -> Pair:
    inputs = np.concatenate([state.T, x])
    y = floats(bias) + sum(inputs[w + 1 : w + 1 + len(x)] * taps for w, taps in enumerate(floats(weight).T))
    return y / (1 + np.exp(-y)) if silu else y, inputs[len(x) :].T


def gating(b: Array, a: Array, a_log: Array, dt_bias: Array, beta: Array, g: Array) -> None:
    time, log_rate = floats(a) + floats(dt_bias), floats(a_log)
    with np.errstate(over="ignore", invalid="ignore"):
        beta.host[...] = 1 / (1 + np.exp(-floats(b)))
        # Far below zero softplus is exp, and one exponent cannot give infinity times zero.
        g.host[...] = -np.where(time < -20, np.exp(log_rate + time), np.exp(log_rate) * _softplus(time))


def _softplus(x: HostArray) -> HostArray:
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))
