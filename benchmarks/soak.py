"""Memory over a long run of the batching loop: `python -m benchmarks.soak [--device D] [--steps N] [--draft D]`."""

import argparse
import gc
import resource
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import baracuda as bc
from baracuda import models

from .random_weights import random_model
from .serving import LLAMA_3_8B

_TINY = LLAMA_3_8B | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_BATCH = 4
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"sampling": models.Sampling(temperature=1, repetition_penalty=2)},
    {"sampling": models.Sampling(temperature=1, presence_penalty=1, logit_bias={1: 5}), "logprobs": 3},
    {"allowed": lambda tokens: range(1 + len(tokens) % 7), "stop_tokens": 3, "min_tokens": 9},
]


class Reading(NamedTuple):
    step: int
    device_bytes: int
    python_objects: int
    # KiB on Linux, bytes on macOS.
    peak_resident: int


def readings(
    model: models.Model, steps: int, every: int, draft: Any = None, every_option: bool = False
) -> Iterator[Reading]:
    """Serve requests of random lengths through a small pool, with pre-emption, prefix hits and defragmentation."""
    engine = models.Engine(model, cache_tokens=128, page_size=4, max_running=_BATCH, max_step_tokens=16, draft=draft)
    rng, options = np.random.default_rng(0), _OPTIONS if every_option else _OPTIONS[:2]
    for step in range(1, steps + 1):
        while engine.scheduler.counts().waiting < _BATCH:
            prompt = [1] * 8 + rng.integers(0, model.config.vocab_size, rng.integers(1, 16)).tolist()
            engine.add(prompt, max_tokens=int(rng.integers(1, 60)), **options[rng.integers(len(options))])
        engine.step()
        if step % 10 == 0:
            engine.cache.defragment(max_pages=2)
        if step % every == 0:
            gc.collect()
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            yield Reading(step, _device_bytes(model.device), len(gc.get_objects()), resident)


def _device_bytes(device: bc.Device) -> int:
    """What the backend's library has taken from the driver, pools included."""
    device.synchronize()
    if device.backend == "cuda":
        import cupy

        return int(cupy.get_default_memory_pool().total_bytes())
    if device.backend == "wgpu":
        import wgpu

        return int(wgpu.diagnostics.object_counts.get_dict()["Buffer"]["resource_mem"])
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--draft", choices=("ngram", "model"))
    arguments = parser.parse_args()
    model = random_model(_TINY, bc.device(arguments.device), "bfloat16")
    draft = model if arguments.draft == "model" else arguments.draft
    for reading in readings(model, arguments.steps, max(arguments.steps // 10, 1), draft, every_option=True):
        print(reading, flush=True)


if __name__ == "__main__":
    main()
