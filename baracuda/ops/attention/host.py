"""Attention on the cpu device: an online softmax over tiles of queries and keys, in f32 NumPy."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...arithmetic import ceil_div
from ...dtypes import HostArray
from ...masks import BlockMask
from ...masks.tiling import dense_window
from .batch import Batch, IndexList, on_host, runs
from .operands import Operands, Scale
from .spec import UNBOUNDED, Options, Spec

QUERY_TILE = 256
KEY_TILE = 1024
_LOWEST = np.finfo(np.float32).min


class _QueryTile(NamedTuple):
    seq: int
    # The sequence's first row of q and first entry of kv_positions.
    q_start: int
    position_start: int
    queries: range
    causal: bool
    # The keys within the queries' reach, and the numbers of the key tiles that they and the mask leave.
    keys: range
    key_tiles: Any


@np.errstate(all="ignore")  # Hidden scores may hold anything, and are replaced before they are used.
def attend(
    spec: Spec,
    options: Options,
    batch: Batch,
    operands: Operands,
    query_tile: int = QUERY_TILE,
    before_tile: Callable[[], None] = lambda: None,
) -> None:
    """`before_tile` is called for each pair of a query tile and a key tile."""
    q, out, problem = operands.q.host, operands.out.host, _Problem(spec, options, batch, operands)
    lse = None if operands.lse is None else operands.lse.host.reshape(out.shape[:-1])
    for tile in _query_tiles(options, batch, query_tile):
        first = 0 if batch.dense else tile.q_start
        # Lengths on the device may claim more rows than q has.
        queries = tile.queries[: max(q.shape[1] - first - tile.queries.start, 0)]
        if not queries:
            break
        at = (tile.seq * batch.dense, slice(first + queries.start, first + queries.stop))
        softmax = _Softmax(problem, tile._replace(queries=queries), q[at])
        for number in tile.key_tiles:
            if not spec.page_size and batch.kv_starts[tile.seq] + number * KEY_TILE >= problem.pool_size:
                break
            before_tile()
            softmax.add(
                np.arange(max(number * KEY_TILE, tile.keys.start), min((number + 1) * KEY_TILE, tile.keys.stop))
            )
        out[at] = softmax.output()
        if lse is not None:
            lse[at] = softmax.lse()
    if not batch.dense and batch.total_queries < out.shape[1]:
        out[:, batch.total_queries :] = 0
        if lse is not None:
            lse[:, batch.total_queries :] = -np.inf


def tile_scores(options: Options, batch: Batch, query_tile: int) -> Iterator[HostArray]:
    """For each query tile, how many pairs of a query and a key each of its key tiles has."""
    for tile in _query_tiles(options, batch, query_tile):
        numbers = tile.key_tiles
        firsts = KEY_TILE * (np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers)
        yield len(tile.queries) * (np.minimum(firsts + KEY_TILE, tile.keys.stop) - np.maximum(firsts, tile.keys.start))


def total_scores(options: Options, batch: Batch) -> int:
    return sum(int(scores.sum()) for scores in tile_scores(options, batch, QUERY_TILE))


def _query_tiles(options: Options, batch: Batch, query_tile: int) -> Iterator[_QueryTile]:
    (left, right), q_start, position_start = options.reach, 0, 0
    flags = [batch.causal] * batch.num_seqs if isinstance(batch.causal, bool) else on_host(batch.causal).tolist()
    for seq, (q_len, kv_len, causal) in enumerate(
        zip(batch.q_lens.tolist(), batch.kv_lens.tolist(), flags, strict=True)
    ):
        mask = None if batch.masks is None else batch.masks[seq]
        # Lengths on the device may go beyond the mask, which hides what it does not cover.
        limit = kv_len if mask is None else min(kv_len, mask.shape[1]) * (q_len <= mask.shape[0])
        by_position = options.has_positions and min(options.window_left, options.window_right) < UNBOUNDED
        if by_position:
            q_positions = _positions(batch.q_positions, q_start, kv_len - q_len, q_len)
            key_bounds = _tile_bounds(batch.kv_positions, position_start, kv_len)
        for first in range(0, q_len, query_tile):
            end, shift = min(first + query_tile, q_len), kv_len - q_len
            keys = range(max(0, first + shift - left), min(limit, end + shift + (0 if causal else right)))
            key_tiles: Any = range(keys.start // KEY_TILE, ceil_div(keys.stop, KEY_TILE)) if keys else range(0)
            if mask is not None and keys:
                key_tiles = _tiles_of_mask(mask, mask.shape[0] - q_len + first, end - first, key_tiles)
            if by_position:
                own, numbers = q_positions[first:end], np.asarray(key_tiles, np.int64)
                lows, highs = key_bounds(numbers)
                key_tiles = numbers[
                    (highs >= own.min() - options.window_left) & (lows <= own.max() + options.window_right)
                ]
            yield _QueryTile(seq, q_start, position_start, range(first, end), causal, keys, key_tiles)
        q_start, position_start = q_start + q_len, position_start + kv_len


def _positions(given: IndexList | None, start: int, first_index: int, count: int) -> HostArray:
    """One sequence's, which are its indices where none are given."""
    if given is None:
        return np.arange(first_index, first_index + count)
    return on_host(given).ravel()[start : start + count].astype(np.int64)


