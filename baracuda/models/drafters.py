"""Guessing the next few tokens of a reply, for the model to verify in one step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Protocol

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.paged_kv import Request, Step

from .forward import make_cache
from .generation import Generation, Sampling
from .model import Model
from .runner import StepRunner

# A single token's earlier occurrence says too little about what comes next.
_SHORTEST_NGRAM, _LONGEST_NGRAM = 2, 8
_GREEDY = Generation([0], 1, Sampling(), frozenset())


class Drafter(Protocol):
    def drafts(self, requests: Mapping[Generation, Request]) -> dict[Generation, list[int]]:
        """Guesses for some of the requests that are now decoding. It may be called again after it has raised."""

    def warm(self) -> None: ...


class NgramDrafter:
    """Guesses that the text goes on as it did after the longest, and then the latest, earlier match of its end."""

    def __init__(self, draft_tokens: int) -> None:
        self._draft_tokens = draft_tokens

    def drafts(self, requests: Mapping[Generation, Request]) -> dict[Generation, list[int]]:
        return {request: self._lookup(np.array(scheduled.token_ids)) for request, scheduled in requests.items()}

    def warm(self) -> None:
        """It runs on the host."""

    def _lookup(self, tokens: Any) -> list[int]:
        ends, latest = np.flatnonzero(tokens[:-1] == tokens[-1]), None
        for back in range(_SHORTEST_NGRAM - 1, min(_LONGEST_NGRAM, len(tokens))):
            ends = ends[ends >= back]
            ends = ends[tokens[ends - back] == tokens[-1 - back]]
            if not len(ends):
                break
            latest = ends[-1]
        # A match near the end means a short cycle, which is continued.
        return (
            [] if latest is None else np.resize(tokens[latest + 1 :][: self._draft_tokens], self._draft_tokens).tolist()
        )


class ModelDrafter:
    """Guesses the greedy reply of a smaller model, which has a cache of its own.

    Its sequences hold real tokens only. The guesses grow on forks that are then dropped, so nothing is rolled back.
    """

    def __init__(
        self, model: Model, draft_tokens: int, num_pages: int, page_size: int, max_tokens: int, max_requests: int
    ) -> None:
        self._draft_tokens, self._max_tokens = draft_tokens, max_tokens
        self._max_length = min(model.config.context_length, num_pages * page_size)
        self._fork_pages = 1 + ceil_div(draft_tokens, page_size)
        num_pages += max_requests * self._fork_pages
        self.cache = make_cache(
            model, num_pages, page_size, None, max_seqs=2 * max_requests, max_step_tokens=max_tokens, draft_tokens=1
        )
        self._runner = StepRunner(model, self.cache, max_tokens, max_requests, overlaps=True)
        self._seqs: dict[Generation, int] = {}
        self._drafts: dict[Generation, list[int]] = {}  # what follows each sequence
        self._unfinished = False  # a call is under way, or the last one raised

    def drafts(self, requests: Mapping[Generation, Request]) -> dict[Generation, list[int]]:
        if self._unfinished:
            self.cache.clear()
            self._seqs = {}
        self._unfinished = True
        self._admit(requests)
        backlogs = {
            request: requests[request].token_ids[self.cache.length(seq) :] for request, seq in self._seqs.items()
        }
        drafts = self._draft({request: tokens.tolist() for request, tokens in backlogs.items() if tokens})
        self._drafts = {request: (drafts if backlogs[request] else self._drafts)[request] for request in self._seqs}
        self._unfinished = False
        return self._drafts

    def warm(self) -> None:
        self.cache.clear()
        self._seqs, self._unfinished = {}, True
        self._runner.warm(self._reserve({_GREEDY: self.cache.allocate()}, {_GREEDY: [0]}), [_GREEDY], [])

    def _admit(self, requests: Mapping[Generation, Request]) -> None:
        """Those that do not fit get no drafts. That can happen, since the sequences here share no prefixes."""
        room, admitted = self.cache.num_pages, []
        for request, scheduled in requests.items():
            pages = ceil_div(length := len(scheduled.token_ids), self.cache.page_size) + self._fork_pages
            if pages <= room and length + self._draft_tokens - 1 <= self._max_length:
                room -= pages
                admitted.append(request)
        for request in self._seqs.keys() - admitted:
            self.cache.free(self._seqs.pop(request))
        for request in admitted:
            if request not in self._seqs:
                self._seqs[request] = self.cache.allocate()

    def _draft(self, backlogs: dict[Generation, list[int]]) -> dict[Generation, list[int]]:
        """The steps are launched one behind the other, and read at the end."""
        if not backlogs:
            return {}
        self._catch_up(backlogs)
        seqs, greedy = {request: self._seqs[request] for request in backlogs}, [_GREEDY] * len(backlogs)
        launches = [self._runner.launch(self._reserve(seqs, backlogs), greedy)]
        self.cache.trim(list(seqs.values()))
        forks = {request: self.cache.fork(seq) for request, seq in seqs.items()}
        for _ in range(self._draft_tokens - 1):
            step = self._reserve(forks, {request: [0] for request in forks})
            launches.append(self._runner.launch(step, greedy, after=step.sample_ids))
            self.cache.trim(list(forks.values()))
        for fork in forks.values():
            self.cache.free(fork)
        chains = zip(*([choice.tokens[0] for choice in launch.choices()] for launch in launches), strict=True)
        return {r: list(takewhile(lambda token: token >= 0, chain)) for r, chain in zip(backlogs, chains, strict=True)}

    def _catch_up(self, backlogs: dict[Generation, list[int]]) -> None:
        """Compute the start of long backlogs, until the rest of them all fits one step."""
        while sum(map(len, backlogs.values())) > self._max_tokens:
            request = max(backlogs, key=lambda request: len(backlogs[request]))
            count = min(len(backlogs[request]) - 1, self._max_tokens)
            step = self._reserve({request: self._seqs[request]}, {request: backlogs[request][:count]})
            self._runner.launch(step, [_GREEDY])
            self.cache.trim(step.seqs)
            del backlogs[request][:count]

    def _reserve(self, seqs: Mapping[Generation, int], tokens: Mapping[Generation, Sequence[int]]) -> Step:
        packed = [token for request in seqs for token in tokens[request]]
        step = self.cache.reserve_step(list(seqs.values()), [len(tokens[request]) for request in seqs], packed)
        return replace(step, request_ids=list(seqs), sample_ids=list(seqs))
