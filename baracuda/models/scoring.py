"""A model's logits at every position of a text, for perplexity and for comparisons."""

from typing import Any

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.dtypes import HostArray
from baracuda.errors import InvalidInput
from baracuda.layouts import whole_number

from .forward import ForwardPass, make_cache
from .model import Model

_PAGE_SIZE = 16


def logits(model: Model, tokens: Any, *, kv_dtype: Any = None, chunk: int = 128) -> HostArray:
    """f32 `[T, vocabulary]`, computed `chunk` tokens at a time through a paged cache of `kv_dtype`."""
    if not isinstance(model, Model):
        raise InvalidInput(f"logits: expected a Model, as from Model.load, got {model!r:.60}")
    ids = model.config.checked_tokens("logits", tokens, model.config.context_length)
    chunk = min(whole_number("logits", "chunk", chunk, 1), len(ids))
    parts = []
    with make_cache(model, ceil_div(len(ids), _PAGE_SIZE), _PAGE_SIZE, kv_dtype) as cache:
        forward, seq = ForwardPass(model, cache, chunk, chunk), cache.allocate()
        for start in range(0, len(ids), chunk):
            piece = ids[start : start + chunk]
            rows, slots = np.arange(len(piece)), cache.reserve([seq], [len(piece)])
            forward.inputs.upload(tokens=piece, positions=start + rows, slots=slots, rows=rows)
            plans = forward.plan(cache.page_table([seq]), [len(piece)])
            with model.device.batch():
                parts.append(forward.run(plans, len(piece), len(piece)).numpy())
    return np.concatenate(parts)
