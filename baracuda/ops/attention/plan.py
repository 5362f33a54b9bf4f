"""AttentionPlan: the serving path."""

from dataclasses import replace
from typing import Any

from ...errors import InvalidInput
from ...layouts import PageTable
from ..call import Call, find_device
from .batch import make_batch
from .capacity import Capacity
from .operands import upload_option
from .planner import Planner
from .runner import Runner
from .spec import Options, Spec


class AttentionPlan(Runner):
    """Attention for one batch at a time: `update` once a step, `run` once a layer.

    `table` is a PageTable, or the lengths of ragged keys. With `max_seqs`, `max_q_tokens` and `max_pages` (page ids
    in the whole table), a captured run stays valid across every update within them. `workspace` is a device array
    of at least `workspace_bytes`, which plans that run one after another may share. `kernel` forces a family.
    """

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
        op, paged = "AttentionPlan", isinstance(table, PageTable)
        device = find_device(op, device, (workspace, *((table.block_table, table.device_lengths) if paged else ())))
        chosen, handle = Options.parse(op, options), device.resolve_stream(stream, op)
        page_size = table.page_size if paged else 0
        spec = Spec.parse(op, chosen, num_heads, num_kv_heads, head_dim, v_head_dim, dtype, kv_dtype, page_size)
        batch = make_batch(op, device, table, q_lens, chosen.mask, chosen.q_positions, chosen.kv_positions)
        capacity = Capacity.given(op, batch, max_seqs, max_q_tokens, max_pages)
        planner = Planner(op, device, chosen, kernel, capacity, tight=workspace is not None)
        super().__init__(planner, spec, handle, workspace)
        if capacity and capacity.q_tokens <= capacity.seqs:
            planner.decode_only = batch.is_decode and not chosen.cascade
        # Host arrays among the options go to the device once, not with every run.
        call = Call(op, device, handle)
        self._defaults = (
            upload_option(call, "k_scale", chosen.k_scale, spec.kv_heads),
            upload_option(call, "v_scale", chosen.v_scale, spec.kv_heads),
            upload_option(call, "sinks", chosen.sinks, spec.heads),
            upload_option(call, "alibi_slopes", chosen.alibi_slopes, spec.heads),
        )
        self._adopt(batch, chosen.levels, handle)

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
        if levels is not None and not old.cascade:
            raise InvalidInput(f"{op}: expected no levels, since the plan was built without cascade=True")
        if mask is not None and not spec.masked and self._planner.capacity:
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
        given = self._defaults
        k_scale = given[0] if k_scale is None else k_scale
        v_scale = given[1] if v_scale is None else v_scale
        return self._run((q, k, v, k_scale, v_scale, given[2] if sinks is None else sinks, given[3]), outs, stream)

    def can_implement(self, q: Any, k: Any, v: Any) -> bool:
        """Whether `run` would take these arrays."""
        return self._accepts((q, k, v, *self._defaults), (None,))
