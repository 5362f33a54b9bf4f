"""Running a scheduler's step: a short one replays a graph, and a long one is launched op by op."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

import baracuda as bc
from baracuda.arithmetic import ceil_div
from baracuda.backends import Graph
from baracuda.dtypes import HostArray
from baracuda.paged_kv import Step

from .forward import ForwardPass, Plans
from .generation import Generation
from .model import Model
from .sampler import Choice, Needs, Sampler, choices_from
from .step_shapes import Kind, Shape, StepShapes
from .token_feed import TokenFeed


@dataclass(frozen=True, eq=False)
class Launch:
    """A step that the device has been given."""

    step: Step
    sampling: Sequence[Generation]
    needs: Needs
    read: Callable[[], list[HostArray]]

    def choices(self) -> list[Choice]:
        """Wait for what was chosen for each request that samples."""
        return choices_from(self.sampling, self.needs, self.read())


class StepRunner:
    """Owns the buffers, plans and graphs with which steps of up to this size are computed.

    If it `overlaps`, a launch's choices can still be read after later launches.
    """

    def __init__(
        self,
        model: Model,
        cache: bc.PagedKVCache,
        max_tokens: int,
        max_requests: int,
        *,
        draft_tokens: int = 0,
        overlaps: bool = False,
    ) -> None:
        self._device, self.overlaps = model.device, overlaps
        self._shapes = StepShapes(model.device.backend, max_tokens, max_requests, draft_tokens)
        self._forward = ForwardPass(model, cache, max_tokens + overlaps, max_requests * (draft_tokens + 1))
        self._sampler = Sampler(model.device, max_requests, model.config.vocab_size, draft_tokens)
        tokens = self._forward.inputs.first(max_tokens + 1, "tokens")
        self._feed = TokenFeed(self._sampler.ids, tokens) if overlaps else None
        self._pages_per_request = ceil_div(self._forward.max_length, cache.page_size)
        self._plans: dict[Kind, Plans] = {}
        self._graphs: dict[tuple[Shape, Needs], Graph] = {}
        self._planned: tuple[Step, Shape] | None = None
        self._unfinished = False  # a call is under way, or the last one raised

    def plan(self, step: Step) -> Shape:
        """Plan the attention of the step that will be launched next. The device may still be running the last."""
        if self._unfinished or self._planned is None or self._planned[0] is not step:
            return self._plan(step, self._shapes.of(step))
        return self._planned[1]

    def launch(self, step: Step, sampling: Sequence[Generation], after: Sequence[Hashable] = ()) -> Launch:
        """Start to compute a step, and to choose tokens by the settings of `sampling`. It may be launched again.

        `after` has the `sample_ids` of the last launch, if this step still has stand-ins for the tokens chosen there.
        """
        shape = self.plan(step)
        chosen = {request: row for row, request in enumerate(after)}
        places = zip(step.sample_ids, step.sample_rows.tolist(), strict=True)
        fed = {request: row for request, row in places if request in chosen}
        needs = self._sampler.prepare(sampling, ahead=cast(Any, fed), drafts=_drafts_of(step))
        self._unfinished = True
        self._upload(step)
        if self._feed is not None:
            self._feed.prepare([chosen[request] for request in fed], list(fed.values()))
        if shape.kind.max_seqs:
            self._graph(shape, needs).replay()
        else:
            with self._device.batch():
                self._compute(shape, needs)
        results = self._sampler.results(len(sampling), needs)
        read = self._device.read_later(results) if self.overlaps else partial(_read, results)
        self._unfinished = False
        return Launch(step, sampling, needs, read)

    def warm(self, step: Step, kept: Sequence[Generation], others: Sequence[Generation]) -> None:
        """Compile every kernel that a step may need, and capture the graphs for requests like those `kept`.

        `step` computes one token. A graph fits any step within its shape, so that one stands for all, and few run.
        """
        drafted = replace(step, num_drafts=np.zeros(1, np.int32))
        graphed = self._shapes.graphed()
        for shape in graphed + self._shapes.others():
            self._plan(drafted if shape.kind.drafts else step, shape)
            for request in (*kept, *others):
                needs = self._sampler.prepare([request], drafts=[[]] if shape.kind.drafts else None)
                if shape in graphed and request in kept:
                    self._graph(shape, needs)
                else:  # The graph is dropped, and only the kernels stay.
                    self._device.capture(partial(self._compute if request is kept[0] else self._choose, shape, needs))
        used = {shape.kind for shape, _ in self._graphs}
        self._plans, self._planned = {kind: plans for kind, plans in self._plans.items() if kind in used}, None
        self.launch(step, kept[:1]).choices()

    def _plan(self, step: Step, shape: Shape) -> Shape:
        if self._unfinished:  # A plan may be half updated.
            self._device.synchronize()
            self._plans, self._graphs = {}, {}
        self._unfinished, kind = True, shape.kind
        if kind in self._plans:
            self._forward.update(self._plans[kind], step)
        else:
            self._plans[kind] = self._forward.plan(
                step, kind.cascade, per_token_states=kind.drafts, **self._capacities(kind)
            )
        self._planned, self._unfinished = (step, shape), False
        return shape

    def _capacities(self, kind: Kind) -> dict[str, Any]:
        """Capacities keep a kind's graphs valid; the plans of other steps grow as they need."""
        if not kind.max_seqs:
            return {}
        return {
            "max_seqs": kind.max_seqs,
            "max_q_len": kind.max_q_len,
            "max_q_tokens": kind.max_q_tokens,
            "max_pages": kind.max_seqs * self._pages_per_request,
        }

    def _upload(self, step: Step) -> None:
        rows = step.sample_rows
        if step.num_drafts is not None:
            places = np.arange(self._shapes.draft_tokens + 1)
            rows = np.where(places <= step.num_drafts[:, None], rows[:, None] + places, -1).reshape(-1)
        requests = cast(list[Generation], step.request_ids)
        self._forward.upload(step, rows, (len(each.prompt) + each.max_tokens - 1 for each in requests))

    def _graph(self, shape: Shape, needs: Needs) -> Graph:
        if (shape, needs) not in self._graphs:
            self._graphs[shape, needs] = self._device.capture(partial(self._compute, shape, needs))
        return self._graphs[shape, needs]

    def _compute(self, shape: Shape, needs: Needs) -> None:
        if self._feed is not None:
            self._feed.run()
        logits = self._forward.run(self._plans[shape.kind], shape.tokens, shape.requests * (needs.drafts + 1))
        if shape.requests:
            self._sampler.run(logits, needs)

    def _choose(self, shape: Shape, needs: Needs) -> None:
        rows = shape.requests * (needs.drafts + 1)
        self._sampler.run(self._device.empty((rows, self._forward.model.config.vocab_size), "float32"), needs)


def _drafts_of(step: Step) -> list[list[int]] | None:
    if step.num_drafts is None:
        return None
    tokens, spans = step.tokens.tolist(), zip(step.sample_rows.tolist(), step.num_drafts.tolist(), strict=True)
    return [tokens[row + 1 : row + 1 + count] for row, count in spans]


def _read(arrays: Sequence[bc.Array]) -> list[HostArray]:
    return [array.numpy() for array in arrays]
