"""A plan's batch as a work list for one set of tile sizes."""

from collections.abc import Callable, Sequence
from typing import Any

from ...backends import Device
from ...kernel import compile_all
from . import launch
from .batch import Batch, DeviceBatch
from .kernels import KernelSet, reached_by
from .schedule.capacity import Capacity
from .schedule.cascade import Prefix
from .schedule.on_device import scheduling_kernel
from .schedule.tile_scheduler import TileScheduler
from .spec import MAX_LENGTH, Options, Spec
from .watchdog import cutting
from .work_memory import WorkMemory


class ScheduledWork:
    spec: Spec
    kernels: KernelSet

    def __init__(self, op: str, device: Device, capacity: Capacity | None, workspace: Any, stream: int | None) -> None:
        self._device, self._scheduler = device, TileScheduler(op, device, capacity, tight=workspace is not None)
        self.memory = WorkMemory(op, device, workspace, stream)
        self.passes: list[launch.Pass] = []
        # What this batch needs of them. Only a graph launches the rest, for later batches.
        self.eager_passes: list[launch.Pass] = []
        # Those as a key that is quick to hash; empty if they are all the passes.
        self.eager_key = ""
        self.shared_prefixes = 0
        # What a run's launches depend on.
        self.launched: object = None

    def schedule(
        self, spec: Spec, kernels: KernelSet, options: Options, batch: Batch | DeviceBatch, prefixes: Sequence[Prefix]
    ) -> Callable[[int | None, bool], bool]:
        """Changes nothing yet. The function that it returns does, with `WorkMemory.store`'s arguments and result."""
        device, capacity = self._device, self._scheduler.capacity
        # One query each reaches only the first family. Otherwise all are compiled now, so that no length waits later.
        decoding = not capacity and batch.max_q_len <= 1 and not prefixes
        needed = [family.kernel for family in reached_by(kernels.families, 1 if decoding else MAX_LENGTH)]
        compile_all(
            device, [*needed, kernels.merge, *[scheduling_kernel(device.backend)] * isinstance(batch, DeviceBatch)]
        )
        schedule, extent = self._scheduler.schedule(spec, options, kernels.families, batch, prefixes)
        passes = launch.whole_passes(extent)
        if device.backend == "wgpu":
            problem = cutting.Problem(self._scheduler, spec, options, kernels, batch)
            schedule, extent, passes = cutting.timed_passes(problem, schedule, extent)
        compile_all(device, schedule.lists.kernels if capacity else ())

        def store(stream: int | None, fill: bool) -> bool:
            moved = self.memory.store(spec, schedule, extent, stream, fill)
            self.spec, self.kernels, self.passes, self.shared_prefixes = spec, kernels, passes, schedule.shared_prefixes
            self.launched = passes, [(place, array.key) for place, array in schedule.lists.copied]
            self.eager_passes = launch.needed_passes(passes, schedule.extent, trims=device.backend == "wgpu")
            self.eager_key = "" if self.eager_passes == passes else str(self.eager_passes)
            return moved

        return store
