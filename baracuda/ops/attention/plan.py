"""AttentionPlan: one scheduled batch on a device. The attention functions run through it too."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ...backends import HOST, Array, Device
from ...errors import InvalidInput, Unsupported
from ...kernel import compile_all
from ...layouts import PageTable, table_arrays, whole_number
from ..call import Call, current_stream, find_device
from ..plan import Plan, PlanInfo
from . import host, launch
from .batch import Batch, DeviceBatch, make_batch
from .kernels import KernelSet, choose_kernels, reached_by
from .operands import Operands, gather_operands, upload_option
from .schedule.capacity import Capacity
from .schedule.cascade import shared_prefixes
from .schedule.on_device import scheduling_kernel
from .schedule.tile_scheduler import TileScheduler
from .spec import MAX_LENGTH, Options, Spec, switch
from .watchdog import cutting
from .work_memory import WorkMemory

_NO_ARRAYS_YET = (2**31, 2**31)


def _max_queries(capacity: Capacity | None) -> int | None:
    return capacity.q_tokens if capacity else None


class AttentionPlan(Plan):
    """Attention for one batch at a time: `update` once a step, `run` once a layer.

    `table` is a PageTable, or the lengths of ragged keys. With `max_seqs`, `max_q_tokens` and `max_pages` (page ids
    in the whole table), a captured run stays valid across every update within them. `max_q_len` leaves out the
    kernels that only longer queries would use. `workspace` is a device array of at least `workspace_bytes`, which
    plans that run one after another may share. `kernel` forces a family.
    """

    _batch: Batch | DeviceBatch
    _work: WorkMemory
    _max_q_len: int | None
    _defaults: tuple[Any, ...]

    def __init__(
        self,
        table: Any,
        q_lens: Any = None,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: Any,
        kv_dtype: Any = None,
        v_head_dim: int | None = None,
        max_seqs: int | None = None,
        max_q_tokens: int | None = None,
        max_pages: int | None = None,
        workspace: Any = None,
        kernel: str | None = None,
        device: Any = None,
        stream: Any = None,
        max_q_len: int | None = None,
        **options: Any,
    ) -> None:
        op, paged = "AttentionPlan", isinstance(table, PageTable)
        device = find_device(op, device, (workspace, *(table_arrays(table).values() if paged else [table]), q_lens))
        chosen, handle = Options.parse(op, options), device.resolve_stream(stream, op)
        page_size = table.page_size if paged else 0
        spec = Spec.parse(op, chosen, num_heads, num_kv_heads, head_dim, v_head_dim, dtype, kv_dtype, page_size)
        capacity = None
        if any(limit is not None for limit in (max_seqs, max_q_tokens, max_pages)):
            sizes = make_batch(op, device, table, q_lens, Options(), max_queries=MAX_LENGTH)
            sizes = sizes.read() if device is HOST and isinstance(sizes, DeviceBatch) else sizes
            capacity = Capacity.given(op, sizes, max_seqs, max_q_tokens, max_pages)
        batch = make_batch(op, device, table, q_lens, chosen, max_queries=_max_queries(capacity))
        self._prepare(op, device, spec, chosen, kernel, capacity, workspace, handle)
        if max_q_len is not None:
            max_q_len = whole_number(op, "max_q_len", max_q_len, 1)
            # A shared prefix has the queries of many sequences.
            self._max_q_len = None if chosen.cascade else max_q_len
        elif capacity and capacity.q_tokens <= capacity.seqs and not chosen.cascade:
            self._max_q_len = 1 if batch.max_q_len <= 1 or isinstance(batch.q_lens, Array) else None
        # Host arrays among the options go to the device once, not with every run.
        call = Call(op, device, handle)
        self._defaults = (
            upload_option(call, "k_scale", chosen.k_scale, spec.kv_heads),
            upload_option(call, "v_scale", chosen.v_scale, spec.kv_heads),
            upload_option(call, "sinks", chosen.sinks, spec.heads),
            upload_option(call, "alibi_slopes", chosen.alibi_slopes, spec.heads),
        )
        self._adopt(batch, chosen, handle)

    @classmethod
    def _for_call(
        cls, call: Call, spec: Spec, options: Options, batch: Batch | DeviceBatch, kernel: Any, workspace: Any
    ) -> "AttentionPlan":
        """A function's plan. A function has no update, so each run reads all of the lengths that are on the device."""
        plan, options = cls.__new__(cls), replace(options, k_scale=None, v_scale=None, sinks=None, alibi_slopes=None)
        plan._prepare(call.op, call.device, spec, options, kernel, None, workspace, call.stream)
        plan._schedules_each_run = True
        plan._adopt(batch, options, call.stream)
        return plan

    def update(
        self,
        table: Any,
        q_lens: Any = None,
        mask: Any = None,
        *,
        q_positions: Any = None,
        kv_positions: Any = None,
        levels: Any = None,
        stream: Any = None,
        causal: Any = None,
    ) -> None:
        """Plan the next batch. `mask` and `levels` hold for it alone; positions and `causal` stay until replaced."""
        op, spec, old, capacity = self._op, self._spec, self._options, self._scheduler.capacity
        self._check_open()
        page_size = table.page_size if isinstance(table, PageTable) else 0
        if page_size != spec.page_size:
            wanted = f"a PageTable with pages of {spec.page_size}" if spec.page_size else "the lengths of ragged keys"
            raise InvalidInput(f"{op}: expected {wanted}, got {table!r:.60}")
        if not spec.positions and (q_positions is not None or kv_positions is not None):
            raise InvalidInput(f"{op}: expected no positions, since the plan was built without them")
        if levels is not None and not old.cascade:
            raise InvalidInput(f"{op}: expected no levels, since the plan was built without cascade=True")
        if mask is not None and not spec.masked and capacity:
            raise InvalidInput(f"{op}: expected no mask, since the plan was built with capacities and without one")
        options = replace(
            old,
            mask=mask,
            levels=levels,
            q_positions=old.q_positions if q_positions is None else q_positions,
            kv_positions=old.kv_positions if kv_positions is None else kv_positions,
            causal=old.causal if causal is None else switch(op, "causal", causal),
        )
        batch = make_batch(op, self.device, table, q_lens, options, max_queries=_max_queries(capacity))
        self._adopt(batch, options, handle := self.device.resolve_stream(stream, op))
        self._graph_updates |= isinstance(batch, DeviceBatch) and self.device.is_capturing(handle)

    def run(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        out: Any = None,
        lse_out: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        sinks: Any = None,
        stream: Any = None,
    ) -> Any:
        """The output, or (output, lse) with `return_lse` or `lse_out`."""
        table = self._batch.table
        if table is not None:
            table.check_fresh(self._op)
        if type(out) is tuple and len(out) == 2 and lse_out is None:
            out, lse_out = out
        outs = (out, lse_out) if lse_out is not None or self._options.return_lse else (out,)
        given = self._defaults
        k_scale = given[0] if k_scale is None else k_scale
        v_scale = given[1] if v_scale is None else v_scale
        idle = 0 if self._graph_updates else self._idle_passes
        if idle:
            stream = current_stream(self._op, self.device, q, stream)
            # CUDA's default stream is never captured.
            idle = 0 if stream != 0 and self.device.is_capturing(stream) else idle
        sinks = given[2] if sinks is None else sinks
        return self._run((q, k, v, k_scale, v_scale, sinks, given[3], idle), outs, stream)

    def can_implement(self, q: Any, k: Any, v: Any) -> bool:
        """Whether `run` would take these arrays."""
        return self._accepts((q, k, v, *self._defaults, 0), (None,))

    @property
    def workspace_bytes(self) -> int:
        """The scratch for split results, which is what a caller's `workspace` must hold."""
        return self._work.workspace_bytes

    @property
    def info(self) -> PlanInfo:
        options, spec, capacity, kernels = self._options, self._spec, self._scheduler.capacity, self._kernels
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
        names = ["numpy"] if kernels is None else [one.kernel_name(kernels) for one in self._passes]
        return PlanInfo(configuration, self.device.backend, tuple(dict.fromkeys(names)))

    def close(self) -> None:
        super().close()
        self._work, self._defaults = self._work.emptied(), (None,) * 4

    def _prepare(
        self,
        op: str,
        device: Device,
        spec: Spec,
        options: Options,
        kernel: Any,
        capacity: Capacity | None,
        workspace: Any,
        stream: int | None,
    ) -> None:
        super().__init__(op, device)
        if device is HOST and kernel is not None:
            raise Unsupported(f"{op}: expected no kernel= on cpu, got {kernel!r}")
        self._spec, self._options, self._forced = spec, options, None if kernel is None else str(kernel)
        self._scheduler = TileScheduler(op, device, capacity, tight=workspace is not None)
        self._work = WorkMemory(op, device, workspace, stream)
        self._max_q_len = None
        self._schedules_each_run = False
        # k_scale, v_scale, sinks and the ALiBi slopes, for a run that gives none.
        self._defaults = (None,) * 4
        self._kernels: KernelSet | None = None
        self._passes: list[launch.Pass] = []
        # A bit for each pass that the batch gives no work. Only a graph needs those, for later batches.
        self._idle_passes = 0
        # Once a graph has captured an update, the host cannot tell which batch the work list holds.
        self._graph_updates = False
        # What the remembered launches depend on, and the smallest q and pool that they were recorded for.
        self._signature: object = None
        self._smallest = _NO_ARRAYS_YET

    def _kernels_for(self, spec: Spec) -> KernelSet:
        return choose_kernels(self._op, spec, self.device.limits, self._forced, self._max_q_len)

    def _adopt(self, batch: Batch | DeviceBatch, options: Options, stream: int | None) -> None:
        """Schedule a batch and make it current. Whatever can fail comes before the first change."""
        op, device, spec, capacity = self._op, self.device, self._spec, self._scheduler.capacity
        if capacity:
            capacity.check(op, batch)
        if batch.masks is not None and not spec.masked:
            spec = replace(spec, masked=True)
        prefixes = shared_prefixes(op, device, spec, options, batch)
        if device is HOST:
            batch = batch if isinstance(batch, Batch) or self._schedules_each_run else batch.frozen()
            self._shared_prefixes, launched = len(prefixes), None
        else:
            launched = self._schedule(spec, options, batch, prefixes, stream)
        self._spec, self._options, self._batch = spec, options, batch

        pool, on_device = batch.pool_needed, isinstance(batch, DeviceBatch)
        exact = None if capacity else (batch.total_queries, 0 if spec.page_size else pool, on_device)
        signature = (spec, launched, exact)
        if signature != self._signature or batch.total_queries > self._smallest[0] or pool > self._smallest[1]:
            self._signature = signature
            self._forget_launches()

    def _schedule(self, spec: Spec, options: Options, batch: Batch | DeviceBatch, prefixes: Any, stream: Any) -> object:
        """Put the batch's work list on the GPU. Returns what a run's launches depend on."""
        device, capacity = self.device, self._scheduler.capacity
        kernels = self._kernels if self._kernels and spec is self._spec else self._kernels_for(spec)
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
        if self._work.store(spec, schedule, extent, stream, fill=not self._schedules_each_run):
            self._own(*self._work.held, self._defaults)
        self._kernels, self._passes, self._shared_prefixes = kernels, passes, schedule.shared_prefixes
        needed_now = (*schedule.extent.blocks, schedule.extent.merges)
        self._idle_passes = sum(1 << i for i, one in enumerate(passes) if not needed_now[one.family])
        return passes, [(place, array.key) for place, array in schedule.lists.copied]

    def _forget_launches(self) -> None:
        super()._forget_launches()
        self._smallest = _NO_ARRAYS_YET

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        self._work.submit(launches, stream, keep)

    def _attend_on_host(self, operands: Operands) -> None:
        batch = self._batch
        host.attend(self._spec, self._options, batch if isinstance(batch, Batch) else batch.read(), operands)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        """The inputs are q, k, v, k_scale, v_scale, sinks, the ALiBi slopes and the passes to leave out."""
        capacity, batch, work = self._scheduler.capacity, self._batch, self._work
        operands = gather_operands(call, self._spec, self._options, batch, _max_queries(capacity), inputs[:-1], outs)
        spec = operands.specialise(self._spec)
        self._smallest = (min(self._smallest[0], operands.q_rows), min(self._smallest[1], operands.pool_size(spec)))
        if call.on_cpu:
            call.launches.append(partial(self._attend_on_host, operands))
            return operands.results
        work.record_refresh(call, whole=self._schedules_each_run)
        values = launch.shared_values(spec, self._options, operands, work.words, work.partials)
        exact = not capacity and isinstance(batch, Batch)
        passes = [one for i, one in enumerate(self._passes) if not inputs[-1] >> i & 1]
        launch.record_passes(call, spec, self._kernels_for(spec), passes, values, exact)
        return operands.results
