"""The gated delta net: a short convolution, then linear attention with a state of fixed size."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import baracuda as bc
from baracuda import dtypes

from ..common_config import CommonConfig
from ..options import Options, bad_value
from ..tensors import Tensor, computed, take_rows
from .base import Batch, Block, Scratch, State
from .convolution import Convolution, split_columns
from .linear import Linear
from .norm import RMSNorm
from .residual_stream import ResidualStream
from .weights import Weights


@dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    conv_width: int

    @classmethod
    def read(cls, raw: Options) -> "DeltaConfig":
        key_heads, heads = raw.integer("linear_num_key_heads", 16), raw.integer("linear_num_value_heads", 32)
        if heads % key_heads:
            raise bad_value("linear_num_key_heads", f"a divisor of linear_num_value_heads ({heads})", key_heads)
        key_dim, value_dim = raw.integer("linear_key_head_dim", 128), raw.integer("linear_value_head_dim", 128)
        return cls(key_heads, key_dim, heads, value_dim, raw.integer("linear_conv_kernel_dim", 4))

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.heads * self.value_dim


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaNet(Block):
    """`input` gives q, k, v, the output's gate z, and for each head the logits b of the step and a of the decay."""

    config: DeltaConfig
    norm: RMSNorm
    input: Linear
    convolution: Convolution
    a_log: bc.Array
    dt_bias: bc.Array
    gated_norm: RMSNorm
    output: Linear

    @classmethod
    def load(cls, config: CommonConfig, delta: DeltaConfig, weights: Weights, *, by_key_head: bool) -> "DeltaNet":
        """If `by_key_head`, the checkpoint has all the projections of one key head together."""
        own, hidden, heads = weights / "linear_attn", config.hidden_size, delta.heads
        channels, values = sum(delta.qkv_widths), heads * delta.value_dim
        if by_key_head:
            parts = {"in_proj_qkvz": (*delta.qkv_widths, values), "in_proj_ba": (heads, heads)}
            blocks = [
                own.blocks({f"{name}.weight": (sum(widths), hidden)}, partial(_by_part, delta.key_heads, widths))
                for name, widths in parts.items()
            ]
            projection = Linear(blocks[0] + blocks[1])
        else:
            projection = own.linear(hidden, in_proj_qkv=channels, in_proj_z=values, in_proj_b=heads, in_proj_a=heads)
        exact = partial(computed, dtype=dtypes.F32)
        return cls(
            config=delta,
            norm=weights.norm("input_layernorm", hidden, config.norm_eps, 1.0),
            input=projection,
            convolution=Convolution.load(own, channels, delta.conv_width, bias=False),
            a_log=own.array({"A_log": (heads,)}, exact),
            dt_bias=own.array({"dt_bias": (heads,)}, exact),
            gated_norm=own.norm("norm", delta.value_dim, config.norm_eps),
            output=own.linear(values, out_proj=hidden),
            cache=State((((channels, delta.conv_width), None), ((heads, delta.key_dim, delta.value_dim), dtypes.F32))),
            scratch=(
                Scratch("projected", (channels + values + 2 * heads,)),
                Scratch("convolved", (channels,)),
                Scratch("attended", (values,)),
            ),
        )

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        (projected, convolved, mixed), (conv_state, state) = batch.scratch(self), batch.states(self)
        config, tokens = self.config, len(projected)
        stream.project(self.norm, self.input, projected)
        qkv, z, b, a = split_columns(projected, convolved.shape[1], mixed.shape[1], config.heads, config.heads)
        self.convolution(batch, qkv, conv_state, convolved)
        q, k, v = split_columns(convolved, *config.qkv_widths)
        q, k = (x.reshape(tokens, config.key_heads, -1) for x in (q, k))
        v, z, out = (x.reshape(tokens, config.heads, -1) for x in (v, z, mixed))
        q, k, v, a, b = map(batch.by_sequence, (q, k, v, a, b))
        options = {"normalize_qk": True, "a_log": self.a_log, "dt_bias": self.dt_bias, **batch.sequences}
        bc.gated_delta_rule(q, k, v, a, b, state, config.key_dim**-0.5, out=(batch.by_sequence(out), None), **options)
        self.gated_norm(out, out, gate=z)
        stream.add(self.output, mixed)


def _by_part(key_heads: int, widths: tuple[int, ...], tensor: Tensor) -> Tensor:
    """From each key head's share of all the parts in turn, to each part whole."""
    edges, step = [0, *accumulate(width // key_heads for width in widths)], sum(widths) // key_heads
    heads = range(0, sum(widths), step)
    return take_rows(tensor, [slice(head + start, head + end) for start, end in pairwise(edges) for head in heads])
