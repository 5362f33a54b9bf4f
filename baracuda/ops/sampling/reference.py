"""Sampling in plain float64 NumPy, by sorting."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..plain import plain, wide
from .philox import Purpose, Streams

__all__ = [
    "apply_logit_bias",
    "apply_penalties",
    "apply_token_mask",
    "count_tokens",
    "filter_probs",
    "logprobs",
    "sample",
    "sample_probs",
    "verify_chain",
]

Floats = NDArray[np.float64]


def filter_probs(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    joint: bool = False,
    from_probs: bool = False,
) -> Floats:
    """The distribution that `sample` draws from; zeros for a row with NaN or no possible token."""
    rows = wide(logits)
    given = ((temperature, 1.0), (top_k, 0), (top_p, 1.0), (min_p, 0.0))
    settings = [np.broadcast_to(off if value is None else plain(value), len(rows)) for value, off in given]
    result = np.zeros(rows.shape)
    for index, (row, t, k, p, min_prob) in enumerate(zip(rows, *settings, strict=True)):
        result[index] = _filter_row(row, float(t), int(k), float(p), float(min_prob), joint, from_probs)
    return result


def _filter_row(
    row: Floats, temperature: float, top_k: int, top_p: float, min_p: float, joint: bool, from_probs: bool
) -> Floats:
    peak, impossible = row.max(), 0 if from_probs else -np.inf
    if not (row >= impossible).all() or peak == impossible:
        return np.zeros_like(row)
    if temperature == 0 or top_k == 1:
        return np.eye(1, len(row), int(row.argmax()))[0, :]
    with np.errstate(invalid="ignore", over="ignore"):
        relative = (row / peak) ** (1 / temperature) if from_probs else np.exp((row - peak) / temperature)
    weights = np.where(row == peak, 1.0, relative)
    order = np.argsort(-row, kind="stable")
    larger = np.searchsorted(-row[order], -row)  # how many tokens are strictly likelier than each
    kept = larger < top_k if top_k > 0 else np.ones(len(row), bool)
    if top_p < 1:
        mass_of_first = np.concatenate([[0.0], np.cumsum(weights[order])])
        kept &= mass_of_first[larger] < top_p * (weights.sum() if joint else weights[kept].sum())
    weights = np.where(kept & (weights >= min_p), weights, 0.0)
    result: Floats = weights / weights.sum()
    return result


def _streams(seed: ArrayLike | None, step: ArrayLike, rows: int) -> Streams:
    if isinstance(seed, list | tuple):
        # NumPy makes floats of a list with numbers on both sides of 2**63.
        seed = np.array([int(x) % 2**64 for x in seed], np.uint64)
    return Streams.of(np.random.default_rng().integers(2**63) if seed is None else plain(seed), plain(step), rows)


def _draw(weights: Floats, exponentials: Floats) -> int:
    return int(np.argmax(weights / exponentials)) if weights.any() else -1


def sample(
    logits: ArrayLike, *, seed: ArrayLike | None = None, step: ArrayLike = 0, **filters: Any
) -> NDArray[np.int32]:
    """One token a row, drawn from `filter_probs(logits, **filters)`."""
    probs = filter_probs(logits, **filters)
    exponentials = _streams(seed, step, len(probs)).exponentials(Purpose.SAMPLE, probs.shape[1])
    return np.array(list(map(_draw, probs, exponentials)), np.int32)


def sample_probs(probs: ArrayLike, **options: Any) -> NDArray[np.int32]:
    """`sample`, from probabilities."""
    return sample(probs, from_probs=True, **options)


def verify_chain(
    draft_probs: ArrayLike | None,
    draft_ids: ArrayLike,
    target_probs: ArrayLike,
    *,
    seed: ArrayLike | None = None,
    step: ArrayLike = 0,
    uniforms: ArrayLike | None = None,
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Speculative sampling: the accepted drafts and one more token, and the number of accepted drafts."""
    drafted, target = plain(draft_ids), wide(target_probs)
    batch, length = drafted.shape
    one_hot = drafted[..., None] == np.arange(target.shape[-1])
    draft = wide(one_hot if draft_probs is None else draft_probs)
    ids, accepted = np.full((batch, length + 1), -1, np.int32), np.zeros(batch, np.int32)
    streams = _streams(seed, step, batch)
    draws = streams.uniforms(length) if uniforms is None else plain(uniforms)
    for row, exponentials in enumerate(streams.exponentials(Purpose.RESIDUAL, target.shape[-1])):
        for at, token in enumerate([*drafted[row], -1]):
            wanted = target[row, at]
            offered = np.zeros_like(wanted) if token == -1 else draft[row, at]
            if token == -1 or not 0 <= draws[row, at] * offered[token] < wanted[token]:
                break
            ids[row, at] = token
        accepted[row] = at
        if all(((probs >= 0) & (probs < np.inf)).all() for probs in (wanted, offered)):
            residual = np.maximum(wanted - offered, 0)
            ids[row, at] = _draw(residual if residual.any() else wanted, exponentials)
    return ids, accepted


