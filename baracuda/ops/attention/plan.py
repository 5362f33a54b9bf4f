"""AttentionPlan: one scheduled batch on a device. The attention functions run through it too."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ...backends import HOST, Array, Device
from ...errors import InvalidInput, Unsupported
from ...layouts import PageTable, table_arrays, whole_number
from ..call import Call, current_stream, find_device
from ..plan import Plan, PlanInfo
from . import host, launch
from .batch import Batch, DeviceBatch, make_batch
from .kernels import KernelSet, choose_kernels
from .operands import Operands, gather_operands, upload_option
from .schedule.capacity import Capacity
from .schedule.cascade import shared_prefixes
from .scheduled_work import ScheduledWork
from .spec import MAX_LENGTH, Options, Spec, switch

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
    _works: list[ScheduledWork]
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
            upload_option(
                call, "q_scale", chosen.q_scale, spec.kv_heads if spec.q_token_scales is None else spec.heads
            ),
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
        plan = cls.__new__(cls)
        options = replace(options, q_scale=None, k_scale=None, v_scale=None, sinks=None, alibi_slopes=None)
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
        op, spec, old, capacity = self._op, self._spec, self._options, self._capacity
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
        q_scale: Any = None,
    ) -> Any:
        """The output, or (output, lse) with `return_lse` or `lse_out`."""
        table = self._batch.table
        if table is not None:
            table.check_fresh(self._op)
        if type(out) is tuple and len(out) == 2 and lse_out is None:
            out, lse_out = out
        outs = (out, lse_out) if lse_out is not None or self._options.return_lse else (out,)
        given = self._defaults
        q_scale = given[0] if q_scale is None else q_scale
        k_scale = given[1] if k_scale is None else k_scale
        v_scale = given[2] if v_scale is None else v_scale
        sinks = given[3] if sinks is None else sinks
        eager = "" if self._graph_updates else self._works[0].eager_key
        if eager:
            if self.device.limits.backend == "cuda":
                stream = current_stream(self._op, self.device, q, stream)
            # CUDA's default stream is never captured.
            eager = "" if stream != 0 and self.device.is_capturing(stream) else eager
        return self._run((q, k, v, q_scale, k_scale, v_scale, sinks, given[4], eager), outs, stream)

    def can_implement(self, q: Any, k: Any, v: Any) -> bool:
        """Whether `run` would take these arrays."""
        return self._accepts((q, k, v, *self._defaults, None), (None,))

    @property
    def workspace_bytes(self) -> int:
        """The scratch for split results, which is what a caller's `workspace` must hold."""
        return self._works[0].memory.workspace_bytes

    @property
    def info(self) -> PlanInfo:
        options, spec, capacity, work = self._options, self._spec, self._capacity, self._works[0]
        configuration = {
            "num_heads": spec.heads,
            "num_kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "v_head_dim": spec.out_dim,
            "dtype": spec.dtype.name,
            "kv_dtype": spec.kv_dtype.name,
            "out_dtype": spec.out_dtype.name,
            "page_size": spec.page_size or None,
            "layout": options.layout,
            "causal": options.causal,
            "batch_invariant": options.batch_invariant,
            "capacities": capacity and asdict(capacity),
            "shared_prefixes": work.shared_prefixes,
        }
        names = ["numpy"] if self.device is HOST else [one.kernel_name(work.kernels) for one in work.passes]
        return PlanInfo(configuration, self.device.backend, tuple(dict.fromkeys(names)))

    def close(self) -> None:
        super().close()
        self._defaults = (None,) * 5
        for work in self._works:
            work.memory = work.memory.emptied()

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
        self._capacity, self._works = capacity, [ScheduledWork(op, device, capacity, workspace, stream)]
        self._max_q_len = None
        self._schedules_each_run = False
        # q_scale, k_scale, v_scale, sinks and the ALiBi slopes, for a run that gives none.
        self._defaults = (None,) * 5
        # Once a graph has captured an update, the host cannot tell which batch the work list holds.
        self._graph_updates = False
        # What the remembered launches depend on, and the smallest q and pool that they were recorded for.
        self._signature: object = None
        self._smallest = _NO_ARRAYS_YET

    @property
    def _nbytes(self) -> int:
        return sum(work.memory.nbytes for work in self._works)

    def _kernels_for(self, spec: Spec) -> KernelSet:
        if (work := self._works[0]).launched and spec is work.spec:
            return work.kernels
        return choose_kernels(self._op, spec, self.device.limits, self._forced, self._max_q_len)

    def _adopt(self, batch: Batch | DeviceBatch, options: Options, stream: int | None) -> None:
        """Schedule a batch and make it current. Whatever can fail comes before the first change."""
        op, device, spec, capacity = self._op, self.device, self._spec, self._capacity
        if capacity:
            capacity.check(op, batch)
        if batch.masks is not None and not spec.masked:
            spec = replace(spec, masked=True)
        prefixes = shared_prefixes(op, device, spec, options, batch)
        if device is HOST:
            batch = batch if isinstance(batch, Batch) or self._schedules_each_run else batch.frozen()
            self._works[0].shared_prefixes = len(prefixes)
        else:
            specs = [spec, *(replace(work.spec, masked=spec.masked) for work in self._works[1:])]
            stores = [
                work.schedule(own, self._kernels_for(own), options, batch, prefixes)
                for work, own in zip(self._works, specs, strict=True)
            ]
            moved = [store(stream, not self._schedules_each_run) for store in stores]
            if any(moved):
                self._own_memory()
        self._spec, self._options, self._batch = spec, options, batch

        pool, on_device = batch.pool_needed, isinstance(batch, DeviceBatch)
        exact = None if capacity else (batch.total_queries, 0 if spec.page_size else pool, on_device)
        signature = (spec, [work.launched for work in self._works], exact)
        if signature != self._signature or batch.total_queries > self._smallest[0] or pool > self._smallest[1]:
            self._signature = signature
            self._forget_launches()

    def _own_memory(self) -> None:
        self._own(*(work.memory.held for work in self._works), self._defaults)

    def _add_work(self, call: Call, spec: Spec, kernels: KernelSet) -> ScheduledWork:
        """Arrays that the plan did not expect may need other tiles. It then keeps a work list for those as well."""
        op, device, options, batch = self._op, self.device, self._options, self._batch
        if isinstance(batch, DeviceBatch) and not self._schedules_each_run and device.is_capturing(call.stream):
            raise Unsupported(
                f"{op}: these arrays need other kernels than it planned for; run it once before a capture"
            )
        work = ScheduledWork(op, device, self._capacity, None, call.stream)
        store = work.schedule(spec, kernels, options, batch, shared_prefixes(op, device, spec, options, batch))
        with device.outside_capture():
            self._works[0].memory.before_run(call.stream)
            store(call.stream, not self._schedules_each_run)
        self._works.append(work)
        self._own_memory()
        return work

    def _forget_launches(self) -> None:
        super()._forget_launches()
        self._smallest = _NO_ARRAYS_YET

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        if stream == self._works[0].memory.stream and len(self._works) == 1:
            return self.device.submit(launches, stream, keep)
        for work in self._works:
            work.memory.before_run(stream)
        self.device.submit(launches, stream, keep)
        for work in self._works:
            work.memory.after_run(stream)

    def _attend_on_host(self, operands: Operands) -> None:
        batch = self._batch
        host.attend(self._spec, self._options, batch if isinstance(batch, Batch) else batch.read(), operands)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        """The inputs are q, k, v, q_scale, k_scale, v_scale, sinks, the ALiBi slopes and the key of the eager passes.

        For `can_implement` the last is None.
        """
        capacity, batch, eager = self._capacity, self._batch, inputs[-1]
        operands = gather_operands(call, self._spec, self._options, batch, _max_queries(capacity), inputs[:-1], outs)
        spec = operands.specialise(self._spec)
        if call.on_cpu:
            call.launches.append(partial(self._attend_on_host, operands))
        else:
            kernels = self._kernels_for(spec)
            work = next((work for work in self._works if work.kernels.tiles == kernels.tiles), None)
            if work is None and eager is None:
                return operands.results
            work = work or self._add_work(call, spec, kernels)
            work.memory.record_refresh(call, whole=self._schedules_each_run)
            values = launch.shared_values(spec, self._options, operands, work.memory.words, work.memory.partials)
            passes = work.eager_passes if eager and work is self._works[0] else work.passes
            launch.record_passes(call, spec, kernels, passes, values, not capacity and isinstance(batch, Batch))
        operands.drop_spare_lanes(call)
        self._smallest = (min(self._smallest[0], operands.q_rows), min(self._smallest[1], operands.pool_size(spec)))
        return operands.results
