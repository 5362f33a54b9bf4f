"""Llama, and the models of its architecture, such as SmolLM2."""

from typing import Any, ClassVar

from ..common_config import CommonConfig, attention_biases, common_config
from ..options import Options
from .base import Family


class Llama(Family):
    architectures: ClassVar[dict[str, str]] = {"LlamaForCausalLM": "llama"}
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        return common_config(raw, mlp_bias=raw.flag("mlp_bias"), **attention_biases(raw)), Family()