def apply_penalties(
    logits: ArrayLike,
    counts: ArrayLike,
    *,
    repetition: ArrayLike | None = 1.0,
    frequency: ArrayLike | None = 0.0,
    presence: ArrayLike | None = 0.0,
    prompt_mask: ArrayLike | None = None,
    rows: ArrayLike | None = None,
) -> Floats:
    """The penalised logits, as a new array."""
    before = wide(logits)
    lines = np.arange(len(before)) if rows is None else plain(rows)
    pool = plain(counts)
    seen = np.maximum(pool[lines], 0)
    repeated = (seen > 0) | np.broadcast_to(prompt_mask is not None and plain(prompt_mask) != 0, pool.shape)[lines]
    given = ((repetition, 1.0), (frequency, 0.0), (presence, 0.0))
    factor, each, once = (wide(off if value is None else value).reshape(-1, 1) for value, off in given)
    after = np.where(repeated, np.where(before > 0, before / factor, before * factor), before)
    return np.where(lines[:, None] >= 0, after - each * seen - once * (seen > 0), before)


def count_tokens(counts: ArrayLike, ids: ArrayLike, *, rows: ArrayLike | None = None) -> NDArray[np.int32]:
    """The counts with `ids` added, as a new array."""
    result, tokens = plain(counts).astype(np.int32), plain(ids)
    for line, added in zip(range(len(tokens)) if rows is None else plain(rows), tokens, strict=True):
        for token in np.atleast_1d(added):
            if line >= 0 and token >= 0:
                result[line, token] += 1
    return result


def apply_token_mask(logits: ArrayLike, bitmask: ArrayLike, *, rows: ArrayLike | None = None) -> Floats:
    """The masked logits, as a new array."""
    before = wide(logits)
    lines, tokens = np.arange(len(before)) if rows is None else plain(rows), np.arange(before.shape[1])
    allowed = plain(bitmask).astype(np.int64)[lines][:, tokens // 32] >> tokens % 32 & 1
    return np.where((allowed == 1) | (lines[:, None] < 0), before, -np.inf)


def apply_logit_bias(logits: ArrayLike, ids: ArrayLike, values: ArrayLike) -> Floats:
    """The biased logits, as a new array."""
    result, tokens = wide(logits), plain(ids)
    for (row, place), value in np.ndenumerate(np.broadcast_to(wide(values), tokens.shape)):
        if (token := tokens[row, place]) >= 0:
            result[row, token] = value if value == -np.inf else result[row, token] + value
    return result


def logprobs(logits: ArrayLike, ids: ArrayLike, k: int = 0) -> tuple[Floats, Floats, NDArray[np.int32]]:
    """(the log-probabilities of `ids`, the k largest, their ids)."""
    rows, tokens = wide(logits), plain(ids)
    scores = np.full(rows.shape, -np.inf)
    for values, result in zip(rows, scores, strict=True):
        if np.isnan(values).any():
            result[:] = np.nan
        elif values.max() == np.inf:
            result[values == np.inf] = -np.log(np.sum(values == np.inf))
        elif values.max() > -np.inf:
            result[:] = values - values.max() - np.log(np.exp(values - values.max()).sum())
    top_ids = np.lexsort((-rows, ~np.isnan(rows)))[:, :k].astype(np.int32)
    chosen = np.where(tokens >= 0, scores[np.arange(len(rows)), tokens], -np.inf)
    return chosen, np.take_along_axis(scores, top_ids, 1), top_ids
