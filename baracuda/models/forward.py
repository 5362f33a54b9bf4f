"""The forward pass over a packed batch of tokens. It allocates no activations, so a graph can replay it."""

from typing import Any

import baracuda as bc

from .inputs import StepInputs
from .model import Model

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
        self._logits = device.empty((max_rows, config.vocab_size), "float32")

    def plan(self, table: bc.PageTable, q_lens: Any, **capacities: int) -> Plans:
        config = self.model.config
        return {
            window: bc.AttentionPlan(
                table,
                q_lens,
                num_heads=config.num_heads,
                num_kv_heads=config.num_kv_heads,
                head_dim=config.head_dim,
                dtype=self.model.dtype,
                kv_dtype=self.cache.dtype,
                device=self.model.device,
                causal=True,
                window_left=window,
                cascade=window is None,
                **capacities,
            )
            for window in dict.fromkeys(config.windows)
        }

    def run(self, plans: Plans, tokens: int, rows: int) -> bc.Array:
        """Compute the first `tokens` tokens of `inputs`; return f32 logits for the first `rows` of its rows."""
        model, cache, config = self.model, self.cache, self.model.config
        eps, inner = config.norm_eps, config.intermediate_size
        ids, positions, slots = (self.inputs.first(tokens, name) for name in ("tokens", "positions", "slots"))
        residual, normed, update, qkv, attended, gate_up, activated = (a[:tokens] for a in self._activations)
        heads, attended_heads = (a.reshape(tokens, -1, config.head_dim) for a in (qkv, attended))
        qk, v = heads[:, : -config.num_kv_heads], heads[:, -config.num_kv_heads :]
        q, k = qk[:, : config.num_heads], qk[:, config.num_heads :]
        gate, up = gate_up[:, :inner], gate_up[:, inner:]

        bc.dense.embedding(ids, model.embedding, out=residual)
        bc.dense.rms_norm(residual, model.layers[0].attention_norm, eps=eps, out=normed)
        next_norms = [*(layer.attention_norm for layer in model.layers[1:]), model.final_norm]
        for index, (layer, next_norm) in enumerate(zip(model.layers, next_norms, strict=True)):
            layer.qkv(normed, qkv)
            if config.qk_norm:
                bc.dense.rms_norm(q, layer.q_norm, eps=eps, out=q)
                bc.dense.rms_norm(k, layer.k_norm, eps=eps, out=k)
            bc.dense.rope(qk, positions, self._rope_table, out=qk)
            cache.write(index, slots, k, v)
            k_scale, v_scale = cache.scales(index)
            plan = plans[config.windows[index]]
            plan.run(q, *cache.pages(index), out=attended_heads, k_scale=k_scale, v_scale=v_scale)
            layer.output(attended, update)
            bc.dense.rms_norm(update, layer.mlp_norm, eps=eps, residual=residual, out=normed)

            layer.gate_up(normed, gate_up)
            bc.dense.silu_gate(gate, up, out=activated)
            layer.down(activated, update)
            bc.dense.rms_norm(update, next_norm, eps=eps, residual=residual, out=normed)

        logits = self._logits[:rows]
        if rows:
            model.head(bc.dense.embedding(self.inputs.first(rows, "rows"), normed, out=update[:rows]), logits)
        return logits
