"""Mixtral is Mistral with experts for its MLPs."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..common_config import CommonConfig, common_config, uniform_windows
from ..layers.attention import Attention
from ..layers.base import Layer
from ..layers.experts import ExpertConfig, Experts
from ..layers.weights import Weights
from ..options import Options
from .base import Family


@dataclass(frozen=True, kw_only=True)
class Mixtral(Family):
    architectures: ClassVar[dict[str, str]] = {"MixtralForCausalLM": "mixtral"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    }

    experts: ExpertConfig

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        windows = uniform_windows(raw)
        return common_config(raw, windows=windows), cls(experts=ExpertConfig.read(raw, "intermediate_size"))

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        return Layer(
            Attention.load(config, index, weights, rope=config.rope), Experts.load(config, self.experts, weights)
        )
