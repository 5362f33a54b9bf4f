"""gpt-oss: attention with sinks, windows in every other layer, and experts with biases and a clamped gate."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..common_config import FULL, SLIDING, CommonConfig, attention_biases, common_config, sliding_windows
from ..layers.attention import Attention
from ..layers.base import Layer
from ..layers.experts import ExpertConfig, Experts
from ..layers.weights import Weights
from ..options import Options
from .base import Family

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_LIMIT = 7.0


@dataclass(frozen=True, kw_only=True)
class GptOss(Family):
    architectures: ClassVar[dict[str, str]] = {"GptOssForCausalLM": "gpt_oss"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "num_experts_per_tok": 4,
    }

    experts: ExpertConfig

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        raw.require(swiglu_limit=_LIMIT)
        if raw.get("rope_parameters") is None:
            raw |= {"rope_parameters": _YARN}
        windows = sliding_windows(raw, [FULL if i % 2 else SLIDING for i in range(raw.integer("num_hidden_layers"))])
        config = common_config(raw, windows=windows, **attention_biases(raw))
        return config, cls(experts=ExpertConfig.read(raw, "intermediate_size"))

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        return Layer(
            Attention.load(config, index, weights, rope=config.rope, sinks=True),
            Experts.load(
                config, self.experts, weights, router="router", bias=True, alpha=1.702, limit=_LIMIT, up_offset=1.0
            ),
        )
