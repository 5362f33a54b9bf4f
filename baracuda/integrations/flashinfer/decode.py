"""Decode: one query a sequence, or a few."""

from typing import Any

import numpy as np
from torch import Tensor

import baracuda as bc

from ... import dtypes
from ...layouts import whole_number
from ._conventions import output_dtype, refuse, score_options, single_attention, snapshot
from ._deprecated import DecodeForward


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of one query, [heads, D], over one sequence's keys."""
    op = "single_decode_with_kv_cache"
    if q.ndim != 2:
        raise bc.InvalidInput(f"{op}: expected q of shape [heads, head_dim], got {list(q.shape)}")
    options = score_options(op, len(q), True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
    options |= {"layout": kv_layout, "q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    result = single_attention(op, q[None], k, v, return_lse, **options)
    return (result[0][0], result[1][0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(DecodeForward):
    """Decode over a paged cache: `plan` once a step, `run` once a layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend, use_cuda_graph)
        refuse(self._op, jit_args=jit_args)
        self._reserve(paged_kv_indptr_buffer, paged_kv_indices_buffer, paged=True)
        self.use_tensor_cores = use_tensor_cores
        self._queries: int | None = None

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
        o_data_type: Any = None,
        data_type: Any = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        **lacking: Any,
    ) -> None:
        op, dtype = self._op, q_data_type or data_type or "float16"
        refuse(op, **lacking)
        table = bc.PageTable.from_csr(snapshot(indptr), snapshot(indices), snapshot(last_page_len), page_size)
        if not table.on_device:
            self._check_lengths("seq_lens", seq_lens, table.lengths)
        self._plan_decode(
            table,
            indices,
            q_len_per_req,
            output_dtype(op, "o_data_type", o_data_type),
            num_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dtype=dtype,
            kv_dtype=kv_data_type or data_type,
            batch_invariant=disable_split_kv or (fixed_split_size or 0) > 0,
            **score_options(op, num_qo_heads, True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale),
        )

    def _plan_decode(
        self, table: bc.PageTable, indices: Any, queries: int, out_dtype: Any, **configuration: Any
    ) -> None:
        q_lens = np.full(len(table), whole_number(self._op, "q_len_per_req", queries, 1))
        self._adopt(table, q_lens, None, out_dtype, **self._room(table, q_lens, indices), **configuration)
        self._queries = queries

    def run(self, q: Tensor, paged_kv_cache: Any, *args: Any, q_len_per_req: int | None = None, **options: Any) -> Any:
        """The output, or (output, base-2 lse). `q_len_per_req` may repeat what `plan` was told."""
        if q_len_per_req is not None and self._queries not in (None, q_len_per_req):
            raise bc.InvalidInput(
                f"{self._op}: expected the planned q_len_per_req={self._queries}, got {q_len_per_req}"
            )
        return super().run(q, paged_kv_cache, *args, **options)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph=True`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: Any = None,
    kv_data_type: Any = None,
    data_type: Any = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """The wrapper's `plan` without its copies: each run reads these very tensors. Types left out stay as planned.

    `global_override_indptr_cpu` spares FlashInfer a read-back, and none is made here.
    """
    op = "fast_decode_plan"
    if not isinstance(self, BatchDecodeWithPagedKVCacheWrapper):
        raise bc.InvalidInput(f"{op}: expected a BatchDecodeWithPagedKVCacheWrapper, got {type(self).__name__}")
    planned = self._configuration
    dtype = dtypes.resolve(q_data_type or data_type or planned.get("dtype", "float16"), op)
    self._plan_decode(
        bc.PageTable.from_csr(indptr, indices, last_page_len, page_size),
        indices,
        q_len_per_req,
        planned["out_dtype"] if planned and planned["dtype"] == dtype else None,
        num_heads=num_qo_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        dtype=dtype,
        kv_dtype=kv_data_type or data_type or planned.get("kv_dtype"),
        batch_invariant=disable_split_kv or (fixed_split_size or 0) > 0,
        **score_options(op, num_qo_heads, True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale),
    )
