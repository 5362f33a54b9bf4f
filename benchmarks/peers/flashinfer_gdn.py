"""FlashInfer's gated delta rule. Its gates and states have other forms than ours; converting them is not timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

Run = Callable[[], tuple[Any, Any]]


def variants(tokens: int) -> dict[str, Callable[..., Run]]:
    """Each takes the tensors and the scale of `bc.gated_delta_rule`, and gives a call with that function's results."""
    if tokens > 1:
        return {"flashinfer": _prefill}
    return {"flashinfer": partial(_decode, False), "flashinfer transposed": partial(_decode, True)}


def _prefill(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, scale: float) -> Run:
    import torch
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    packed = [x.flatten(0, 1) for x in (q, k, v, g.exp(), beta.float())]
    starts, initial = torch.arange(len(q) + 1, device=q.device) * q.shape[1], state.mT.contiguous()

    def run() -> tuple[Any, Any]:
        out, final = chunk_gated_delta_rule(*packed, scale, initial, output_final_state=True, cu_seqlens=starts)
        return out.view(v.shape), final.mT

    return run


def _decode(transposed: bool, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, scale: float) -> Run:
    import torch
    from flashinfer import gdn_decode

    # Its kernel computes g = -exp(A_log) * softplus(a + dt_bias) and beta = sigmoid(b).
    zeros, out = g.new_zeros(g.shape[-1]), torch.empty_like(v)
    gates = {"A_log": zeros, "a": (-g).expm1().log().to(q.dtype), "dt_bias": zeros, "b": beta.logit()}
    rule = gdn_decode.gated_delta_rule_decode_pretranspose if transposed else gdn_decode.gated_delta_rule_decode
    stored = state.mT.contiguous() if transposed else state

    def run() -> tuple[Any, Any]:
        rule(q, k, v, stored, **gates, scale=scale, output=out, use_qk_l2norm=False)
        return out, stored.mT if transposed else stored

    return run
