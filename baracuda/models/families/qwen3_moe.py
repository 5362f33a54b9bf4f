"""Qwen3 with experts in place of most MLPs."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..common_config import CommonConfig, attention_biases, common_config, uniform_windows
from ..layers.attention import Attention
from ..layers.base import Layer
from ..layers.experts import ExpertConfig, Experts
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options, bad_value
from .base import Family


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(Family):
    architectures: ClassVar[dict[str, str]] = {"Qwen3MoeForCausalLM": "qwen3_moe"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
    }

    experts: ExpertConfig
    has_experts: tuple[bool, ...]

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        window = raw["sliding_window"] if raw.flag("use_sliding_window") else None
        windows = uniform_windows(raw | {"sliding_window": window})
        experts = ExpertConfig.read(raw, "moe_intermediate_size", renormalize=raw.flag("norm_topk_prob"))
        config = common_config(raw, windows=windows, qk_norm=True, **attention_biases(raw))
        return config, cls(experts=experts, has_experts=layers_with_experts(raw))

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        attention = Attention.load(config, index, weights, rope=config.rope)
        if self.has_experts[index]:
            return Layer(attention, Experts.load(config, self.experts, weights))
        return Layer(attention, MLP.load(config, weights))


def layers_with_experts(raw: Options) -> tuple[bool, ...]:
    step, dense = raw.integer("decoder_sparse_step", 1), raw.get("mlp_only_layers") or []
    if not isinstance(dense, list | tuple):
        raise bad_value("mlp_only_layers", "a list of layers", dense)
    return tuple(index not in dense and (index + 1) % step == 0 for index in range(raw.integer("num_hidden_layers")))
