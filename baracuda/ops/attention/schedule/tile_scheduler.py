"""A plan's way from each batch to a work list that fits what the plan has reserved."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....backends import Device
from ....errors import InvalidInput
from ..batch import Batch, DeviceBatch
from ..kernels.family import Family
from ..spec import Options, Spec
from ..work_list import Extent
from .capacity import Capacity, rounded_up
from .cascade import Prefix
from .on_device import DeviceSchedule, schedule_on_device
from .on_host import HostSchedule, schedule_on_host

Schedule = HostSchedule | DeviceSchedule


@dataclass
class TileScheduler:
    op: str
    device: Device
    capacity: Capacity | None = None
    # Whether the scratch is the caller's, which must not have to hold more than a batch needs.
    tight: bool = False
    _reserved: Extent | None = None

    def schedule(
        self,
        spec: Spec,
        options: Options,
        families: tuple[Family, ...],
        batch: Batch | DeviceBatch,
        prefixes: Sequence[Prefix] = (),
    ) -> tuple[Schedule, Extent]:
        """The schedule, and the extent for which to allocate and launch."""
        capacity = self.capacity
        made: Schedule
        if isinstance(batch, DeviceBatch):
            made = schedule_on_device(self.device, spec, options, families, batch, capacity)
        else:
            padded = capacity.q_tokens if capacity else 0
            made = schedule_on_host(self.device, spec, options, families, batch, prefixes, padded)
        needed = made.extent
        if capacity is None:
            return made, replace(rounded_up(needed), partials=needed.partials) if self.tight else rounded_up(needed)
        reserved = self._reserved = self._reserved or capacity.extent(spec, options, families, needed, batch)
        if needed.fits(reserved):
            return made, reserved
        if prefixes:
            return self.schedule(spec, options, families, batch)
        raise InvalidInput(
            f"{self.op}: expected masks, positions and splits that fit the plan's {reserved}, got {needed}; "
            "build the plan with a batch as large as this one, whose lengths lie where these do"
        )
