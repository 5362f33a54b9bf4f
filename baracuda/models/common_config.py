"""The sizes and options that all families of models have, and how a `config.json` usually gives them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baracuda.errors import InvalidInput, Unsupported

from .options import Options, bad_value
from .rope import Rope, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class CommonConfig:
    """`windows` holds each layer's `window_left`, or None. `rope_variant` is RoPE's options but for its frequencies."""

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
    rope_variant: Rope = field(default_factory=Rope, kw_only=True)

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def rope(self) -> Rope:
        return replace(self.rope_variant, frequencies=tuple(self.rope_frequencies))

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


def common_config(
    raw: Options, *, rope: Rope | None = None, head_dim: int | None = None, **fields: Any
) -> CommonConfig:
    """`fields` overrule the usual keys. With none, it is a model with no biases and no windows."""
    raw.require(is_causal=True, dual_chunk_attention_config=None, per_layer_config={}, configuration_files=[])
    raw.choice("hidden_act", ("silu", "swish"), "silu")
    heads = raw.integer("num_attention_heads")
    kv_heads = raw.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise bad_value("num_key_value_heads", f"a divisor of num_attention_heads ({heads})", kv_heads)
    head_dim = head_dim or read_head_dim(raw)
    rope = rope or read_rope(raw, head_dim)
    usual: dict[str, Any] = {
        "vocab_size": raw.integer("vocab_size"),
        "hidden_size": raw.integer("hidden_size"),
        "intermediate_size": raw.integer("intermediate_size", fields.get("intermediate_size")),
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "context_length": raw.integer("max_position_embeddings"),
        "norm_eps": raw.number("rms_norm_eps", 1e-6, may_be_zero=True),
        "rope_frequencies": rope.frequencies,
        "rope_variant": replace(rope, frequencies=()),
        "windows": (None,) * raw.integer("num_hidden_layers"),
        **dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "qk_norm"), False),
        "tied_embeddings": raw.flag("tie_word_embeddings"),
        "dtype": raw.get("dtype") or raw.get("torch_dtype") or "float32",
    }
    return CommonConfig(**usual | fields)


def read_head_dim(raw: Options) -> int:
    head_dim = raw.integer("head_dim", raw.integer("hidden_size") // raw.integer("num_attention_heads"))
    if head_dim % 2:
        raise bad_value("head_dim", "even", head_dim)
    return head_dim


def attention_biases(raw: Options) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), raw.flag("attention_bias"))


def layer_types(raw: Options, allowed: tuple[str, ...], default: list[str] | None = None) -> list[str]:
    types = raw.items_of("layer_types", raw.integer("num_hidden_layers"), default)
    if others := [kind for kind in types if kind not in allowed]:
        raise Unsupported(f"model: expected layer_types of {' or '.join(allowed)} in config.json, got {others[0]!r}")
    return types


def sliding_windows(raw: Options, default_types: list[str]) -> tuple[int | None, ...]:
    """Each layer's `window_left`. `default_types` stand for a missing `layer_types`, if there is a window."""
    slides = raw.get("sliding_window") is not None
    types = layer_types(raw, (FULL, SLIDING), default_types if slides else [FULL] * len(default_types))
    if SLIDING in types and not slides:
        raise InvalidInput(
            f"model: config.json has {SLIDING} in layer_types, but sliding_window is null or use_sliding_window is off"
        )
    return tuple(raw.integer("sliding_window") - 1 if kind == SLIDING else None for kind in types)


def uniform_windows(raw: Options) -> tuple[int | None, ...]:
    """For a family whose window, if it has one, is in every layer, whatever `layer_types` says."""
    return sliding_windows(raw | {"layer_types": None}, [SLIDING] * raw.integer("num_hidden_layers"))
