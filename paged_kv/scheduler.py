"""Continuous batching: which tokens of which requests the next forward pass computes."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from baracuda.errors import InvalidInput
from baracuda.layouts import whole_number

from .manager import BlockManager, checked_priority
from .pool import PagePool
from .prefix import Salt, TokenChain, token_array
from .requests import Request, SchedulerCounts, Step
from .slots import span_positions


class ContinuousBatchScheduler:
    """Mixes decodes with chunks of prefill under a token budget, and pre-empts when pages run out.

    Requests stand in one fixed order: by arrival, where each level of priority counts as having arrived
    `aging_steps` steps sooner. They start in that order and only ever yield to one ahead of them. So the first
    always advances, no two displace each other in turn, and each becomes the first in time.
    """

    def __init__(
        self,
        cache: PagePool | BlockManager,
        *,
        max_step_tokens: int = 2048,
        max_running: int = 256,
        prefix_caching: bool = True,
        aging_steps: int = 1000,
    ) -> None:
        op = "ContinuousBatchScheduler"
        self.manager = cache if isinstance(cache, BlockManager) else BlockManager(cache)
        self.cache = self.manager.cache
        self.max_step_tokens = whole_number(op, "max_step_tokens", max_step_tokens, 1)
        # Every running request gets at least one token a step.
        self.max_running = min(whole_number(op, "max_running", max_running, 1), self.max_step_tokens)
        self._prefix_caching = prefix_caching
        self._aging_steps = whole_number(op, "aging_steps", aging_steps, 1)
        self._requests: dict[Hashable, Request] = {}
        self._waiting: list[Request] = []  # both in serving order
        self._running: list[Request] = []
        self._in_flight: tuple[Step, list[Request], list[Request]] | None = None
        self._clock_seen = -1
        self._arrivals = itertools.count()
        self._totals = Counter(completed=0, cancelled=0, preemptions=0, steps=0, cached_tokens=0)

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def counts(self) -> SchedulerCounts:
        return SchedulerCounts(len(self._requests) - len(self._running), len(self._running), **self._totals)

    def add(
        self,
        request_id: Hashable,
        prompt: Any,
        *,
        max_new_tokens: int | None = None,
        priority: float = 0,
        salt: Salt = None,
    ) -> Request:
        """Queues a request. One that does not fit now waits; one that could never fit raises InvalidInput."""
        op = "add"
        if not isinstance(request_id, Hashable) or request_id in self._requests:
            raise InvalidInput(f"{op}: expected a hashable request id that is not in use, got {request_id!r}")
        chain = TokenChain(op, prompt, salt, self.cache.page_size)
        if not chain.tokens:
            raise InvalidInput(f"{op}: expected a prompt of at least one token, got none")
        new_tokens = 1 if max_new_tokens is None else whole_number(op, "max_new_tokens", max_new_tokens, 1)
        capacity = self.cache.num_pages * self.cache.page_size
        if (stored := len(chain.tokens) + new_tokens - 1) > capacity:  # the last token is never stored
            raise InvalidInput(f"{op}: request {request_id!r} never fits: it needs {stored} slots of {capacity}")
        rank = (self._totals["steps"] - checked_priority(op, priority) * self._aging_steps, next(self._arrivals))
        max_length = (capacity if max_new_tokens is None else stored) + 1
        request = self._requests[request_id] = Request(request_id, chain, salt, max_length, rank)
        bisect.insort(self._waiting, request)
        return request

    def schedule(self) -> Step:
        """Reserves the next step. Unless it is empty, run it, then `commit` it or `rollback`."""
        if self._in_flight is not None:
            raise InvalidInput("schedule: expected the last step to be committed or rolled back, but it is still open")
        preempted: list[Hashable] = []
        self._requeue_lost(preempted)
        backlogs = _backlogs(self._running)
        # A cheap bound spares most steps the exact count of pages.
        if self.cache.free_pages < sum(backlogs) // self.cache.page_size + 2 * len(backlogs):
            while self._spare_pages() < 0:
                self._preempt(self._running[-1], preempted)
            backlogs = _backlogs(self._running)
        if self._waiting and self._admit(preempted):
            backlogs = _backlogs(self._running)
        return self._reserve_step(backlogs, preempted)

    def commit(self, step: Step, tokens: Any = None) -> list[Hashable]:
        """Records that a step has run, and extends each of its `sample_ids` by its token, if these are given.

        Returns the requests that have thereby reached their limit, which are now completed.
        """
        batch, sampling = self._open_step("commit", step)
        sampled = None if tokens is None else token_array("commit", tokens)
        if sampled is not None and (len(sampled) != len(sampling)):
            raise InvalidInput(f"commit: expected a token for each of {len(sampling)} sample_ids, got {len(sampled)}")
        self._in_flight = None
        live = self.cache._holdings
        for request, length in zip(batch, step.table.lengths.tolist(), strict=True):
            request._computed = length
            if request.seq in live:
                live[request.seq].unwritten.clear()
        filled_a_page = step.table.lengths % self.cache.page_size < step.q_lens
        for request in itertools.compress(batch, filled_a_page.tolist() if self._prefix_caching else ()):
            if request.seq in live:
                self.cache.publish(request.seq, request._chain)
        finished = []
        for request, token in zip(sampling, sampled or (), strict=False):
            if request.state == "running":
                request._tokens.append(token)
                if len(request._tokens) >= request.max_length:
                    self.complete(request.id)
                    finished.append(request.id)
        return finished

    def rollback(self, step: Step) -> None:
        """Takes back a step that did not run, or failed. Its tokens will be scheduled again."""
        for request in self._open_step("rollback", step)[0]:
            if request.seq in self.cache:
                self.cache.truncate(request.seq, request._computed)
        self._in_flight = None

    def extend(self, request_id: Hashable, tokens: Any) -> bool:
        """Adds one token or several. True if the request has thereby reached its limit, and is now completed."""
        request = self._request("extend", request_id)
        new = token_array("extend", [tokens] if isinstance(tokens, (int, np.integer)) else tokens)
        if len(new) > (room := request.max_length - len(request._tokens)):
            raise InvalidInput(f"extend: expected at most {room} more tokens for {request_id!r}, got {len(new)}")
        if new and request.state == "waiting" and request._computed == len(request._tokens):
            bisect.insort(self._waiting, request)
        request._tokens.extend(new)
        if len(new) == room:
            self.complete(request_id)
        return len(new) == room

    def amend(self, request_ids: Sequence[Hashable], tokens: Any) -> None:
        """Replaces the newest token of each request, in the open step too. It must not have been computed yet.

        So a step can be committed with stand-ins, and the next one planned, while the device is still sampling.
        """
        requests, new = [self._request("amend", id) for id in request_ids], token_array("amend", tokens)
        if len(new) != len(requests):
            raise InvalidInput(f"amend: expected a token for each of {len(requests)} requests, got {len(new)}")
        for request in requests:
            if len(request._tokens) <= max(request._computed, request.prompt_length):
                raise InvalidInput(f"amend: expected a new token that is not yet computed, but {request.id!r} has none")
        for request, token in zip(requests, new, strict=True):
            request._tokens[-1] = token
        if self._in_flight is not None:
            step, _, sampling = self._in_flight
            step.tokens[step.sample_rows] = [request._tokens[-1] for request in sampling]

    def complete(self, request_id: Hashable) -> None:
        """Ends a request and frees its pages. Those that it published stay in the prefix cache."""
        self._remove(self._request("complete", request_id)).state = "completed"
        self._totals["completed"] += 1

    def cancel(self, request_id: Hashable) -> None:
        self._remove(self._request("cancel", request_id)).state = "cancelled"
        self._totals["cancelled"] += 1

    def _request(self, op: str, request_id: Hashable) -> Request:
        if not isinstance(request_id, Hashable) or request_id not in self._requests:
            raise InvalidInput(f"{op}: expected a waiting or running request, got {request_id!r}")
        return self._requests[request_id]

    def _open_step(self, op: str, step: Step) -> tuple[list[Request], list[Request]]:
        if self._in_flight is None and isinstance(step, Step) and not step:
            return [], []
        if self._in_flight is None or self._in_flight[0] is not step:
            raise InvalidInput(f"{op}: expected the open step, which schedule returned last, got another")
        return self._in_flight[1:]

    def _remove(self, request: Request) -> Request:
        if request.state == "running":
            self._stop(request)
        elif request in self._waiting:
            self._waiting.remove(request)
        return self._requests.pop(request.id)

    def _start(self, request: Request) -> None:
        request.seq = self.cache.allocate(tokens=request._chain if self._prefix_caching else (), salt=request._salt)
        request._computed = request.cached_tokens = self.cache.length(request.seq)
        request.state = "running"
        self._totals["cached_tokens"] += request.cached_tokens
        bisect.insort(self._running, request)

    def _stop(self, request: Request) -> None:
        self._running.remove(request)
        if request.seq in self.cache:
            self.manager.free(request.seq)
        request.seq = -1

    def _preempt(self, request: Request, preempted: list[Hashable]) -> None:
        """It resumes from its tokens, with whatever the prefix cache still has of them."""
        self._stop(request)
        request.state = "waiting"
        if request._computed < len(request._tokens):  # else it has sampled, and queues once `extend` brings the token
            bisect.insort(self._waiting, request)
        self._totals["preemptions"] += 1
        preempted.append(request.id)

    def _requeue_lost(self, preempted: list[Hashable]) -> None:
        """Sequences that someone else has freed or cut, by `cache.clear()` for one, count as pre-empted."""
        if self._clock_seen != self.cache._generations.clock:
            live = self.cache._holdings
            for request in [
                request
                for request in self._running
                if request.seq not in live or live[request.seq].length != request._computed
            ]:
                self._preempt(request, preempted)
            self._clock_seen = self.cache._generations.clock

    def _spare_pages(self) -> int:
        """What stays free once the running requests have computed every token that they know."""
        seqs = [request.seq for request in self._running]
        return self.cache.free_pages - self.cache.pages_needed(seqs, _backlogs(self._running))

    def _admit(self, preempted: list[Hashable]) -> bool:
        """Starts waiting requests in order, if need be at the cost of running ones behind them. True if any moved."""
        cache, running, moved = self.cache, self._running, False
        spare = None
        while self._waiting:
            request = self._waiting[0]
            ahead = bisect.bisect(running, request)
            if ahead >= self.max_running or sum(_backlogs(running[:ahead])) >= self.max_step_tokens:
                break
            spare = self._spare_pages() if spare is None else spare
            needed = cache.pages_to_start(request._chain) if self._prefix_caching else self._pages_of(request)
            headroom = self.manager.reserved_pages if ahead else 0  # the first in line may use the whole pool
            if needed + headroom <= spare and len(running) < self.max_running:
                self._start(self._waiting.pop(0))
                spare -= needed
            elif needed + headroom <= spare + sum(map(self._pages_of, running[ahead:])):
                self._preempt(running[-1], preempted)
                spare = None
            else:
                break
            moved = True
        return moved

    def _pages_of(self, request: Request) -> int:
        return -(-len(request._tokens) // self.cache.page_size)

    def _reserve_step(self, backlogs: list[int], preempted: list[Hashable]) -> Step:
        batch = list(itertools.compress(self._running, backlogs))
        wanted = np.fromiter(filter(None, backlogs), np.int32, len(batch))
        # One token each, so that no decode waits for a prefill; the rest of the budget goes to those ahead.
        granted = np.minimum((wanted - 1).cumsum(), self.max_step_tokens - len(batch))
        q_lens = (granted + 1).astype(np.int32)
        q_lens[1:] -= granted[:-1]
        seqs = [request.seq for request in batch]
        slots, table = self.cache._reserve(seqs, q_lens, self.manager.policy)
        ends = q_lens.cumsum(dtype=np.int32)
        tokens = np.array([request._tokens[request._computed] for request in batch], np.int32).repeat(q_lens)
        for index in (q_lens > 1).nonzero()[0]:
            request, count = batch[index], q_lens[index]
            tokens[ends[index] - count : ends[index]] = request._tokens[request._computed : request._computed + count]
        starts, samples = table.lengths - q_lens, q_lens == wanted
        ids, sampled = [request.id for request in batch], samples.tolist()
        step = Step(
            request_ids=ids,
            seqs=seqs,
            q_lens=q_lens,
            starts=starts,
            tokens=tokens,
            positions=span_positions(starts, q_lens).astype(np.int32),
            slots=slots,
            table=table,
            sample_ids=list(itertools.compress(ids, sampled)),
            sample_rows=ends[samples] - 1,
            preempted=preempted,
        )
        if batch:
            self._in_flight = step, batch, list(itertools.compress(batch, sampled))
            self._totals["steps"] += 1
        return step


def _backlogs(requests: list[Request]) -> list[int]:
    """How many known tokens each request has yet to compute."""
    return [len(request._tokens) - request._computed for request in requests]
