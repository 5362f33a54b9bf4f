"""Appending to a paged cache. The index arithmetic stays on the tensors' device, so all of it can be captured."""

from typing import Any

import torch
from torch import Tensor

import baracuda as bc

from ._conventions import check_layout, split_cache


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each sequence's number of tokens."""
    return (kv_indptr.diff() - 1).clamp(min=0) * page_size + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The sequence and the position of each of `nnz` new tokens. `seq_lens` already counts them.

    A token outside `append_indptr` is padding, and gets sequence -1 and position 0.
    """
    tokens, ends = torch.arange(nnz, device=append_indptr.device), append_indptr[1:].long()
    seqs = torch.searchsorted(ends[:-1], tokens, right=True)
    is_real = (tokens >= append_indptr[0]) & (tokens < append_indptr[-1])
    places = (tokens + (seq_lens[: len(ends)] - ends)[seqs]).where(is_real, 0) if len(ends) else tokens * 0
    seqs = seqs.where(is_real, -1)
    return (
        seqs.int() if batch_indices is None else batch_indices.copy_(seqs),
        places.int() if positions is None else positions.copy_(places),
    )


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Any,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Stores new keys and values, [tokens, kv heads, D]. A token whose place is not in the table is skipped."""
    op = "append_paged_kv_cache"
    check_layout(op, kv_layout)
    k_pages, v_pages = split_cache(op, paged_kv_cache, kv_layout)
    page_size = k_pages.shape[1 if kv_layout == "NHD" else 2]
    seqs = batch_indices.clamp(0, len(kv_indptr) - 2)
    entries = kv_indptr[seqs] + positions // page_size
    listed = (seqs == batch_indices) & (positions >= 0) & (entries < kv_indptr[1:][seqs])
    slots = kv_indices[entries.clamp(0, len(kv_indices) - 1)] * page_size + positions % page_size
    bc.append_kv(append_key, append_value, k_pages, v_pages, slots.where(listed, -1), layout=kv_layout)
