"""The shape of a Llama-family model, read from a Hugging Face `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baracuda.errors import InvalidInput, Unsupported
from baracuda.layouts import whole_number

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MinistralForCausalLM": "ministral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}

# transformers' values for the keys that a config.json leaves out, where they differ among the model types.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}

# Options that would change the arithmetic, with the values that the runner implements.
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1.0,),
    "dual_chunk_attention_config": (None,),
    "per_layer_config": (None, {}),
    "configuration_files": (None, []),
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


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
        except (TypeError, RuntimeError) as error:  # torch's, for a tensor that NumPy cannot view
            raise InvalidInput(f"{op}: expected a list of token ids on the host: {error}") from error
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
        if not isinstance(raw, Mapping):
            raise InvalidInput(f"model: expected the contents of a config.json as a dict, got {raw!r:.200}")
        family = _family(raw)
        _refuse_other_options(raw)
        raw = {**_DEFAULTS[family], **raw}
        hidden_size, heads = _integer(raw, "hidden_size"), _integer(raw, "num_attention_heads")
        kv_heads, head_dim = (
            _integer(raw, "num_key_value_heads", heads),
            _integer(raw, "head_dim", hidden_size // heads),
        )
        if heads % kv_heads:
            raise _bad_value("num_key_value_heads", f"a divisor of num_attention_heads ({heads})", kv_heads)
        if head_dim % 2:
            raise _bad_value("head_dim", "even", head_dim)
        attention_bias = family in ("llama", "qwen3") and _flag(raw, "attention_bias")
        return cls(
            vocab_size=_integer(raw, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=_integer(raw, "intermediate_size"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            context_length=_integer(raw, "max_position_embeddings"),
            norm_eps=_number(raw, "rms_norm_eps", 1e-6, may_be_zero=True),
            rope_frequencies=tuple(_rope_frequencies(raw, head_dim).tolist()),
            windows=_windows(family, raw),
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=family == "llama" and _flag(raw, "mlp_bias"),
            qk_norm=family == "qwen3",
            tied_embeddings=_flag(raw, "tie_word_embeddings"),
            dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        )


def _family(raw: Mapping[str, Any]) -> str:
    """transformers builds what `model_type` names; `architectures` says which head the weights are for."""
    architectures, model_type = raw.get("architectures") or (), raw.get("model_type")
    if not isinstance(architectures, list | tuple) or not all(isinstance(name, str) for name in architectures):
        raise _bad_value("architectures", "a list of names", architectures)
    if architectures:
        if architectures[0] not in ARCHITECTURES:
            raise Unsupported(f"model: expected one of {', '.join(ARCHITECTURES)}, got {architectures[0]}")
        model_type = model_type or ARCHITECTURES[architectures[0]]
    if model_type not in ARCHITECTURES.values():
        raise Unsupported(f"model: expected a model_type among {', '.join(ARCHITECTURES.values())}, got {model_type!r}")
    # Ministral is Mistral with `layer_types`, and transformers takes either name for it.
    return "mistral" if model_type == "ministral" else str(model_type)


def _bad_value(key: str, expectation: str, value: Any) -> InvalidInput:
    return InvalidInput(f"model: expected {key} in config.json to be {expectation}, got {value!r:.200}")


def _integer(options: Mapping[str, Any], key: str, default: int | None = None, minimum: int = 1) -> int:
    value = default if options.get(key) is None else options[key]
    if isinstance(value, float) and value.is_integer():  # JSON has one type of number.
        value = int(value)
    return whole_number("model", f"{key} in config.json", value, minimum)


def _number(options: Mapping[str, Any], key: str, default: float | None = None, may_be_zero: bool = False) -> float:
    value = options.get(key, default)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or (value == 0 and not may_be_zero):
        raise _bad_value(key, "a positive number", value)
    return float(value)


def _flag(options: Mapping[str, Any], key: str) -> bool:
    if options.get(key) not in (None, False, True):
        raise _bad_value(key, "true or false", options[key])
    return bool(options.get(key))


def _refuse_other_options(options: Mapping[str, Any]) -> None:
    for name, supported in _FIXED_OPTIONS.items():
        if options.get(name) not in (None, *supported):
            raise Unsupported(f"model: expected {name}={supported[0]!r} in config.json, got {options[name]!r:.200}")


def _rope_frequencies(raw: Mapping[str, Any], head_dim: int) -> NDArray[np.float64]:
    """Radians a position for each pair of lanes. transformers 4 and 5 store the options under different keys."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    options = raw.get(key) or {}
    if not isinstance(options, Mapping):
        raise _bad_value(key, "an object", options)
    if any(isinstance(value, Mapping) for value in options.values()):
        raise Unsupported(f"model: expected one set of {key} for all layers in config.json, got {options!r:.200}")
    _refuse_other_options(options)
    rope = {"rope_theta": raw.get("rope_theta", 10000.0), **options}
    frequencies: NDArray[np.float64] = _number(rope, "rope_theta") ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / _number(rope, "factor")
    if kind != "llama3":
        raise Unsupported(f"model: expected rope_type default, linear or llama3 in config.json, got {kind!r}")
    factor, low, high = (_number(rope, name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise _bad_value("high_freq_factor", f"at least low_freq_factor ({low})", high)
    # A value at the top level overrules the one among the options.
    trained_context = _number({**rope, **raw}, "original_max_position_embeddings", raw["max_position_embeddings"])
    # Lanes that turn often within the trained context keep their speed, slow ones are stretched, the rest blend.
    turns = trained_context * frequencies / (2 * math.pi)
    kept: NDArray[np.float64] = np.interp(turns, [low, high], [0.0, 1.0])
    return frequencies * (kept + (1 - kept) / factor)


def _windows(family: str, raw: Mapping[str, Any]) -> tuple[int | None, ...]:
    num_layers = _integer(raw, "num_hidden_layers")
    if family == "llama":
        return (None,) * num_layers
    slides = raw.get("sliding_window", 4096) is not None and (family == "mistral" or _flag(raw, "use_sliding_window"))
    layer_types = raw.get("layer_types")
    if layer_types is None:
        first_sliding = _integer(raw, "max_window_layers", 28, minimum=0) if slides and family != "mistral" else 0
        layer_types = [_SLIDING if slides and layer >= first_sliding else _FULL for layer in range(num_layers)]
    if not isinstance(layer_types, list | tuple) or len(layer_types) != num_layers:
        raise _bad_value("layer_types", f"a list of num_hidden_layers ({num_layers}) names", layer_types)
    if others := [kind for kind in layer_types if kind not in (_FULL, _SLIDING)]:
        raise Unsupported(f"model: expected layer_types of {_FULL} or {_SLIDING} in config.json, got {others[0]!r}")
    if _SLIDING in layer_types and not slides:
        raise InvalidInput(
            f"model: config.json has {_SLIDING} in layer_types, but sliding_window is null or use_sliding_window is off"
        )
    return tuple(_integer(raw, "sliding_window", 4096) - 1 if kind == _SLIDING else None for kind in layer_types)
