"""What a whole engine is timed on. The same requests go to ours and to vLLM."""

from collections.abc import Callable, Sequence

import numpy as np

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}
MAX_RUNNING = 256
CACHE_BYTES = 18 << 30  # With this much KV each, two engines fit a card of 80 GB together.
STEP_CONTEXT = 1024

Generate = Callable[[Sequence[int], Sequence[int], float], float]
"""Serves new random prompts of these lengths, with replies of these lengths at this temperature. Returns wall us."""


def first_token_us(generate: Generate, prompt: int) -> float:
    return min(generate([prompt], [1], 0.0) for _ in range(5))


def offline_us(generate: Generate) -> float:
    """For each output token of 256 requests with 100 to 1,024 tokens in and out."""
    # The warm-up passes through every size of decode batch, and through short and long prefills.
    generate([16] * MAX_RUNNING, [2 + MAX_RUNNING // (n + 1) for n in range(MAX_RUNNING)], 0.6)
    for prompt in (100, 200, 300, 500, 800, 1200, 3000):
        generate([prompt], [1], 0.6)
    prompts, replies = np.random.default_rng(0).integers(100, 1025, (2, MAX_RUNNING)).tolist()
    return float(generate(prompts, replies, 0.6) / sum(replies))


def long_us(generate: Generate) -> float:
    """For each output token of 12 requests with 16k tokens in and 128 out."""
    generate([512, 16384], [4, 4], 0.6)
    return generate([16384] * 12, [128] * 12, 0.6) / (12 * 128)
