"""The forward pass over a packed batch of tokens. It allocates no activations, so a graph can replay it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import dtypes
from baracuda.paged_kv import Step

from .inputs import StepInputs
from .layers.base import KV, Block, Heads, Scratch, blocks_of
from .layers.residual_stream import residual_stream
from .model import Model
from .rope import Rope


@dataclass(frozen=True, eq=False)
class Plans:
    """What steps of one kind share: a plan for each kind of attention among the layers."""

    attention: dict[tuple[KV, Heads], bc.AttentionPlan]


def make_cache(model: Model, num_pages: int, page_size: int, kv_dtype: Any) -> bc.PagedKVCache:
    kinds = [block.cache for block in blocks_of(model.layers) if isinstance(block.cache, KV)]
    return bc.PagedKVCache(
        num_layers=len(kinds),
        num_kv_heads=kinds[0].num_kv_heads,
        head_dim=kinds[0].head_dim,
        latent_dim=kinds[0].latent_dim,
        num_pages=num_pages,
        page_size=page_size,
        dtype=model.dtype if kv_dtype is None else kv_dtype,
        device=model.device,
    )


def overflow_advice(model: Model, cache: bc.PagedKVCache) -> str | None:
    """What to tell a user whose logits are not finite, if float16 is in use."""
    for option, dtype in ("dtype", model.dtype), ("kv_dtype", cache.dtype):
        if dtype == dtypes.F16:
            return f"the model overflows float16, so its logits are not finite; use {option}='bfloat16'"
    return None


class ForwardPass:
    """Computes up to `max_tokens` tokens into `cache`, and the logits of up to `max_rows` of them."""

    def __init__(self, model: Model, cache: bc.PagedKVCache, max_tokens: int, max_rows: int) -> None:
        self.model, self.cache, self._blocks = model, cache, blocks_of(model.layers)
        config, device = model.config, model.device
        self.max_length = min(config.context_length, cache.num_pages * cache.page_size)
        self.inputs = StepInputs(device, max(max_tokens, max_rows), tokens="i4", positions="i4", slots="i4", rows="i4")
        self.cache_layers = {block: i for i, block in enumerate(block for block in self._blocks if block.cache)}
        self._rope = config.rope
        ropes = {rope for block in self._blocks for rope in block.ropes}
        self.rope_tables = {rope: device.array(rope.table(self.max_length)) for rope in ropes}
        # Attention reads 8-bit KV with any queries, but a float type only with queries of that type.
        self.attention_dtype = cache.dtype if cache.dtype in dtypes.FLOATS else model.dtype
        self._attentions = dict.fromkeys(map(_attention_of, filter(_attends, self._blocks)))
        wanted = {scratch for block in self._blocks for scratch in block.scratch}
        if self.attention_dtype != model.dtype:
            wanted.update(*(_casts(*attention, self.attention_dtype) for attention in self._attentions))
        self.scratch = {
            each: device.empty((max_tokens, *each.shape), model.dtype if each.dtype is None else each.dtype)
            for each in wanted
        }
        self._stream = [device.empty((max(max_tokens, max_rows), config.hidden_size), model.dtype) for _ in range(3)]
        # The models were trained with this factor rounded to their type.
        self._embedding_scale = float(model.dtype.type(config.family.embedding_scale))
        self._logits = device.empty((max_rows, config.vocab_size), "float32")

    def plan(self, step: Step, cascade: bool = False, **capacities: Any) -> Plans:
        """`capacities` are those of `AttentionPlan`. Within them, a captured run stays valid across `update`."""
        return Plans(
            {
                (kv, heads): bc.AttentionPlan(
                    step.table,
                    step.q_lens,
                    num_heads=heads.num_heads,
                    num_kv_heads=kv.num_kv_heads,
                    head_dim=kv.head_dim,
                    v_head_dim=kv.latent_dim,
                    dtype=self.attention_dtype,
                    kv_dtype=self.cache.dtype,
                    device=self.model.device,
                    causal=True,
                    window_left=kv.window,
                    scale=heads.scale,
                    soft_cap=heads.soft_cap,
                    cascade=cascade and kv.window is None,
                    **capacities,
                )
                for kv, heads in self._attentions
            }
        )

    def update(self, plans: Plans, step: Step) -> None:
        for plan in plans.attention.values():
            plan.update(step.table, step.q_lens)

    def upload(self, step: Step, rows: Any, final_lengths: Iterable[int] | None = None) -> None:
        """Make this the step that `run` computes. `rows` are the tokens whose logits it returns.

        Only LongRoPE reads `final_lengths`: the length that each sequence will reach, by default `max_length`.
        """
        positions = step.positions
        if self._rope.is_long(self.max_length):
            lengths = [self.max_length] * len(step) if final_lengths is None else final_lengths
            first_rows = [self._rope.trained_context * self._rope.is_long(length) for length in lengths]
            positions = positions + np.repeat(first_rows, step.q_lens)
        self.inputs.upload(tokens=step.tokens, positions=positions, slots=step.slots, rows=rows)

    def run(self, plans: Plans, tokens: int, rows: int) -> bc.Array:
        """Compute the first `tokens` tokens; return f32 logits for the first `rows` rows. Both may be padded."""
        model, family = self.model, self.model.config.family
        residual, normed, update = (array[:tokens] for array in self._stream)
        bc.dense.embedding(
            self.inputs.first(tokens, "tokens"), model.embedding, scale=self._embedding_scale, out=residual
        )
        stream, batch = residual_stream(residual, normed, update, family.residual_scale), _Batch(self, plans, tokens)
        for block in self._blocks:
            block(stream, batch)
        logits = self._logits[:rows]
        if rows:
            normed = stream.normed(model.final_norm)
            model.head(bc.dense.embedding(self.inputs.first(rows, "rows"), normed, out=self._stream[2][:rows]), logits)
            if family.logit_cap is not None or family.logit_scale != 1:
                bc.dense.soft_cap(logits, family.logit_cap, scale=family.logit_scale, out=logits)
        return logits


class _Batch:
    """One run of a pass, as its blocks see it: the `Batch` of `layers/base.py`."""

    def __init__(self, forward: ForwardPass, plans: Plans, tokens: int) -> None:
        self._forward, self._plans = forward, plans
        self._positions, self._slots = (forward.inputs.first(tokens, name) for name in ("positions", "slots"))
        self._scratch = {each: array[:tokens] for each, array in forward.scratch.items()}
        self.sequences: dict[str, Any] = {}

    def scratch(self, block: Block) -> list[bc.Array]:
        return [self._scratch[each] for each in block.scratch]

    def rotate(self, rope: Rope, x: bc.Array) -> None:
        table = self._forward.rope_tables[rope]
        bc.dense.rope(x, self._positions, table, rotary_dim=rope.width, interleaved=rope.interleaved, out=x)

    def attend(
        self, block: Block, q: bc.Array, k: bc.Array, v: bc.Array | None, out: bc.Array, sinks: bc.Array | None = None
    ) -> None:
        cache, layer, dtype = self._forward.cache, self._forward.cache_layers[block], self._forward.attention_dtype
        cache.write(layer, self._slots, k, v)
        attention, (k_scale, v_scale) = _attention_of(block), cache.scales(layer)
        attend = partial(self._plans.attention[attention].run, k_scale=k_scale, v_scale=v_scale, sinks=sinks)
        if dtype == q.dtype:
            attend(q, *cache.pages(layer), out=out)
        else:
            cast_q, cast_out = (self._scratch[each] for each in _casts(*attention, dtype))
            attend(bc.dense.cast(q, dtype, out=cast_q), *cache.pages(layer), out=cast_out)
            bc.dense.cast(cast_out, out.dtype, out=out)


def _attends(block: Block) -> bool:
    return isinstance(block.cache, KV)


def _attention_of(block: Block) -> tuple[KV, Heads]:
    assert isinstance(block.cache, KV) and block.heads is not None
    return block.cache, block.heads


def _casts(kv: KV, heads: Heads, dtype: dtypes.DType) -> tuple[Scratch, Scratch]:
    """Attention's queries and output in the cache's type."""
    return (
        Scratch("cast_q", (heads.num_heads, kv.head_dim), dtype),
        Scratch("cast_out", (heads.num_heads, kv.latent_dim or kv.head_dim), dtype),
    )
