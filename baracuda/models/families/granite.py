"""Granite 4: Mamba-2 and attention, an MLP with or without experts beside it, and a multiplier for most things."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..common_config import CommonConfig, attention_biases, common_config
from ..layers.attention import Attention
from ..layers.base import Block, Layer
from ..layers.experts import ExpertConfig, Experts, SharedNames
from ..layers.mamba import Mamba, MambaConfig
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options
from .base import Family
from .hybrid import LINEAR, recurrent_layers

_SHARED = SharedNames("shared_mlp", ("input_linear",), "output_linear")


@dataclass(frozen=True, kw_only=True)
class GraniteHybrid(Family):
    architectures: ClassVar[dict[str, str]] = {"GraniteMoeHybridForCausalLM": "granitemoehybrid"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 2048,
        "mamba_conv_bias": True,
        "num_experts_per_tok": 2,
    }

    mamba: MambaConfig | None
    is_recurrent: tuple[bool, ...]
    has_rope: bool
    attention_scale: float
    experts: ExpertConfig | None
    shared_width: int

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        is_recurrent = recurrent_layers(raw, [LINEAR] * raw.integer("num_hidden_layers"))
        shared_width, experts = raw.integer("shared_intermediate_size", 1024), None
        if raw.get("num_local_experts") != 0:
            experts = ExpertConfig.read(raw, "intermediate_size", shared_width=shared_width)
        return common_config(raw, **attention_biases(raw)), cls(
            mamba=MambaConfig.read(raw) if any(is_recurrent) else None,
            is_recurrent=is_recurrent,
            has_rope=raw.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope",
            attention_scale=raw.number("attention_multiplier", 1.0),
            experts=experts,
            shared_width=shared_width,
            embedding_scale=raw.number("embedding_multiplier", 1.0),
            residual_scale=raw.number("residual_multiplier", 1.0),
            logit_scale=1 / raw.number("logits_scaling", 1.0),
        )

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        mixer: Block
        if self.mamba and self.is_recurrent[index]:
            mixer = Mamba.load(config, self.mamba, weights)
        else:
            rope = config.rope if self.has_rope else None
            mixer = Attention.load(config, index, weights, rope=rope, scale=self.attention_scale)
        if self.experts:
            return Layer(mixer, Experts.load(config, self.experts, weights, router="router", shared=_SHARED))
        names = (*_SHARED.inputs, _SHARED.output)
        return Layer(mixer, MLP.load(config, weights, width=self.shared_width, module=_SHARED.module, names=names))
