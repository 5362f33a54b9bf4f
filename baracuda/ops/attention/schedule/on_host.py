"""Building the work list in NumPy, for a batch whose lengths the host knows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....arithmetic import ceil_div
from ....backends import Device
from ....dtypes import HostArray
from ....errors import Unsupported
from ..batch import Batch, runs, starts
from ..kernels.family import Family
from ..spec import MAX_LENGTH, UNBOUNDED, Options, Spec
from ..work_list import FIELD, ITEM_FIELDS, MERGE_WORDS, QUERY_BACK, QUERY_PARTIAL, QUERY_ROW, Extent, Writer
from . import balance
from .cascade import Prefix
from .index_lists import IndexLists, add_index_lists
from .mask_tiles import add_masks

# A bound on the host memory that scheduling takes.
MAX_ITEMS = 1 << 22
_FIRST_QUERY, _QUERY_COUNT, _SPLITS = (FIELD[name] for name in ("first_query", "query_count", "splits"))
_BACK_MIN, _BACK_MAX = FIELD["back_min"], FIELD["back_max"]
_BLANK = {"takes_sinks": 1, "mask_start": -1, "back_max": -1, "key_limit": MAX_LENGTH, "first_partial": -1}
_BLANK_ITEM = np.array([[_BLANK.get(name, 0) for name in ITEM_FIELDS]], np.int32)
_NO_ITEMS, _NO_SPANS, _NO_MERGES = _BLANK_ITEM[:0], np.zeros(0, np.int64), np.zeros((0, MERGE_WORDS), np.int32)


@dataclass(frozen=True)
class HostSchedule:
    writer: Writer
    lists: IndexLists
    extent: Extent
    # For each family, the key tiles that one block of each item takes, in the order of the items.
    spans: list[HostArray]
    # The writer's own arrays, which may still be changed in place.
    items: list[HostArray]
    merges: HostArray
    shared_prefixes: int


def _segments(batch: Batch, options: Options) -> HostArray:
    """Each sequence as one uncut item."""
    own = _BLANK_ITEM.repeat(batch.num_seqs, axis=0)
    own[:, FIELD["seq"]] = np.arange(len(own))
    if batch.dense:
        own[:, FIELD["batch"]] = own[:, FIELD["seq"]]
    own[:, _FIRST_QUERY], own[:, _QUERY_COUNT], own[:, _BACK_MIN] = starts(batch.q_lens), batch.q_lens, -batch.q_lens
    own[:, FIELD["kv_start"]], own[:, FIELD["kv_len"]] = batch.kv_starts, batch.kv_lens
    if batch.causal is not True:
        own[:, FIELD["reach_right"]] = batch.reach_right(options)
    if batch.kv_positions is not None:
        own[:, FIELD["position_start"]] = starts(batch.kv_lens)
    return own


def _with_prefixes(own: HostArray, batch: Batch, prefixes: Sequence[Prefix]) -> tuple[HostArray, HostArray]:
    """The segments with one more for each shared prefix, and the listed queries of them all."""
    queries, q_starts = np.zeros((batch.total_queries, 4), np.int32), own[:, _FIRST_QUERY]
    queries[:, QUERY_ROW], queries[:, QUERY_PARTIAL] = np.arange(len(queries)), -1
    queries[:, QUERY_BACK] = queries[:, QUERY_ROW] - (q_starts + batch.q_lens).repeat(batch.q_lens)
    shared, query_lists, count = own[[prefix.seqs[0] for prefix in prefixes]], [queries], len(queries)
    for segment, (seqs, start, end) in zip(shared, prefixes, strict=True):
        member, place = runs(batch.q_lens[seqs])
        entries = queries[q_starts[seqs][member] + place]
        entries[:, QUERY_BACK] += batch.kv_lens[seqs][member] - end
        segment[[_FIRST_QUERY, _QUERY_COUNT]] = count, len(entries)
        segment[[FIELD["key_floor"], FIELD["kv_len"], FIELD["takes_sinks"]]] = start, end, 0
        own[seqs, FIELD["key_floor"]] = np.maximum(own[seqs, FIELD["key_floor"]], end)
        query_lists.append(entries)
        count += len(entries)
    return np.concatenate([own, shared]), np.concatenate(query_lists)


def _cut_tiles(segments: HostArray, queries: HostArray | None, family: Family) -> HostArray:
    tiles, longest = segments, int(segments[:, _QUERY_COUNT].max())
    if longest > family.tokens:
        segment, place = runs(ceil_div(segments[:, _QUERY_COUNT], family.tokens))
        tiles, skipped = segments[segment], place * family.tokens
        tiles[:, _FIRST_QUERY] += skipped
        tiles[:, _QUERY_COUNT] = np.minimum(tiles[:, _QUERY_COUNT] - skipped, family.tokens)
        tiles[:, _BACK_MIN] += skipped
        tiles[:, _BACK_MAX] = tiles[:, _BACK_MIN] + tiles[:, _QUERY_COUNT] - 1
    if queries is not None:
        # A short tile repeats its last query.
        within = np.minimum(np.arange(min(longest, family.tokens))[:, None], tiles[:, _QUERY_COUNT] - 1)
        backs = queries[:, QUERY_BACK].take(tiles[:, _FIRST_QUERY] + within)
        tiles[:, _BACK_MIN], tiles[:, _BACK_MAX] = backs.min(axis=0), backs.max(axis=0)
    return tiles


def _tiles_by_family(segments: HostArray, queries: HostArray | None, families: Sequence[Family]) -> list[HostArray]:
    """A segment goes to the smallest family that holds it in one tile, or else to the largest; an empty one to none."""
    chosen = np.array([0, *(family.tokens for family in families[:-1])]).searchsorted(segments[:, _QUERY_COUNT])
    counts = np.bincount(chosen, minlength=len(families) + 1).tolist()
    return [
        _cut_tiles(segments.compress(chosen == place, axis=0), queries, family) if counts[place] else _NO_ITEMS
        for place, family in enumerate(families, 1)
    ]


def _key_range(tiles: HostArray, family: Family, options: Options) -> tuple[HostArray, HostArray]:
    """The first key tile that each query tile can see, and the one after its last."""
    kv_len = tiles[:, FIELD["kv_len"]].astype(np.int64)
    low = np.maximum(tiles[:, FIELD["key_floor"]], kv_len + tiles[:, _BACK_MIN] - options.reach[0])
    high = np.minimum(kv_len, kv_len + tiles[:, _BACK_MAX] + tiles[:, FIELD["reach_right"]] + 1)
    first = low // family.keys
    return first, np.where(high > low, ceil_div(high, family.keys), first)


def _split(tiles: HostArray, key_tiles: HostArray, family: Family, resident: int, options: Options) -> HostArray:
    min_span = family.min_span
    if not options.batch_invariant:
        splits = balance.choose_splits(key_tiles, family, resident)
    elif family.matrix_bound:
        splits = np.ones_like(key_tiles)
    else:
        min_span = balance.invariant_span(family)
        splits = np.clip(ceil_div(key_tiles, min_span), 1, balance.INVARIANT_SPLITS)
    if key_tiles[0] > family.max_span:
        splits = np.maximum(splits, ceil_div(key_tiles, family.max_span))
        if splits.sum() > MAX_ITEMS:
            raise Unsupported(f"attention: expected at most {MAX_ITEMS} work items on this device, got {splits.sum()}")
    tiles[:, FIELD["min_span"]], tiles[:, _SPLITS] = min_span, splits
    return splits


def _number_partials(tiles: HostArray) -> HostArray:
    """Give each split tile a run of partial results, in the order of the queries; returns the merges."""
    split = (tiles[:, _SPLITS] > 1).nonzero()[0]
    split = split[tiles[:, _FIRST_QUERY][split].argsort()]
    chosen = tiles.take(split, axis=0)
    counts = chosen[:, _QUERY_COUNT]
    tiles[split, FIELD["first_partial"]] = starts(counts * chosen[:, _SPLITS])
    merges = chosen.take([_FIRST_QUERY, 0, _SPLITS, FIELD["batch"]], axis=1).repeat(counts, axis=0)
    if len(merges) > len(chosen):
        merges[:, 0] += runs(counts)[1]
    merges[:, 1] = starts(merges[:, 2])
    return merges


def _number_listed_partials(tile_lists: list[HostArray], queries: HostArray, batch: Batch) -> HostArray:
    """Under cascade, a row's partial results come from several tiles."""
    tiles = np.concatenate(tile_lists)
    order, row = tiles[:, _FIRST_QUERY].argsort(), queries[:, QUERY_ROW]
    parts = tiles[order, _SPLITS].repeat(tiles[order, _QUERY_COUNT])
    totals = np.bincount(row, parts, batch.total_queries).astype(np.int32)
    merged = np.flatnonzero(totals[row] > 1)
    merged = merged[row[merged].argsort(kind="stable")]
    queries[merged, QUERY_PARTIAL], rows = starts(parts[merged]), merged[merged < batch.total_queries]
    return np.stack([rows, queries[rows, QUERY_PARTIAL], totals[rows], 0 * rows], axis=1).astype(np.int32)


