"""Gemma 2 and 3: a norm after each block as well as before, weights of norms stored less 1, and mixed windows."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..common_config import FULL, SLIDING, CommonConfig, attention_biases, common_config, read_head_dim, sliding_windows
from ..layers.attention import Attention
from ..layers.base import Layer
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options, bad_value
from ..rope import Rope, read_rope
from .base import Family

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "silu": "silu"}
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True, kw_only=True)
class Gemma2(Family):
    architectures: ClassVar[dict[str, str]] = {"Gemma2ForCausalLM": "gemma2"}
    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    activation: str
    attention_scale: float
    attention_cap: float | None = None
    window_rope: Rope | None = None  # where the window layers have their own

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        return _common(raw, 2), cls(**_own(raw), attention_cap=raw.optional_number("attn_logit_softcapping"))

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        rope = config.rope if config.windows[index] is None else self.window_rope or config.rope
        attention = Attention.load(
            config, index, weights, rope=rope, scale=self.attention_scale, soft_cap=self.attention_cap, norm_offset=1
        )
        mlp = MLP.load(config, weights, activation=self.activation, norm="pre_feedforward_layernorm", norm_offset=1)
        after_attention, after_mlp = (
            weights.norm(f"post_{name}_layernorm", config.hidden_size, config.norm_eps, 1)
            for name in ("attention", "feedforward")
        )
        return Layer(replace(attention, output_norm=after_attention), replace(mlp, output_norm=after_mlp))


class Gemma3(Gemma2):
    """It normalises q and k in place of capping the scores."""

    architectures: ClassVar[dict[str, str]] = {
        "Gemma3ForCausalLM": "gemma3_text",
        "Gemma3ForConditionalGeneration": "gemma3_text",
    }
    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072}

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        by_type = raw.section("rope_parameters")

        def rope(options: Options, theta: float) -> Rope:
            flat = {"rope_parameters": options, "rope_scaling": None, "rope_theta": theta}
            return read_rope(raw | flat, read_head_dim(raw))

        full = rope(by_type.section(FULL) | raw.section("rope_scaling"), raw.number("rope_theta", 1e6))
        window = rope(by_type.section(SLIDING), raw.number("rope_local_base_freq", 1e4))
        if full.long_frequencies or window.long_frequencies or by_type.keys() - {FULL, SLIDING}:
            raise bad_value("rope_parameters", f"{FULL} and {SLIDING}, neither with LongRoPE", dict(by_type))
        common = _common(raw, raw.integer("sliding_window_pattern", 6), rope=full, qk_norm=True)
        return common, cls(**_own(raw), window_rope=window)

    @classmethod
    def in_multimodal(cls, raw: Options) -> Options:
        return raw | {"final_logit_softcapping": None}


def _common(raw: Options, period: int, **fields: Any) -> CommonConfig:
    """The last of every `period` layers has no window. A `hidden_act` is a leftover that transformers ignores."""
    raw.require(use_bidirectional_attention=False)
    types = [SLIDING if (i + 1) % period else FULL for i in range(raw.integer("num_hidden_layers"))]
    windows = sliding_windows(raw, types)
    return common_config(raw | {"hidden_act": None}, windows=windows, **attention_biases(raw), **fields)


def _own(raw: Options) -> dict[str, Any]:
    return {
        "activation": _ACTIVATIONS[raw.choice("hidden_activation", _ACTIVATIONS, "gelu_pytorch_tanh")],
        "attention_scale": raw.number("query_pre_attn_scalar") ** -0.5,
        "embedding_scale": raw.integer("hidden_size") ** 0.5,
        "logit_cap": raw.optional_number("final_logit_softcapping"),
        "norm_offset": 1.0,
    }
