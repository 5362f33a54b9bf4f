"""The size of an engine's cache, which can be told before its model is loaded."""

from collections import Counter
from typing import Any

import baracuda as bc
from baracuda.arithmetic import ceil_div
from baracuda.paged_kv.layers import checked_layer
from baracuda.paged_kv.memory import Footprint, pool_sizes

from .config import ModelConfig
from .layers.base import blocks_of
from .layers.weights import Placeholders
from .placement import Placement

PAGE_SIZE = 16


def default_step_tokens(device: bc.Device) -> int:
    """Off CUDA, a short step keeps clear of the driver's watchdog and the binding limit."""
    return 2048 if device.backend == "cuda" else 256


def cache_footprint(
    config: ModelConfig,
    placement: Placement,
    tokens: int,
    kv_dtype: Any = None,
    max_running: int = 1,
    draft_tokens: int = 0,
) -> Footprint:
    """That of an `Engine` whose other options are the defaults."""
    op, blocks = "model", blocks_of(config.family.layers(config, Placeholders()))
    layers = [checked_layer(op, block.cache.layer(placement.dtype)) for block in blocks if block.cache]
    step_tokens = default_step_tokens(placement.device)
    sizes = pool_sizes(
        op,
        layers,
        placement.device,
        ceil_div(tokens, PAGE_SIZE),
        PAGE_SIZE,
        max_seqs=min(max_running, step_tokens),
        max_step_tokens=step_tokens,
        draft_tokens=draft_tokens,
        window_pages=None,
        state_rows=None,
    )
    return Footprint(op, Counter(layers), sizes, placement.dtype if kv_dtype is None else kv_dtype)


def token_bytes(config: ModelConfig, placement: Placement) -> int:
    """What each token adds to a cache, while it is within every window."""
    return sum(cache_footprint(config, placement, PAGE_SIZE).page_bytes.values()) // PAGE_SIZE
