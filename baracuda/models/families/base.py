"""What a family of models provides."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..common_config import CommonConfig, common_config
from ..layers.attention import Attention
from ..layers.base import Layer
from ..layers.mlp import MLP
from ..layers.weights import Weights
from ..options import Options
from ..tensors import WeightSource


@dataclass(frozen=True, kw_only=True)
class Family:
    """An instance holds the options that `CommonConfig` has no place for. This class itself makes Llama's layers."""

    # The `model_type` of the text model in each architecture.
    architectures: ClassVar[dict[str, str]] = {}
    # transformers' values for the keys that a config.json leaves out.
    defaults: ClassVar[dict[str, Any]] = {}

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each block adds
    logit_scale: float = 1.0
    logit_cap: float | None = None
    norm_offset: float = 0.0  # added to the weights of the final norm

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, "Family"]:
        return common_config(raw), cls()

    @classmethod
    def in_multimodal(cls, raw: Options) -> Options:
        """The options of a `text_config`, less those that transformers ignores there."""
        return raw

    def layer(self, config: CommonConfig, index: int, weights: Weights) -> Layer:
        """`weights` are those under `model.layers.{index}`."""
        return Layer(Attention.load(config, index, weights, rope=config.rope), MLP.load(config, weights))

    def layers(self, config: CommonConfig, source: WeightSource) -> list[Layer]:
        return [self.layer(config, i, Weights(source) / f"model.layers.{i}") for i in range(config.num_layers)]
