"""Prefill: any number of queries a sequence. A custom mask replaces `causal`."""

from functools import partial
from typing import Any

from torch import Tensor

import baracuda as bc

from ._conventions import (
    all_scales,
    check_backend,
    custom_masks,
    fp8_scales,
    lengths,
    on_host,
    output_dtype,
    paged_lengths,
    refuse,
    score_options,
    single_attention,
    snapshot,
)
from ._deprecated import PagedPrefillForward, RaggedPrefillForward


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: Any = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: Any = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Any:
    """Attention of one sequence's queries, [tokens, heads, D], over its keys."""
    op = "single_prefill_with_kv_cache"
    refuse(op, kv_cache_sf=kv_cache_sf)
    check_backend(op, backend)
    if q.ndim != 3 or k.ndim != 3:
        raise bc.InvalidInput(f"{op}: expected q and k with 3 axes, got {list(q.shape)} and {list(k.shape)}")
    masks = custom_masks(op, custom_mask, packed_custom_mask, [len(q)], [k.shape[kv_layout == "HND"]])
    causal = causal and masks is None
    options = score_options(op, q.shape[1], causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
    options |= {"mask": masks, "layout": kv_layout, "out_dtype": output_dtype(op, "o_dtype", o_dtype)}
    scales = all_scales(op, q, fp8_scales(op, q, scale_q, scale_k, scale_v), None, k_scale, v_scale)
    return single_attention(op, q, k, v, return_lse, **options, **scales)


single_prefill_with_kv_cache_return_lse = partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(PagedPrefillForward):
    """Prefill over a paged cache: `plan` once a step, `run` once a layer."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend, use_cuda_graph)
        refuse(self._op, jit_args=jit_args, jit_kwargs=jit_kwargs)
        self._reserve(qo_indptr_buf, paged_kv_indices_buf, paged=True)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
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
        o_data_type: Any = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        **lacking: Any,
    ) -> None:
        op = self._op
        refuse(op, prefix_len_ptr=prefix_len_ptr, token_pos_in_items_ptr=token_pos_in_items_ptr, **lacking)
        refuse(op, token_pos_in_items_len=token_pos_in_items_len, max_item_len_ptr=max_item_len_ptr)
        # The count of queries sizes the plan, and masks are cut by the lengths. Only the page ids stay where they are.
        indptr, last_page_len = on_host(paged_kv_indptr), on_host(paged_kv_last_page_len)
        table = bc.PageTable.from_csr(indptr, snapshot(paged_kv_indices), last_page_len, page_size)
        q_lens, kv_lens = lengths(op, "qo_indptr", qo_indptr), paged_lengths(op, indptr, last_page_len, page_size)
        self._check_lengths("seq_lens", seq_lens, kv_lens)
        self._check_lengths("seq_lens_q", seq_lens_q, q_lens)
        masks = custom_masks(op, custom_mask, packed_custom_mask, q_lens, kv_lens)
        causal = causal and masks is None
        self._adopt(
            table,
            q_lens,
            masks,
            output_dtype(op, "o_data_type", o_data_type),
            num_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim_qk,
            v_head_dim=head_dim_vo,
            dtype=q_data_type,
            kv_dtype=kv_data_type,
            batch_invariant=disable_split_kv or (fixed_split_size or 0) > 0,
            **self._room(table, q_lens, paged_kv_indices),
            **score_options(op, num_qo_heads, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale),
        )


class BatchPrefillWithRaggedKVCacheWrapper(RaggedPrefillForward):
    """Prefill over keys that are packed along the token axis."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout, backend, use_cuda_graph)
        refuse(self._op, jit_args=jit_args, jit_kwargs=jit_kwargs)
        self._reserve(qo_indptr_buf, paged=False)
        self._keys = slice(0)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
        o_data_type: Any = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        **lacking: Any,
    ) -> None:
        op = self._op
        refuse(op, prefix_len_ptr=prefix_len_ptr, token_pos_in_items_ptr=token_pos_in_items_ptr, **lacking)
        refuse(op, token_pos_in_items_len=token_pos_in_items_len, max_item_len_ptr=max_item_len_ptr)
        refuse(op, v_indptr=v_indptr, o_indptr=o_indptr)
        q_lens, offsets = lengths(op, "qo_indptr", qo_indptr), on_host(kv_indptr)
        # A graph holds the address of the first key, so that cannot move.
        kv_lens = lengths(op, "kv_indptr", offsets, from_zero=self.is_cuda_graph_enabled)
        self._check_lengths("seq_lens", seq_lens, kv_lens)
        self._check_lengths("seq_lens_q", seq_lens_q, q_lens)
        masks = custom_masks(op, custom_mask, packed_custom_mask, q_lens, kv_lens)
        causal = causal and masks is None
        self._adopt(
            kv_lens,
            q_lens,
            masks,
            output_dtype(op, "o_data_type", o_data_type),
            num_heads=num_qo_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim_qk,
            v_head_dim=head_dim_vo,
            dtype=q_data_type,
            kv_dtype=kv_data_type,
            batch_invariant=disable_split_kv or (fixed_split_size or 0) > 0,
            **score_options(op, num_qo_heads, causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale),
        )
        self._keys = slice(int(offsets[0]), int(offsets[-1]))

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        **lacking: Any,
    ) -> Any:
        """The output, or (output, base-2 lse). k and v may have spare tokens."""
        refuse(self._op, **lacking)
        if not self.is_cuda_graph_enabled:
            k, v = (x[self._keys] if self._layout == "NHD" else x[:, self._keys] for x in (k, v))
        return self._run(q, k, v, out, lse, return_lse, **all_scales(self._op, q, args, q_scale, k_scale, v_scale))

    def run_return_lse(self, *args: Any, **options: Any) -> Any:
        return self.run(*args, return_lse=True, **options)
