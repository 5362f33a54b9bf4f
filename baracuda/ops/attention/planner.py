"""From a batch to all that a run of it needs: kernels, a work list, room and passes. It holds no device memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...backends import Device
from ...errors import Error, InvalidInput
from . import calibration, cutting, launch, passes
from .batch import Batch
from .capacity import Capacity, rounded_up
from .cascade import Prefix, find_prefixes, stated_prefixes
from .family import Family
from .index_lists import IndexLists, add_index_lists
from .launch import KernelSet
from .passes import Pass
from .schedule import Schedule, schedule
from .spec import Options, Spec
from .work import Extent, Writer, slot_bytes

# The longest that a submit should take, where the caller does not say.
DEFAULT_MAX_MS = 100.0
# Passes are planned to take this part of the longest time allowed. The rest is for the model's error.
FILL = 0.6


@dataclass(frozen=True)
class Work:
    """A planned batch on a GPU."""

    kernels: KernelSet
    writer: Writer
    lists: IndexLists
    room: Extent
    passes: list[Pass]
    shared_prefixes: int

    def kernel_name(self, one: Pass) -> str:
        return "merge" if one.family == passes.MERGE else self.kernels.families[one.family].name

    def partial_bytes(self, spec: Spec) -> int:
        return self.room.slots * slot_bytes(spec)


@dataclass
class Planner:
    op: str
    device: Device
    options: Options
    forced: str | None = None
    capacity: Capacity | None = None
    # Whether no batch can reach a family but the first.
    decode_only: bool = False
    # Whether the scratch is the caller's, which must not have to hold more than a batch needs.
    tight: bool = False
    # With None, work is cut only on wgpu, whose adapters often drive a display.
    max_ms: float | None = None
    # Whether to estimate the time of work that is surely short.
    always_timed: bool = False
    _reserved: Extent | None = None

    @property
    def pass_ms(self) -> float:
        return FILL * (self.max_ms or DEFAULT_MAX_MS)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise type(error)(f"{self.op}: {error}") from None

    def kernels(self, spec: Spec) -> KernelSet:
        with self.naming_errors():
            kernels = launch.choose_kernels(spec, self.device.limits, self.forced and str(self.forced))
        return replace(kernels, families=kernels.families[:1]) if self.decode_only else kernels

    def shared_prefixes(self, spec: Spec, batch: Batch, levels: Any) -> list[Prefix]:
        options = self.options
        if not options.cascade:
            return []
        if batch.table is None or batch.table.on_device:
            raise InvalidInput(f"{self.op}: expected a PageTable on the host for cascade, got {batch.table or 'none'}")
        stated = None if levels is None else stated_prefixes(self.op, batch.table, levels)
        # Masks and key positions belong to single sequences, so with them no work can be shared.
        if options.batch_invariant or batch.masks is not None or batch.kv_positions is not None:
            return []
        if stated is not None:
            return stated
        # A sequence whose own queries fill large tiles has nothing to gain.
        few = (batch.q_lens > 0) & (batch.q_lens * spec.group <= max(64, spec.group))
        return find_prefixes(batch.table, np.flatnonzero(few))

    def plan(self, spec: Spec, kernels: KernelSet, batch: Batch, prefixes: list[Prefix]) -> Work:
        planned, lists, extent = self._schedule(spec, kernels.families, batch, prefixes)
        if self.capacity is None:
            room = self._room_for(extent)
        else:
            room = self._reserved = self._reserved or self.capacity.extent(
                spec, self.options, kernels.families, extent, batch
            )
            if not extent.fits(room):
                if prefixes:
                    return self.plan(spec, kernels, batch, [])
                raise InvalidInput(
                    f"{self.op}: expected masks, positions and splits that fit the plan's {room}, got {extent}; "
                    "build the plan with a batch as large as this one"
                )
        work = Work(kernels, planned.writer, lists, room, passes.whole_passes(kernels.families, room), len(prefixes))
        limits = self.device.limits
        # With lengths on the device, the time is unknown, and its bound is most often far too high.
        if (self.max_ms is None and limits.backend != "wgpu") or batch.device_lengths is not None:
            return work
        if not any(extent.blocks):
            return work
        short = calibration.slowest_ms(spec, kernels.families, planned.spans, limits) <= self.pass_ms
        needs_rounds = self.capacity is None and extent.slots > cutting.most_slots(spec, limits)
        if short and not needs_rounds and not self.always_timed:
            return work
        with self.naming_errors():
            return self._cut(work, planned, spec, batch)

    def _room_for(self, extent: Extent) -> Extent:
        return replace(rounded_up(extent), slots=extent.slots) if self.tight else rounded_up(extent)

    def _schedule(
        self, spec: Spec, families: tuple[Family, ...], batch: Batch, prefixes: list[Prefix]
    ) -> tuple[Schedule, IndexLists, Extent]:
        padded = self.capacity.q_tokens if self.capacity else 0
        planned = schedule(spec, self.options, families, batch, prefixes, padded)
        lists = add_index_lists(planned.writer, batch, self.device)
        extent = planned.extent
        return planned, lists, Extent(extent.blocks, extent.merges, extent.slots, planned.writer.size)

    def _cut(self, work: Work, planned: Schedule, spec: Spec, batch: Batch) -> Work:
        families, lists, slots = work.kernels.families, work.lists, cutting.most_slots(spec, self.device.limits)
        pace = calibration.measure_pace(self.device, spec, work.kernels, planned.extent.blocks)
        fixed = self.capacity is not None or work.shared_prefixes > 0
        if not (fixed or self.tight or self.options.batch_invariant):
            longest = batch.most_keys
            shortened = tuple(
                cutting.with_short_blocks(family, step_ms, self.pass_ms, longest, slots)
                if cutting.needs_short_blocks(spans, family, step_ms, self.pass_ms)
                else family
                for family, spans, step_ms in zip(families, planned.spans, pace.step_ms, strict=True)
            )
            if shortened != families:
                planned, lists, _ = self._schedule(spec, shortened, batch, [])
        cut, slots = cutting.timed_passes(planned, families, pace, self.pass_ms, work.room if fixed else None, slots)
        room = work.room if fixed else replace(planned.extent, slots=slots, words=planned.writer.size)
        return replace(work, writer=planned.writer, lists=lists, room=room, passes=cut)
