"""The gated MLP."""

from dataclasses import dataclass

from ..common_config import CommonConfig
from .base import Batch, Block, Scratch
from .linear import Linear
from .norm import RMSNorm
from .residual_stream import ResidualStream
from .weights import Weights


@dataclass(frozen=True, eq=False, kw_only=True)
class MLP(Block):
    norm: RMSNorm
    gate_up: Linear
    down: Linear
    activation: str
    output_norm: RMSNorm | None = None

    @classmethod
    def load(
        cls,
        config: CommonConfig,
        weights: Weights,
        *,
        width: int | None = None,
        module: str = "mlp",
        names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
        activation: str = "silu",
        norm: str = "post_attention_layernorm",
        norm_offset: float = 0.0,
    ) -> "MLP":
        """With two `names`, the first holds both the gate and the up projection."""
        hidden, width = config.hidden_size, width or config.intermediate_size
        *inputs, down = names
        own, rows = weights / module, dict.fromkeys(inputs, 2 * width // len(inputs))
        return cls(
            norm=weights.norm(norm, hidden, config.norm_eps, norm_offset),
            gate_up=own.linear(hidden, config.mlp_bias, None, **rows),
            down=own.linear(width, config.mlp_bias, None, **{down: hidden}),
            activation=activation,
            scratch=(Scratch("gate_up", (2 * width,)), Scratch("activated", (width,))),
        )

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        gate_up, activated = batch.scratch(self)
        stream.project_gated(self.norm, self.gate_up, gate_up, activated, self.activation)
        stream.add(self.down, activated, self.output_norm)
