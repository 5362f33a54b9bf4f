"""Loading the model that the options name into an engine."""

import argparse
import sys

from ..backends import Device
from ..models import Checkpoint, Engine, Model
from ..models.model import weight_bytes
from ..models.placement import Placement, cache_bytes
from ..models.progress import size_text


def load_engine(
    arguments: argparse.Namespace, checkpoint: Checkpoint, device: Device, cache_tokens: int, max_running: int
) -> Engine:
    """Says first how much memory it will take, since that is when a user can still stop the download."""
    placement = Placement.of(checkpoint, device, arguments.dtype, arguments.quantize)
    print(f"Loading {checkpoint.name} on {device.name}: {device.description}", file=sys.stderr)
    kv_dtype = placement.dtype if arguments.kv_dtype is None else arguments.kv_dtype
    weights = size_text(weight_bytes(checkpoint, placement))
    cache = size_text(cache_bytes(checkpoint.config, cache_tokens, kv_dtype, max_running))
    print(f"It needs about {weights} for its weights and {cache} for a cache of {cache_tokens} tokens", file=sys.stderr)
    model = Model.load(checkpoint, device=device, dtype=arguments.dtype, quantize=arguments.quantize)
    return Engine(model, cache_tokens=cache_tokens, kv_dtype=arguments.kv_dtype, max_running=max_running)
