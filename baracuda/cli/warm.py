"""Compile the kernels for a model's shapes ahead of its first request. Only quantised weights are downloaded."""

import argparse
import time
from typing import Any

from .. import backends
from ..errors import InvalidInput
from ..models import Checkpoint, Engine, Model
from ..models.model import blank_model
from ..models.placement import Placement
from .loading import add_draft_options, draft_checkpoint
from .model_options import add_model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_draft_options(parser)


def run(arguments: argparse.Namespace) -> int:
    device = backends.device(arguments.device)
    if device.backend == "cpu":
        raise InvalidInput("warm: expected a CUDA or wgpu device, got cpu, which compiles nothing")
    checkpoint, start = Checkpoint(arguments.model), time.perf_counter()
    draft = arguments.draft
    if draft not in (None, "ngram"):
        draft = _model(draft_checkpoint(draft, checkpoint), device, arguments.dtype, None)
    Engine(
        _model(checkpoint, device, arguments.dtype, arguments.quantize),
        kv_dtype=arguments.kv_dtype,
        max_running=arguments.batch_size,
        draft=draft,
        draft_tokens=arguments.draft_tokens,
    ).warm()
    print(f"{len(device.programs)} kernels are ready on {device.name} after {time.perf_counter() - start:.1f} s")
    return 0


def _model(checkpoint: Checkpoint, device: backends.Device, dtype: Any, quantize: Any) -> Model:
    placement = Placement.of(checkpoint, device, dtype, quantize)
    if checkpoint._tensors.is_quantized:  # Each of its matrices may have a format of its own.
        return Model.load(checkpoint, device=device, dtype=dtype)
    return blank_model(checkpoint.config, placement)
