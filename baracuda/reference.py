"""Each op in plain float64 NumPy, under the op's own name."""

import functools
from collections.abc import Callable
from typing import Any

from .errors import Error, InvalidInput, Unsupported
from .ops.attention.reference import attention, cascade_attention, chunked_attention, paged_attention, ragged_attention
from .ops.dense.reference import cast, embedding, glu, linear, rms_norm, rope, silu_gate, soft_cap
from .ops.kv.reference import append_kv
from .ops.merge.reference import merge_state, merge_states
from .ops.moe.reference import moe_gemm, moe_route, moe_sum
from .ops.recurrent.reference import causal_conv1d, gated_delta_rule, gdn_gating, selective_scan
from .ops.sampling.reference import (
    apply_logit_bias,
    apply_penalties,
    apply_token_mask,
    count_tokens,
    filter_probs,
    logprobs,
    sample,
    sample_probs,
    verify_chain,
)
from .ops.sort.reference import argsort, sort, topk, topk_sigmoid, topk_softmax

__all__ = [
    "append_kv",
    "apply_logit_bias",
    "apply_penalties",
    "apply_token_mask",
    "argsort",
    "attention",
    "cascade_attention",
    "cast",
    "causal_conv1d",
    "chunked_attention",
    "count_tokens",
    "embedding",
    "filter_probs",
    "gated_delta_rule",
    "gdn_gating",
    "glu",
    "linear",
    "logprobs",
    "merge_state",
    "merge_states",
    "moe_gemm",
    "moe_route",
    "moe_sum",
    "paged_attention",
    "ragged_attention",
    "rms_norm",
    "rope",
    "sample",
    "sample_probs",
    "selective_scan",
    "silu_gate",
    "soft_cap",
    "sort",
    "topk",
    "topk_sigmoid",
    "topk_softmax",
    "verify_chain",
]


def _with_our_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference is a bare definition with no checks of its own, so it is NumPy that finds an argument unusable."""

    @functools.wraps(function)
    def reference(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Error:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidInput(f"reference.{function.__name__}: expected the op's arguments: {error}") from error
        except MemoryError as error:
            raise Unsupported(f"reference.{function.__name__}: the host has no room for this call") from error

    reference.__module__ = __name__  # where pickle looks for it
    return reference


globals().update({name: _with_our_errors(globals()[name]) for name in __all__})
