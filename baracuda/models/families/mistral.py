"""Mistral: Llama's layers with a sliding window. Ministral has it on the layers that `layer_types` names."""

from typing import Any, ClassVar

from ..common_config import SLIDING, CommonConfig, common_config, sliding_windows
from ..options import Options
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
