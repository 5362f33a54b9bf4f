"""The planner: from a batch and the kernel families to a work list. It touches no device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...dtypes import HostArray
from ...errors import Unsupported
from ...masks.tiling import tile_mask
from . import balance
from .batch import Batch, starts
from .cascade import Prefix
from .family import Family
from .spec import UNBOUNDED, Options, Spec
from .work import FIELD, HEADER, ITEM_FIELDS, TOKEN_BACK, TOKEN_QUERY, TOKEN_SLOT, Extent, Writer

# A bound on the host memory that planning takes.
MAX_ITEMS = 1 << 22
_SEQ, _BATCH, _TOKEN_START, _TOKEN_COUNT = (FIELD[name] for name in ("seq", "batch", "token_start", "token_count"))
# Until its tokens say otherwise, an item has the last query of its sequence.
_BLANK = {"takes_sinks": 1, "mask_start": -1, "back_min": -1, "back_max": -1}
_BLANK_ITEM = np.array([[_BLANK.get(name, 0) for name in ITEM_FIELDS]], np.int32)
_NO_ITEMS, _NO_STEPS = _BLANK_ITEM[:0], np.zeros(0, np.int64)


@dataclass(frozen=True)
class Schedule:
    writer: Writer
    extent: Extent
    # For each family, the steps that one block of each item takes, in the order of the items.
    spans: list[HostArray]
    # The writer's own arrays, which may still be changed in place.
    items: list[HostArray]
    tokens: HostArray
    merges: HostArray


def _runs(counts: HostArray) -> tuple[HostArray, HostArray]:
    """For runs of these lengths laid end to end: each element's run, and its place in it."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - starts(counts).repeat(counts)


def _segments(batch: Batch, prefixes: Sequence[Prefix]) -> tuple[HostArray, HostArray]:
    """Each sequence and each shared prefix as one uncut item, and the tokens of them all."""
    tokens = np.zeros((batch.total_queries, 4), np.int32)
    tokens[:, TOKEN_QUERY] = rows = np.arange(batch.total_queries)
    if batch.one_query_each:
        q_starts, tokens[:, TOKEN_BACK] = rows, -1
    else:
        q_starts = starts(batch.q_lens)
        tokens[:, TOKEN_BACK] = rows - (q_starts + batch.q_lens).repeat(batch.q_lens)
    own = _BLANK_ITEM.repeat(len(q_starts), axis=0)
    own[:, _SEQ] = np.arange(len(own))
    if batch.dense:
        own[:, _BATCH] = own[:, _SEQ]
    own[:, _TOKEN_START], own[:, _TOKEN_COUNT] = q_starts, batch.q_lens
    own[:, FIELD["kv_start"]], own[:, FIELD["kv_len"]] = batch.kv_starts, batch.kv_lens
    if batch.kv_positions is not None:
        own[:, FIELD["position_start"]] = starts(batch.kv_lens)
    if not prefixes:
        return own, tokens
    shared, token_lists, count = own[[prefix.seqs[0] for prefix in prefixes]], [tokens], len(tokens)
    for segment, (seqs, start, end) in zip(shared, prefixes, strict=True):
        member, place = _runs(batch.q_lens[seqs])
        entries = tokens[q_starts[seqs][member] + place]
        entries[:, TOKEN_BACK] += batch.kv_lens[seqs][member] - end
        segment[[_TOKEN_START, _TOKEN_COUNT]] = count, len(entries)
        segment[[FIELD["key_floor"], FIELD["kv_len"], FIELD["takes_sinks"]]] = start, end, 0
        own[seqs, FIELD["key_floor"]] = np.maximum(own[seqs, FIELD["key_floor"]], end)
        token_lists.append(entries)
        count += len(entries)
    return np.concatenate([own, shared]), np.concatenate(token_lists)


