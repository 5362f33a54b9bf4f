"""A decode step of transformers' `generate`, on random weights."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np


def step_us(config: Mapping[str, Any], seqs: int, context: int, device: str = "cuda", steps: int = 24) -> float:
    """The median wall time between greedy steps. `config` holds the entries of a Llama `config.json`."""
    import torch
    import transformers

    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**config), dtype=torch.bfloat16)
        prompts = torch.randint(config["vocab_size"], (seqs, context))
    moments: list[float] = []

    def note_time(_ids: Any, scores: Any) -> Any:
        moments.append(time.perf_counter())  # `generate` waits for the device once a step, to see whether to stop.
        return scores

    # The first pass is a warm-up: attention backends such as cuDNN prepare anew for each length that they meet.
    for _ in range(2):
        moments.clear()
        model.eval().generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=steps,
            max_new_tokens=steps,
            pad_token_id=0,
            logits_processor=transformers.LogitsProcessorList([note_time]),
        )
    return float(np.median(np.diff(moments)[2:])) * 1e6
