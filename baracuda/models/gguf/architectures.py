"""The options that only some architectures have. What a file leaves out has the value that llama.cpp assumes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from baracuda.errors import InvalidInput

from ..common_config import FULL, SLIDING
from ..families.hybrid import LINEAR
from .hyperparameters import Hyperparameters

Config = dict[str, Any]


class Architecture(NamedTuple):
    """`options` gives what it adds to, or changes in, the config that the usual keys make."""

    model_type: str
    options: Callable[[Hyperparameters, Config], Config] = lambda *_: {}
    # llama.cpp rotates its neighbouring lanes, so the converter interleaves the halves of each head of q and k.
    interleaves_heads: bool = False
    # The converter puts the first value head of every key head first, then the second of each, and so on.
    tiles_value_heads: bool = False
    overflows_float16: bool = False
    # RoPE may turn only the first lanes of a head.
    partial_rope: bool = False


def _llama(own: Hyperparameters, config: Config) -> Config:
    """The converter calls Mistral and Mixtral "llama" too."""
    return _experts(own) | {"model_type": "mixtral"} if own.get("expert_count", int, 0) else {}


def _mistral3(own: Hyperparameters, config: Config) -> Config:
    if not (growth := own.get("attention.temperature_scale", float, 0.0)):
        return {"sliding_window": None}
    rope = config["rope_scaling"] | {"llama_4_scaling_beta": growth}
    return {"model_type": "ministral3", "sliding_window": None, "rope_scaling": rope}


def _smollm3(own: Hyperparameters, config: Config) -> Config:
    return {"no_rope_layers": own.for_each_layer("attention.rope_pattern", 4)}


def _phi3(own: Hyperparameters, config: Config) -> Config:
    """Unlike llama.cpp, this keeps the window that the model was trained with."""
    trained = own.positive("rope.scaling.original_context_length", int, config["max_position_embeddings"])
    options = {
        "sliding_window": own.get("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": trained,
    }
    if "rope_factors_long.weight" not in own.file.entries:
        return options
    pairs = own.positive("rope.dimension_count", int, config["head_dim"]) // 2
    factors = {f"{kind}_factor": own.rope_factors(f"rope_factors_{kind}.weight", pairs) for kind in ("long", "short")}
    scale = own.positive("rope.scaling.attn_factor", float, 1.0)
    return options | {"rope_scaling": {"rope_type": "longrope", "attention_factor": scale, **factors}}


def _gemma2(own: Hyperparameters, config: Config) -> Config:
    return (
        _windows(own, 2, own.get("attention.sliding_window", int, 4096))
        | _gemma_scale(config, layers_of_27b=46)
        | {
            "attn_logit_softcapping": own.positive("attn_logit_softcapping", float, 50.0),
            "final_logit_softcapping": own.positive("final_logit_softcapping", float, 30.0),
        }
    )


def _gemma3(own: Hyperparameters, config: Config) -> Config:
    # Ollama's own conversions have this key, and a cap on the logits that the model was not trained with.
    own.require("rope.global.freq_base", None)
    return (
        _windows(own, 6, own.get("attention.sliding_window", int, 0))
        | _gemma_scale(config, layers_of_27b=62)
        | {
            "rope_local_base_freq": own.positive("rope.freq_base_swa", float, 10000.0),
            "final_logit_softcapping": own.get("final_logit_softcapping", float, 0.0) or None,
        }
    )


def _gemma_scale(config: Config, layers_of_27b: int) -> Config:
    """The 27B models scale their scores by another width than their heads'. A file tells them only by their depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": width}


def _gpt_oss(own: Hyperparameters, config: Config) -> Config:
    # The model was trained without rounding the ends of YaRN's ramp, which most of its files do not say.
    rope = {"truncate": False} | config["rope_scaling"]
    options = {"intermediate_size": own.positive("expert_feed_forward_length", int), "rope_scaling": rope}
    return _experts(own) | _windows(own, 2, own.positive("attention.sliding_window", int)) | options


def _qwen3_moe(own: Hyperparameters, config: Config) -> Config:
    width = own.positive("expert_feed_forward_length", int)
    return _experts(own) | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _qwen35(own: Hyperparameters, config: Config) -> Config:
    heads = own.positive("ssm.time_step_rank", int)
    value_dim, rest = divmod(own.positive("ssm.inner_size", int), heads)
    if rest:
        raise InvalidInput(f"model: expected {own.name}.ssm.inner_size in {own.file.name} to be of {heads} heads")
    is_recurrent = own.for_each_layer("attention.recurrent_layers", own.positive("full_attention_interval", int, 4))
    return {
        "layer_types": [LINEAR if each else FULL for each in is_recurrent],
        "linear_num_key_heads": own.positive("ssm.group_count", int),
        "linear_key_head_dim": own.positive("ssm.state_size", int),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": own.positive("ssm.conv_kernel", int),
    }


def _qwen35_moe(own: Hyperparameters, config: Config) -> Config:
    shared = {"shared_expert_intermediate_size": own.positive("expert_shared_feed_forward_length", int)}
    return _qwen35(own, config) | _qwen3_moe(own, config) | shared


def _experts(own: Hyperparameters) -> Config:
    count, used = own.positive("expert_count", int), own.positive("expert_used_count", int)
    return {"num_local_experts": count, "num_experts_per_tok": used}


def _windows(own: Hyperparameters, period: int, window: int) -> Config:
    slides = own.for_each_layer("attention.sliding_window_pattern", period)
    return {"sliding_window": window or None, "layer_types": [SLIDING if window and each else FULL for each in slides]}


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaves_heads=True),
    "mistral3": Architecture("mistral", _mistral3, interleaves_heads=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaves_heads=True),
    "phi3": Architecture("phi3", _phi3, partial_rope=True),
    "gemma2": Architecture("gemma2", _gemma2, overflows_float16=True),
    "gemma3": Architecture("gemma3_text", _gemma3, overflows_float16=True),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, overflows_float16=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen35, tiles_value_heads=True, partial_rope=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe, tiles_value_heads=True, partial_rope=True),
    # The converter splits Qwen3-Next's projections as Qwen3.5 has them, and nothing else tells the two apart.
    "qwen3next": Architecture("qwen3_5_moe_text", _qwen35_moe, partial_rope=True),
}
