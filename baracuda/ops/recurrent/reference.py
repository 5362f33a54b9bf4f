"""The recurrent ops in plain float64 NumPy, one token at a time. The state that is passed is never changed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..plain import plain, wide

__all__ = ["causal_conv1d", "gated_delta_rule", "gdn_gating", "selective_scan"]

Floats = NDArray[np.float64]


def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    d: ArrayLike | None,
    dt_bias: ArrayLike | None,
    state: ArrayLike | None = None,
    dt_min: float = 0.0,
    dt_max: float = np.inf,
    **batching: Any,
) -> tuple[Floats, Floats]:
    """Mamba-2's scan: (y, state)."""
    x, dt, a, b, c = map(wide, (x, dt, a, b, c))
    d, dt_bias = (np.zeros_like(a) if value is None else wide(value) for value in (d, dt_bias))
    heads = x.shape[2]
    b, c = (np.repeat(value, heads // value.shape[2], axis=2) for value in (b, c))
    step = np.clip(np.logaddexp(0.0, dt + dt_bias), dt_min, dt_max)
    y = np.zeros(x.shape)
    walk = Walk(x.shape[:2], state, (*x.shape[2:], b.shape[3]), **batching)
    for at, s in walk:
        s *= np.exp(step[at] * a)[:, None, None]
        s += np.einsum("h,hp,hn->hpn", step[at], x[at], b[at])
        y[at] = np.einsum("hpn,hn->hp", s, c[at]) + d[:, None] * x[at]
    return y, walk.states


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike | None = None,
    scale: float = 1.0,
    *,
    normalize_qk: bool = False,
    a_log: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    **batching: Any,
) -> tuple[Floats, Floats]:
    """The gated delta rule: (out, state)."""
    q, k, v, g, beta = map(wide, (q, k, v, g, beta))
    if normalize_qk:
        q, k = (x / np.sqrt(np.sum(x**2, axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    if a_log is not None:
        beta, g = gdn_gating(beta, g, a_log, wide(dt_bias))
    heads = v.shape[2]
    q, k = (np.repeat(value, heads // value.shape[2], axis=2) for value in (q, k))
    out = np.zeros(v.shape)
    walk = Walk(v.shape[:2], state, (heads, k.shape[3], v.shape[3]), **batching)
    for at, s in walk:
        s *= np.exp(g[at])[:, None, None]
        s += np.einsum("hk,h,hv->hkv", k[at], beta[at], v[at] - np.einsum("hkv,hk->hv", s, k[at]))
        out[at] = scale * np.einsum("hkv,hk->hv", s, q[at])
    return out, walk.states


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    state: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: str | None = "silu",
    **batching: Any,
) -> tuple[Floats, Floats]:
    """The depthwise causal convolution: (y, state)."""
    x, weight = wide(x), wide(weight)
    y = np.zeros(x.shape)
    walk = Walk((x.shape[0], x.shape[2]), state, weight.shape, **batching)
    for (row, token), window in walk:
        window[:] = np.column_stack([window[:, 1:], x[row, :, token]])
        total = (window * weight).sum(axis=1) + (0.0 if bias is None else wide(bias))
        y[row, :, token] = total if activation is None else total * _sigmoid(total)
    return y, walk.states


def gdn_gating(b: ArrayLike, a: ArrayLike, a_log: ArrayLike, dt_bias: ArrayLike) -> tuple[Floats, Floats]:
    """The gates of the gated delta rule: (beta, g)."""
    return _sigmoid(wide(b)), -np.exp(wide(a_log)) * np.logaddexp(0.0, wide(a) + wide(dt_bias))


class Walk:
    """Yields every token's (row, position) with its sequence's running state, which the caller changes in place."""

    def __init__(
        self,
        shape: tuple[int, ...],
        state: ArrayLike | None,
        state_shape: tuple[int, ...],
        *,
        lens: ArrayLike | None = None,
        state_indices: ArrayLike | None = None,
        has_state: ArrayLike | None = None,
        update_state: bool = True,
        token_state_indices: ArrayLike | None = None,
    ) -> None:
        rows, tokens = shape
        if lens is None:
            self.spans = [(row, 0, tokens) for row in range(rows)]
        else:
            ends = np.cumsum(plain(lens).astype(np.int64))
            self.spans = [(0, start, end) for start, end in zip([0, *ends], ends, strict=False)]
        count = len(self.spans)
        self.states = np.zeros((count, *state_shape)) if state is None else wide(state)
        self.slots = np.arange(count) if state_indices is None else plain(state_indices)
        self.resumes = np.broadcast_to(True if has_state is None else plain(has_state), count)
        self.update = update_state or state is None
        self.saved = np.full(shape, -1) if token_state_indices is None else plain(token_state_indices).reshape(shape)

    def __iter__(self) -> Iterator[tuple[tuple[int, int], Floats]]:
        for row, tokens, state in self.sequences():
            for token in tokens:
                yield (row, token), state
                if 0 <= self.saved[row, token] < len(self.states):
                    self.states[self.saved[row, token]] = state

    def sequences(self) -> Iterator[tuple[int, range, Floats]]:
        for (row, start, end), slot, resumes in zip(self.spans, self.slots, self.resumes, strict=True):
            if not 0 <= slot < len(self.states):
                continue
            running = self.states[slot].copy() if resumes else np.zeros_like(self.states[slot])
            yield row, range(start, end), running
            if self.update:
                self.states[slot] = running


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0.0, -x)))
