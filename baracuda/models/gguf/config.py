"""A GGUF file's metadata as a model's config."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from baracuda.errors import InvalidInput, Unsupported

from ..config import ModelConfig
from ..files import DAMAGED
from .file import GGUFFile

ROPE_FACTORS = "rope_freqs.weight"

# Each architecture's model_type. llama.cpp's converter calls Mistral "llama" too.
_ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3")},
    **{"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text", "gpt-oss": "gpt_oss"},
}
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# Options that would change the arithmetic, with the value that the runner implements.
_FIXED_OPTIONS = {"attention.causal": True, "attention.scale": 0.0, "rope.scaling.attn_factor": 1.0}
_FIXED_OPTIONS |= {"rope.scaling.yarn_attn_factor": 1.0, "rope.scaling.yarn_log_multiplier": 0.0}
_WITH_EXPERTS = ("qwen3moe", "gpt-oss")
# Gemma 3 27B scales its scores by another width than its heads'. A file tells it only by its depth.
_GEMMA_27B_LAYERS = 62


def config_json(file: GGUFFile) -> dict[str, Any]:
    """The `config.json` that says the same, as far as one can."""
    family = file.value("general.architecture", str)
    if family not in _ARCHITECTURES:
        raise Unsupported(f"model: expected an architecture among {', '.join(_ARCHITECTURES)}, got {family!r:.80}")
    if (kind := file.value("general.type", str, "model")) != "model":
        raise Unsupported(f"model: expected general.type 'model' in {file.name}, got {kind!r:.80}")

    positive = partial(_positive, file)
    sizes = {name: positive(key, int) for name, key in _SIZES.items()}
    heads = sizes["num_attention_heads"]
    head_dim = positive("attention.key_length", int, sizes["hidden_size"] // heads)
    fixed = {**_FIXED_OPTIONS, "attention.value_length": head_dim, "rope.dimension_count": head_dim}
    for key, value in (fixed if family in _WITH_EXPERTS else fixed | {"expert_count": 0}).items():
        if (found := file.metadata.get(f"{family}.{key}", value)) != value:
            raise Unsupported(f"model: expected {family}.{key}={value} in {file.name}, got {found!r:.80}")
    table, queries = (file.entries.get(f"{name}.weight") for name in ("token_embd", "blk.0.attn_q"))
    if table is None or queries is None:
        raise InvalidInput(f"model: expected token_embd.weight and blk.0.attn_q.weight in {file.name}")
    if sizes["num_hidden_layers"] > len(file.entries) or heads * head_dim != queries.shape[0]:
        raise InvalidInput(f"model: the layers and heads in the metadata of {file.name} do not fit its tensors")
    config = {
        "model_type": _ARCHITECTURES[family],
        **sizes,
        "vocab_size": table.shape[0],
        "num_key_value_heads": positive("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "rms_norm_eps": file.value(f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_theta": positive("rope.freq_base", float, 10000.0),
        "rope_scaling": _rope_scaling(file, family),
        "tie_word_embeddings": "output.weight" not in file.entries,
        "dtype": _dtype(file),
    }
    return config | _family_options(file, family, config)


def model_config(file: GGUFFile) -> ModelConfig:
    """Biases show only as tensors, and so does Llama 3's scaling of RoPE: a divisor for each frequency."""
    config = ModelConfig.from_dict(config_json(file))
    frequencies = np.array(config.rope_frequencies)
    if entry := file.entries.get(ROPE_FACTORS):
        if (entry.type, entry.shape) != ("F32", frequencies.shape):
            raise InvalidInput(f"model: expected {ROPE_FACTORS} in {file.name} to be {len(frequencies)} of F32")
        raw = file.files.peek(entry.file_name, entry.offset, entry.nbytes)
        if len(raw) != entry.nbytes or not ((factors := np.frombuffer(raw, "<f4")) > 0).all():
            raise InvalidInput(f"model: expected {ROPE_FACTORS} in {file.name} to be positive; {DAMAGED}")
        frequencies /= factors
    return replace(
        config,
        rope_frequencies=tuple(frequencies.tolist()),
        qkv_bias="blk.0.attn_q.bias" in file.entries,
        output_bias="blk.0.attn_output.bias" in file.entries,
        mlp_bias="blk.0.ffn_up.bias" in file.entries,
    )


def _positive(file: GGUFFile, key: str, kind: type, *default: float) -> Any:
    key = f"{file.metadata['general.architecture']}.{key}"
    value = file.value(key, kind, *default)
    if not 0 < value < math.inf:
        raise InvalidInput(f"model: expected {key} in {file.name} to be positive, got {value}")
    return value


def _family_options(file: GGUFFile, family: str, config: dict[str, Any]) -> dict[str, Any]:
    """What the metadata leaves out has the value that llama.cpp assumes."""
    positive, layers = partial(_positive, file), config["num_hidden_layers"]

    def windows(period: int) -> dict[str, Any]:
        window, period = (
            positive("attention.sliding_window", int),
            positive("attention.sliding_window_pattern", int, period),
        )
        types = ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(layers)]
        return {"sliding_window": window, "layer_types": types}

    if family == "gemma3":
        head_width = config["hidden_size"] // config["num_attention_heads"]
        return windows(6) | {
            "rope_local_base_freq": positive("rope.freq_base_swa", float, 10000.0),
            "query_pre_attn_scalar": head_width if layers == _GEMMA_27B_LAYERS else config["head_dim"],
            "final_logit_softcapping": file.value("gemma3.final_logit_softcapping", float, 0.0) or None,
        }
    if family not in _WITH_EXPERTS:
        return {}
    experts, width = positive("expert_count", int), positive("expert_feed_forward_length", int)
    options = {"num_local_experts": experts, "num_experts_per_tok": positive("expert_used_count", int)}
    if family == "qwen3moe":
        return options | {"moe_intermediate_size": width, "norm_topk_prob": True}
    # The model was trained without rounding the ends of YaRN's ramp, which no key can say.
    rope = (config["rope_scaling"] or {"rope_type": "default"}) | {"truncate": False}
    return options | windows(2) | {"intermediate_size": width, "rope_scaling": rope}


def _rope_scaling(file: GGUFFile, family: str) -> dict[str, Any] | None:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 is none."""
    kind = file.value(f"{family}.rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise Unsupported(f"model: expected {family}.rope.scaling.type none, linear or yarn, got {kind!r:.80}")
    older = file.value(f"{family}.rope.scale_linear", float, 0.0)
    factor = file.value(f"{family}.rope.scaling.factor", float, older)
    if kind == "none" or not factor:
        return None
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    trained = _positive(file, "rope.scaling.original_context_length", int, _positive(file, "context_length", int))
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": trained,
        "beta_fast": _positive(file, "rope.scaling.yarn_beta_fast", float, 32.0),
        "beta_slow": _positive(file, "rope.scaling.yarn_beta_slow", float, 1.0),
    }


def _dtype(file: GGUFFile) -> str:
    """The type of the float matrices; float16, which is that of the blocks' scales, for a quantised model.

    The activations of Gemma 3 and gpt-oss pass float16's range, so they take bfloat16 in its place.
    """
    types = {entry.type for entry in file.entries.values() if len(entry.shape) > 1}
    if types == {"F32"}:
        return "float32"
    return (
        "bfloat16" if "BF16" in types or file.metadata["general.architecture"] in ("gemma3", "gpt-oss") else "float16"
    )
