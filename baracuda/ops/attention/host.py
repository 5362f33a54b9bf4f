"""Attention on the cpu device: an online softmax over tiles of queries and keys, in f32 NumPy."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...dtypes import HostArray
from ...masks.tiling import dense_window
from .batch import Batch, starts
from .operands import Operands, Scale
from .spec import Options, Spec

QUERY_TILE = 256
KEY_TILE = 1024


def attend(
    spec: Spec,
    options: Options,
    batch: Batch,
    operands: Operands,
    query_tile: int = QUERY_TILE,
    before_step: Callable[[], None] = lambda: None,
) -> None:
    """A step is one tile of queries and one of keys."""
    out = operands.out.host
    lse = np.empty(out.shape[:-1], np.float32) if operands.lse is None else operands.lse.host.reshape(out.shape[:-1])
    if not batch.dense:
        out[:, batch.total_queries :], lse[:, batch.total_queries :] = 0, -np.inf
    q_starts, key_starts = starts(batch.q_lens), starts(batch.kv_lens)
    for seq, queries, keys in _query_tiles(options, batch, query_tile):
        rows = np.array(queries)
        at = (seq, rows) if batch.dense else (0, q_starts[seq] + rows)
        tile = _Tile(spec, options, batch, operands, seq, rows, q_starts[seq], key_starts[seq], operands.q.host[at])
        for start in keys[::KEY_TILE]:
            before_step()
            tile.add(np.arange(start, min(start + KEY_TILE, keys.stop)))
        out[at], lse[at] = tile.result()


def total_scores(options: Options, batch: Batch) -> int:
    return sum(len(queries) * len(keys) for _, queries, keys in _query_tiles(options, batch, QUERY_TILE))


def step_scores(options: Options, batch: Batch, query_tile: int) -> HostArray:
    """The pairs of a query and a key in each step."""
    tiles = [
        len(queries) * np.minimum(np.arange(len(keys), 0, -KEY_TILE), KEY_TILE)
        for _, queries, keys in _query_tiles(options, batch, query_tile)
    ]
    return np.concatenate([np.zeros(0), *tiles])


def _query_tiles(options: Options, batch: Batch, query_tile: int) -> Iterator[tuple[int, range, range]]:
    """Each tile's sequence, its queries, and the keys within their reach."""
    left, right = options.reach
    for seq, (q_len, kv_len) in enumerate(zip(batch.q_lens.tolist(), batch.kv_lens.tolist(), strict=True)):
        for first in range(0, q_len, query_tile):
            end, shift = min(first + query_tile, q_len), kv_len - q_len
            yield seq, range(first, end), range(max(0, first + shift - left), min(kv_len, end + shift + right))


class _Tile:
    """Some queries of one sequence. Scores are [kv heads, group, queries, keys]."""

    def __init__(
        self,
        spec: Spec,
        options: Options,
        batch: Batch,
        operands: Operands,
        seq: int,
        rows: HostArray,
        q_start: int,
        key_start: int,
        q: HostArray,
    ) -> None:
        self.spec, self.options, self.batch, self.operands = spec, options, batch, operands
        self.seq, self.rows = seq, rows
        self.index = rows + int(batch.kv_lens[seq]) - int(batch.q_lens[seq])
        self.q_positions = self.index if batch.q_positions is None else np.ravel(batch.q_positions)[q_start + rows]
        self.kv_positions = None if batch.kv_positions is None else np.ravel(batch.kv_positions)[key_start:]
        self.q = q.astype(np.float32).transpose(1, 0, 2).reshape(spec.kv_heads, spec.group, len(q), -1)
        self.top = np.full((*self.q.shape[:3], 1), -np.inf, np.float32)
        if operands.sinks is not None:
            self.top[:] = self._by_head(operands.sinks.host)
        self.total = (self.top > -np.inf).astype(np.float32)
        self.sums = np.zeros((*self.q.shape[:3], spec.v_head_dim), np.float32)

    # Masked scores may hold anything, and are replaced before they are used.
    @np.errstate(all="ignore")
    def add(self, keys: HostArray) -> None:
        operands, visible = self.operands, self._visible(keys)
        seen = visible.any(axis=0)
        if not seen.any():
            return
        keys, visible = keys[seen], visible[:, seen]
        scores = self.q @ self._read(operands.k.host, operands.k_scale, keys).swapaxes(-1, -2)
        scores = np.where(visible, self._change(scores, keys), -np.inf)
        top = np.maximum(self.top, scores.max(axis=-1, keepdims=True))
        base = np.where(top == -np.inf, 0, top)
        weights, correction, self.top = np.exp(scores - base), np.exp(self.top - base), top
        self.total = self.total * correction + weights.sum(axis=-1, keepdims=True)
        self.sums = self.sums * correction + weights @ self._read(operands.v.host, operands.v_scale, keys)

    @np.errstate(all="ignore")
    def result(self) -> tuple[HostArray, HostArray]:
        out = np.where(self.total == 0, 0, self.sums / self.total).reshape(self.spec.heads, len(self.rows), -1)
        return out.transpose(1, 0, 2), (self.top + np.log(self.total)).reshape(self.spec.heads, -1).T

    def _by_head(self, values: HostArray) -> HostArray:
        return values.reshape(self.spec.kv_heads, self.spec.group, 1, 1)

    def _key_positions(self, keys: HostArray) -> Any:
        return keys if self.kv_positions is None else self.kv_positions[keys]

    def _visible(self, keys: HostArray) -> HostArray:
        options, batch = self.options, self.batch
        ahead = self._key_positions(keys) - self.q_positions[:, None]
        visible: HostArray = (ahead >= -options.window_left) & (ahead <= options.window_right)
        if options.causal:
            visible &= keys <= self.index[:, None]
        if batch.masks is not None:
            mask = batch.masks[self.seq]
            first = int(mask.shape[0] - batch.q_lens[self.seq] + self.rows[0])
            visible &= dense_window(mask, first, first + len(self.rows), int(keys[0]), int(keys[-1]) + 1)
        return visible

    def _change(self, scores: HostArray, keys: HostArray) -> HostArray:
        options = self.options
        scores = scores * np.float32(self.spec.head_dim**-0.5 if options.scale is None else options.scale)
        q_positions, kv_positions = self.q_positions[:, None], self._key_positions(keys)[None]
        if options.soft_cap:
            scores = options.soft_cap * np.tanh(scores / options.soft_cap)
        if self.operands.slopes is not None:
            distance = np.abs(q_positions - kv_positions).astype(np.float32)
            scores = scores - self._by_head(self.operands.slopes.host) * distance
        if options.score_mod is not None:
            heads = self._by_head(np.arange(self.spec.heads))
            scores = np.broadcast_to(options.score_mod.evaluate(scores, heads, q_positions, kv_positions), scores.shape)
        return scores

    def _read(self, stored: HostArray, scale: Scale, keys: HostArray) -> HostArray:
        """Real values as [kv heads, 1, keys, D]."""
        batch, size, start = self.batch, self.spec.page_size, self.batch.kv_starts[self.seq]
        at: Any = (self.seq * batch.dense, start + keys)
        if batch.pages is not None:
            at = (np.ravel(batch.pages)[start + keys // size], keys % size)
        values = stored[at].astype(np.float32) * np.float32(scale.scalar)
        if scale.heads is not None:
            values *= scale.heads.host[:, None]
        if scale.tokens is not None:
            values *= scale.tokens.host[at].astype(np.float32)[..., None]
        real: HostArray = values.transpose(1, 0, 2)[:, None]
        return real
