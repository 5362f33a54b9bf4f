"""A decode step of a model with experts, and of a hybrid, through `Engine` with random weights."""

import math
from functools import partial
from typing import Any

import baracuda as bc
from baracuda import models
from baracuda.models.layers.base import KV, State
from baracuda.models.layers.experts import Experts

from ..data import default_dtype
from ..random_weights import outline, random_model
from ..serving import STEP_CONTEXT
from ..workload import Case, Limit, Ratio, Workload
from .engine import check_greedy, decode_us

QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_H100_BYTES_PER_US = 3.09e6
FLOOR = "bytes at 3.09 TB/s"


def step_bytes(config: models.ModelConfig, context: int) -> int:
    """What a 16-bit step of one sequence must move: its matrices and KV once, and its recurrent states in and out."""
    model, shapes = outline(config)
    top_k = max(layer.mlp.config.top_k if isinstance(layer.mlp, Experts) else 0 for layer in model.layers)
    if not config.tied_embeddings:
        del shapes["model.embed_tokens.weight"]
    total = 2 * sum(math.prod(shape[-2:]) * (top_k if len(shape) == 3 else 1) for shape in shapes.values())
    for cache in (layer.mixer.cache for layer in model.layers):
        if isinstance(cache, KV):
            total += 2 * 2 * context * cache.num_kv_heads * cache.head_dim
        elif isinstance(cache, State):
            total += 2 * sum(math.prod(shape) * (dtype.itemsize if dtype else 2) for shape, dtype in cache.arrays)
    return total


def step_case(raw: dict[str, Any], device_name: str = "cuda", context: int = STEP_CONTEXT) -> Case:
    config = models.ModelConfig.from_dict(raw)
    nbytes = step_bytes(config, context)

    def ours() -> float:
        """The model would not fit in float32, so its decoded tokens are checked against its own prefill."""
        device = bc.device(device_name)
        model = random_model(raw, device, "float32" if device.backend == "cpu" else default_dtype(device))
        us, request = decode_us(model, 1, context)
        check_greedy(request, model, 1, "in a prefill")  # Rounding may also swap experts.
        return us

    return Case(ours, controls={FLOOR: lambda: nbytes / _H100_BYTES_PER_US}, nbytes=nbytes)


WORKLOADS = [
    Workload("step-30b-a3b-b1", partial(step_case, QWEN3_30B_A3B), Limit(4500), "engine"),
    Workload("step-9b-hybrid-b1", partial(step_case, QWEN3_5_9B), Ratio(1 / 1.3, against=FLOOR), "engine"),
]
