"""A GGUF file's metadata as a model's config."""

from dataclasses import replace

import numpy as np

from baracuda.errors import InvalidInput, Unsupported

from ..config import ModelConfig
from .architectures import ARCHITECTURES, Config
from .file import GGUFFile
from .hyperparameters import Hyperparameters

_LLAMA3_FACTORS = "rope_freqs.weight"
_SIZES = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# Options that would change the arithmetic, with the value that the runner implements.
_FIXED_OPTIONS = {"attention.causal": True, "attention.scale": 0.0}
_FIXED_OPTIONS |= {"rope.scaling.yarn_attn_factor": 1.0, "rope.scaling.yarn_ext_factor": 1.0}


def config_json(file: GGUFFile) -> Config:
    """The `config.json` that says the same, as far as one can."""
    own = Hyperparameters(file)
    _check_kind(own)
    sizes = {name: own.positive(key, int) for name, key in _SIZES.items()}
    heads = sizes["num_attention_heads"]
    head_dim = own.positive("attention.key_length", int, sizes["hidden_size"] // heads)
    for key, value in (_FIXED_OPTIONS | {"attention.value_length": head_dim}).items():
        own.require(key, value)
    if (table := file.entries.get("token_embd.weight")) is None:
        raise InvalidInput(f"model: expected token_embd.weight in {file.name}")
    if heads * head_dim > max(max(entry.shape) for entry in file.entries.values()):
        raise InvalidInput(f"model: the heads in the metadata of {file.name} do not fit its tensors")
    # A model whose MLPs are all experts may give no other width.
    expert_width = [width] if (width := own.get("expert_feed_forward_length", int, 0)) else []
    config = {
        "model_type": ARCHITECTURES[own.name].model_type,
        **sizes,
        "num_hidden_layers": own.num_layers,
        "intermediate_size": own.positive("feed_forward_length", int, *expert_width),
        "vocab_size": table.shape[0],
        "num_key_value_heads": own.positive("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon", float),
        "rope_theta": own.positive("rope.freq_base", float, 10000.0),
        "rope_scaling": _rope_scaling(own),
        "partial_rotary_factor": own.positive("rope.dimension_count", int, head_dim) / head_dim,
        "tie_word_embeddings": "output.weight" not in file.entries,
        "dtype": _dtype(own),
    }
    if not ARCHITECTURES[own.name].partial_rope:
        own.require("rope.dimension_count", head_dim)
    config |= ARCHITECTURES[own.name].options(own, config)
    own.require("rope.scaling.attn_factor", config["rope_scaling"].get("attention_factor", 1.0))
    return config


def model_config(file: GGUFFile) -> ModelConfig:
    """Biases show only as tensors, and so does Llama 3's scaling of RoPE: a divisor for each frequency."""
    config = ModelConfig.from_dict(config_json(file))
    frequencies = np.array(config.rope_frequencies)
    if _LLAMA3_FACTORS in file.entries:
        frequencies /= Hyperparameters(file).rope_factors(_LLAMA3_FACTORS, len(frequencies))
    return replace(
        config,
        rope_frequencies=tuple(frequencies.tolist()),
        qkv_bias="blk.0.attn_q.bias" in file.entries or "blk.0.attn_qkv.bias" in file.entries,
        output_bias="blk.0.attn_output.bias" in file.entries,
        mlp_bias="blk.0.ffn_up.bias" in file.entries,
    )


def _check_kind(own: Hyperparameters) -> None:
    file = own.file
    if own.name not in ARCHITECTURES:
        raise Unsupported(f"model: expected an architecture among {', '.join(ARCHITECTURES)}, got {own.name!r:.80}")
    if (kind := file.value("general.type", str, "model")) != "model":
        raise Unsupported(f"model: expected general.type 'model' in {file.name}, got {kind!r:.80}")
    if rotated := [key for key in file.metadata if key.startswith("prism.hadamard.")]:
        raise Unsupported(f"model: {file.name} has {rotated[0]:.80}, and rotated weights are not read")


def _rope_scaling(own: Hyperparameters) -> Config:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 is none."""
    kind = own.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise Unsupported(f"model: expected {own.name}.rope.scaling.type none, linear or yarn, got {kind!r:.80}")
    factor = own.get("rope.scaling.factor", float, own.get("rope.scale_linear", float, 0.0))
    if kind == "none" or not factor:
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    trained = own.positive("rope.scaling.original_context_length", int, own.positive("context_length", int))
    rope = {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": trained,
        "beta_fast": own.positive("rope.scaling.yarn_beta_fast", float, 32.0),
        "beta_slow": own.positive("rope.scaling.yarn_beta_slow", float, 1.0),
    }
    if (truncate := own.get("rope.scaling.yarn_truncate", bool, None)) is not None:
        rope["truncate"] = truncate
    if own.name != "mistral3":
        own.require("rope.scaling.yarn_log_multiplier", 0.0)
    elif weight := own.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": weight}
    return rope


def _dtype(own: Hyperparameters) -> str:
    """The type of the float matrices; float16, which is that of the blocks' scales, for a quantised model."""
    types = {entry.type for entry in own.file.entries.values() if len(entry.shape) > 1}
    if types == {"F32"}:
        return "float32"
    return "bfloat16" if "BF16" in types or ARCHITECTURES[own.name].overflows_float16 else "float16"
