"""DeepSeek-V3: latent attention, and after a few dense layers, experts in groups beside a shared one."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..common_config import CommonConfig, common_config
from ..layers.base import Layer
from ..layers.experts import ExpertConfig, Experts, GroupedRouting, SharedNames
from ..layers.latent import LatentAttention, LatentConfig
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options, bad_value
from ..rope import read_rope, rope_options, yarn_scale
from .base import Family


@dataclass(frozen=True, kw_only=True)
class DeepseekV3(Family):
    architectures: ClassVar[dict[str, str]] = {"DeepseekV3ForCausalLM": "deepseek_v3"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
    }

    latent: LatentConfig
    attention_scale: float
    experts: ExpertConfig
    dense_layers: int

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        raw.require(attention_bias=False, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
        latent = LatentConfig.read(raw)
        rope = replace(read_rope(raw, latent.rope_dim), interleaved=raw.flag("rope_interleave"))
        config = common_config(raw | {"num_key_value_heads": 1}, rope=rope, head_dim=latent.rank + latent.rope_dim)
        scale = (latent.content_dim + latent.rope_dim) ** -0.5 * _yarn_gain(raw) ** 2
        dense_layers = raw.integer("first_k_dense_replace", 3, minimum=0)
        return config, cls(latent=latent, attention_scale=scale, experts=_experts(raw), dense_layers=dense_layers)

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        attention = LatentAttention.load(config, self.latent, weights, scale=self.attention_scale)
        if index < self.dense_layers:
            return Layer(attention, MLP.load(config, weights))
        shared = SharedNames("mlp.shared_experts") if self.experts.shared_width else None
        return Layer(attention, Experts.load(config, self.experts, weights, shared=shared))


def _experts(raw: Options) -> ExpertConfig:
    groups, top_groups = raw.integer("n_group", 8), raw.integer("topk_group", 4)
    experts = ExpertConfig.read(
        raw,
        "moe_intermediate_size",
        renormalize=raw.flag("norm_topk_prob"),
        shared_width=raw.integer("moe_intermediate_size") * raw.integer("n_shared_experts", 1, minimum=0),
        grouped=GroupedRouting(groups, top_groups, raw.number("routed_scaling_factor", 2.5)),
    )
    if experts.count % groups or experts.count == groups > 1:
        raise bad_value("n_group", f"a smaller divisor of n_routed_experts ({experts.count})", groups)
    if top_groups > groups or top_groups * experts.count < experts.top_k * groups:
        raise bad_value("topk_group", f"at most n_group ({groups}), and enough for num_experts_per_tok", top_groups)
    return experts


def _yarn_gain(raw: Options) -> float:
    """A stretched context sharpens the scores of all lanes, not only those that RoPE turns."""
    rope = rope_options(raw)
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return yarn_scale(rope.number("factor"), rope.number("mscale_all_dim"))
