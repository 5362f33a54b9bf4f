"""Mamba-2: a short convolution, then a selective scan with a state of fixed size."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

import baracuda as bc
from baracuda import dtypes

from ..common_config import CommonConfig
from ..options import Options, bad_value
from ..tensors import computed
from .base import Batch, Block, Scratch, State
from .convolution import Convolution, split_columns
from .linear import Linear
from .norm import RMSNorm
from .residual_stream import ResidualStream
from .weights import Weights


@dataclass(frozen=True)
class MambaConfig:
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_width: int
    conv_bias: bool
    projection_bias: bool
    step_limits: tuple[float, float]

    @classmethod
    def read(cls, raw: Options) -> "MambaConfig":
        inner = raw.integer("mamba_expand", 2) * raw.integer("hidden_size")
        heads, groups = raw.integer("mamba_n_heads", 128), raw.integer("mamba_n_groups", 1)
        if inner % heads or raw.get("mamba_d_head") not in (None, "auto", inner // heads):
            raise bad_value("mamba_n_heads", f"mamba_expand * hidden_size ({inner}) over mamba_d_head", heads)
        if heads % groups:
            raise bad_value("mamba_n_groups", f"a divisor of mamba_n_heads ({heads})", groups)
        sizes = raw.integer("mamba_d_state", 256), raw.integer("mamba_d_conv", 4)
        biases = raw.flag("mamba_conv_bias"), raw.flag("mamba_proj_bias")
        return cls(heads, inner // heads, groups, *sizes, *biases, _step_limits(raw))

    @property
    def xbc_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_dim, self.groups * self.state_size, self.groups * self.state_size


@dataclass(frozen=True, eq=False, kw_only=True)
class Mamba(Block):
    """`input` gives the output's gate z, then x, b and c, and each head's step dt."""

    config: MambaConfig
    norm: RMSNorm
    input: Linear
    convolution: Convolution
    a: bc.Array
    d: bc.Array
    dt_bias: bc.Array
    gated_norm: RMSNorm
    output: Linear

    @classmethod
    def load(cls, config: CommonConfig, mamba: MambaConfig, weights: Weights) -> "Mamba":
        own, hidden, heads = weights / "mamba", config.hidden_size, mamba.heads
        channels, inner = sum(mamba.xbc_widths), heads * mamba.head_dim
        width, exact = inner + channels + heads, partial(computed, dtype=dtypes.F32)
        return cls(
            config=mamba,
            norm=weights.norm("input_layernorm", hidden, config.norm_eps),
            input=own.linear(hidden, mamba.projection_bias, in_proj=width),
            convolution=Convolution.load(own, channels, mamba.conv_width, bias=mamba.conv_bias),
            a=own.array({"A_log": (heads,)}, partial(exact, function=lambda a_log: -np.exp(a_log))),
            d=own.array({"D": (heads,)}, exact),
            dt_bias=own.array({"dt_bias": (heads,)}, exact),
            gated_norm=own.norm("norm", inner, config.norm_eps),
            output=own.linear(inner, mamba.projection_bias, out_proj=hidden),
            cache=State(
                (((channels, mamba.conv_width), None), ((heads, mamba.head_dim, mamba.state_size), dtypes.F32))
            ),
            scratch=(Scratch("projected", (width,)), Scratch("convolved", (channels,)), Scratch("attended", (inner,))),
        )

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        (projected, convolved, mixed), (conv_state, state) = batch.scratch(self), batch.states(self)
        config, tokens = self.config, len(projected)
        stream.project(self.norm, self.input, projected)
        z, xbc, dt = split_columns(projected, mixed.shape[1], convolved.shape[1], config.heads)
        self.convolution(batch, xbc, conv_state, convolved)
        x, b, c = split_columns(convolved, *config.xbc_widths)
        x, y = (batch.by_sequence(array.reshape(tokens, config.heads, -1)) for array in (x, mixed))
        b, c = (batch.by_sequence(array.reshape(tokens, config.groups, -1)) for array in (b, c))
        arguments = x, batch.by_sequence(dt), self.a, b, c, self.d, self.dt_bias, state, *config.step_limits
        bc.selective_scan(*arguments, out=(y, None), **batch.sequences)
        self.gated_norm(mixed, mixed, gate=z, gate_first=True)
        stream.add(self.output, mixed)


def _step_limits(raw: Options) -> tuple[float, float]:
    """JSON has no infinity, so transformers writes it as an object."""
    limits = raw.items_of("time_step_limit", 2, [0.0, math.inf])
    low, high = (math.inf if x == {"__float__": "Infinity"} else x for x in limits)
    if not all(type(x) in (int, float) for x in (low, high)) or not 0 <= low <= high:
        raise bad_value("time_step_limit", "two numbers in rising order", limits)
    return float(low), float(high)
