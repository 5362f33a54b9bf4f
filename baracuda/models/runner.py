"""Running a scheduler's step: a decode step replays a graph, any other is launched op by op."""

from collections.abc import Sequence
from functools import partial

import baracuda as bc
from baracuda.backends import Graph
from baracuda.paged_kv import Step

from .forward import ForwardPass, Plans
from .model import Model
from .sampler import Generation, Needs, Sampler


class StepRunner:
    """Decode batches are padded to a power of two, and each such size has its own plans and graphs."""

    def __init__(self, model: Model, cache: bc.PagedKVCache, max_tokens: int, max_requests: int) -> None:
        self._device = model.device
        self._max_requests = max_requests
        self._forward = ForwardPass(model, cache, max_tokens, max_requests)
        self._sampler = Sampler(model.device, max_requests, model.config.vocab_size)
        self._pages_a_request = -(-self._forward.max_length // cache.page_size)
        self._plans: dict[int | None, Plans] = {}
        self._graphs: dict[tuple[int, Needs], Graph] = {}

    def run(self, step: Step, sampling: Sequence[Generation]) -> list[int]:
        """Compute the step's tokens, and return the next token of each request that is `sampling`."""
        self._forward.inputs.upload(
            tokens=step.tokens, positions=step.positions, slots=step.slots, rows=step.sample_rows
        )
        needs = self._sampler.prepare(sampling)
        if len(step.tokens) == len(step) and self._device.backend != "cpu":
            size = min(1 << (len(step) - 1).bit_length(), self._max_requests)
            plans = self._updated_plans(step, size)
            if (size, needs) not in self._graphs:
                self._graphs[size, needs] = self._device.capture(partial(self._launch, plans, size, size, needs))
            self._graphs[size, needs].replay()
        else:
            plans = self._updated_plans(step, None)
            with self._device.batch():
                self._launch(plans, len(step.tokens), len(sampling), needs)
        return self._sampler.read(len(sampling))

    def _launch(self, plans: Plans, tokens: int, rows: int, needs: Needs) -> None:
        logits = self._forward.run(plans, tokens, rows)
        if rows:
            self._sampler.run(logits, needs)

    def _updated_plans(self, step: Step, size: int | None) -> Plans:
        """Capacities keep the graphs of a decode `size` valid; the plans of other steps grow as they need."""
        if size in self._plans:
            for plan in self._plans[size].values():
                plan.update(step.table, step.q_lens)
        elif size is None:
            self._plans[size] = self._forward.plan(step.table, step.q_lens)
        else:
            capacities = {"max_seqs": size, "max_q_tokens": size, "max_pages": size * self._pages_a_request}
            self._plans[size] = self._forward.plan(step.table, step.q_lens, **capacities)
        return self._plans[size]
