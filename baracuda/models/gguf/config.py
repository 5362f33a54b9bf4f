"""A GGUF file's metadata as a model's config."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from baracuda.errors import InvalidInput, Unsupported

from ..config import ModelConfig
from ..files import DAMAGED
from .file import GGUFFile

ROPE_FACTORS = "rope_freqs.weight"

# llama.cpp's converter calls Mistral "llama" too.
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# Options that would change the arithmetic, with the value that the runner implements.
_FIXED_OPTIONS = {"expert_count": 0, "attention.causal": True, "attention.scale": 0.0, "rope.scaling.attn_factor": 1.0}


def config_json(file: GGUFFile) -> dict[str, Any]:
    """The `config.json` that says the same, as far as one can."""
    family = file.value("general.architecture", str)
    if family not in _ARCHITECTURES:
        raise Unsupported(f"model: expected an architecture among {', '.join(_ARCHITECTURES)}, got {family!r:.80}")
    if (kind := file.value("general.type", str, "model")) != "model":
        raise Unsupported(f"model: expected general.type 'model' in {file.name}, got {kind!r:.80}")

    def positive(key: str, kind: type, *default: float) -> Any:
        value = file.value(f"{family}.{key}", kind, *default)
        if not 0 < value < math.inf:
            raise InvalidInput(f"model: expected {family}.{key} in {file.name} to be positive, got {value}")
        return value

    sizes = {name: positive(key, int) for name, key in _SIZES.items()}
    heads = sizes["num_attention_heads"]
    head_dim = positive("attention.key_length", int, sizes["hidden_size"] // heads)
    for key, value in {**_FIXED_OPTIONS, "attention.value_length": head_dim, "rope.dimension_count": head_dim}.items():
        if (found := file.metadata.get(f"{family}.{key}", value)) != value:
            raise Unsupported(f"model: expected {family}.{key}={value} in {file.name}, got {found!r:.80}")
    table, queries = (file.entries.get(f"{name}.weight") for name in ("token_embd", "blk.0.attn_q"))
    if table is None or queries is None:
        raise InvalidInput(f"model: expected token_embd.weight and blk.0.attn_q.weight in {file.name}")
    if sizes["num_hidden_layers"] > len(file.entries) or heads * head_dim != queries.shape[0]:
        raise InvalidInput(f"model: the layers and heads in the metadata of {file.name} do not fit its tensors")
    return {
        "model_type": family,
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


def _rope_scaling(file: GGUFFile, family: str) -> dict[str, Any] | None:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 is none."""
    kind = file.value(f"{family}.rope.scaling.type", str, "linear")
    if kind not in ("none", "linear"):
        raise Unsupported(f"model: expected {family}.rope.scaling.type none or linear, got {kind!r:.80}")
    older = file.value(f"{family}.rope.scale_linear", float, 0.0)
    factor = file.value(f"{family}.rope.scaling.factor", float, older)
    return {"rope_type": kind, "factor": factor} if kind == "linear" and factor else None


def _dtype(file: GGUFFile) -> str:
    """The type of the float matrices; float16, which is that of the blocks' scales, for a quantised model."""
    types = {entry.type for entry in file.entries.values() if len(entry.shape) == 2}
    return "bfloat16" if "BF16" in types else "float32" if types == {"F32"} else "float16"
