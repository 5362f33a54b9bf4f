"""cuDNN and FlexAttention through torch. Both read unpaged K and V of equal-length sequences."""

from typing import Any

import numpy as np

from ..attention_problem import MASK_BLOCK, Inputs
from ..data import to_numpy
from ..timing import Run, torch_us

CUDNN = "torch cudnn"


def cudnn_us(inputs: Inputs) -> float:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = _heads_first(inputs)

    def run() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)

    return _time(run, inputs)


def flex_us(inputs: Inputs) -> float:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = (tensor.contiguous() for tensor in _heads_first(inputs))
    window = inputs.problem.window
    kept = torch.tensor(inputs.problem.kept_blocks, device="cuda") if window is None else None

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        if kept is not None:
            return kept[query // MASK_BLOCK, key // MASK_BLOCK]
        return (key <= query) & (query - key <= window)

    mask = create_block_mask(visible, None, None, q.shape[2], k.shape[2])
    compiled = torch.compile(flex_attention, dynamic=False)
    return _time(lambda: compiled(q, k, v, block_mask=mask, enable_gqa=True), inputs)


def _heads_first(inputs: Inputs) -> list[Any]:
    """q, k and v as `[seqs, heads, tokens, head_dim]` views of tokens-first memory."""
    problem = inputs.problem
    kv = [inputs.k.torch(), inputs.v.torch()]
    if problem.page_size:
        kv = [pool[np.concatenate(problem.pages).tolist()] for pool in kv]
    seqs = len(problem.q_lens)
    return [tensor.view(seqs, -1, *tensor.shape[-2:]).transpose(1, 2) for tensor in (inputs.q.torch(), *kv)]


def _time(run: Run, inputs: Inputs) -> float:
    out: Any = run()
    inputs.check(to_numpy(out.transpose(1, 2).flatten(0, 1)), 0.02)
    return torch_us(run)
