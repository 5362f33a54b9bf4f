"""Grouped-query attention, over all earlier tokens or a sliding window of them."""

from dataclasses import dataclass
from functools import partial

import baracuda as bc
from baracuda import dtypes

from ..common_config import CommonConfig
from ..rope import Rope
from ..tensors import Tensor, computed, concatenate, take_rows
from .base import KV, Batch, Block, Heads, Scratch
from .linear import Linear
from .norm import RMSNorm
from .residual_stream import ResidualStream
from .weights import Weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Block):
    """`qkv` gives the heads of q, k and v, and then the output's gate, if any. `ropes` is none, one, or q's and k's."""

    cache: KV
    heads: Heads
    norm: RMSNorm
    qkv: Linear
    qk_norm: RMSNorm | None
    sinks: bc.Array | None
    output: Linear
    output_norm: RMSNorm | None = None

    @classmethod
    def load(
        cls,
        config: CommonConfig,
        index: int,
        weights: Weights,
        *,
        rope: Rope | None,
        scale: float | None = None,
        soft_cap: float | None = None,
        norm_offset: float = 0.0,
        sinks: bool = False,
        gated: bool = False,
        fused: bool = False,
    ) -> "Attention":
        """If `gated`, each head of `q_proj` is followed by its gate. If `fused`, q, k and v are in one `qkv_proj`."""
        hidden, heads, kv_heads, head_dim = config.hidden_size, config.num_heads, config.num_kv_heads, config.head_dim
        own, eps, window = weights / "self_attn", config.norm_eps, config.windows[index]
        rows = {"q_proj": (1 + gated) * heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}
        width, convert = sum(rows.values()), partial(_gates_last, head_dim) if gated else None
        return cls(
            norm=weights.norm("input_layernorm", hidden, eps, norm_offset),
            qkv=own.linear(hidden, config.qkv_bias, convert, **{"qkv_proj": width} if fused else rows),
            qk_norm=own.head_norms(head_dim, eps, norm_offset, q_norm=heads, k_norm=kv_heads)
            if config.qk_norm
            else None,
            sinks=own.array({"sinks": (heads,)}, partial(computed, dtype=dtypes.F32)) if sinks else None,
            output=own.linear(heads * head_dim, config.output_bias, o_proj=hidden),
            cache=KV(kv_heads, head_dim, None if window is None or window + 1 >= config.context_length else window),
            heads=Heads(heads, scale, soft_cap),
            ropes=() if rope is None else (rope,),
            scratch=(Scratch("qkv", (width,)), Scratch("attended", (heads * head_dim,))),
        )

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        qkv, attended = batch.scratch(self)
        stream.project(self.norm, self.qkv, qkv)
        heads, out = (x.reshape(len(x), -1, self.cache.head_dim) for x in (qkv, attended))
        v_start = self.heads.num_heads + self.cache.num_kv_heads
        gate_start = v_start + self.cache.num_kv_heads
        if self.qk_norm is not None:
            self.qk_norm(heads[:, :v_start], heads[:, :v_start])
        has_gates = gate_start < heads.shape[1]
        batch.rotate_and_write(self, heads[:, :gate_start] if has_gates else heads)
        batch.attend(self, heads[:, : self.heads.num_heads], out, self.sinks)
        if has_gates:
            bc.dense.glu(heads[:, gate_start:], out, activation="sigmoid", out=out)
        stream.add(self.output, attended, self.output_norm)


def _gates_last(head_dim: int, q_and_gate: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """With k next to q, one launch normalises both, and one turns them."""
    heads = [slice(first, first + head_dim) for first in range(0, q_and_gate.shape[0], head_dim)]
    return concatenate([take_rows(q_and_gate, heads[::2]), k, v, take_rows(q_and_gate, heads[1::2])])