def _cut_tiles(segments: HostArray, tokens: HostArray, family: Family) -> HostArray:
    tiles, most = segments, int(segments[:, _TOKEN_COUNT].max())
    if most > family.tokens:
        segment, place = _runs(-(-segments[:, _TOKEN_COUNT] // family.tokens))
        tiles = segments[segment]
        tiles[:, _TOKEN_START] += place * family.tokens
        tiles[:, _TOKEN_COUNT] = np.minimum(tiles[:, _TOKEN_COUNT] - place * family.tokens, family.tokens)
    # A short tile repeats its last token.
    within = np.minimum(np.arange(min(most, family.tokens))[:, None], tiles[:, _TOKEN_COUNT] - 1)
    backs = tokens[:, TOKEN_BACK].take(tiles[:, _TOKEN_START] + within)
    tiles[:, FIELD["back_min"]], tiles[:, FIELD["back_max"]] = backs.min(axis=0), backs.max(axis=0)
    return tiles


def _tiles_by_family(segments: HostArray, tokens: HostArray, families: Sequence[Family]) -> list[HostArray]:
    """A segment goes to the smallest family that holds it in one tile, or else to the largest; an empty one to none."""
    chosen = np.array([0, *(family.tokens for family in families[:-1])]).searchsorted(segments[:, _TOKEN_COUNT])
    counts = np.bincount(chosen, minlength=len(families) + 1).tolist()
    return [
        _cut_tiles(segments.compress(chosen == place, axis=0), tokens, family) if counts[place] else _NO_ITEMS
        for place, family in enumerate(families, 1)
    ]


def _key_tiles(tiles: HostArray, family: Family, options: Options) -> tuple[HostArray, HostArray]:
    """The first key tile that each query tile can see, and the one after its last."""
    left, right = options.reach
    kv_len = tiles[:, FIELD["kv_len"]].astype(np.int64)
    low = np.maximum(tiles[:, FIELD["key_floor"]], kv_len + tiles[:, FIELD["back_min"]] - left)
    high = np.minimum(kv_len, kv_len + tiles[:, FIELD["back_max"]] + (right + 1))
    first = low // family.keys
    return first, np.where(high > low, -(-high // family.keys), first)


def _add_masks(
    writer: Writer, batch: Batch, tiles: HostArray, family: Family, first: HostArray, last: HostArray
) -> HostArray:
    """Give each tile the steps of its mask that lie in its range; returns their counts."""
    assert batch.masks is not None
    bits_at: dict[int, int] = {}
    tilings, row_counts, steps = [], [], []
    for seq in np.unique(tiles[:, _SEQ]).tolist():
        mask, queries = batch.masks[seq], int(batch.q_lens[seq])
        tiling = tile_mask(mask, mask.shape[0] - queries, queries, family.tokens, family.keys)
        tilings.append(tiling)  # held, so that the ids below stay distinct
        if id(tiling) not in bits_at:
            bits_at[id(tiling)] = writer.add(tiling.bits.view(np.int32))
        pattern_words = tiling.bits.shape[1] * tiling.bits.shape[2]
        offsets = np.where(tiling.pattern < 0, -1, bits_at[id(tiling)] + tiling.pattern * pattern_words)
        row_counts.append(np.diff(tiling.row_ptr))
        steps.append(np.stack([tiling.cols, offsets], axis=1))
    tile, listed = np.repeat(np.arange(len(tiles)), np.concatenate(row_counts)), np.concatenate(steps)
    kept = (listed[:, 0] >= first[tile]) & (listed[:, 0] < last[tile])
    counts = np.bincount(tile[kept], minlength=len(tiles))
    tiles[:, FIELD["mask_start"]] = writer.add(listed[kept]) + 2 * starts(counts)
    tiles[:, FIELD["mask_count"]] = counts
    return counts


def _choose_splits(
    tiles: HostArray, steps: HostArray, family: Family, resident: int, batch: Batch, options: Options
) -> HostArray:
    least = family.least_span
    if not options.batch_invariant:
        splits = balance.choose_splits(steps, family, resident, batch.device_lengths is None)
    elif family.matrix_bound:
        splits = np.ones_like(steps)
    else:
        least = min(balance.INVARIANT_KEYS // family.keys, family.most_span)
        # With lengths on the device, `steps` follows the table's width, which the batch mates set.
        fewest = 1 if batch.device_lengths is None else balance.INVARIANT_SPLITS
        splits = np.clip(-(-steps // least), fewest, balance.INVARIANT_SPLITS)
    if steps[0] > family.most_span:
        splits = np.maximum(splits, -(-steps // family.most_span))
        if splits.sum() > MAX_ITEMS:
            raise Unsupported(f"attention: expected at most {MAX_ITEMS} work items on this device, got {splits.sum()}")
    tiles[:, FIELD["least_span"]], tiles[:, FIELD["splits"]] = least, splits
    return splits


def _assign_slots(tokens: HostArray, tiles: HostArray, batch: Batch) -> HostArray:
    """Give each query whose result comes in parts a run of slots; returns the merges."""
    queries, order = batch.total_queries, tiles[:, _TOKEN_START].argsort()
    parts = totals = tiles[:, FIELD["splits"]][order].repeat(tiles[:, _TOKEN_COUNT][order])
    if len(tokens) == queries:
        rows = merged = (parts > 1).nonzero()[0]
    else:
        query = tokens[:, TOKEN_QUERY]
        totals = np.bincount(query, parts, queries).astype(np.int32)
        merged = np.flatnonzero(totals[query] > 1)
        merged = merged[query[merged].argsort(kind="stable")]
        rows = merged[merged < queries]
    slots, merges = tokens[:, TOKEN_SLOT], np.zeros((len(rows), 4), np.int32)
    slots[merged] = starts(parts[merged])
    merges[:, 0], merges[:, 1], merges[:, 2] = rows, slots[rows], totals[rows]
    if batch.dense:
        merges[:, 3] = rows // batch.most_queries
    return merges


def _workers(spec: Spec, families: Sequence[Family], steps: list[HostArray]) -> int:
    flops = other_bytes = 0
    for family, counts in zip(families, steps, strict=True):
        elements = int(counts.sum()) * family.blocks_an_item * family.keys * (spec.head_dim + spec.v_head_dim)
        if family.persistent:
            flops += 2 * elements * family.rows
        else:
            other_bytes += elements * spec.kv_dtype.itemsize
    return balance.matrix_workers(flops, other_bytes, families[-1].resident)


def schedule(
    spec: Spec,
    options: Options,
    families: Sequence[Family],
    batch: Batch,
    prefixes: Sequence[Prefix] = (),
    padded_queries: int = 0,
) -> Schedule:
    """`families` are in ascending order of rows. Query rows from the batch's last to `padded_queries` give 0."""
    writer = Writer()
    header = writer.header
    segments, tokens = _segments(batch, prefixes)
    # A decode step is planned far more often than any other, and needs no tiles cut.
    decoding = batch.one_query_each and not prefixes
    sees_all_keys = decoding and batch.masks is None and options.reach[0] == UNBOUNDED
    tile_lists = (
        [segments, *[_NO_ITEMS] * (len(families) - 1)] if decoding else _tiles_by_family(segments, tokens, families)
    )
    step_lists = [_NO_STEPS] * len(families)
    for index, (family, tiles) in enumerate(zip(families, tile_lists, strict=True)):
        if not len(tiles):
            continue
        if sees_all_keys:
            steps = np.add(batch.kv_lens, family.keys - 1, dtype=np.int64) // family.keys
        else:
            first, last = _key_tiles(tiles, family, options)
            steps = last - first if batch.masks is None else _add_masks(writer, batch, tiles, family, first, last)
        order = (-steps).argsort(kind="stable")
        tile_lists[index], step_lists[index] = tiles.take(order, axis=0), steps[order]

    workers = families[-1].resident
    if families[-1].persistent and len(step_lists[-1]) and batch.device_lengths is None:
        workers = _workers(spec, families, step_lists)
    blocks, span_lists, item_lists, in_parts = [], [], [], bool(prefixes)
    for index, (family, items, spans) in enumerate(zip(families, tile_lists, step_lists, strict=True)):
        if len(items):
            resident = workers if family.persistent else family.resident
            splits = _choose_splits(items, spans, family, resident, batch, options)
            if splits.max() > 1:
                tile, split = _runs(splits)
                in_parts = True
                spans = (-(-spans // splits))[tile]
                order = (-spans).argsort(kind="stable")
                items, spans = items.take(tile[order], axis=0), spans[order]
                items[:, FIELD["split"]] = split[order]
            if family.persistent:
                # Few heads at a time keep their keys in L2, but must give each worker twice its longest item.
                wanted = 2 * workers * int(spans[0]) / max(int(spans.sum()), 1)
                together = (
                    n for n in range(1, family.blocks_an_item) if family.blocks_an_item % n == 0 and n >= wanted
                )
                header[HEADER["heads_together"]] = next(together, family.blocks_an_item)
                header[HEADER["workers"]] = workers
            at = HEADER["families"] + 2 * index
            header[at : at + 2] = writer.add(items), len(items)
        blocks.append(len(items) * family.blocks_an_item)
        span_lists.append(spans)
        item_lists.append(items)

    tokens[:, TOKEN_SLOT], merges, slots = -1, np.zeros((0, 4), np.int32), 0
    if in_parts:
        merges = _assign_slots(tokens, np.concatenate(tile_lists), batch)
        slots = int(merges[:, 2].sum())
    if padded_queries > batch.total_queries:
        padding = np.zeros((padded_queries - batch.total_queries, 4), np.int32)
        padding[:, 0] = np.arange(batch.total_queries, padded_queries)
        merges = np.concatenate([merges, padding])
    header[HEADER["tokens"]] = writer.add(tokens)
    header[HEADER["merges"]], header[HEADER["merge_count"]] = writer.add(merges), len(merges)
    header[HEADER["longest"]] = batch.most_keys
    extent = Extent(tuple(blocks), len(merges), slots, writer.size)
    return Schedule(writer, extent, span_lists, item_lists, tokens, merges)