def _tile_bounds(given: IndexList | None, start: int, count: int) -> Callable[[HostArray], tuple[HostArray, HostArray]]:
    """Gives the lowest and the highest position in each of some key tiles."""
    if given is None or not count:
        return lambda numbers: (numbers * KEY_TILE, (numbers + 1) * KEY_TILE - 1)
    positions, firsts = _positions(given, start, 0, count), np.arange(0, count, KEY_TILE)
    lows, highs = np.minimum.reduceat(positions, firsts), np.maximum.reduceat(positions, firsts)
    return lambda numbers: (lows[numbers], highs[numbers])


def _tiles_of_mask(mask: BlockMask, first_row: int, rows: int, within: range) -> HostArray:
    height, width = mask.block_size
    stored = slice(mask.row_ptr[first_row // height], mask.row_ptr[ceil_div(first_row + rows, height)])
    lefts = np.unique(mask.col_idx[stored]).astype(np.int64) * width
    firsts = np.maximum(lefts // KEY_TILE, within.start)
    block, place = runs(np.maximum(np.minimum(ceil_div(lefts + width, KEY_TILE), within.stop) - firsts, 0))
    return np.unique(firsts[block] + place)


class _Problem:
    """What all tiles share, as NumPy arrays."""

    def __init__(self, spec: Spec, options: Options, batch: Batch, operands: Operands) -> None:
        self.spec, self.options, self.batch, self.operands = spec, options, batch, operands
        self.k, self.v, self.pool_size = operands.k.host, operands.v.host, operands.pool_size(spec)
        self.pages, self.q_positions, self.kv_positions = (
            None if values is None else on_host(values).ravel()
            for values in (batch.pages, batch.q_positions, batch.kv_positions)
        )

    def by_head(self, values: HostArray) -> HostArray:
        return values.reshape(self.spec.kv_heads, self.spec.group, 1, 1)

    def locate(self, seq: int, keys: HostArray) -> tuple[Any, Any, HostArray]:
        """Each key's index on the first two axes of k, and whether that lies within k."""
        start, size = self.batch.kv_starts[seq], self.spec.page_size
        if self.pages is None:
            return np.full(len(keys), seq * self.batch.dense), start + keys, start + keys < self.pool_size
        pages = self.pages[start + keys // size]
        return pages, keys % size, (pages >= 0) & (pages < self.pool_size)

    def read(self, stored: HostArray, scale: Scale, at: tuple[Any, Any]) -> HostArray:
        """Real values as [kv heads, keys, D]."""
        values: HostArray = stored[at].astype(np.float32, copy=False)
        if scale.scalar != 1:
            values *= np.float32(scale.scalar)
        if scale.heads is not None:
            values *= scale.heads.host[:, None]
        if scale.tokens is not None:
            values *= scale.tokens.host[at].astype(np.float32)[..., None]
        return values.transpose(1, 0, 2)


class _Softmax:
    """One query tile's running state. Scores are [kv heads, group, queries, keys]."""

    def __init__(self, problem: _Problem, tile: _QueryTile, q: HostArray) -> None:
        spec, batch, sinks = problem.spec, problem.batch, problem.operands.sinks
        self.problem, self.tile = problem, tile
        rows = np.arange(tile.queries.start, tile.queries.stop)[:, None]
        self.index = rows + (int(batch.kv_lens[tile.seq]) - int(batch.q_lens[tile.seq]))
        self.q_positions = self.index if problem.q_positions is None else problem.q_positions[tile.q_start + rows]
        self.q = q.astype(np.float32, copy=False).transpose(1, 0, 2).reshape(spec.kv_heads, -1, spec.head_dim)
        self.shape = (spec.kv_heads, spec.group, len(q), -1)
        # Until a key or a sink is seen, there is no state to rescale.
        self.row_max: Any = None if sinks is None else np.maximum(problem.by_head(sinks.host), _LOWEST)
        self.row_sum: Any = 0 if sinks is None else (problem.by_head(sinks.host) > -np.inf).astype(np.float32)
        self.acc: Any = 0

    def add(self, keys: HostArray) -> None:
        problem, operands = self.problem, self.problem.operands
        pages, tokens, present = problem.locate(self.tile.seq, keys)
        visible = self._visible(keys)
        # A key that no row sees is not read, since it may hold NaN.
        if not (seen := present if visible is None else present & visible.any(axis=0)).all():
            if not seen.any():
                return
            keys, pages, tokens = keys[seen], pages[seen], tokens[seen]
            visible = None if visible is None else visible[:, seen]
        k = problem.read(problem.k, operands.k_scale, (pages, tokens))
        scores = self._change((self.q @ k.swapaxes(1, 2)).reshape(self.shape), keys)
        if visible is not None:
            scores = np.where(visible, scores, -np.inf)
        row_max = scores.max(axis=-1, keepdims=True, initial=_LOWEST)
        if self.row_max is not None:
            row_max = np.maximum(row_max, self.row_max)
            rescale = np.exp(self.row_max - row_max)
            self.row_sum, self.acc = self.row_sum * rescale, self.acc * rescale
        probs, v = np.exp(scores - row_max), problem.read(problem.v, operands.v_scale, (pages, tokens))
        self.row_max, self.row_sum = row_max, self.row_sum + probs.sum(axis=-1, keepdims=True)
        self.acc = self.acc + (probs.reshape(len(v), -1, len(keys)) @ v).reshape(self.shape)

    def output(self) -> Any:
        if not np.ndim(self.acc):
            return 0
        # A row's largest prob is 1, so a sum below that is of a row with no keys.
        return (
            (self.acc / np.maximum(self.row_sum, 1)).reshape(self.problem.spec.heads, self.shape[2], -1).swapaxes(0, 1)
        )

    def lse(self) -> Any:
        return (
            -np.inf
            if self.row_max is None
            else (self.row_max + np.log(self.row_sum)).reshape(self.problem.spec.heads, -1).T
        )

    def _key_positions(self, keys: HostArray) -> HostArray:
        positions = self.problem.kv_positions
        return keys if positions is None else positions[self.tile.position_start + keys]

    def _visible(self, keys: HostArray) -> HostArray | None:
        """None if every row sees every key."""
        options, batch, tile, parts = self.problem.options, self.problem.batch, self.tile, []
        if min(options.window_left, options.window_right) < UNBOUNDED:
            ahead = self._key_positions(keys).astype(np.int64) - self.q_positions
            parts += [ahead >= -options.window_left, ahead <= options.window_right]
        if tile.causal and keys[-1] > self.index[0, 0]:
            parts.append(keys <= self.index)
        if batch.masks is not None:
            mask = batch.masks[tile.seq]
            first = int(mask.shape[0] - batch.q_lens[tile.seq]) + tile.queries.start
            parts.append(dense_window(mask, first, first + len(tile.queries), int(keys[0]), int(keys[-1]) + 1))
        return np.logical_and.reduce(parts) if parts else None

    def _change(self, scores: HostArray, keys: HostArray) -> HostArray:
        problem, options, slopes = self.problem, self.problem.options, self.problem.operands.slopes
        scores *= np.float32(problem.spec.head_dim**-0.5 if options.scale is None else options.scale)
        if options.soft_cap:
            scores = options.soft_cap * np.tanh(scores / options.soft_cap)
        if slopes is not None:
            distance = np.abs(self.q_positions - self._key_positions(keys)).astype(np.float32)
            scores = scores - problem.by_head(slopes.host) * distance
        if options.score_mod is not None:
            heads, positions = problem.by_head(np.arange(problem.spec.heads)), self._key_positions(keys)[None]
            scores = np.broadcast_to(
                options.score_mod.evaluate(scores, heads, self.q_positions, positions), scores.shape
            )
        return scores
