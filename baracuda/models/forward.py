"""The forward pass over a packed batch of tokens. It allocates no activations, so a graph can replay it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import dtypes
from baracuda.paged_kv import Step

from .batch import PackedBatch, Resources, StateMode, slots_name
from .layers.base import KV, Heads, blocks_of
from .layers.residual_stream import residual_stream
from .model import Model


@dataclass(eq=False)
class Plans:
    """What steps of one kind share: a plan for each kind of attention, and the form in which recurrent layers run."""

    attention: dict[tuple[KV, Heads], bc.AttentionPlan]
    state_mode: StateMode
    num_seqs: int
    has_capacities: bool


def make_cache(model: Model, num_pages: int, page_size: int, kv_dtype: Any, **sizes: int) -> bc.PagedKVCache:
    """With a layer for each block that caches something. `sizes` are those of `PagedKVCache.from_layers`."""
    layers = [block.cache.layer(model.dtype) for block in blocks_of(model.layers) if block.cache]
    dtype = model.dtype if kv_dtype is None else kv_dtype
    return bc.PagedKVCache.from_layers(
        layers, num_pages=num_pages, page_size=page_size, dtype=dtype, device=model.device, **sizes
    )


def overflow_advice(model: Model, cache: bc.PagedKVCache) -> str | None:
    """What to tell a user whose logits are not finite, if float16 is in use."""
    for option, dtype in ("dtype", model.dtype), ("kv_dtype", cache.dtype):
        if dtype == dtypes.F16:
            return f"the model overflows float16, so its logits are not finite; use {option}='bfloat16'"
    return None


class ForwardPass:
    """Computes up to `max_tokens` tokens into `cache`, and the logits of up to `max_rows` of them.

    A step is a call of `plan` or `update`, then of `upload`, and then of `run` or of a graph that has captured it.
    """

    def __init__(self, model: Model, cache: bc.PagedKVCache, max_tokens: int, max_rows: int) -> None:
        self.model, self.cache, self._blocks = model, cache, blocks_of(model.layers)
        config, device, length = model.config, model.device, max(max_tokens, max_rows)
        self.max_length = min(config.context_length, cache.num_pages * cache.page_size)
        self._resources = Resources(self._blocks, cache, model.dtype, length, self.max_length)
        self.inputs, self._rope = self._resources.inputs, config.rope
        self._stream = [device.empty((length, config.hidden_size), model.dtype) for _ in range(3)]
        self._logits = device.empty((max_rows, config.vocab_size), "float32")
        # The models were trained with this factor rounded to their type.
        self._embedding_scale = float(model.dtype.type(config.family.embedding_scale))
        self._state_mode = StateMode.IN_PLACE  # of the step that was planned last

    def plan(self, step: Step, cascade: bool = False, *, per_token_states: bool = False, **capacities: Any) -> Plans:
        """`capacities` are those of `AttentionPlan`. Within them, a captured run stays valid across `update`.

        Plans with capacities take steps with drafts only if they have `per_token_states`.
        """
        attention = {
            (kv, heads): bc.AttentionPlan(
                _table(step, kv),
                step.q_lens,
                num_heads=heads.num_heads,
                num_kv_heads=kv.num_kv_heads,
                head_dim=kv.head_dim,
                v_head_dim=kv.latent_dim,
                dtype=self._resources.attention_dtype,
                kv_dtype=self.cache.dtype,
                device=self.model.device,
                causal=True,
                window_left=kv.window_left,
                scale=heads.scale,
                soft_cap=heads.soft_cap,
                cascade=cascade and kv.window_left is None,
                **capacities,
            )
            for kv, heads in self._resources.attentions
        }
        max_seqs = capacities.get("max_seqs")
        if max_seqs is None:
            mode = StateMode.of(step)
        elif capacities.get("max_q_len") == 1:
            mode = StateMode.DECODE
        else:
            mode = StateMode.PER_TOKEN if per_token_states else StateMode.IN_PLACE
        return self._adopt(Plans(attention, mode, max_seqs or len(step), max_seqs is not None), step)

    def update(self, plans: Plans, step: Step) -> None:
        for (kv, _), plan in plans.attention.items():
            plan.update(_table(step, kv), step.q_lens)
        if not plans.has_capacities:
            plans.state_mode, plans.num_seqs = StateMode.of(step), len(step)
        self._adopt(plans, step)

    def upload(self, step: Step, rows: Any, final_lengths: Iterable[int] | None = None) -> None:
        """Make the step that was planned last the one that `run` computes. `rows` are the tokens that get logits.

        Only LongRoPE reads `final_lengths`: the length that each sequence will reach, by default `max_length`.
        """
        columns = {"tokens": step.tokens, "positions": step.positions, "slots": step.slots, "rows": rows}
        columns |= {slots_name(window - 1): pages.slots for window, pages in step.windows.items()}
        if self._rope.is_long(self.max_length):
            lengths = [self.max_length] * len(step) if final_lengths is None else final_lengths
            first_rows = [self._rope.trained_context * self._rope.is_long(length) for length in lengths]
            columns["positions"] = step.positions + np.repeat(first_rows, step.q_lens)
        if states := step.states:
            if in_place := self._state_mode is StateMode.IN_PLACE:
                self.cache.copy_states(states)
            columns |= {
                "lens": np.pad(step.q_lens, (0, self.inputs.length - len(step))),
                "state_indices": states.targets if in_place else states.sources,
                "has_state": states.has_state,
                "token_state_indices": states.token_rows,
            }
        self.inputs.upload(**columns)

    def run(self, plans: Plans, tokens: int, rows: int) -> bc.Array:
        """Compute the first `tokens` tokens; return f32 logits for the first `rows` rows. Both may be padded."""
        model, family = self.model, self.model.config.family
        residual, normed, update = (array[:tokens] for array in self._stream)
        bc.dense.embedding(
            self.inputs.first(tokens, "tokens"), model.embedding, scale=self._embedding_scale, out=residual
        )
        stream = residual_stream(residual, normed, update, family.residual_scale)
        batch = PackedBatch(self._resources, plans.attention, plans.state_mode, tokens, plans.num_seqs)
        for block in self._blocks:
            block(stream, batch)
        logits = self._logits[:rows]
        if rows:
            normed = stream.normed(model.final_norm)
            model.head(bc.dense.embedding(self.inputs.first(rows, "rows"), normed, out=self._stream[2][:rows]), logits)
            if family.logit_cap is not None or family.logit_scale != 1:
                bc.dense.soft_cap(logits, family.logit_cap, scale=family.logit_scale, out=logits)
        return logits

    def _adopt(self, plans: Plans, step: Step) -> Plans:
        if step.states and step.num_drafts is not None and plans.state_mode is not StateMode.PER_TOKEN:
            raise bc.InvalidInput("ForwardPass: expected plans with per_token_states for a step with drafts")
        self._state_mode = plans.state_mode
        return plans


def _table(step: Step, kv: KV) -> bc.PageTable:
    return step.table if kv.window_left is None else step.windows[kv.window_left + 1].table
