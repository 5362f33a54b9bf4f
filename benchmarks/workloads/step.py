"""A whole decode step of the batching loop, host work included, on Llama-3-8B's shape with random weights."""

import gc
import itertools
import statistics
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import models

from ..data import Random
from ..peers import transformers_step
from ..timing import release_cuda_memory, wall_us
from ..workload import Case, Ratio, Workload, WrongResult

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}
_STEPS = 24
_SHIFT = 1000


def random_model(config: dict[str, Any], device: Any, dtype: str) -> models.Model:
    """The weights are bf16 values whatever type holds them, so an f32 model is the reference for a bf16 one."""
    shape, starts = models.ModelConfig.from_dict(config), itertools.count(0, _SHIFT)
    largest = max(shape.vocab_size, 2 * shape.intermediate_size, 3 * shape.hidden_size) * shape.hidden_size
    # Each matrix is a copy of its own stretch of one random array, which is far quicker than drawing them all.
    pool = Random(device, [largest + _SHIFT * (4 * shape.num_layers + 2)], transform=lambda x: x / 100).array

    def weights(shapes: dict[str, tuple[int, ...]]) -> tuple[bc.Array, ...]:
        rows, row = sum(rows for rows, *_ in shapes.values()), next(iter(shapes.values()))[1:]
        if not row:
            return (device.array(np.ones(rows), dtype),)
        return (bc.dense.cast(pool[next(starts) :][: rows * row[0]].reshape(rows, -1), dtype),)

    return models.Model(shape, weights)


def decode_us(model: models.Model, seqs: int, context: int) -> tuple[float, models.Generation]:
    """The median wall time of a greedy step, and the last request. No two prompts share a prefix."""
    reply = seqs + _STEPS  # The first requests are already decoding while the last are prefilled.
    engine = models.Engine(model, cache_tokens=seqs * (context + reply + 16), max_running=seqs)
    prompts = np.random.default_rng(0).integers(0, model.config.vocab_size, (seqs, context))
    requests = [engine.add(prompt, max_tokens=reply + 2) for prompt in prompts]
    while len(requests[-1].tokens) < 2:
        engine.step()
    us = statistics.median(wall_us(engine.step) for _ in range(_STEPS))
    if engine.scheduler.counts().preemptions or len(requests[0].tokens) > reply + 1:
        raise WrongResult("a request dropped out of the timed steps")
    return us, requests[-1]


def step_case(seqs: int, context: int = 1024) -> Case:
    device = bc.device("cuda")

    def ours() -> float:
        us, request = decode_us(random_model(LLAMA_3_8B, device, "bfloat16"), seqs, context)
        gc.collect()
        release_cuda_memory()
        logits = models.logits(random_model(LLAMA_3_8B, device, "float32"), request.prompt + request.tokens[:-1])
        logits = logits[context - 1 :]
        # Rounding may swap near ties; a wrong token would lie about four deviations below the best.
        shortfall = logits.max(1) - logits[np.arange(len(logits)), request.tokens]
        if not shortfall.max() <= logits.std() / 4:
            raise WrongResult(f"a token's logit is {shortfall.max():.3g} below the best of the model in float32")
        gc.collect()
        release_cuda_memory()  # The peer needs the room.
        return us

    return Case(ours, {"transformers": partial(transformers_step.step_us, LLAMA_3_8B, seqs, context)})


WORKLOADS = [
    Workload("step-8b-b1", partial(step_case, 1), Ratio("transformers", 30000, 3.5, 5.3)),
    Workload("step-8b-b64", partial(step_case, 64), Ratio("transformers", 30800, 2.5, 3.4)),
]
