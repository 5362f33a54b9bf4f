"""LLM inference kernels for CUDA and WebGPU."""

from pathlib import Path as _Path

# In a checkout, backends/, paged_kv/ and shaders/ lie beside this package; installed, they lie inside it.
if not (_Path(__file__).parent / "backends" / "__init__.py").exists():
    __path__.append(str(_Path(__file__).parent.parent))

from . import expr, masks, reference
from .backends import Array, Device, Graph, device, devices
from .errors import Error, InvalidInput, OutOfPages, Unsupported
from .layouts import PageTable
from .masks import BlockMask
from .ops import dense
from .ops.attention import (
    AttentionPlan,
    AttentionTimeModel,
    attention,
    cascade_attention,
    chunked_attention,
    paged_attention,
    ragged_attention,
)
from .ops.kv import AppendPlan, append_kv
from .ops.merge import MergePlan, merge_state, merge_states
from .ops.moe import Routing, moe_gemm, moe_route, moe_sum
from .ops.plan import PlanInfo
from .ops.recurrent import causal_conv1d, gated_delta_rule, gdn_gating, selective_scan
from .ops.sampling import (
    PenaltyPlan,
    SamplingPlan,
    VerifyPlan,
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
from .ops.sort import argsort, sort, topk, topk_sigmoid, topk_softmax
from .paged_kv import (
    BlockManager,
    CacheStats,
    ContinuousBatchScheduler,
    Defragmentation,
    KVLayer,
    PagedKVCache,
    Request,
    SchedulerCounts,
    Slots,
    StateLayer,
    Step,
)
from .quantized import Weight

__version__ = "0.1.0"

__all__ = [
    "AppendPlan",
    "Array",
    "AttentionPlan",
    "AttentionTimeModel",
    "BlockManager",
    "BlockMask",
    "CacheStats",
    "ContinuousBatchScheduler",
    "Defragmentation",
    "Device",
    "Error",
    "Graph",
    "InvalidInput",
    "KVLayer",
    "MergePlan",
    "OutOfPages",
    "PageTable",
    "PagedKVCache",
    "PenaltyPlan",
    "PlanInfo",
    "Request",
    "Routing",
    "SamplingPlan",
    "SchedulerCounts",
    "Slots",
    "StateLayer",
    "Step",
    "Unsupported",
    "VerifyPlan",
    "Weight",
    "append_kv",
    "apply_logit_bias",
    "apply_penalties",
    "apply_token_mask",
    "argsort",
    "attention",
    "cascade_attention",
    "causal_conv1d",
    "chunked_attention",
    "count_tokens",
    "dense",
    "device",
    "devices",
    "expr",
    "filter_probs",
    "gated_delta_rule",
    "gdn_gating",
    "logprobs",
    "masks",
    "merge_state",
    "merge_states",
    "moe_gemm",
    "moe_route",
    "moe_sum",
    "paged_attention",
    "ragged_attention",
    "reference",
    "sample",
    "sample_probs",
    "selective_scan",
    "sort",
    "topk",
    "topk_sigmoid",
    "topk_softmax",
    "verify_chain",
]
