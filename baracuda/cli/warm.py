"""Compile the kernels for a model's shapes ahead of its first request. Only quantised weights are downloaded."""

import argparse
import time

from .. import backends
from ..errors import InvalidInput
from ..models import Checkpoint, Engine, Model
from ..models.model import blank_model
from ..models.placement import Placement
from .model_options import add_model_options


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
    Engine(model, kv_dtype=arguments.kv_dtype, max_running=arguments.batch_size).warm()
    print(f"{len(device.programs)} kernels are ready on {device.name} after {time.perf_counter() - start:.1f} s")
    return 0
