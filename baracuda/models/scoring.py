"""A model's logits at every position of a text, for perplexity and for comparisons."""

from typing import Any

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.dtypes import HostArray
from baracuda.errors import InvalidInput, Unsupported
from baracuda.layouts import whole_number
from baracuda.paged_kv import ContinuousBatchScheduler

from .forward import ForwardPass, make_cache, overflow_advice
from .model import Model

_PAGE_SIZE = 16


def logits(model: Model, tokens: Any, *, kv_dtype: Any = None, chunk: int = 128) -> HostArray:
    """f32 `[T, vocabulary]`, computed `chunk` tokens at a time through a paged cache of `kv_dtype`."""
    if not isinstance(model, Model):
        raise InvalidInput(f"logits: expected a Model, as from Model.load, got {model!r:.60}")
    ids = model.config.checked_tokens("logits", tokens, model.config.context_length)
    chunk = min(whole_number("logits", "chunk", chunk, 1), len(ids))
    parts = []
    num_pages = ceil_div(len(ids), _PAGE_SIZE)
    with make_cache(model, num_pages, _PAGE_SIZE, kv_dtype, max_seqs=1, max_step_tokens=chunk) as cache:
        scheduler = ContinuousBatchScheduler(cache, max_step_tokens=chunk, max_running=1, prefix_caching=False)
        scheduler.add("text", ids, max_new_tokens=1)
        forward = ForwardPass(model, cache, chunk, chunk)
        while step := scheduler.schedule():
            count = len(step.tokens)
            plans = forward.plan(step)
            forward.upload(step, np.arange(count), [len(ids)])
            with model.device.batch():
                parts.append(forward.run(plans, count, count).numpy())
            if (advice := overflow_advice(model, cache)) and not np.isfinite(parts[-1]).all():
                raise Unsupported(f"logits: {advice}")
            scheduler.commit(step, [0] * len(step.sample_ids))
    return np.concatenate(parts)
