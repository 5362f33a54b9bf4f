"""One decode step over a paged KV cache, as a serving backend runs it: plan once, then run each layer."""

import numpy as np

import baracuda as bc

LAYERS, HEADS, KV_HEADS, DIM = 2, 8, 2, 64
device, rng = bc.device(), np.random.default_rng(0)


def random(*shape: int) -> bc.Array:
    return device.array(rng.standard_normal(shape), "float16")


cache = bc.PagedKVCache(num_layers=LAYERS, num_kv_heads=KV_HEADS, head_dim=DIM, num_pages=32, device=device)
seqs = [cache.allocate(), cache.allocate()]
for seq, length in zip(seqs, (100, 7), strict=True):
    cache.append(seq, random(LAYERS, length, KV_HEADS, DIM), random(LAYERS, length, KV_HEADS, DIM))

slots = cache.reserve(seqs, [1, 1])
plan = bc.AttentionPlan(
    cache.page_table(seqs), num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=DIM, dtype="float16", device=device
)
for layer in range(LAYERS):
    q, k, v = random(2, HEADS, DIM), random(2, KV_HEADS, DIM), random(2, KV_HEADS, DIM)
    cache.write(layer, slots, k, v)
    print(f"layer {layer}: {plan.run(q, *cache.pages(layer))}")
