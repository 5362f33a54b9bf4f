"""FlashInfer's attention kernels. Its users choose among them, so a row times every one that applies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..attention_problem import Inputs, offsets
from ..data import cuda_ints
from ..timing import Run
from ..workload import Measure

_WORKSPACE_BYTES = 1 << 30
_XQA_QUERIES = 16  # As many as one 16-bit word of its mask holds.


def variants(inputs: Inputs) -> dict[str, Measure]:
    problem = inputs.problem
    if problem.fp8_queries:
        return {"flashinfer fa3 unpaged": partial(inputs.time_peer, _fp8_prefill)}
    if problem.latent_dim:
        return {"flashinfer mla": partial(inputs.time_peer, _latent)}
    max_q_len = max(problem.q_lens)
    builders: dict[str, Callable[[Inputs], Run]] = {"fa2": _decode if max_q_len == 1 else partial(_prefill, "fa2")}
    if problem.shared_prefix:
        builders["cascade"] = _cascade
    elif not problem.kv_dtype:
        builders |= {"fa3": partial(_prefill, "fa3"), "batch": _batch_attention}
        if max_q_len > 1:
            builders["fmha_v2"] = _fmha_v2
        if max_q_len > 1 and problem.q_lens[-1] == 1:
            builders["pod"] = _pod
    if min(problem.q_lens) == max_q_len <= _XQA_QUERIES and not problem.shared_prefix:
        builders["xqa"] = _xqa
    return {f"flashinfer {name}": partial(inputs.time_peer, build) for name, build in builders.items()}


def decode_calls(inputs: Inputs) -> tuple[Run, Run]:
    """(plan, run) of the tensor-core decode wrapper, already planned."""
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True, backend="fa2")
    q, kv = _tensors(inputs)
    table, sizes = cuda_ints(*inputs.problem.csr), _sizes(inputs)
    plan = partial(wrapper.plan, *table, *sizes, q_data_type=q.dtype, kv_data_type=kv[0].dtype)
    plan()
    return plan, partial(wrapper.run, q, kv)


def _decode(inputs: Inputs) -> Run:
    return decode_calls(inputs)[1]


def _prefill(backend: str, inputs: Inputs) -> Run:
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
    q, kv = _tensors(inputs)
    table = cuda_ints(offsets(inputs.problem.q_lens), *inputs.problem.csr)
    types = {"q_data_type": q.dtype, "kv_data_type": kv[0].dtype}
    wrapper.plan(*table, *_sizes(inputs), causal=True, logits_soft_cap=inputs.problem.soft_cap, **types)
    return partial(wrapper.run, q, kv)


def _fp8_prefill(inputs: Inputs) -> Run:
    """Its fastest FP8 kernel takes one sequence without pages. Gathering them is not timed."""
    import flashinfer
    import torch

    problem, (q, kv) = inputs.problem, _tensors(inputs)
    (pages,), (keys,) = cuda_ints(*problem.pages), problem.kv_lens
    k, v = (x.view(torch.uint8)[pages].flatten(0, 1)[:keys].view(x.dtype) for x in kv)
    scales = (torch.ones(x.shape[1], device="cuda") for x in (q, k, v))
    options = {"o_dtype": torch.bfloat16, "causal": problem.causal, "backend": "fa3"}
    return partial(flashinfer.single_prefill_with_kv_cache, q, k, v, *scales, **options)


def _batch_attention(inputs: Inputs) -> Run:
    import flashinfer

    problem, wrapper = inputs.problem, flashinfer.BatchAttention()
    heads, kv_heads, head_dim, page_size = _sizes(inputs)
    table, cap = cuda_ints(offsets(problem.q_lens), *problem.csr[:2], problem.kv_lens), problem.soft_cap or 0.0
    wrapper.plan(*table, heads, kv_heads, head_dim, head_dim, page_size, causal=True, logits_soft_cap=cap)
    q, kv = _tensors(inputs)
    return lambda: wrapper.run(q, kv, logits_soft_cap=cap)[0]


def _latent(inputs: Inputs) -> Run:
    import flashinfer

    problem, wrapper = inputs.problem, flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    q, k, latent = inputs.q.torch(), inputs.k.torch()[:, :, 0], problem.v_head_dim
    table = cuda_ints(offsets(problem.q_lens), *problem.csr[:2], problem.kv_lens)
    sizes = problem.heads, latent, problem.head_dim - latent, problem.page_size
    wrapper.plan(*table, *sizes, problem.causal, problem.head_dim**-0.5, q.dtype, k.dtype)
    return partial(wrapper.run, q[..., :latent], q[..., latent:], k[..., :latent], k[..., latent:])


def _xqa(inputs: Inputs) -> Run:
    import flashinfer
    import torch

    problem, queries = inputs.problem, inputs.problem.q_lens[0]
    options = {"bmm1_scale": problem.head_dim**-0.5, "q_len_per_req": queries}
    if queries > 1:  # A bit for each new token that a query sees.
        (bits,) = cuda_ints([[[(2 << query) - 1] for query in range(queries)]] * len(problem.q_lens))
        options["mask"] = bits.view(torch.uint16)
    arguments = *_tensors(inputs), _workspace(), *cuda_ints(problem.block_table, problem.kv_lens), max(problem.kv_lens)
    return partial(flashinfer.decode.xqa_batch_decode_with_kv_cache, *arguments, **options)


def _fmha_v2(inputs: Inputs) -> Run:
    """TensorRT-LLM's prefill kernel. It wants each page's K and V side by side in one pool."""
    import flashinfer
    import torch

    problem, (q, kv) = inputs.problem, _tensors(inputs)
    arrays = problem.block_table, problem.kv_lens, offsets(problem.q_lens), offsets(problem.kv_lens)
    table, lengths, q_starts, kv_starts = cuda_ints(*arrays)
    return partial(
        flashinfer.prefill.trtllm_fmha_v2_prefill,
        (q, torch.stack(kv, 1).transpose(2, 3).contiguous()),
        "Q_PAGED_KV_HND",
        _workspace(),
        seq_lens=lengths,
        max_q_len=max(problem.q_lens),
        max_kv_len=max(problem.kv_lens),
        bmm1_scale=problem.head_dim**-0.5,
        bmm2_scale=1.0,
        batch_size=len(problem.q_lens),
        cum_seq_lens_q=q_starts,
        cum_seq_lens_kv=kv_starts,
        block_tables=table,
        logits_soft_cap_scale=problem.soft_cap,
    )


def _pod(inputs: Inputs) -> Run:
    """Prefills and then decodes, which share each multiprocessor in one launch."""
    import flashinfer

    problem, (q, kv) = inputs.problem, _tensors(inputs)
    prefills, tables = problem.q_lens.index(1), []
    for seqs in (slice(prefills), slice(prefills, None)):
        q_starts, pages = offsets(problem.q_lens[seqs]), problem.pages[seqs]
        tables += cuda_ints(q_starts, offsets(map(len, pages)), np.concatenate(pages), problem.csr[2][seqs])
    wrapper, tokens = flashinfer.BatchPODWithPagedKVCacheWrapper(_workspace()), sum(problem.q_lens[:prefills])
    wrapper.plan(*tables, *_sizes(inputs), q_data_type=q.dtype)
    return partial(wrapper.run, q[:tokens], kv, q[tokens:], kv, causal_p=True)


def _cascade(inputs: Inputs) -> Run:
    import flashinfer

    problem, page_size = inputs.problem, _sizes(inputs)[3]
    shared = problem.shared_prefix // page_size
    own = [pages[shared:] for pages in problem.pages]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace())
    q, kv = _tensors(inputs)
    wrapper.plan(
        cuda_ints([0, len(q)], offsets(problem.q_lens)),
        cuda_ints([0, shared], offsets(map(len, own))),
        cuda_ints(problem.pages[0][:shared], np.concatenate(own)),
        cuda_ints([page_size], problem.csr[2]),
        *_sizes(inputs),
        q_data_type=q.dtype,
    )
    return partial(wrapper.run, q, kv)


def _tensors(inputs: Inputs) -> tuple[Any, tuple[Any, Any]]:
    return inputs.q.torch(), (inputs.k.torch(), inputs.v.torch())


def _sizes(inputs: Inputs) -> tuple[int, int, int, int]:
    problem = inputs.problem
    assert problem.page_size
    return problem.heads, problem.kv_heads, problem.head_dim, problem.page_size


def _workspace() -> Any:
    import torch

    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
