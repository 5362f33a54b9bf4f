"""The FlashAttention-3 that ships inside vLLM, called as vLLM calls it: scheduled once a step, outside the time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..attention_problem import Inputs, offsets
from ..data import cuda_ints
from ..timing import Run
from ..workload import Measure


def variants(inputs: Inputs) -> dict[str, Measure]:
    if inputs.problem.shared_prefix:
        return {"fa3 cascade": partial(inputs.time_peer, _cascade)}
    return {"fa3": partial(inputs.time_peer, _paged if inputs.problem.page_size else _packed)}


def _paged(inputs: Inputs) -> Run:
    problem = inputs.problem
    return _scheduled(inputs, problem.q_lens, problem.kv_lens, problem.block_table, causal=problem.causal)


def _packed(inputs: Inputs) -> Run:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    problem = inputs.problem
    q_starts, kv_starts = cuda_ints(offsets(problem.q_lens), offsets(problem.kv_lens))
    return partial(
        flash_attn_varlen_func,
        *(x.torch() for x in (inputs.q, inputs.k, inputs.v)),
        max_seqlen_q=max(problem.q_lens),
        cu_seqlens_q=q_starts,
        max_seqlen_k=max(problem.kv_lens),
        cu_seqlens_k=kv_starts,
        causal=problem.causal,
        window_size=None if problem.window is None else (problem.window, 0),
        fa_version=3,
    )


def _cascade(inputs: Inputs) -> Run:
    """All queries over the shared keys, each over its own, and vLLM's kernel to merge the two."""
    import torch
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    problem, out = inputs.problem, torch.empty_like(inputs.q.torch())
    assert problem.page_size
    keys, table = problem.shared_prefix, problem.block_table
    pages, own_lens = keys // problem.page_size, [length - keys for length in problem.kv_lens]
    shared = _scheduled(inputs, [len(out)], [keys], table[:1, :pages], causal=False, return_softmax_lse=True)
    own = _scheduled(inputs, problem.q_lens, own_lens, table[:, pages:], causal=True, return_softmax_lse=True)

    def run() -> Any:
        merge_attn_states(out, *shared(), *own())
        return out

    return run


def _scheduled(
    inputs: Inputs, q_lens: Sequence[int], kv_lens: Sequence[int], block_table: Any, causal: bool, **options: Any
) -> partial[Any]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    problem, k, v = inputs.problem, inputs.k.torch(), inputs.v.torch()
    q = inputs.q.torch().to(k.dtype)  # Over FP8 keys it takes only FP8 queries. Rounding them is not timed.
    if latent := problem.latent_dim:  # It takes the rotary lanes as q and k, and multiplies V by the rest of q.
        options |= {"q_v": q[..., :latent], "softmax_scale": problem.head_dim**-0.5}
        q, k, v = q[..., latent:], k[..., latent:], v[..., :latent]
    q_starts, lengths, table = cuda_ints(offsets(q_lens), kv_lens, block_table)
    common = {"max_seqlen_q": max(q_lens), "max_seqlen_k": max(kv_lens), "cu_seqlens_q": q_starts, "causal": causal}
    schedule = get_scheduler_metadata(
        batch_size=len(q_lens),
        num_heads_q=problem.heads,
        num_heads_kv=problem.kv_heads,
        headdim=k.shape[-1],
        headdim_v=v.shape[-1],
        cache_seqlens=lengths,
        qkv_dtype=k.dtype,
        page_size=problem.page_size,
        has_softcap=bool(problem.soft_cap),
        **common,
    )
    options |= {"seqused_k": lengths, "block_table": table, "softcap": problem.soft_cap or 0.0}
    return partial(flash_attn_varlen_func, q, k, v, scheduler_metadata=schedule, fa_version=3, **common, **options)
