"""A decode step of a model with experts, and of a hybrid, through `Engine` with random weights."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import models
from baracuda.models.layers.base import KV, State
from baracuda.models.tensors import Conversion, Shape, zeros

from ..data import Random, default_dtype
from ..serving import STEP_CONTEXT
from ..workload import Case, Limit, Ratio, Workload, WrongResult
from .engine import decode_us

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
_FLOOR = "bytes at 3.09 TB/s"
_SHIFT = 1000


def random_model(config: models.ModelConfig, device: bc.Device, dtype: str) -> models.Model:
    """Each matrix is a copy of its own stretch of one random array. Vectors are ones, but for norms with an offset."""
    shapes, starts = list(_outline(config)[1].values()), itertools.count(0, _SHIFT)
    size = max(map(math.prod, shapes)) + _SHIFT * len(shapes)
    pool = Random(device, [size], default_dtype(device), transform=lambda x: x / 100).array

    def weights(shapes: dict[str, Shape], convert: Conversion | None = None) -> tuple[bc.Array, ...]:
        shape, name = _placed_shape(shapes, convert), next(iter(shapes))
        if len(shape) == 1:
            has_offset = config.family.norm_offset and name.endswith("norm.weight") and "linear_attn" not in name
            return (device.array(np.full(shape, 0.0 if has_offset else 1.0), "float32" if convert else dtype),)
        rows = pool[next(starts) :][: math.prod(shape)].reshape(-1, shape[-1])
        return (bc.dense.cast(rows, dtype).reshape(shape),)

    return models.Model(config, weights)


def step_bytes(config: models.ModelConfig, context: int) -> int:
    """What a 16-bit step of one sequence must move: its matrices and KV once, and its recurrent states in and out."""
    model, shapes = _outline(config)
    experts = getattr(config.family, "experts", None)
    if not config.tied_embeddings:
        del shapes["model.embed_tokens.weight"]
    total = 2 * sum(math.prod(shape[-2:]) * (experts.top_k if len(shape) == 3 else 1) for shape in shapes.values())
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
        model = random_model(config, device, "float32" if device.backend == "cpu" else default_dtype(device))
        us, request = decode_us(model, 1, context)
        logits = models.logits(model, request.prompt + request.tokens[:-1])[len(request.prompt) - 1 :]
        # Rounding may swap near ties, and experts; a wrong token would lie about four deviations below the best.
        shortfall = logits.max(1) - logits[np.arange(len(logits)), request.tokens]
        if not shortfall.max() <= logits.std():
            raise WrongResult(f"a decoded token's logit is {shortfall.max():.3g} below the best in a prefill")
        return us

    return Case(ours, controls={_FLOOR: lambda: nbytes / _H100_BYTES_PER_US}, nbytes=nbytes)


def _outline(config: models.ModelConfig) -> tuple[models.Model, dict[str, Shape]]:
    """The model with placeholders for weights, and the shape of each array that it asks for."""
    asked, placeholder = {}, bc.device("cpu").array(np.zeros(1, np.float32))

    def record(shapes: dict[str, Shape], convert: Conversion | None = None) -> tuple[bc.Array, ...]:
        asked[next(iter(shapes))] = _placed_shape(shapes, convert)
        return (placeholder,)

    return models.Model(config, record), asked


def _placed_shape(shapes: dict[str, Shape], convert: Conversion | None) -> Shape:
    if convert is not None:
        return convert(*map(zeros, shapes.values())).shape
    first = next(iter(shapes.values()))
    axis = 1 if len(first) == 3 else 0
    return (*first[:axis], sum(shape[axis] for shape in shapes.values()), *first[axis + 1 :])


WORKLOADS = [
    Workload("step-30b-a3b-b1", partial(step_case, QWEN3_30B_A3B), Limit(4500), "engine"),
    Workload("step-9b-hybrid-b1", partial(step_case, QWEN3_5_9B), Ratio(1 / 1.3, against=_FLOOR), "engine"),
]
