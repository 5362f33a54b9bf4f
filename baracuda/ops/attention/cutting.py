"""Cutting a schedule into passes of a given duration. It touches no device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...backends import Limits
from ...dtypes import HostArray
from ...errors import Unsupported
from . import launch
from .family import Family
from .passes import MERGE, Pass
from .schedule import Schedule
from .spec import Spec
from .work import FIELD, HEADER, HEADER_WORDS, TOKEN_SLOT, Extent, slot_bytes

MAX_PASSES = 100_000
# Split keys' partial results take about this much at most, which wgpu's pool keeps for the next call. Beyond it,
# the queries go in rounds that reuse it.
_SCRATCH_BYTES = 56 << 20
# The device runs part empty while a pass's last blocks end, so a block may take only this part of a pass.
_BLOCK_SHARE = 1 / 6
# Unless there are short blocks to fill that gap, as in a causal triangle.
_GRADED_BLOCK_SHARE = 3 / 4
# How far one pass may exceed the average.
_UNEVENNESS = 1.15
_LEAST_SPLIT_KEYS = 256


class Pace(NamedTuple):
    """Milliseconds on a full device: for one step of one block of each family, and for merging one slot."""

    step_ms: Sequence[float]
    slot_ms: float


def most_slots(spec: Spec, limits: Limits) -> int:
    """The slots of one round. Its last tile may overhang by as many again."""
    return max(min(_SCRATCH_BYTES, limits.binding_bytes // 2) // slot_bytes(spec), 1)


def with_short_blocks(family: Family, step_ms: float, pass_ms: float, longest: int, slots: int) -> Family:
    """The family with keys split so that no block holds up a pass, as far as `slots` allow for `longest` keys."""
    span = max(int(_BLOCK_SHARE * pass_ms / (step_ms * family.resident)), _LEAST_SPLIT_KEYS // family.keys)
    # A power of two, so that noise in the calibration seldom changes the rounding of a result.
    span = 1 << span.bit_length() - 1
    span = max(span, -(-longest // (family.keys * max(slots // family.tokens, 1))))
    return replace(family, most_span=min(span, family.most_span))


def block_steps(spans: HostArray) -> HostArray:
    """Loading a block's queries and storing its result count as one more step."""
    return spans + 1


def whole_ms(spans: HostArray, family: Family, step_ms: float) -> float:
    """The time of a family's items in one launch. However few the blocks, it lasts as long as the longest."""
    steps = block_steps(spans)
    return step_ms * max(int(steps.sum()) * family.blocks_an_item, int(steps.max(initial=0)) * family.resident)


def needs_short_blocks(spans: HostArray, family: Family, step_ms: float, pass_ms: float) -> bool:
    if whole_ms(spans, family, step_ms) <= pass_ms:
        return False
    steps = int(spans.sum()) * family.blocks_an_item
    check_count(int(steps * min(step_ms / pass_ms, family.keys / _LEAST_SPLIT_KEYS)))
    share = _GRADED_BLOCK_SHARE if spans.mean() < 0.6 * spans.max() else _BLOCK_SHARE
    return bool(spans.max() * family.resident * step_ms > share * pass_ms)


