"""Attention in levels, and merging attention states, each an output `v` with its base-2 lse `s`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

import baracuda as bc

from ...layouts import whole_number
from ._conventions import LOG2_E
from .prefill import BatchPrefillWithPagedKVCacheWrapper


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Two states: [tokens, heads, D] with [tokens, heads]."""
    v, s = bc.merge_state(v_a, _natural(s_a), v_b, _natural(s_b))
    return v, s.mul_(LOG2_E)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into (v, s), for the tokens where `mask` is true."""
    if mask is not None and mask.shape != s.shape[:1]:
        raise bc.InvalidInput(f"merge_state_in_place: expected mask of shape [{len(s)}], got {list(mask.shape)}")
    merged_v, merged_s = merge_state(v, s, v_other, s_other)
    v.copy_(merged_v if mask is None else torch.where(mask.bool()[:, None, None], merged_v, v))
    s.copy_(merged_s if mask is None else torch.where(mask.bool()[:, None], merged_s, s))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Any number of states, stacked on axis 1: [tokens, states, heads, D] with [tokens, states, heads]."""
    merged_v, merged_s = bc.merge_states(v.transpose(0, 1), _natural(s).transpose(0, 1))
    return merged_v, merged_s.mul_(LOG2_E)


def _natural(s: Tensor) -> Tensor:
    return s.float() / LOG2_E


class MultiLevelCascadeAttentionWrapper:
    """Each level groups the same queries in its own way, over its own pages. Only the last level is causal."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        self._op = type(self).__name__
        self._num_levels = whole_number(self._op, "num_levels", num_levels, 1)
        self.is_cuda_graph_enabled = use_cuda_graph
        buffers = qo_indptr_buf_arr, paged_kv_indptr_buf_arr, paged_kv_indices_buf_arr, paged_kv_last_page_len_buf_arr
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout, use_cuda_graph, *own)
            for own in (self._by_level("buffer", buffers) if use_cuda_graph else [()] * num_levels)
        ]

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]) -> None:
        for level, (own,) in zip(self._levels, self._by_level("workspace", [int_workspace_buffers]), strict=True):
            level.reset_workspace_buffer(float_workspace_buffer, own)

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
    ) -> None:
        if pos_encoding_mode != "NONE":
            raise bc.Unsupported(f"{self._op}: pos_encoding_mode={pos_encoding_mode!r} is not supported")
        arrays = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        batches = self._by_level("index tensor", arrays)
        with ExitStack() as planned:
            for level, (qo_indptr, indptr, indices, last_page_len) in zip(self._levels, batches, strict=True):
                planned.enter_context(level._undone_on_error())
                level.plan(
                    qo_indptr,
                    indptr,
                    indices,
                    last_page_len,
                    num_qo_heads=num_qo_heads,
                    num_kv_heads=num_kv_heads,
                    head_dim_qk=head_dim,
                    page_size=page_size,
                    causal=causal and level is self._levels[-1],
                    sm_scale=sm_scale,
                    window_left=window_left,
                    logits_soft_cap=logits_soft_cap,
                    q_data_type=q_data_type,
                    kv_data_type=kv_data_type,
                )

    def run(self, q: Tensor, paged_kv_cache: Any) -> Any:
        outs, lses = zip(*(level.run(q, paged_kv_cache, return_lse=True) for level in self._levels), strict=True)
        return bc.merge_states(torch.stack(outs), _natural(torch.stack(lses)))[0]

    begin_forward, forward = plan, run

    def _by_level(self, what: str, lists: Sequence[Any]) -> list[tuple[Any, ...]]:
        counts = [0 if items is None else len(items) for items in lists]
        if set(counts) != {self._num_levels}:
            raise bc.InvalidInput(
                f"{self._op}: expected one {what} for each of {self._num_levels} levels, got {counts}"
            )
        return list(zip(*lists, strict=True))
