"""The shape of a Llama-family model, read from a Hugging Face `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baracuda.errors import InvalidInput, Unsupported

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")

# Options that would change the arithmetic, with the one value that the runner implements.
_FIXED_OPTIONS = {
    "hidden_act": "silu",
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "dual_chunk_attention_config": None,
}


@dataclass(frozen=True)
class ModelConfig:
    """Everything but the weights. `windows` holds each layer's `window_left`, None for full attention."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    windows: tuple[int | None, ...]
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    dtype: str

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def checked_tokens(self, op: str, tokens: Any, most: int) -> NDArray[np.int32]:
        """From 1 to `most` ids of this model's vocabulary."""
        try:
            ids = np.asarray(tokens)
        except ValueError as error:
            raise InvalidInput(f"{op}: expected a list of token ids, got lists of unequal length") from error
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InvalidInput(f"{op}: expected a list of token ids, got {ids.dtype.name} of shape {ids.shape}")
        if not 0 < len(ids) <= most:
            context = f"the model's context is {self.context_length}"
            raise InvalidInput(f"{op}: expected from 1 to {most} tokens ({context}), got {len(ids)}")
        if (unknown := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise InvalidInput(f"{op}: expected token ids from 0 to {self.vocab_size - 1}, got {unknown[0]}")
        return ids.astype(np.int32)

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "ModelConfig":
        """Read a `config.json`. An architecture or option that the runner lacks is refused by name."""
        architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
        if architecture not in ARCHITECTURES:
            raise Unsupported(f"model: expected one of {', '.join(ARCHITECTURES)}, got {architecture}")
        _refuse_other_options(raw)
        try:
            return cls._read(architecture.removesuffix("ForCausalLM"), raw)
        except KeyError as missing:
            raise InvalidInput(f"model: expected {missing} in config.json") from None
        except (TypeError, ZeroDivisionError) as error:
            raise InvalidInput(f"model: expected positive numbers for the sizes in config.json: {error}") from error

    @classmethod
    def _read(cls, family: str, raw: Mapping[str, Any]) -> "ModelConfig":
        heads = raw["num_attention_heads"]
        head_dim = raw.get("head_dim") or (128 if family == "Qwen3" else raw["hidden_size"] // heads)
        attention_bias = family in ("Llama", "Qwen3") and raw.get("attention_bias", False)
        return cls(
            vocab_size=raw["vocab_size"],
            hidden_size=raw["hidden_size"],
            intermediate_size=raw["intermediate_size"],
            num_heads=heads,
            num_kv_heads=raw.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            context_length=raw["max_position_embeddings"],
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            rope_frequencies=tuple(_rope_frequencies(raw, head_dim).tolist()),
            windows=_windows(family, raw),
            qkv_bias=family == "Qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=family == "Llama" and raw.get("mlp_bias", False),
            qk_norm=family == "Qwen3",
            tied_embeddings=raw.get("tie_word_embeddings", False),
            dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        )


def _refuse_other_options(options: Mapping[str, Any]) -> None:
    for name, supported in _FIXED_OPTIONS.items():
        if options.get(name) not in (None, supported):
            raise Unsupported(f"model: expected {name}={supported!r} in config.json, got {options[name]!r}")


def _rope_frequencies(raw: Mapping[str, Any], head_dim: int) -> NDArray[np.float64]:
    """Radians a position for each pair of lanes. transformers 4 and 5 store the options under different keys."""
    rope = {
        "rope_theta": raw.get("rope_theta", 10000.0),
        **(raw.get("rope_scaling") or raw.get("rope_parameters") or {}),
    }
    _refuse_other_options(rope)
    frequencies: NDArray[np.float64] = float(rope["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / float(rope["factor"])
    if kind != "llama3":
        raise Unsupported(f"model: expected rope_type default, linear or llama3 in config.json, got {kind!r}")
    # Lanes that turn often within the trained context keep their speed, slow ones are stretched, the rest blend.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept: NDArray[np.float64] = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0.0, 1.0])
    return frequencies * (kept + (1 - kept) / float(rope["factor"]))


def _windows(family: str, raw: Mapping[str, Any]) -> tuple[int | None, ...]:
    layers = range(raw["num_hidden_layers"])
    window = raw.get("sliding_window", 4096)
    if family == "Llama" or window is None or (family != "Mistral" and not raw.get("use_sliding_window")):
        return tuple(None for _ in layers)
    if family == "Mistral":
        return tuple(window - 1 for _ in layers)
    if kinds := raw.get("layer_types"):
        return tuple(window - 1 if kinds[layer] == "sliding_attention" else None for layer in layers)
    return tuple(window - 1 if layer >= raw.get("max_window_layers", 28) else None for layer in layers)
