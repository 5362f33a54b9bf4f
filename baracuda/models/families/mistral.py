"""Mistral: Llama's layers with a sliding window. Ministral has it on the layers that `layer_types` names."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..common_config import SLIDING, CommonConfig, common_config, sliding_windows
from ..layers.base import Layer
from ..layers.weights import Weights
from ..options import Options
from ..rope import rope_options
from .base import Family


class Mistral(Family):
    architectures: ClassVar[dict[str, str]] = {
        "MistralForCausalLM": "mistral",
        "MinistralForCausalLM": "ministral",
        "Mistral3ForConditionalGeneration": "mistral",
    }
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        return common_config(raw, windows=sliding_windows(raw, [SLIDING] * raw.integer("num_hidden_layers"))), Family()

    @classmethod
    def in_multimodal(cls, raw: Options) -> Options:
        """Only at the top level does transformers take a Mistral with `layer_types` for a Ministral."""
        return raw if raw.get("model_type") == "ministral" else raw | {"layer_types": None}


@dataclass(frozen=True, kw_only=True)
class Ministral3(Family):
    """Beyond the context that it was trained on, its queries grow with their position."""

    architectures: ClassVar[dict[str, str]] = {"Ministral3ForCausalLM": "ministral3"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
    }

    trained_context: int
    query_growth: float

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        options, (common, _) = rope_options(raw), Mistral.read(raw | {"layer_types": None})
        options.choice("rope_type", ("default", "yarn"))
        growth = options.number("llama_4_scaling_beta", may_be_zero=True)
        return common, cls(trained_context=options.integer("original_max_position_embeddings"), query_growth=growth)

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        mixer, mlp = super().layer(config, index, weights)
        query_rope = replace(config.rope, trained_context=self.trained_context, growth=self.query_growth)
        return Layer(replace(mixer, ropes=(query_rope, config.rope)), mlp)
