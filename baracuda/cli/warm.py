"""Compile the kernels for a model's shapes ahead of its first request. Only quantised weights are downloaded."""

import argparse
import time

import numpy as np

from .. import backends
from ..errors import InvalidInput
from ..models import Checkpoint, Engine, Model, Sampling
from ..models.model import blank_model
from ..models.placement import Placement
from .model_options import add_model_options
from .terminal import progress_bar

_SAMPLINGS = Sampling(), Sampling(temperature=1, repetition_penalty=2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    device = backends.device(arguments.device)
    if device.backend == "cpu":
        raise InvalidInput("warm: expected a CUDA or wgpu device, got cpu, which compiles nothing")
    checkpoint, start = Checkpoint(arguments.model), time.perf_counter()
    config, placement = checkpoint.config, Placement.of(checkpoint, device, arguments.dtype, arguments.quantize)
    if checkpoint._tensors.is_quantized:  # Each of its matrices may have a format of its own.
        model = Model.load(checkpoint, device=device, dtype=arguments.dtype)
    else:
        model = blank_model(config, placement)
    engine = Engine(model, kv_dtype=arguments.kv_dtype, max_running=arguments.batch_size)
    longest = min(engine.scheduler.max_step_tokens, config.context_length - 2)
    batches = [(size, 1) for size in _sizes(engine.scheduler.max_running)] + [(1, n) for n in _sizes(longest)]
    rng = np.random.default_rng(0)
    with progress_bar() as bar:
        for size, length in bar.track(batches, description="step shapes"):
            for sampling in _SAMPLINGS:
                for prompt in rng.integers(0, config.vocab_size, (size, length)):
                    engine.add(prompt, max_tokens=2, sampling=sampling)
                while engine.has_work:
                    engine.step()
    print(f"{len(device.programs)} kernels are ready on {device.name} after {time.perf_counter() - start:.1f} s")
    return 0


def _sizes(most: int) -> list[int]:
    """Kernels change their tiles at powers of two, so those sizes and the ones just past them reach every choice."""
    return sorted({min(2**power + past, most) for power in range(most.bit_length() + 1) for past in (0, 1)})
