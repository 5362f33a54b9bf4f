"""The few padded sizes that steps take, so that a graph captured for one step serves many."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import baracuda as bc
from baracuda.arithmetic import next_power_of_two, round_up
from baracuda.paged_kv import Step

# The most tokens in a graph for a step with a prompt. A longer one takes the device longer than its launches take
# the host. On wgpu, padding costs its full share of the time.
GRAPH_TOKENS = {"cuda": 512, "wgpu": 16}
# The smallest tile of the matrix products.
_TILE = 16
# Cascade adds a launch to each layer, so a step uses it only if it saves this many reads of a prefix this long.
_CASCADE_READS, _CASCADE_TOKENS = 4, 256


class Kind(NamedTuple):
    """Steps of one kind share their plans. With capacities of 0, they are launched op by op and not padded."""

    max_seqs: int = 0
    max_q_tokens: int = 0
    max_q_len: int | None = None  # None where there may be a prompt
    cascade: bool = False
    drafts: bool = False


class Shape(NamedTuple):
    """What a step is computed as: so many tokens, and a choice of token for so many requests."""

    kind: Kind
    tokens: int
    requests: int


@dataclass(frozen=True)
class StepShapes:
    backend: str
    max_tokens: int
    max_requests: int
    draft_tokens: int

    def of(self, step: Step) -> Shape:
        seqs, tokens, sampling = len(step), len(step.tokens), len(step.sample_ids)
        cascade, drafts = _shares_a_prefix(step.table), step.num_drafts is not None
        if self.backend == "cpu":
            return Shape(Kind(cascade=cascade, drafts=drafts), tokens, sampling)
        if tokens == seqs:
            return self._decode(seqs, cascade)
        if drafts and step.q_lens.max() <= self.draft_tokens + 1:
            return self._verify(seqs, tokens, cascade)
        if tokens <= self._graph_tokens and not drafts:
            return self._prefill(seqs, tokens, cascade)
        return Shape(Kind(cascade=cascade, drafts=drafts), tokens, sampling and self._requests(sampling))

    def graphed(self) -> list[Shape]:
        """Every shape that replays as a graph, but for those that cascade."""
        counts = range(1, self.max_requests + 1)
        shapes = [self._decode(seqs, False) for seqs in counts]
        shapes += [self._prefill(seqs, n, False) for seqs in counts[:2] for n in range(2, self._graph_tokens + 1)]
        for seqs in counts if self.draft_tokens else ():
            most = min(seqs * (self.draft_tokens + 1), self.max_tokens)
            shapes += [self._verify(seqs, tokens, False) for tokens in range(seqs + 1, most + 1)]
        return list(dict.fromkeys(shapes))

    def others(self) -> list[Shape]:
        """Shapes that between them reach the kernels of all other steps."""
        sizes = sorted({*range(2, _TILE), *range(_TILE, self.max_tokens, _TILE), self.max_tokens})
        kind = _mixed(self.max_requests, self.max_tokens)
        shapes = [Shape(kind, tokens, 1) for tokens in sizes if self._graph_tokens < tokens <= self.max_tokens]
        if self.max_requests > _CASCADE_READS:
            shapes += [self._decode(self.max_requests, True), Shape(kind._replace(cascade=True), self.max_tokens, 1)]
        if self.draft_tokens:
            kind = kind._replace(max_q_len=self.max_tokens, drafts=True)
            counts = dict.fromkeys(map(self._requests, range(1, self.max_requests + 1)))
            shapes += [Shape(kind, self.max_tokens, count) for count in counts]
        return shapes

    @property
    def _graph_tokens(self) -> int:
        return min(GRAPH_TOKENS[self.backend], self.max_tokens)

    def _requests(self, count: int) -> int:
        return min(_padded(count, 8), self.max_requests)

    def _decode(self, seqs: int, cascade: bool) -> Shape:
        # A plan that can cascade holds tens of megabytes, so there are fewer of them.
        size = min(_padded(seqs, 1), self.max_requests) if cascade else self._requests(seqs)
        return Shape(Kind(size, size, 1, cascade), size, size)

    def _verify(self, seqs: int, tokens: int, cascade: bool) -> Shape:
        size, longest = min(_padded(seqs, 1), self.max_requests), self.draft_tokens + 1
        most = min(size * longest, self.max_tokens)
        kind = _mixed(size, most)._replace(max_q_len=longest, cascade=cascade, drafts=True)
        return Shape(kind, min(_padded(tokens, 4), most), size)

    def _prefill(self, seqs: int, tokens: int, cascade: bool) -> Shape:
        """A plan for prompts holds tens of megabytes, so one serves all their sizes."""
        most = self._graph_tokens
        size, tokens = 1 if seqs == 1 else min(self.max_requests, most), min(_padded(tokens, 8), most)
        return Shape(_mixed(size, most)._replace(cascade=cascade), tokens, min(size, self._requests(tokens)))


def _mixed(max_seqs: int, max_tokens: int) -> Kind:
    """A plan takes no more tokens than sequences to mean that each has one."""
    return Kind(max_seqs, max(max_tokens, max_seqs + 1))


def _padded(count: int, steps: int) -> int:
    """The next of `steps` sizes from one power of two to the next, in whole tiles."""
    power = next_power_of_two(count)
    return power if power <= _TILE or steps == 1 else round_up(count, max(power // (2 * steps), _TILE))


def _shares_a_prefix(table: bc.PageTable) -> bool:
    """Requests that have one page in common have all the pages before it in common too."""
    if len(table) <= _CASCADE_READS:
        return False
    pages = table.indices[table.indptr[:-1][table.lengths > _CASCADE_TOKENS] + _CASCADE_TOKENS // table.page_size]
    return len(pages) - len(np.unique(pages)) >= _CASCADE_READS
