"""The forward pass over a packed batch of tokens. It allocates no activations, so a graph can replay it."""

from functools import partial
from typing import Any

import baracuda as bc
from baracuda import dtypes

from .inputs import StepInputs
from .model import Model
from .residual_stream import residual_stream

# One plan for each `window_left` among the layers.
Plans = dict[int | None, bc.AttentionPlan]


def make_cache(model: Model, num_pages: int, page_size: int, kv_dtype: Any) -> bc.PagedKVCache:
    return bc.PagedKVCache(
        num_layers=model.config.num_layers,
        num_kv_heads=model.config.num_kv_heads,
        head_dim=model.config.head_dim,
        num_pages=num_pages,
        page_size=page_size,
        dtype=model.dtype if kv_dtype is None else kv_dtype,
        device=model.device,
    )


class ForwardPass:
    """Computes up to `max_tokens` tokens into `cache`, and the logits of up to `max_rows` of them."""

    def __init__(self, model: Model, cache: bc.PagedKVCache, max_tokens: int, max_rows: int) -> None:
        self.model, self.cache = model, cache
        config, device = model.config, model.device
        self.max_length = min(config.context_length, cache.num_pages * cache.page_size)
        self.inputs = StepInputs(device, max_tokens, tokens="i4", positions="i4", slots="i4", rows="i4")
        self._rope_table = device.array(bc.dense.rope_table(config.rope_frequencies, self.max_length))
        shapes = [
            *[(config.hidden_size,)] * 3,
            ((config.num_heads + 2 * config.num_kv_heads) * config.head_dim,),
            (config.num_heads * config.head_dim,),
            (2 * config.intermediate_size,),
            (config.intermediate_size,),
        ]
        self._activations = [device.empty((max_tokens, *shape), model.dtype) for shape in shapes]
        # Attention reads 8-bit KV with any queries, but a float type only with queries of that type.
        self._attention_dtype = cache.dtype if cache.dtype in dtypes.FLOATS else model.dtype
        casts = 0 if self._attention_dtype == model.dtype else 2
        heads = (max_tokens, config.num_heads, config.head_dim)
        self._cast_heads = [device.empty(heads, self._attention_dtype) for _ in range(casts)]
        self._logits = device.empty((max_rows, config.vocab_size), "float32")

    def plan(self, table: bc.PageTable, q_lens: Any, cascade: bool = False, **capacities: Any) -> Plans:
        config = self.model.config
        return {
            window: bc.AttentionPlan(
                table,
                q_lens,
                num_heads=config.num_heads,
                num_kv_heads=config.num_kv_heads,
                head_dim=config.head_dim,
                dtype=self._attention_dtype,
                kv_dtype=self.cache.dtype,
                device=self.model.device,
                causal=True,
                window_left=window,
                cascade=cascade and window is None,
                **capacities,
            )
            for window in dict.fromkeys(config.windows)
        }

    def run(self, plans: Plans, tokens: int, rows: int) -> bc.Array:
        """Compute the first `tokens` tokens of `inputs`; return f32 logits for the first `rows` of its rows."""
        model, cache, config = self.model, self.cache, self.model.config
        eps = config.norm_eps
        ids, positions, slots = (self.inputs.first(tokens, name) for name in ("tokens", "positions", "slots"))
        residual, normed, update, qkv, attended, gate_up, activated = (a[:tokens] for a in self._activations)
        heads, attended_heads = (a.reshape(tokens, -1, config.head_dim) for a in (qkv, attended))
        qk, v = heads[:, : -config.num_kv_heads], heads[:, -config.num_kv_heads :]
        q, k = qk[:, : config.num_heads], qk[:, config.num_heads :]

        bc.dense.embedding(ids, model.embedding, out=residual)
        stream = residual_stream(residual, normed, update, eps)
        for index, layer in enumerate(model.layers):
            stream.project(layer.attention_norm, layer.qkv, qkv)
            if config.qk_norm:
                bc.dense.rms_norm(q, layer.q_norm, eps=eps, out=q)
                bc.dense.rms_norm(k, layer.k_norm, eps=eps, out=k)
            bc.dense.rope(qk, positions, self._rope_table, out=qk)
            cache.write(index, slots, k, v)
            self._attend(plans[config.windows[index]], index, q, attended_heads)
            stream.add(layer.output, attended)
            stream.project_gated(layer.mlp_norm, layer.gate_up, gate_up, activated)
            stream.add(layer.down, activated)
        normed = stream.normed(model.final_norm)

        logits = self._logits[:rows]
        if rows:
            model.head(bc.dense.embedding(self.inputs.first(rows, "rows"), normed, out=update[:rows]), logits)
        return logits

    def _attend(self, plan: bc.AttentionPlan, layer: int, q: bc.Array, out: bc.Array) -> None:
        k_scale, v_scale = self.cache.scales(layer)
        attend = partial(plan.run, k_scale=k_scale, v_scale=v_scale)
        if self._cast_heads:
            cast_q, cast_out = (array[: len(q)] for array in self._cast_heads)
            attend(bc.dense.cast(q, cast_q.dtype, out=cast_q), *self.cache.pages(layer), out=cast_out)
            bc.dense.cast(cast_out, out.dtype, out=out)
        else:
            attend(q, *self.cache.pages(layer), out=out)
