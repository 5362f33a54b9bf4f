"""Holding one planned batch on a device and running it. Plans and the one-shot calls are built on this."""

from dataclasses import asdict, replace
from typing import Any

from ...backends import HOST, Array
from ...errors import Unsupported
from ...kernel import compile_all
from ..call import Call
from ..plan import Plan, PlanInfo
from . import host, launch
from .batch import Batch
from .operands import Operands, gather_operands
from .passes import record_passes
from .planner import Planner, Work
from .spec import Spec
from .work_memory import WorkMemory

_NO_ARRAYS_YET = (2**31, 2**31)


class Runner(Plan):
    """A run's inputs are q, k, v, k_scale, v_scale, sinks and the ALiBi slopes."""

    _batch: Batch

    def __init__(self, planner: Planner, spec: Spec, stream: int | None, workspace: Any = None) -> None:
        super().__init__(planner.op, planner.device)
        if self.device is HOST and planner.forced is not None:
            raise Unsupported(f"{self._op}: expected no kernel= on cpu, got {planner.forced!r}")
        self._planner, self._spec, self._options = planner, spec, planner.options
        self._store = WorkMemory(self._op, self.device, workspace, stream)
        self._work: Work | None = None
        self._shared_prefixes = 0
        # What the prepared launches depend on, and the smallest q and pool that they were prepared for.
        self._signature: object = None
        self._smallest = _NO_ARRAYS_YET
        # For the last run that was recorded, the place of each pass among its launches.
        self._places: list[int] = []
        # The values of k_scale, v_scale, sinks and the slopes for a run that gives none.
        self._defaults: tuple[Any, ...] = (None,) * 4

    @property
    def workspace_bytes(self) -> int:
        """The scratch for split results, which is what a caller's `workspace` must hold."""
        return 0 if self._work is None else self._work.partial_bytes(self._spec)

    @property
    def info(self) -> PlanInfo:
        options, spec, capacity, work = self._options, self._spec, self._planner.capacity, self._work
        configuration = {
            "num_heads": spec.heads,
            "num_kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "v_head_dim": spec.v_head_dim,
            "dtype": spec.dtype.name,
            "kv_dtype": spec.kv_dtype.name,
            "page_size": spec.page_size or None,
            "layout": options.layout,
            "causal": options.causal,
            "batch_invariant": options.batch_invariant,
            "capacities": capacity and asdict(capacity),
            "shared_prefixes": self._shared_prefixes,
        }
        names = ["numpy"] if work is None else map(work.kernel_name, work.passes)
        return PlanInfo(configuration, self.device.backend, tuple(dict.fromkeys(names)))

    def close(self) -> None:
        super().close()
        self._store, self._defaults = WorkMemory(self._op, self.device, None, None), (None,) * 4

    def _adopt(self, batch: Batch, levels: Any, stream: int | None) -> None:
        """Plan a batch and make it current. Whatever can fail comes before the first change."""
        planner, spec = self._planner, self._spec
        if capacity := planner.capacity:
            capacity.check(self._op, batch)
        if batch.masks is not None and not spec.masked:
            spec = replace(spec, masked=True)
        prefixes = planner.shared_prefixes(spec, batch, levels)
        if self.device is HOST:
            self._spec, self._batch, self._shared_prefixes = spec, batch, len(prefixes)
            return
        # One query each reaches only the first family. Otherwise all are compiled now, so that no length waits later.
        kernels = self._work.kernels if self._work and spec is self._spec else planner.kernels(spec)
        reachable = kernels.families[:1] if not capacity and batch.is_decode and not prefixes else kernels.families
        compile_all(self.device, [*(family.kernel for family in reachable), kernels.merge])
        work = planner.plan(spec, kernels, batch, prefixes)
        if work.lists.copied:
            compile_all(self.device, {copied.kernel for copied in work.lists.copied})
        if self._store.store(work, work.partial_bytes(spec), stream):
            self._own(self._store.work, self._store.partials, self._store.borrowed, self._defaults)
        self._spec, self._batch, self._work, self._shared_prefixes = spec, batch, work, work.shared_prefixes
        if capacity and work.lists.copied:
            # A graph that was captured with other arrays does not copy these.
            call = Call(self._op, self.device, stream)
            for copied in work.lists.copied:
                copied.record(call, self._store.work)
            call.finish()

        pool = batch.pool_needed
        exact = None if capacity else (batch.total_queries, 0 if spec.page_size else pool)
        # Estimates count only roughly, or launches would be prepared anew as the keys grow by one.
        passes = [one._replace(ms=self._share(one.ms)) if one.ms else one for one in work.passes]
        signature = (spec, passes, exact, [(place, array.key) for place, array in work.lists.copied])
        if signature != self._signature or batch.total_queries > self._smallest[0] or pool > self._smallest[1]:
            self._signature = signature
            self._forget_launches()

    def _share(self, ms: float) -> float:
        """The part of a submit that a pass takes up."""
        return round(ms / self._planner.pass_ms, 2)

    def _forget_launches(self) -> None:
        super()._forget_launches()
        self._smallest = _NO_ARRAYS_YET

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        self._store.submit(launches, stream, keep)

    def _attend_on_host(self, operands: Operands) -> None:
        host.attend(self._spec, self._options, self._batch, operands)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        capacity, work, store = self._planner.capacity, self._work, self._store
        most_queries = capacity.q_tokens if capacity else None
        operands = gather_operands(call, self._spec, self._options, self._batch, most_queries, inputs, outs)
        if work is None:
            call.launches.append(lambda: self._attend_on_host(operands))
            return operands.results
        spec = operands.specialise(self._spec)
        kernels = work.kernels if spec is self._spec else self._planner.kernels(spec)
        for copied in work.lists.copied:
            copied.record(call, store.work)
        values = launch.shared_values(spec, self._options, operands, store.work, store.partials)
        self._places = record_passes(call, spec, kernels, work.passes, values, exact=not capacity)
        for place, one in zip(self._places, work.passes, strict=True):
            if one.ms:
                call.launches[place] = self.device.weighed(call.launches[place], self._share(one.ms))
        self._smallest = (min(self._smallest[0], operands.q_rows), min(self._smallest[1], operands.pool_size(spec)))
        return operands.results