def _workers(spec: Spec, families: Sequence[Family], key_tiles: list[HostArray]) -> int:
    work = {True: 0, False: 0}
    for family, counts in zip(families, key_tiles, strict=True):
        work[family.persistent] += int(counts.sum()) * family.blocks_per_item * balance.key_tile_work(spec, family)
    return balance.matrix_workers(work[True], work[False], families[-1].resident)


def _heads_together(family: Family, workers: int, spans: HostArray) -> int:
    """Few heads at a time keep their keys in L2, but must give each worker twice its longest item."""
    wanted, blocks = 2 * workers * int(spans[0]) / max(int(spans.sum()), 1), family.blocks_per_item
    return next((n for n in range(1, blocks) if blocks % n == 0 and n >= wanted), blocks)


def schedule_on_host(
    device: Device,
    spec: Spec,
    options: Options,
    families: Sequence[Family],
    batch: Batch,
    prefixes: Sequence[Prefix] = (),
    padded_queries: int = 0,
) -> HostSchedule:
    """`families` are in ascending order of rows. Query rows from the batch's last to `padded_queries` give 0."""
    writer, segments, queries = Writer(len(families)), _segments(batch, options), None
    if prefixes:
        segments, queries = _with_prefixes(segments, batch, prefixes)
    # A decode step is scheduled far more often than any other, and needs no tiles cut.
    decoding = batch.max_q_len == 1 and batch.total_queries == batch.num_seqs and not prefixes
    sees_all_keys = decoding and batch.masks is None and options.reach[0] == UNBOUNDED
    tile_lists = (
        [segments, *[_NO_ITEMS] * (len(families) - 1)] if decoding else _tiles_by_family(segments, queries, families)
    )
    span_lists = [_NO_SPANS] * len(families)
    used = [(index, family) for index, family in enumerate(families) if len(tile_lists[index])]
    for index, family in used:
        tiles = tile_lists[index]
        if sees_all_keys:
            key_tiles = np.add(batch.kv_lens, family.keys - 1, dtype=np.int64) // family.keys
        else:
            first, last = _key_range(tiles, family, options)
            key_tiles = last - first if batch.masks is None else add_masks(writer, batch, tiles, family, first, last)
        order = (-key_tiles).argsort(kind="stable")
        tile_lists[index], span_lists[index] = tiles.take(order, axis=0), key_tiles[order]

    resident = {i: _workers(spec, families, span_lists) if f.persistent else f.resident for i, f in used}
    splits = {i: _split(tile_lists[i], span_lists[i], family, resident[i], options) for i, family in used}
    split_families = [index for index, ways in splits.items() if ways.max() > 1]
    if queries is not None:
        merges = _number_listed_partials(tile_lists, queries, batch)
        writer.set(queries=writer.add(queries))
    elif len(split_families) > 1:
        joined, ends = np.concatenate(tile_lists), np.cumsum([len(tiles) for tiles in tile_lists])
        merges, tile_lists = _number_partials(joined), np.split(joined, ends[:-1])
    else:
        merges = _number_partials(tile_lists[split_families[0]]) if split_families else _NO_MERGES

    for index, family in used:
        if index in split_families:
            tile, split = runs(splits[index])
            spans = ceil_div(span_lists[index], splits[index])[tile]
            order = (-spans).argsort(kind="stable")
            tile_lists[index], span_lists[index] = tile_lists[index].take(tile[order], axis=0), spans[order]
            tile_lists[index][:, FIELD["split"]] = split[order]
        if family.persistent:
            together = _heads_together(family, resident[index], span_lists[index])
            writer.set_family(index, workers=resident[index], heads_together=together)
        writer.set_family(index, items=writer.add(tile_lists[index]), item_count=len(tile_lists[index]))

    padding_end = max(padded_queries, batch.total_queries)
    writer.set(merges=writer.add(merges), merge_count=len(merges), max_kv_len=batch.max_kv_len)
    writer.set(padding_start=batch.total_queries, padding_end=padding_end)
    lists = add_index_lists(
        writer, device, pages=batch.pages, q_positions=batch.q_positions, kv_positions=batch.kv_positions
    )
    blocks = tuple(len(items) * family.blocks_per_item for items, family in zip(tile_lists, families, strict=True))
    partials = int(merges[-1, 1:3].sum()) if len(merges) else 0
    extent = Extent(blocks, len(merges) + padding_end - batch.total_queries, partials, writer.size)
    return HostSchedule(writer, lists, extent, span_lists, tile_lists, merges, len(prefixes))
