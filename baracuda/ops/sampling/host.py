"""The cpu backend's sampling: f32 NumPy, a tile of rows at a time."""

from collections.abc import Iterator

import numpy as np

from ...dtypes import F32, HostArray
from .philox import Purpose, Streams
from .settings import FILTERS, PENALTIES, Settings, on_host

_TILE_ELEMENTS = 1 << 18


def _tiles(rows: int, vocabulary: int) -> Iterator[slice]:
    height = max(1, _TILE_ELEMENTS // vocabulary)
    return (slice(first, first + height) for first in range(0, rows, height))


def _is_greedy(temperature: HostArray, top_k: HostArray) -> HostArray:
    return np.asarray((temperature == 0) | (top_k == 1))


def _argmax(values: HostArray, from_probs: bool) -> HostArray:
    """The first of each row's largest values, or -1 for a row with a bad value or no possible token."""
    impossible = 0 if from_probs else -np.inf
    good = (values.min(axis=1) >= impossible) & (values.max(axis=1) > impossible)
    return np.where(good, values.argmax(axis=1), -1)


def _kept_probs(
    tile: HostArray, columns: dict[str, HostArray], valid: HostArray, part: slice, joint: bool, from_probs: bool
) -> HostArray:
    """Each token's probability relative to the likeliest one's; 0 if a filter removes it or its row is bad."""
    values, vocabulary = tile.astype(F32), tile.shape[1]
    temperature, top_k, top_p, min_p = (columns[name][part, None] for name in FILTERS)
    row_max, best = values.max(axis=1, keepdims=True), _argmax(values, from_probs)[:, None]
    good, greedy = valid[part, None] & (best >= 0), _is_greedy(temperature, top_k)
    rel_probs = np.arange(vocabulary) == best
    if greedy.all():
        return np.asarray(rel_probs & good, F32)

    def relative(x: HostArray) -> HostArray:
        return np.where(
            x == row_max, 1, (x / row_max) ** (1 / temperature) if from_probs else np.exp((x - row_max) / temperature)
        )

    cutoff = np.full_like(row_max, -np.inf)
    with np.errstate(all="ignore"):
        if (top_k > 0).any() or (top_p < 1).any():
            ranked = np.sort(values, axis=1)[:, ::-1]
            cutoff = np.take_along_axis(ranked, np.where(top_k > 0, top_k.clip(max=vocabulary), vocabulary) - 1, 1)
            mass = np.cumsum(np.where(joint | (ranked >= cutoff), relative(ranked), 0), axis=1, dtype=np.float64)
            last = np.argmax(mass >= top_p * mass[:, -1:], axis=1, keepdims=True)
            cutoff = np.where(top_p < 1, np.maximum(cutoff, np.take_along_axis(ranked, last, 1)), cutoff)
        drawn = relative(values)
        drawn = np.where((values >= cutoff) & (drawn >= min_p), drawn, 0)
    return np.where(good, np.where(greedy, rel_probs, drawn), 0)


def _gumbel_max(rel_probs: HostArray, streams: Streams, purpose: Purpose) -> HostArray:
    candidates = np.count_nonzero(rel_probs, axis=1)
    scores = rel_probs / streams.exponentials(purpose, rel_probs.shape[1]) if candidates.max() > 1 else rel_probs
    return np.where(candidates > 0, scores.argmax(axis=1), -1)


def sample(logits: HostArray, settings: Settings, joint: bool, from_probs: bool, ids: HostArray) -> None:
    columns, valid = on_host(settings, len(logits))
    if _is_greedy(columns["temperature"], columns["top_k"]).all():
        for part in _tiles(*logits.shape):
            ids[part] = np.where(valid[part], _argmax(logits[part].astype(F32, copy=False), from_probs), -1)
        return
    streams = Streams.of(columns["seed"], columns["step"], len(logits))
    for part in _tiles(*logits.shape):
        rel_probs = _kept_probs(logits[part], columns, valid, part, joint, from_probs)
        ids[part] = _gumbel_max(rel_probs, streams.take(part), Purpose.SAMPLE)


def filter_probs(logits: HostArray, settings: Settings, joint: bool, from_probs: bool, probs: HostArray) -> None:
    columns, valid = on_host(settings, len(logits))
    for part in _tiles(*logits.shape):
        rel_probs = _kept_probs(logits[part], columns, valid, part, joint, from_probs)
        probs[part] = rel_probs / np.maximum(rel_probs.sum(axis=1, keepdims=True), 1)


def verify_chain(
    target: HostArray,
    draft_ids: HostArray,
    draft: HostArray | None,
    uniforms: HostArray | None,
    settings: Settings,
    ids: HostArray,
    accepted: HostArray,
) -> None:
    (rows, drafts), vocabulary = draft_ids.shape, target.shape[2]
    columns, valid = on_host(settings, rows)
    streams = Streams.of(columns["seed"], columns["step"], rows)
    draws = streams.uniforms(drafts) if uniforms is None else uniforms
    live = np.logical_and.accumulate(draft_ids != -1, axis=1)
    tokens = draft_ids.clip(0, vocabulary - 1)
    valid &= (~live | ((tokens == draft_ids) & (draws >= 0) & (draws <= 1))).all(axis=1)

    def of_tokens(probs: HostArray) -> HostArray:
        return np.take_along_axis(probs[:, :drafts], tokens[..., None], 2)[..., 0].astype(F32)

    with np.errstate(invalid="ignore"):
        bar = draws if draft is None else draws * of_tokens(draft)
    passed = np.logical_and.accumulate(valid[:, None] & live & (bar >= 0) & (bar < of_tokens(target)), axis=1)
    accepted[...] = passed.sum(axis=1)
    rejected = accepted < live.sum(axis=1)
    ids[:, :drafts], ids[:, drafts] = np.where(passed, tokens, -1), -1
    for part in _tiles(rows, vocabulary):
        batch, at, losers = np.arange(rows)[part], accepted[part], np.flatnonzero(rejected[part])
        wanted = target[batch, at].astype(F32)
        offered = np.zeros_like(wanted)
        if draft is None:
            offered[losers, tokens[batch[losers], at[losers]]] = 1
        else:
            offered[losers] = draft[batch[losers], at[losers]]
        good = valid[part] & ((np.minimum(wanted, offered) >= 0) & (np.maximum(wanted, offered) < np.inf)).all(axis=1)
        wanted[~good] = offered[~good] = 0
        residual = np.maximum(wanted - offered, 0)
        rel_probs = np.where(residual.any(axis=1, keepdims=True), residual, wanted)
        ids[batch, at] = _gumbel_max(rel_probs, streams.take(part), Purpose.RESIDUAL)


def apply_penalties(
    logits: HostArray, counts: HostArray, prompt: HostArray | None, lines: HostArray | None, settings: Settings
) -> None:
    columns, valid = on_host(settings, len(logits))
    for row, line in enumerate(range(len(logits)) if lines is None else lines):
        if valid[row] and 0 <= line < len(counts):
            repetition, frequency, presence = (columns[name][row] for name in PENALTIES)
            tokens = np.flatnonzero(counts[line] > 0 if prompt is None else (counts[line] > 0) | prompt[line])
            values, seen = logits[row, tokens].astype(F32), counts[line, tokens].astype(F32)
            with np.errstate(over="ignore"):
                values = np.where(values > 0, values / repetition, values * repetition)
                logits[row, tokens] = np.where(seen > 0, values - frequency * seen - presence, values)


def count_tokens(counts: HostArray, ids: HostArray, lines: HostArray | None) -> None:
    rows = np.broadcast_to((np.arange(len(ids)) if lines is None else lines)[:, None], ids.shape)
    inside = (rows >= 0) & (rows < len(counts)) & (ids >= 0) & (ids < counts.shape[1])
    np.add.at(counts, (rows[inside], ids[inside]), 1)


def apply_token_mask(logits: HostArray, bitmask: HostArray, lines: HostArray | None) -> None:
    for row, line in enumerate(range(len(logits)) if lines is None else lines):
        if 0 <= line < len(bitmask):
            allowed = np.unpackbits(bitmask[line].view(np.uint8), count=logits.shape[1], bitorder="little")
            logits[row, allowed == 0] = -np.inf


def apply_logit_bias(logits: HostArray, ids: HostArray, biases: HostArray) -> None:
    rows, places = np.nonzero((ids >= 0) & (ids < logits.shape[1]) & (biases < np.inf))
    at, added = (rows, ids[rows, places]), biases[rows, places]
    with np.errstate(over="ignore", invalid="ignore"):
        logits[at] = np.where(added == -np.inf, added, logits[at].astype(F32) + added)


@np.errstate(invalid="ignore", over="ignore")
def logprobs(logits: HostArray, ids: HostArray, chosen: HostArray, top: HostArray, top_ids: HostArray) -> None:
    vocabulary, k = logits.shape[1], top.shape[1]
    for row, token in enumerate(ids):
        values = logits[row].astype(F32)
        shifted = np.where(values == -np.inf, values, np.where(values == values.max(), 0, values - values.max()))
        scores = shifted - np.log(np.maximum(np.exp(shifted).sum(), 1))
        chosen[row] = scores[token] if 0 <= token < vocabulary else -np.inf
        if k:
            # NaN is largest, as in topk. Only the candidates are sorted.
            cutoff = np.partition(values, -k)[-k]
            found = np.flatnonzero(~(values < cutoff))
            top_ids[row] = found[np.lexsort((-values[found], ~np.isnan(values[found])))[:k]]
            top[row] = scores[top_ids[row]]
