"""SmolLM3: Llama's layers, some of them without RoPE."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..common_config import FULL, SLIDING, CommonConfig, attention_biases, common_config, sliding_windows
from ..layers.attention import Attention
from ..layers.base import Layer
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options, bad_value
from .base import Family


@dataclass(frozen=True, kw_only=True)
class SmolLM3(Family):
    architectures: ClassVar[dict[str, str]] = {"SmolLM3ForCausalLM": "smollm3"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    has_rope: tuple[bool, ...]

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        count, interval = raw.integer("num_hidden_layers"), raw.integer("no_rope_layer_interval", 4)
        # Despite its name, this list has 1 for a layer with RoPE.
        has_rope = raw.items_of("no_rope_layers", count, [(i + 1) % interval != 0 for i in range(count)])
        if any(value not in (0, 1) for value in has_rope):
            raise bad_value("no_rope_layers", "a list of 0 and 1", has_rope)
        if not raw.flag("use_sliding_window"):
            raw |= {"sliding_window": None}
        windows = sliding_windows(raw, [FULL if value else SLIDING for value in has_rope])
        common = common_config(raw, windows=windows, mlp_bias=raw.flag("mlp_bias"), **attention_biases(raw))
        return common, cls(has_rope=tuple(map(bool, has_rope)))

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        rope = config.rope if self.has_rope[index] else None
        return Layer(Attention.load(config, index, weights, rope=rope), MLP.load(config, weights))
