"""Whole models with random weights, host work included: our `Engine`, and vLLM with our attention backend."""

import gc
import statistics
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import models

from .. import serving
from ..data import default_dtype
from ..peers import llama_cpp, vllm_engine
from ..random_weights import random_model
from ..serving import LLAMA_3_8B, STEP_CONTEXT, Generate
from ..timing import queued_us, release_cuda_memory, wall_us
from ..workload import OURS, Case, Ratio, Workload, WrongResult

SMOLLM2_135M = LLAMA_3_8B | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_STEPS = 24

Job = Callable[[Generate], float]
Timed = Callable[[models.Model], tuple[float, models.Generation]]
"""Times a model, and also returns a greedy request by which to check it."""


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


def served_us(job: Job, model: models.Model, cache_bytes: int = serving.CACHE_BYTES) -> tuple[float, models.Generation]:
    """The request with the longest reply is greedy at any temperature, so that it can be checked."""
    config, rng, greedy = model.config, np.random.default_rng(0), []
    token_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_dim * model.dtype.itemsize
    engine = models.Engine(model, cache_tokens=cache_bytes // token_bytes, max_running=serving.MAX_RUNNING)
    engine.warm()  # as vLLM captures its graphs when it starts

    def generate(prompts: Sequence[int], replies: Sequence[int], temperature: float) -> float:
        ids, longest = [rng.integers(0, config.vocab_size, length) for length in prompts], int(np.argmax(replies))
        requests: list[models.Generation] = []

        def serve() -> None:
            for n, (prompt, reply) in enumerate(zip(ids, replies, strict=True)):
                sampling = models.Sampling(temperature=0.0 if n == longest else temperature)
                requests.append(engine.add(prompt, max_tokens=reply, sampling=sampling))
            while engine.has_work:
                engine.step()

        us = wall_us(serve)
        if [len(request.tokens) for request in requests] != list(replies):
            raise WrongResult("a reply has another length than was asked for")
        greedy.append(requests[longest])
        return us

    return job(generate), greedy[-1]


def checked_us(
    timed: Timed, config: dict[str, Any], device_name: str, make: Callable[..., models.Model] = random_model
) -> float:
    """Time the model in its usual type, then see that the same model in float32 agrees with the tokens."""
    device = bc.device(device_name)
    us, request = timed(make(config, device, "float32" if device.backend == "cpu" else default_dtype(device)))
    _make_room(device)
    check_greedy(request, make(config, device, "float32"), 1 / 4, "of the model in float32")
    _make_room(device)
    return us


def check_greedy(request: models.Generation, judge: models.Model, deviations: float, where: str) -> None:
    """Rounding may swap near ties; a wrong token would lie about four deviations below the best."""
    logits = models.logits(judge, request.prompt + request.tokens[:-1])[len(request.prompt) - 1 :]
    shortfall = logits.max(1) - logits[np.arange(len(logits)), request.tokens]
    if not shortfall.max() <= logits.std() * deviations:
        raise WrongResult(f"a token's logit is {shortfall.max():.3g} below the best {where}")


def engine_case(ours: Timed, vllm_job: Job) -> Case:
    def start_vllm(impls: Collection[str]) -> None:
        vllm_engine.keep_running(set(impls) - {OURS})

    peers = {vllm_engine.OWN: partial(vllm_engine.time_us, vllm_engine.OWN, vllm_job)}
    return Case(partial(checked_us, ours, LLAMA_3_8B, "cuda"), peers, prepare=start_vllm)


def backend_case(job: Job) -> Case:
    ours, own = (partial(vllm_engine.time_us, name, job) for name in (OURS, vllm_engine.OWN))
    return Case(ours, {vllm_engine.OWN: own}, prepare=vllm_engine.keep_running)


def wgpu_step_case() -> Case:
    ours = partial(checked_us, partial(decode_us, seqs=1, context=STEP_CONTEXT), LLAMA_3_8B, "wgpu")
    return Case(ours, {"llama.cpp": partial(llama_cpp.step_us, LLAMA_3_8B, STEP_CONTEXT)})


def cpu_step_case(config: dict[str, Any], context: int) -> Case:
    def numpy_pass_us() -> float:
        """One product of a vector with each matrix that a step reads."""
        shape = models.ModelConfig.from_dict(config)
        hidden, inner, queries = shape.hidden_size, shape.intermediate_size, shape.num_heads * shape.head_dim
        qkv = queries + 2 * shape.num_kv_heads * shape.head_dim
        layer = [(qkv, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]
        sizes = [*layer * shape.num_layers, (shape.vocab_size, hidden)]
        pairs = [(np.full(size, 0.01, np.float32), np.ones(size[1], np.float32)) for size in sizes]
        return queued_us(lambda count: [weight @ x for _ in range(count) for weight, x in pairs], warm_s=0)

    ours = partial(checked_us, partial(decode_us, seqs=1, context=context), config, "cpu")
    return Case(ours, controls={"numpy pass": numpy_pass_us})


def _make_room(device: bc.Device) -> None:
    """wgpu keeps dropped buffers until it next allocates or waits, and a CUDA row may need their memory."""
    gc.collect()
    device.synchronize()
    release_cuda_memory()


def _step(seqs: int) -> Callable[[], Case]:
    ours = partial(decode_us, seqs=seqs, context=STEP_CONTEXT)
    return partial(engine_case, ours, partial(vllm_engine.step_us, seqs=seqs))


def _served(job: Job) -> Callable[[], Case]:
    return partial(engine_case, partial(served_us, job), job)


# In this order each vLLM engine starts once, and no more than two engines are on the card.
WORKLOADS = [
    Workload("cpu-step-smollm2", partial(cpu_step_case, SMOLLM2_135M, 128), Ratio(0.5, against="numpy pass"), "extra"),
    Workload("wgpu-step-8b-f16", wgpu_step_case, Ratio(1.0, 1.25), "engine"),
    Workload("vllm-offline", partial(backend_case, serving.offline_us), Ratio(0.99, 1.04), "engine", needs="vllm"),
    Workload("vllm-long", partial(backend_case, serving.long_us), Ratio(1.01, 1.06), "engine", needs="vllm"),
    Workload("step-8b-b1", _step(1), Ratio(1.13, 1.25), "engine"),
    Workload("step-8b-b64", _step(64), Ratio(1.05, 1.2), "engine"),
    Workload("first-512-8b", _served(partial(serving.first_token_us, prompt=512)), Ratio(1.0, 1.35), "engine"),
    Workload("first-4k-8b", _served(partial(serving.first_token_us, prompt=4096)), Ratio(1.0, 1.15), "engine"),
    Workload("offline-8b", _served(serving.offline_us), Ratio(1.03, 1.2), "engine"),
]
