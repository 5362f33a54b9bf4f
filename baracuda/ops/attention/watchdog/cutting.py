"""Cutting a work list into passes that each end within a given time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....arithmetic import ceil_div
from ....backends import Limits
from ....dtypes import HostArray
from ....errors import Unsupported
from .. import launch
from ..batch import Batch, DeviceBatch
from ..kernels import KernelSet
from ..kernels.family import Family
from ..launch import MERGE, Pass
from ..schedule.on_host import HostSchedule, schedule_on_host
from ..schedule.tile_scheduler import Schedule, TileScheduler
from ..spec import Options, Spec
from ..work_list import FIELD, Extent, Writer, partial_bytes
from . import calibration
from .calibration import Pace, block_costs

# The longest that a submit should take, where the caller does not say.
DEFAULT_MAX_MS = 100.0
# Passes are planned to take this part of the longest time allowed. The rest is for the model's error.
FILL = 0.6
MAX_PASSES = 100_000
# Split keys' partial results take about this much at most, which wgpu's pool keeps for the next call. Beyond it,
# the queries go in rounds that reuse it.
_SCRATCH_BYTES = 56 << 20
# To bound the tail effect, a block may take only this part of a pass.
_BLOCK_SHARE = 1 / 6
# Unless there are short blocks to fill the tail, as in a causal triangle.
_GRADED_BLOCK_SHARE = 3 / 4
# How far one pass may exceed the average.
_UNEVENNESS = 1.15
_MIN_SPLIT_KEYS = 256


@dataclass(frozen=True)
class Problem:
    scheduler: TileScheduler
    spec: Spec
    options: Options
    kernels: KernelSet
    batch: Batch | DeviceBatch
    max_ms: float = DEFAULT_MAX_MS
    # Whether to estimate the time of work that is surely short.
    always_timed: bool = False


def timed_passes(problem: Problem, schedule: Schedule, extent: Extent) -> tuple[Schedule, Extent, list[Pass]]:
    """The schedule and its extent, changed where keys must be split further, and the passes that run it."""
    scheduler, spec, batch, families = problem.scheduler, problem.spec, problem.batch, problem.kernels.families
    device, pass_ms = scheduler.device, FILL * problem.max_ms
    # With lengths on the device, the time is unknown, and its bound is most often far too high.
    if not isinstance(schedule, HostSchedule) or not isinstance(batch, Batch) or not any(schedule.extent.blocks):
        return schedule, extent, launch.whole_passes(extent)
    partials = max_partials(spec, device.limits)
    short = calibration.slowest_ms(spec, families, schedule.spans, device.limits) <= pass_ms
    if short and not problem.always_timed and (scheduler.capacity or schedule.extent.partials <= partials):
        return schedule, extent, launch.whole_passes(extent)

    op, pace = scheduler.op, calibration.measure_pace(device, spec, problem.kernels, schedule.extent.blocks)
    fixed = scheduler.capacity is not None or schedule.shared_prefixes > 0
    if not (fixed or scheduler.tight or problem.options.batch_invariant):
        shortened = tuple(
            _with_short_blocks(family, ms, pass_ms, batch.max_kv_len, partials)
            if _needs_short_blocks(op, spans, family, ms, pass_ms)
            else family
            for family, spans, ms in zip(families, schedule.spans, pace.key_tile_ms, strict=True)
        )
        if shortened != families:
            schedule = schedule_on_host(device, spec, problem.options, shortened, batch)
    passes = _cut(op, schedule, families, pace, pass_ms, extent if fixed else None, partials)
    if not fixed:
        used = int((schedule.merges[:, 1] + schedule.merges[:, 2]).max(initial=0))
        extent = replace(schedule.extent, partials=used, words=schedule.writer.size)
    if not problem.always_timed:
        # Estimates count only roughly, or a plan would record its launches anew as the keys grow by one.
        passes = [one._replace(share=max(round(one.share, 2), 0.01)) for one in passes]
    return schedule, extent, passes


def max_partials(spec: Spec, limits: Limits) -> int:
    """The partial results of one round. Its last tile may overhang by as many again."""
    return max(min(_SCRATCH_BYTES, limits.binding_bytes // 2) // partial_bytes(spec), 1)


def _with_short_blocks(family: Family, key_tile_ms: float, pass_ms: float, longest: int, partials: int) -> Family:
    """The family with keys split so that no block holds up a pass, as far as `partials` allow for `longest` keys."""
    span = max(int(_BLOCK_SHARE * pass_ms / (key_tile_ms * family.resident)), _MIN_SPLIT_KEYS // family.keys)
    # A power of two, so that noise in the calibration seldom changes the rounding of a result.
    span = 1 << span.bit_length() - 1
    span = max(span, ceil_div(longest, family.keys * max(partials // family.tokens, 1)))
    return replace(family, max_span=min(span, family.max_span))


def whole_ms(spans: HostArray, family: Family, key_tile_ms: float) -> float:
    """The time of a family's items in one launch. However few the blocks, it lasts as long as the longest."""
    costs = block_costs(spans)
    return key_tile_ms * max(int(costs.sum()) * family.blocks_per_item, int(costs.max(initial=0)) * family.resident)