def timed_passes(
    planned: Schedule, families: Sequence[Family], pace: Pace, pass_ms: float, room: Extent | None, slots: int
) -> tuple[list[Pass], int]:
    """Passes of at most `pass_ms`, and the slots that they use.

    With a `room`, they cover it, so that they stay right for any later batch, and the merge is left whole.
    Otherwise the schedule is rewritten in place into rounds of `slots`.
    """
    writer, merges = planned.writer, planned.merges
    # Only in this order does a persistent family's block tell its item.
    writer.header[HEADER["heads_together"]] = families[-1].blocks_an_item
    slots = 1 << 30 if room else slots
    token_rounds = np.maximum(planned.tokens[:, TOKEN_SLOT], 0) // slots
    item_rounds = [token_rounds[items[:, FIELD["token_start"]]] for items in planned.items]
    merge_rounds = np.zeros(len(merges), np.int32) if room else _reuse_slots(planned, item_rounds, slots)
    passes: list[Pass] = []
    for current in range(int(merge_rounds.max(initial=0)) + 1):
        for index in launch.launch_order(families, (room or planned.extent).blocks):
            low, high = np.searchsorted(item_rounds[index], [current, current + 1]).tolist()
            cut = _deal(planned, index, low, high, families[index], pace.step_ms[index], pass_ms)
            if room:
                last = cut.pop() if cut else Pass(index, 0, 0)
                cut.append(last._replace(size=room.blocks[index] - last.first))
            passes += cut
        check_count(len(passes))
        if room:
            passes += [Pass(MERGE, 0, room.merges, planned.extent.slots * pace.slot_ms)] if room.merges else []
            continue
        rows = merges[slice(*np.searchsorted(merge_rounds, [current, current + 1]))]
        for first, end, ms in equal_parts(rows[:, 2] * pace.slot_ms, pass_ms):
            header = np.zeros(HEADER_WORDS, np.int32)
            header[[HEADER["merges"], HEADER["merge_count"]]] = HEADER_WORDS, end - first
            passes.append(Pass(MERGE, writer.add(np.append(header, rows[first:end])), end - first, ms))
    return passes, int((merges[:, 1] + merges[:, 2]).max(initial=0))


def _deal(
    planned: Schedule, index: int, low: int, high: int, family: Family, step_ms: float, pass_ms: float
) -> list[Pass]:
    """Deal a family's items from `low` to `high` like cards, in place, so that each pass ends with short ones."""
    items, spans = planned.items[index][low:high], planned.spans[index][low:high]
    total_ms = int(block_steps(spans).sum()) * family.blocks_an_item * step_ms
    hands = max(math.ceil(min(total_ms / pass_ms, len(items))), 1)
    check_count(hands)
    order = (np.arange(len(items)) % hands).argsort(kind="stable")
    items[:], spans[:] = items[order], spans[order]
    passes, start = [], low * family.blocks_an_item
    for hand in np.array_split(block_steps(spans) * step_ms, hands):
        block_ms = hand.repeat(family.blocks_an_item)
        passes += [
            Pass(index, start + first, end - first, max(ms, float(block_ms[first]) * family.resident))
            for first, end, ms in equal_parts(block_ms, _UNEVENNESS * pass_ms)
        ]
        start += len(block_ms)
    return passes


def equal_parts(costs: HostArray, most: float) -> list[tuple[int, int, float]]:
    """(first, end, cost) of the fewest runs of about equal cost that stay within `most`, but for one element."""
    if not len(costs):
        return []
    sums = np.append(0, costs.cumsum())
    count = math.ceil(min(sums[-1] / most, len(costs)))
    if count <= 1:
        return [(0, len(costs), float(sums[-1]))]
    check_count(count)
    bounds = np.unique([0, *np.searchsorted(sums, sums[-1] * np.arange(1, count) / count), len(costs)])
    return list(zip(bounds[:-1].tolist(), bounds[1:].tolist(), np.diff(sums[bounds]).tolist(), strict=True))


def check_count(passes: int) -> None:
    if passes > MAX_PASSES:
        raise Unsupported(f"expected work that takes at most {MAX_PASSES} chunks on this device, got {passes} or more")


def _reuse_slots(planned: Schedule, item_rounds: list[HostArray], slots: int) -> HostArray:
    """Sort items and their rounds by round, and number each round's slots from 0. Returns the merges' rounds."""
    tokens, merges = planned.tokens, planned.merges
    tile_rounds = np.full(len(tokens), -1)
    for items, spans, rounds in zip(planned.items, planned.spans, item_rounds, strict=True):
        tile_rounds[items[:, FIELD["token_start"]]] = rounds
        order = np.argsort(rounds, kind="stable")
        items[:], spans[:], rounds[:] = items[order], spans[order], rounds[order]
    # Slots rise with the queries, and so do the rounds of the tiles that have any.
    queries = merges[:, 0]
    merge_rounds: HostArray = np.maximum.accumulate(tile_rounds)[queries]
    merges[:, 1] -= merge_rounds * slots
    tokens[queries, TOKEN_SLOT] = merges[:, 1]
    return merge_rounds
