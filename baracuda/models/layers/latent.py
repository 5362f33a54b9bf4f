"""Multi-head latent attention, in its absorbed form: all heads attend to one compressed key, whose start is the value.

The matrices that would expand the latent into each head's keys and values are applied to the queries and outputs.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import baracuda as bc

from ..common_config import CommonConfig
from ..options import Options, bad_value
from ..tensors import computed
from .base import KV, Batch, Block, Heads, Scratch
from .linear import Linear
from .norm import RMSNorm
from .residual_stream import ResidualStream
from .weights import Weights

# transformers does not pass the config's epsilon to the norms of the latents.
_LATENT_EPS = 1e-6


@dataclass(frozen=True)
class LatentConfig:
    """A head's query and key have `content_dim` lanes and then `rope_dim`. Queries may be compressed too."""

    query_rank: int | None
    rank: int
    content_dim: int
    rope_dim: int
    value_dim: int

    @classmethod
    def read(cls, raw: Options) -> "LatentConfig":
        query_rank = None if raw.get("q_lora_rank") is None else raw.integer("q_lora_rank")
        keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        config = cls(query_rank, *map(raw.integer, keys))
        if config.rope_dim % 2:
            raise bad_value("qk_rope_head_dim", "even", config.rope_dim)
        return config


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentAttention(Block):
    """`input` gives the queries or their latent, then the key. The heads' matrices are a GEMM's experts."""

    config: LatentConfig
    norm: RMSNorm
    input: Linear
    expand_queries: tuple[RMSNorm, Linear] | None
    latent_norm: RMSNorm
    absorb: bc.Array
    expand_values: bc.Array
    head_ids: bc.Array
    output: Linear

    @classmethod
    def load(cls, config: CommonConfig, latent: LatentConfig, weights: Weights, *, scale: float) -> "LatentAttention":
        own, hidden, heads = weights / "self_attn", config.hidden_size, config.num_heads
        key_dim, queries = latent.rank + latent.rope_dim, heads * (latent.content_dim + latent.rope_dim)
        rows, expand_queries = {"q_proj": queries}, None
        if rank := latent.query_rank:
            rows = {"q_a_proj": rank}
            expand_queries = own.norm("q_a_layernorm", rank, _LATENT_EPS), own.linear(rank, q_b_proj=queries)
        rows["kv_a_proj_with_mqa"] = key_dim
        expansion = {"kv_b_proj.weight": (heads * (latent.content_dim + latent.value_dim), latent.rank)}
        absorb = own.array(expansion, partial(computed, function=partial(_absorbing, latent)))
        return cls(
            config=latent,
            norm=weights.norm("input_layernorm", hidden, config.norm_eps),
            input=own.linear(hidden, False, None, **rows),
            expand_queries=expand_queries,
            latent_norm=own.norm("kv_a_layernorm", latent.rank, _LATENT_EPS),
            absorb=absorb,
            expand_values=own.array(expansion, partial(computed, function=lambda w: _by_head(latent, w)[1])),
            head_ids=absorb.device.array(np.arange(heads, dtype=np.int32)),
            output=own.linear(heads * latent.value_dim, o_proj=hidden),
            cache=KV(1, key_dim, latent_dim=latent.rank),
            heads=Heads(heads, scale),
            ropes=(config.rope,),
            scratch=(
                Scratch("projected", (sum(rows.values()),)),
                Scratch("queries", (queries,)),
                Scratch("absorbed", (heads, key_dim)),
                Scratch("latents", (heads, latent.rank)),
                Scratch("attended", (heads * latent.value_dim,)),
            ),
        )

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        projected, queries, q, latents, attended = batch.scratch(self)
        (tokens, heads, key_dim), rank = q.shape, self.config.rank
        stream.project(self.norm, self.input, projected)
        first, k = projected[:, :-key_dim], projected[:, -key_dim:].reshape(tokens, 1, key_dim)
        if self.expand_queries is None:
            queries = first
        else:
            norm, expand = self.expand_queries
            norm(first, first)
            expand(first, queries)
        by_head = bc.moe_route(self.head_ids.strided((tokens, heads), (0, 1)), heads)
        bc.moe_gemm(queries.reshape(tokens, heads, -1), self.absorb, by_head, out=q)
        self.latent_norm(k[..., :rank], k[..., :rank])
        for x in (q, k):
            batch.rotate(self.ropes[0], x[..., rank:])
        batch.write(self, k, None)
        batch.attend(self, q, latents)
        bc.moe_gemm(latents, self.expand_values, by_head, out=attended.reshape(tokens, heads, -1))
        stream.add(self.output, attended)


def _by_head(latent: LatentConfig, expansion: NDArray[Any]) -> list[NDArray[Any]]:
    """The matrices that give the keys, and the values: `[heads, lanes, rank]`."""
    return np.split(expansion.reshape(-1, latent.content_dim + latent.value_dim, latent.rank), [latent.content_dim], 1)


def _absorbing(latent: LatentConfig, expansion: NDArray[Any]) -> NDArray[Any]:
    """Takes a query's content lanes to the latent's, and carries its RoPE lanes along, which saves copying them."""
    keys = _by_head(latent, expansion)[0].mT
    matrices = np.pad(keys, [(0, 0), (0, latent.rope_dim), (0, latent.rope_dim)])
    matrices[:, latent.rank :, latent.content_dim :] = np.eye(latent.rope_dim)
    return matrices
