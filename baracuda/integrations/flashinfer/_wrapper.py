"""What the batch wrappers share: one `AttentionPlan`, updated for as long as its configuration holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import baracuda as bc

from ... import dtypes
from ...ops.attention.spec import default_out_dtype
from ._conventions import (
    LOG2_E,
    all_scales,
    check_backend,
    check_layout,
    check_lse,
    on_host,
    refuse,
    score_options,
    split_cache,
)


class Wrapper:
    def __init__(self, workspace: Tensor, kv_layout: str, backend: str, use_cuda_graph: bool) -> None:
        self._op = type(self).__name__
        check_layout(self._op, kv_layout)
        check_backend(self._op, backend)
        # A plan sizes and owns its scratch memory, so the workspace only names the device.
        self.device = self._device_of(workspace)
        self._layout = kv_layout
        self.is_cuda_graph_enabled = use_cuda_graph
        self._capacities: dict[str, Any] = {}
        self._configuration: dict[str, Any] = {}
        self._plan: bc.AttentionPlan | None = None
        # The batch that the plan was built on, which fixes its capacities, and the latest one.
        self._first_batch: tuple[Any, ...] = ()
        self._batch: tuple[Any, ...] = ()
        # For `forward`: plans of the same batch under other score options.
        self._variants: dict[tuple[Any, ...], bc.AttentionPlan] = {}

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """No workspace is in use, so the plan stays valid."""
        if (device := self._device_of(float_workspace_buffer)) != self.device:
            raise bc.InvalidInput(f"{self._op}: expected a workspace on {self.device}, got one on {device}")

    def _device_of(self, workspace: Tensor) -> torch.device:
        if not isinstance(workspace, Tensor):
            raise bc.InvalidInput(f"{self._op}: expected a tensor as the workspace, got {type(workspace).__name__}")
        return workspace.device

    def _reserve(self, indptr: Tensor | None, indices: Tensor | None = None, *, paged: bool) -> None:
        """Under `use_cuda_graph`, the sizes of the caller's buffers bound every later batch."""
        if not self.is_cuda_graph_enabled:
            return
        if indptr is None or (paged and indices is None):
            raise bc.InvalidInput(f"{self._op}: expected the index buffers, which use_cuda_graph=True needs")
        self._capacities = {"max_seqs": len(indptr) - 1} | ({} if indices is None else {"max_pages": len(indices)})

    def _room(self, table: bc.PageTable, q_lens: Any, indices: Any) -> dict[str, int]:
        """A table on the device needs capacities. With no buffers to state them, they double as batches grow."""
        if self.is_cuda_graph_enabled or not table.on_device:
            return {}
        needed = {"max_seqs": len(table), "max_q_tokens": max(int(q_lens.sum()), len(table)), "max_pages": len(indices)}
        return {
            name: max(1 << max(count - 1, 0).bit_length(), self._configuration.get(name, 0))
            for name, count in needed.items()
        }

    def _check_lengths(self, name: str, stated: Any, planned: Any) -> None:
        if stated is not None and not np.array_equal(np.ravel(on_host(stated)), planned):
            raise bc.Unsupported(f"{self._op}: {name} that differ from the lengths in the indptr are not supported")

    def _adopt(self, keys: Any, q_lens: Any, masks: Any, out_dtype: Any, **configuration: Any) -> None:
        dtype, stored = dtypes.resolve(configuration["dtype"], self._op), configuration["kv_dtype"]
        configuration |= {"dtype": dtype, "kv_dtype": dtypes.resolve(dtype if stored is None else stored, self._op)}
        configuration["out_dtype"] = default_out_dtype(dtype) if out_dtype is None else out_dtype
        described = configuration | {"page_size": getattr(keys, "page_size", None), "custom_mask": masks is not None}
        # Capacities also fix the room for masks, which nothing bounds outside a graph.
        may_outgrow = masks is not None and "max_pages" in described
        if self._plan is not None and described == self._configuration and not may_outgrow:
            for plan in (self._plan, *self._variants.values()):
                plan.update(keys, q_lens, masks)
            self._batch = keys, q_lens, masks
            return
        if self._plan is not None and self.is_cuda_graph_enabled:
            # A captured graph would go on running the old plan.
            changed = sorted(name for name in described if described[name] != self._configuration.get(name))
            raise bc.InvalidInput(f"{self._op}: expected only the batch to change under use_cuda_graph, got {changed}")
        self._plan = self._build(keys, q_lens, masks, described)
        self._configuration, self._variants = described, {}
        self._first_batch = self._batch = keys, q_lens, masks

    def _build(self, keys: Any, q_lens: Any, masks: Any, described: dict[str, Any]) -> bc.AttentionPlan:
        options = {name: value for name, value in described.items() if name not in ("page_size", "custom_mask")}
        device = str(self.device) if self.device.type == "cuda" else None
        return bc.AttentionPlan(
            keys, q_lens, mask=masks, layout=self._layout, device=device, **self._capacities, **options
        )

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """For wrappers that are planned together: all take their new batch, or none does."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            vars(self).update(before)
            if self._plan is not None:
                self._plan.update(*self._batch)
            raise

    @contextmanager
    def _scoring(self, causal: bool, *scores: Any) -> Iterator[None]:
        """Within this, runs take these arguments of `score_options` in place of the planned ones."""
        if self._plan is None:
            raise bc.InvalidInput(f"{self._op}: expected begin_forward() before forward()")
        plan, planned, key = self._plan, self._configuration, (causal, *scores)
        causal = causal and not planned["custom_mask"]
        wanted = planned | score_options(self._op, planned["num_heads"], causal, *scores)
        if wanted != planned and key not in self._variants:
            keys, q_lens, masks = self._first_batch
            variant = self._build(keys, q_lens, masks, wanted)
            variant.update(*self._batch)
            self._variants[key] = variant
        self._plan, self._configuration = self._variants.get(key, plan), wanted
        try:
            yield
        finally:
            self._plan, self._configuration = plan, planned

    def _run(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, lse: Tensor | None, return_lse: bool, **scales: Any
    ) -> Any:
        if self._plan is None:
            raise bc.InvalidInput(f"{self._op}: expected plan() before run()")
        if "max_q_tokens" in self._configuration and len(q) != (rows := self._batch[1].sum()):
            raise bc.InvalidInput(f"{self._op}: expected q to have the planned {rows} rows, got {len(q)}")
        if lse is None and not return_lse:
            result = self._plan.run(q, k, v, out=out, **scales)
        else:
            check_lse(self._op, self._configuration)
            lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if lse is None else lse
            result, _ = self._plan.run(q, k, v, out=out, lse_out=lse, **scales)
            lse.mul_(LOG2_E)
        return (result, lse) if return_lse else result


class PagedWrapper(Wrapper):
    def workspace_size(self, *args: Any, **options: Any) -> tuple[int, int]:
        """The bytes of float and int workspace that `plan` needs from the caller: none."""
        return 0, 0

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Any,
        *args: Any,
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        **lacking: Any,
    ) -> Any:
        """The output, or (output, base-2 lse)."""
        if lacking:
            refuse(self._op, **lacking)
        window = None if window_left is None or window_left < 0 else window_left
        if window_left is not None and window != self._configuration.get("window_left", window):
            raise bc.Unsupported(f"{self._op}: a window_left other than the planned one is not supported")
        k, v = split_cache(self._op, paged_kv_cache, self._layout)
        scales = all_scales(self._op, q, args, q_scale, k_scale, v_scale)
        return self._run(q, k, v, out, lse, return_lse, sinks=sinks, **scales)

    def run_return_lse(self, *args: Any, **options: Any) -> Any:
        return self.run(*args, return_lse=True, **options)