def _needs_short_blocks(op: str, spans: HostArray, family: Family, key_tile_ms: float, pass_ms: float) -> bool:
    if whole_ms(spans, family, key_tile_ms) <= pass_ms:
        return False
    costs = int(spans.sum()) * family.blocks_per_item
    check_count(op, int(costs * min(key_tile_ms / pass_ms, family.keys / _MIN_SPLIT_KEYS)))
    share = _GRADED_BLOCK_SHARE if spans.mean() < 0.6 * spans.max() else _BLOCK_SHARE
    return bool(spans.max() * family.resident * key_tile_ms > share * pass_ms)


def _cut(
    op: str,
    schedule: HostSchedule,
    families: Sequence[Family],
    pace: Pace,
    pass_ms: float,
    reserved: Extent | None,
    partials: int,
) -> list[Pass]:
    """Passes that cover `reserved` stay right for any later batch, and leave the merge whole.

    With none, the schedule is rewritten in place into rounds that reuse the same `partials`.
    """
    writer, merges, partial_share = schedule.writer, schedule.merges, pace.partial_ms / pass_ms
    partials = 1 << 30 if reserved else partials
    item_rounds = [np.maximum(items[:, FIELD["first_partial"]], 0) // partials for items in schedule.items]
    merge_rounds = np.zeros(len(merges), np.int32) if reserved else _reuse_partials(schedule, item_rounds, partials)
    passes: list[Pass] = []
    for current in range(int(merge_rounds.max(initial=0)) + 1):
        for index in launch.launch_order(reserved or schedule.extent):
            # Only in this order does a persistent family's work tile tell its item.
            writer.set_family(index, heads_together=families[index].blocks_per_item)
            low, high = np.searchsorted(item_rounds[index], [current, current + 1]).tolist()
            cut = _deal(op, schedule, index, low, high, families[index], pace.key_tile_ms[index] / pass_ms)
            if reserved:
                last = cut.pop() if cut else Pass(index, 0, 0)
                cut.append(last._replace(size=reserved.blocks[index] - last.first))
            passes += cut
        check_count(op, len(passes))
        if reserved:
            passes += [Pass(MERGE, 0, reserved.merges, schedule.extent.partials * partial_share)] * (
                reserved.merges > 0
            )
            continue
        rows = merges[slice(*np.searchsorted(merge_rounds, [current, current + 1]))]
        for first, end, share in equal_parts(op, rows[:, 2] * partial_share, 1):
            part = Writer(0)
            part.set(merges=part.add(rows[first:end]), merge_count=end - first)
            passes.append(Pass(MERGE, writer.add(part.words()), end - first, share))
    return passes


def _deal(
    op: str, schedule: HostSchedule, index: int, low: int, high: int, family: Family, key_tile_share: float
) -> list[Pass]:
    """Reorder a family's items from `low` to `high` round-robin, in place, so that each pass ends with short ones."""
    items, spans = schedule.items[index][low:high], schedule.spans[index][low:high]
    total = int(block_costs(spans).sum()) * family.blocks_per_item * key_tile_share
    groups = max(math.ceil(min(total, len(items))), 1)
    check_count(op, groups)
    order = (np.arange(len(items)) % groups).argsort(kind="stable")
    items[:], spans[:] = items[order], spans[order]
    passes, start = [], low * family.blocks_per_item
    for group in np.array_split(block_costs(spans) * key_tile_share, groups):
        shares = group.repeat(family.blocks_per_item)
        passes += [
            Pass(index, start + first, end - first, max(share, float(shares[first]) * family.resident))
            for first, end, share in equal_parts(op, shares, _UNEVENNESS)
        ]
        start += len(shares)
    return passes


def equal_parts(op: str, costs: HostArray, limit: float) -> list[tuple[int, int, float]]:
    """(first, end, cost) of the fewest runs of about equal cost that stay within `limit`, but for one element."""
    if not len(costs):
        return []
    sums = np.append(0, costs.cumsum())
    count = math.ceil(min(sums[-1] / limit, len(costs)))
    if count <= 1:
        return [(0, len(costs), float(sums[-1]))]
    check_count(op, count)
    bounds = np.unique([0, *np.searchsorted(sums, sums[-1] * np.arange(1, count) / count), len(costs)])
    return list(zip(bounds[:-1].tolist(), bounds[1:].tolist(), np.diff(sums[bounds]).tolist(), strict=True))


def check_count(op: str, passes: int) -> None:
    if passes > MAX_PASSES:
        raise Unsupported(
            f"{op}: expected work that takes at most {MAX_PASSES} chunks on this device, got {passes} or more"
        )


def _reuse_partials(schedule: HostSchedule, item_rounds: list[HostArray], partials: int) -> HostArray:
    """Sort items and their rounds by round, and number each round's partials from 0. Returns the merges' rounds."""
    merges, firsts = schedule.merges, FIELD["first_partial"]
    # A merge belongs to the round of its tile, which is the last whose partials start no later than its own.
    tile_starts = np.unique(np.concatenate([items[:, firsts] for items in schedule.items]))
    merge_rounds: HostArray = tile_starts[tile_starts.searchsorted(merges[:, 1], "right") - 1] // partials
    merges[:, 1] -= merge_rounds * partials
    for items, spans, rounds in zip(schedule.items, schedule.spans, item_rounds, strict=True):
        if len(items):
            items[:, firsts] -= rounds * partials
            order = np.argsort(rounds, kind="stable")
            items[:], spans[:], rounds[:] = items[order], spans[order], rounds[order]
    return merge_rounds
