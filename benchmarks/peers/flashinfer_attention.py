"""FlashInfer's attention kernels. Its users choose among them, so a row times every one that applies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..attention_problem import Inputs, offsets
from ..data import to_numpy
from ..timing import Run, torch_us
from ..workload import Measure

_WORKSPACE_BYTES = 1 << 30


def variants(inputs: Inputs) -> dict[str, Measure]:
    problem = inputs.problem
    decoding = max(problem.q_lens) == 1
    builders: dict[str, Callable[[Inputs], Run]] = {"fa2": _decode if decoding else partial(_prefill, "fa2")}
    if problem.shared_prefix:
        builders["cascade"] = _cascade
    else:
        if decoding:
            builders["xqa"] = _xqa
        if not problem.kv_dtype:
            builders |= {"fa3": partial(_prefill, "fa3"), "batch": _batch_attention}
    return {f"flashinfer {name}": partial(_time, build, inputs) for name, build in builders.items()}


def decode_calls(inputs: Inputs) -> tuple[Run, Run]:
    """(plan, run) of the tensor-core decode wrapper, already planned."""
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True, backend="fa2")
    q, kv = _tensors(inputs)
    table, sizes = _ints(*inputs.problem.csr), _sizes(inputs)
    plan = partial(wrapper.plan, *table, *sizes, q_data_type=q.dtype, kv_data_type=kv[0].dtype)
    plan()
    return plan, partial(wrapper.run, q, kv)


def _time(build: Callable[[Inputs], Run], inputs: Inputs) -> float:
    run = build(inputs)
    # With 8-bit KV, some of its kernels round queries and weights to 8 bits too.
    inputs.check(to_numpy(run()), 0.15 if inputs.problem.kv_dtype else 0.02)
    return torch_us(run)


def _decode(inputs: Inputs) -> Run:
    return decode_calls(inputs)[1]


def _prefill(backend: str, inputs: Inputs) -> Run:
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
    q, kv = _tensors(inputs)
    table = _ints(offsets(inputs.problem.q_lens), *inputs.problem.csr)
    wrapper.plan(*table, *_sizes(inputs), causal=True, q_data_type=q.dtype, kv_data_type=kv[0].dtype)
    return partial(wrapper.run, q, kv)


def _batch_attention(inputs: Inputs) -> Run:
    import flashinfer

    problem, wrapper = inputs.problem, flashinfer.BatchAttention()
    heads, kv_heads, head_dim, page_size = _sizes(inputs)
    table = _ints(offsets(problem.q_lens), *problem.csr[:2], problem.kv_lens)
    wrapper.plan(*table, heads, kv_heads, head_dim, head_dim, page_size, causal=True)
    q, kv = _tensors(inputs)
    return lambda: wrapper.run(q, kv)[0]


def _xqa(inputs: Inputs) -> Run:
    import flashinfer

    problem = inputs.problem
    width = max(map(len, problem.pages))
    table = _ints([np.pad(pages, (0, width - len(pages))) for pages in problem.pages], problem.kv_lens)
    arguments = *_tensors(inputs), _workspace(), *table, max(problem.kv_lens)
    return partial(flashinfer.decode.xqa_batch_decode_with_kv_cache, *arguments, bmm1_scale=problem.head_dim**-0.5)


def _cascade(inputs: Inputs) -> Run:
    import flashinfer

    problem, page_size = inputs.problem, _sizes(inputs)[3]
    shared = problem.shared_prefix // page_size
    own = [pages[shared:] for pages in problem.pages]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace())
    q, kv = _tensors(inputs)
    wrapper.plan(
        _ints([0, len(q)], offsets(problem.q_lens)),
        _ints([0, shared], offsets(map(len, own))),
        _ints(problem.pages[0][:shared], np.concatenate(own)),
        _ints([page_size], problem.csr[2]),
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


def _ints(*arrays: Any) -> list[Any]:
    import torch

    return [torch.tensor(np.asarray(array), dtype=torch.int32, device="cuda") for array in arrays]


def _workspace() -> Any:
    import torch

    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
