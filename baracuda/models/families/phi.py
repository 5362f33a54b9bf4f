"""Phi-3 and Phi-4: Llama's layers with their projections stored fused, and RoPE that may be partial or LongRoPE."""

from typing import Any, ClassVar

from ..common_config import CommonConfig, common_config, read_head_dim, uniform_windows
from ..layers.attention import Attention
from ..layers.base import Layer
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options
from ..rope import read_rope, rope_options
from .base import Family


class Phi3(Family):
    architectures: ClassVar[dict[str, str]] = {"Phi3ForCausalLM": "phi3"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        if (options := rope_options(raw))["rope_type"] in ("su", "yarn"):  # the first checkpoints' names for it
            raw |= {"rope_scaling": options | {"rope_type": "longrope"}}
        windows = uniform_windows(raw)
        return common_config(raw, rope=read_rope(raw, read_head_dim(raw), partial=True), windows=windows), cls()

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        return Layer(
            Attention.load(config, index, weights, rope=config.rope, fused=True),
            MLP.load(config, weights, names=("gate_up_proj", "down_proj")),
        )
