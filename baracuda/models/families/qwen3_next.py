"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every fourth layer. Their norms are 1 + weight."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..common_config import FULL, CommonConfig, attention_biases, common_config, read_head_dim
from ..layers.attention import Attention
from ..layers.base import Block, Layer
from ..layers.delta import DeltaConfig, DeltaNet
from ..layers.experts import ExpertConfig, Experts, SharedNames
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options
from ..rope import read_rope
from .base import Family
from .hybrid import LINEAR, recurrent_layers
from .qwen3_moe import layers_with_experts

_SHARED = SharedNames("mlp.shared_expert", gate="mlp.shared_expert_gate")


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(Family):
    architectures: ClassVar[dict[str, str]] = {"Qwen3NextForCausalLM": "qwen3_next"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": True,
        "num_experts_per_tok": 10,
    }
    by_key_head: ClassVar[bool] = True

    norm_offset: float = 1.0
    delta: DeltaConfig
    is_recurrent: tuple[bool, ...]
    experts: ExpertConfig | None
    has_experts: tuple[bool, ...]

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        return cls._read(raw, layers_with_experts(raw))

    @classmethod
    def _read(cls, raw: Options, has_experts: tuple[bool, ...]) -> tuple[CommonConfig, Family]:
        raw.require(attn_output_gate=True)
        raw.choice("output_gate_type", ("silu", "swish"), "silu")  # the activation of the delta nets' gate
        rope, experts = read_rope(raw, read_head_dim(raw), partial=True), None
        if any(has_experts):
            options = {
                "renormalize": raw.flag("norm_topk_prob"),
                "shared_width": raw.integer("shared_expert_intermediate_size"),
            }
            experts = ExpertConfig.read(raw, "moe_intermediate_size", **options)
        interval = raw.integer("full_attention_interval", 4)
        is_recurrent = recurrent_layers(raw, [LINEAR if (i + 1) % interval else FULL for i in range(len(has_experts))])
        family = cls(delta=DeltaConfig.read(raw), is_recurrent=is_recurrent, experts=experts, has_experts=has_experts)
        return common_config(raw, rope=rope, qk_norm=True, **attention_biases(raw)), family

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        mixer: Block
        if self.is_recurrent[index]:
            mixer = DeltaNet.load(config, self.delta, weights, by_key_head=self.by_key_head)
        else:
            mixer = Attention.load(config, index, weights, rope=config.rope, norm_offset=1.0, gated=True)
        if self.experts and self.has_experts[index]:
            return Layer(mixer, Experts.load(config, self.experts, weights, shared=_SHARED, norm_offset=1.0))
        return Layer(mixer, MLP.load(config, weights, norm_offset=1.0))


class Qwen35(Qwen3Next):
    """For text, the three axes of its multimodal RoPE all hold the token's position, which makes it the usual one."""

    architectures: ClassVar[dict[str, str]] = dict.fromkeys(
        ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"), "qwen3_5_text"
    )
    defaults: ClassVar[dict[str, Any]] = Qwen3Next.defaults | {"num_key_value_heads": 4}
    by_key_head: ClassVar[bool] = False

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        return cls._read(raw, (False,) * raw.integer("num_hidden_layers"))


class Qwen35Moe(Qwen35):
    architectures: ClassVar[dict[str, str]] = dict.fromkeys(
        ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"), "qwen3_5_moe_text"
    )
    defaults: ClassVar[dict[str, Any]] = Qwen3Next.defaults | {"num_experts_per_tok": 8}

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        raw |= {"norm_topk_prob": True, "intermediate_size": raw.integer("moe_intermediate_size")}
        return cls._read(raw, (True,) * raw.integer("num_hidden_layers"))
