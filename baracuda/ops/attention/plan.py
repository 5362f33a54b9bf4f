"""AttentionPlan: the serving path, on which every other attention call is built."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ... import backends, dtypes
from ...backends import HOST, Array, HostValue
from ...errors import Error, InvalidInput, Unsupported
from ...kernel import compile_all
from ...layouts import PageTable, whole_number
from ..call import Call, find_device, has_layout
from ..plan import Plan, PlanInfo
from . import host, launch
from .batch import Batch, make_batch
from .capacity import Capacity, rounded_up
from .cascade import Prefix, find_prefixes, stated_prefixes
from .index_lists import IndexLists, add_index_lists
from .launch import KernelSet
from .operands import gather_operands, upload_option
from .schedule import Schedule, schedule
from .spec import Options, Spec
from .work import Extent, partial_row

_EVERYTHING = 2**31 - 1


class AttentionPlan(Plan):
    """Attention for one batch at a time: `update` once a step, `run` once a layer.

    `table` is a PageTable, or the lengths of ragged keys. With `max_seqs`, `max_q_tokens` and `max_pages` (page ids
    in the whole table), a captured run stays valid across every update within them. `workspace` is a device array
    of at least `workspace_bytes`, which plans that run one after another may share. `kernel` forces a family.
    """

    _name = "AttentionPlan"
    _dense = False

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
        **options: Any,
    ) -> None:
        op, paged = self._name, isinstance(table, PageTable)
        on_device = (table.block_table, table.device_lengths) if paged else ()
        super().__init__(op, find_device(op, device, (workspace, *on_device)))
        self._options = chosen = Options.parse(op, options)
        if chosen.cascade and (not paged or table.on_device):
            raise InvalidInput(f"{op}: expected a PageTable on the host for cascade, got {table!r:.60}")
        stored = dtypes.resolve(dtype if kv_dtype is None else kv_dtype, op)
        self._spec = Spec(
            heads=whole_number(op, "num_heads", num_heads),
            kv_heads=whole_number(op, "num_kv_heads", num_kv_heads),
            head_dim=whole_number(op, "head_dim", head_dim),
            v_head_dim=whole_number(op, "v_head_dim", head_dim if v_head_dim is None else v_head_dim),
            dtype=dtypes.resolve(dtype, op),
            kv_dtype=stored,
            page_size=table.page_size if paged else 0,
            masked=chosen.mask is not None,
            positions=chosen.has_positions,
            soft_cap=chosen.soft_cap > 0,
            alibi=chosen.alibi_slopes is not None,
            score_mod=chosen.score_mod,
            k_token_scales=self._expected_scales(chosen.k_scale, stored),
            v_token_scales=self._expected_scales(chosen.v_scale, stored),
        )
        self._spec.check(op)
        self._forced = kernel
        self._stream = self.device.resolve_stream(stream, op)
        self._workspace = None if workspace is None else self._checked_workspace(workspace)
        self._defaults = self._upload_defaults()
        self._work: Array | None = None
        self._partials: Array | None = None
        self._room = Extent((), 0, 0, 0)
        self._kernel_names: tuple[str, ...] = ("numpy",)
        # What the prepared launches depend on, and the smallest q and pool that they were prepared for.
        self._signature: object = None
        self._smallest = (_EVERYTHING, _EVERYTHING)
        self._wait_for_update: Callable[[int | None], None] | None = None
        self._wait_for_run: Callable[[int | None], None] | None = None
        # The caller's device tables. A graph holds this list, so it holds whichever the last update named.
        self._borrowed: list[IndexLists] = []

        positions = (chosen.q_positions, chosen.kv_positions)
        batch = make_batch(op, self.device, table, q_lens, chosen.mask, *positions, dense=self._dense)
        self._capacity = Capacity.given(op, batch, max_seqs, max_q_tokens, max_pages)
        capacity = self._capacity
        self._decode_only = capacity is not None and capacity.q_tokens <= capacity.seqs and self._is_decode(batch)
        self._adopt(batch, chosen.levels, self._stream)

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
    ) -> None:
        """Plan the next batch. `mask` and `levels` hold for that batch alone; positions stay until replaced."""
        op, spec, old = self._op, self._spec, self._options
        self._check_open()
        page_size = table.page_size if isinstance(table, PageTable) else 0
        if page_size != spec.page_size:
            wanted = f"a PageTable with pages of {spec.page_size}" if spec.page_size else "the lengths of ragged keys"
            raise InvalidInput(f"{op}: expected {wanted}, got {table!r:.60}")
        if not spec.positions and (q_positions is not None or kv_positions is not None):
            raise InvalidInput(f"{op}: expected no positions, since the plan was built without them")
        if (levels is not None and not old.cascade) or (old.cascade and table.on_device):
            raise InvalidInput(f"{op}: expected levels only with cascade=True, and for cascade a table on the host")
        if mask is not None and not spec.masked and self._capacity:
            raise InvalidInput(f"{op}: expected no mask, since the plan was built with capacities and without one")
        q_positions = old.q_positions if q_positions is None else q_positions
        kv_positions = old.kv_positions if kv_positions is None else kv_positions
        batch = make_batch(op, self.device, table, q_lens, mask, q_positions, kv_positions)
        self._adopt(batch, levels, self.device.resolve_stream(stream, op))
        if spec.positions:
            self._options = replace(old, q_positions=q_positions, kv_positions=kv_positions)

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
        return self._run(self._inputs(q, k, v, k_scale, v_scale, sinks), outs, stream)

    def can_implement(self, q: Any, k: Any, v: Any) -> bool:
        """Whether `run` would take these arrays."""
        return self._accepts(self._inputs(q, k, v, None, None, None), (None,))

    @property
    def workspace_bytes(self) -> int:
        """The scratch for split results, which is what a caller's `workspace` must hold."""
        return self._partial_bytes(self._room.slots)

    @property
    def info(self) -> PlanInfo:
        options, spec = self._options, self._spec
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
            "capacities": self._capacity and asdict(self._capacity),
            "shared_prefixes": len(self._prefixes),
        }
        return PlanInfo(configuration, self.device.backend, self._kernel_names)

    def close(self) -> None:
        super().close()
        self._work = self._partials = self._workspace = None
        self._borrowed, self._defaults = [], (None,) * 4

    def _inputs(self, q: Any, k: Any, v: Any, k_scale: Any, v_scale: Any, sinks: Any) -> tuple[Any, ...]:
        given = self._defaults
        k_scale = given[0] if k_scale is None else k_scale
        return (
            q,
            k,
            v,
            k_scale,
            given[1] if v_scale is None else v_scale,
            given[2] if sinks is None else sinks,
            given[3],
        )

    def _expected_scales(self, given: Any, stored: dtypes.DType) -> dtypes.DType | None:
        """The type of the per-token scales to compile for. INT8 is expected to come with the cache's."""
        if given is None:
            return dtypes.BF16 if stored == dtypes.I8 else None
        array = backends.view(given, self._op)
        return None if array.ndim < 2 else array.dtype if array.dtype in dtypes.FLOATS else dtypes.F32

    def _upload_defaults(self) -> tuple[Any, ...]:
        """Host arrays among the options go to the device once, not with every run."""
        options, spec = self._options, self._spec
        call = Call(self._op, self.device, self._stream)
        return (
            upload_option(call, "k_scale", options.k_scale, spec.kv_heads),
            upload_option(call, "v_scale", options.v_scale, spec.kv_heads),
            upload_option(call, "sinks", options.sinks, spec.heads),
            upload_option(call, "alibi_slopes", options.alibi_slopes, spec.heads),
        )

    def _checked_workspace(self, workspace: Any) -> Array:
        array = backends.view(workspace, f"{self._op}: workspace")
        misplaced = array.device is not self.device or (isinstance(array, HostValue) and self.device is not HOST)
        if misplaced or not (has_layout(array, "packed") or self.device is HOST):
            raise InvalidInput(
                f"{self._op}: expected a contiguous workspace on {self.device.name}, aligned to 16 bytes, got {array!r}"
            )
        return Array(self.device, array.owner, array.address, (array.nbytes // 4,), dtypes.F32)

    def _partial_bytes(self, slots: int) -> int:
        return 4 * slots * self._spec.heads * partial_row(self._spec)

    def _is_decode(self, batch: Batch) -> bool:
        return bool(batch.q_lens.max(initial=0) <= 1) and not self._options.cascade

    def _kernels(self, spec: Spec) -> KernelSet:
        try:
            kernels = launch.choose_kernels(spec, self.device.limits, self._forced)
        except Error as error:
            raise type(error)(f"{self._op}: {error}") from None
        return replace(kernels, families=kernels.families[:1]) if self._decode_only else kernels

    def _shared_prefixes(self, batch: Batch, levels: Any) -> list[Prefix]:
        options = self._options
        if not options.cascade or batch.table is None:
            return []
        stated = None if levels is None else stated_prefixes(self._op, batch.table, levels)
        # Masks and key positions belong to single sequences, so with them no work can be shared.
        if options.batch_invariant or batch.masks is not None or batch.kv_positions is not None:
            return []
        if stated is not None:
            return stated
        # A sequence whose own queries fill large tiles has nothing to gain.
        few = (batch.q_lens > 0) & (batch.q_lens * self._spec.group <= max(64, self._spec.group))
        return find_prefixes(batch.table, np.flatnonzero(few))

    def _adopt(self, batch: Batch, levels: Any, stream: int | None) -> None:
        """Plan a batch and make it current. Whatever can fail comes before the first change."""
        capacity, spec = self._capacity, self._spec
        if capacity:
            capacity.check(self._op, batch)
        if batch.masks is not None and not spec.masked:
            spec = replace(spec, masked=True)
        prefixes = self._shared_prefixes(batch, levels)
        if self.device is HOST:
            if self._forced is not None:
                raise Unsupported(f"{self._op}: expected no kernel= on cpu, got {self._forced!r}")
            self._batch, self._prefixes = batch, prefixes
            return

        kernels = self._kernels(spec)
        planned, lists, extent = self._schedule(spec, kernels, batch, prefixes)
        room = self._room
        if not capacity:
            room = rounded_up(extent) if self._workspace is None else replace(rounded_up(extent), slots=extent.slots)
        elif self._work is None:
            room = capacity.extent(spec, self._options, kernels.families, extent, int(batch.kv_lens.sum()))
        if prefixes and not extent.fits(room):
            prefixes = []
            planned, lists, extent = self._schedule(spec, kernels, batch, prefixes)
        if not extent.fits(room):
            raise InvalidInput(f"{self._op}: expected masks and positions that fit the plan's {room}, got {extent}")
        if self._workspace is not None and self._workspace.nbytes < self._partial_bytes(room.slots):
            needed, given = self._partial_bytes(room.slots), self._workspace.nbytes
            raise InvalidInput(f"{self._op}: expected a workspace of at least {needed} bytes, got {given}")
        # One query each reaches only the first family. Otherwise all are compiled now, so that no length waits later.
        reachable = kernels.families[:1] if not capacity and self._is_decode(batch) else kernels.families
        compile_all(self.device, [*(family.kernel for family in reachable), kernels.merge])

        self._store(planned, lists, room, stream)
        self._spec, self._batch, self._prefixes, self._room, self._spans = spec, batch, prefixes, room, planned.spans
        used = [kernels.families[index].name for index in launch.launch_order(kernels.families, room.blocks)]
        self._kernel_names = (*used, "merge") if room.merges else tuple(used)
        exact = None if capacity else (batch.total_queries, 0 if spec.page_size else batch.pool_needed)
        copies = [(array.key, offset) for array, offset in lists.copied]
        signature = (spec, room.blocks, room.merges, exact, copies)
        if (
            signature != self._signature
            or batch.total_queries > self._smallest[0]
            or batch.pool_needed > self._smallest[1]
        ):
            self._signature = signature
            self._forget_launches()

    def _schedule(
        self, spec: Spec, kernels: KernelSet, batch: Batch, prefixes: list[Prefix]
    ) -> tuple[Schedule, IndexLists, Extent]:
        padded = self._capacity.q_tokens if self._capacity else 0
        planned = schedule(spec, self._options, kernels.families, batch, prefixes, padded)
        lists = add_index_lists(planned.writer, batch, self.device)
        return planned, lists, replace(planned.extent, words=planned.writer.size)

    def _store(self, planned: Schedule, lists: IndexLists, room: Extent, stream: int | None) -> None:
        device, words = self.device, planned.writer.words()
        partials, work = self._workspace if self._partials is None else self._partials, self._work
        if partials is None or partials.nbytes < self._partial_bytes(room.slots):
            partials = device.empty(self._partial_bytes(room.slots) // 4, dtypes.F32, stream=stream)
        fresh = work is None or work.size < words.size
        if work is None or fresh:
            work = device.empty(room.words, dtypes.I32, stream=stream)
        lists.point(words, work)
        if self._wait_for_run is not None:
            self._wait_for_run(stream)
        if self._wait_for_update is not None and stream != self._stream:
            self._wait_for_update(stream)
        (device.fill_new if fresh else device.write)(work.strided(words.shape), words, stream)
        self._wait_for_update, self._wait_for_run, self._stream = device.fence(stream), None, stream
        self._borrowed[:] = [lists]
        if work is not self._work or partials is not self._partials:
            self._work, self._partials = work, partials
            self._own(work, partials, self._borrowed, self._defaults)

    def _forget_launches(self) -> None:
        super()._forget_launches()
        self._smallest = (_EVERYTHING, _EVERYTHING)

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        if stream == self._stream or self._wait_for_update is None:
            self.device.submit(launches, stream, keep)
            return
        # A run on another stream than the update's is ordered after it, and before the next.
        self._wait_for_update(stream)
        self.device.submit(launches, stream, keep)
        self._wait_for_run = self.device.fence(stream)

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        batch, room, limits = self._batch, self._room, call.limits
        most_queries = self._capacity.q_tokens if self._capacity else None
        operands = gather_operands(call, self._spec, self._options, batch, most_queries, inputs, outs)
        if call.on_cpu:
            call.launches.append(lambda: host.attend(self._spec, self._options, batch, operands))
            return operands.results
        assert self._work is not None and self._partials is not None
        spec = operands.specialise(self._spec)
        kernels = self._kernels(spec)
        for array, offset in self._borrowed[0].copied:
            call.copy(array, self._work.strided(array.shape, offset=offset))
        values = launch.shared_values(spec, self._options, operands, self._work, self._partials)
        self._launch_families(call, kernels, values)
        call.launch(kernels.merge, launch.merge_grid(spec, limits, room.merges), **values)
        self._smallest = (min(self._smallest[0], operands.q_rows), min(self._smallest[1], operands.pool_size(spec)))
        return operands.results

    def _launch_families(self, call: Call, kernels: KernelSet, values: dict[str, Any]) -> None:
        blocks = self._room.blocks
        for place, index in enumerate(launch.launch_order(kernels.families, blocks)):
            family = kernels.families[index]
            grid = launch.family_grid(family, call.limits, blocks[index], exact=not self._capacity)
            part = {"family": index, "first_work": 0, "work_limit": _EVERYTHING, "leads": int(place == 0)}
            call.launch(family.kernel, grid, **values, **part)
