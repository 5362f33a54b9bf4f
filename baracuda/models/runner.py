"""Running a scheduler's step: a decode step replays a graph, any other is launched op by op."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

import baracuda as bc
from baracuda.arithmetic import ceil_div
from baracuda.backends import Graph
from baracuda.paged_kv import Step

from .forward import ForwardPass, Plans
from .generation import Generation
from .model import Model
from .sampler import Choice, Needs, Sampler, choices_from

# Cascade adds a launch to each layer, so a step uses it only if it saves this many reads of a prefix this long.
_CASCADE_READS, _CASCADE_TOKENS = 4, 256


class _Kind(NamedTuple):
    """Steps of one kind share their plans. A decode batch is padded to `decode_size`, which is 0 for other steps."""

    decode_size: int
    cascade: bool


class StepRunner:
    """Owns the buffers, plans and graphs with which steps of up to this size are computed."""

    def __init__(self, model: Model, cache: bc.PagedKVCache, max_tokens: int, max_requests: int) -> None:
        self._device = model.device
        self._max_requests = max_requests
        self._forward = ForwardPass(model, cache, max_tokens, max_requests)
        self._sampler = Sampler(model.device, max_requests, model.config.vocab_size)
        self._pages_per_request = ceil_div(self._forward.max_length, cache.page_size)
        self._kind = _Kind(0, False)
        self._plans: dict[_Kind, Plans] = {}
        self._graphs: dict[tuple[_Kind, Needs], Graph] = {}
        self._needs = Needs()  # of the last launch
        self._planned: Step | None = None
        self._unfinished = False  # a call is under way, or the last one raised

    def plan(self, step: Step) -> None:
        """Plan the attention of the step that will be launched next. The device may still be running the last."""
        if self._unfinished:  # A plan may be half updated.
            self._device.synchronize()
            self._plans, self._graphs, self._planned = {}, {}, None
        if self._planned is step:
            return
        self._unfinished = True
        replays = len(step.tokens) == len(step) and self._device.backend != "cpu"
        size = min(1 << (len(step) - 1).bit_length(), self._max_requests) if replays else 0
        kind = self._kind = _Kind(size, _shares_a_prefix(step.table))
        if kind in self._plans:
            self._forward.update(self._plans[kind], step)
        else:
            # Capacities keep the graphs of a decode size valid; the plans of other steps grow as they need.
            pages = size * self._pages_per_request
            capacities: dict[str, Any] = {"max_seqs": size, "max_q_tokens": size, "max_q_len": 1, "max_pages": pages}
            self._plans[kind] = self._forward.plan(step, kind.cascade, **capacities if size else {})
        self._planned, self._unfinished = step, False

    def launch(self, step: Step, sampling: Sequence[Generation]) -> None:
        """Start to compute a step, and a token for each request that is `sampling`. It may be launched again."""
        self.plan(step)
        self._unfinished = True
        requests = cast(list[Generation], step.request_ids)
        self._forward.upload(step, step.sample_rows, (len(each.prompt) + each.max_tokens - 1 for each in requests))
        kind, needs = self._kind, self._sampler.prepare(sampling)
        self._needs = needs
        if size := kind.decode_size:
            if (kind, needs) not in self._graphs:
                self._graphs[kind, needs] = self._device.capture(partial(self._compute, size, size, needs))
            self._graphs[kind, needs].replay()
        else:
            with self._device.batch():
                self._compute(len(step.tokens), len(sampling), needs)
        self._unfinished = False

    def read(self, requests: Sequence[Generation]) -> list[Choice]:
        """Wait for the tokens of the last launch; -1 where there was none to choose."""
        results = self._sampler.results(len(requests), self._needs)
        return choices_from(requests, self._needs, [array.numpy() for array in results])

    def _compute(self, tokens: int, rows: int, needs: Needs) -> None:
        logits = self._forward.run(self._plans[self._kind], tokens, rows)
        if rows:
            self._sampler.run(logits, needs)


def _shares_a_prefix(table: bc.PageTable) -> bool:
    """Requests that have one page in common have all the pages before it in common too."""
    if len(table) <= _CASCADE_READS:
        return False
    pages = table.indices[table.indptr[:-1][table.lengths > _CASCADE_TOKENS] + _CASCADE_TOKENS // table.page_size]
    return len(pages) - len(np.unique(pages)) >= _CASCADE_READS
