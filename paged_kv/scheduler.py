"""Continuous batching: which tokens of which requests the next forward pass computes."""

from __future__ import annotations

import bisect
import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.errors import InvalidInput
from baracuda.layouts import INT32_MAX, integer_array, whole_number

from .budget import chunk_lengths, draft_lengths, groups_have_room
from .cache import PagedKVCache
from .journal import atomic
from .manager import BlockManager, checked_priority
from .prefix import Salt, TokenChain, token_array
from .requests import Request, SchedulerCounts, Step
from .sharing import Leader, Leaders
from .slots import span_positions
from .waiting import WaitingQueue

_RANK = attrgetter("rank")


@dataclass(frozen=True)
class _OpenStep:
    """The step between `schedule` and `commit`, with the scheduler's own record of it."""

    step: Step
    batch: list[Request]
    seqs: list[int]
    samples: list[bool]
    clock: int  # the ledger's, when it was reserved

    @cached_property
    def sampling(self) -> dict[Request, tuple[int, int]]:
        """For each request that samples: the row of its last known token, and its length up to there."""
        rows = self.step.sample_rows
        places = zip(rows.tolist(), (self.step.positions[rows] + 1).tolist(), strict=True)
        return dict(zip(itertools.compress(self.batch, self.samples), places, strict=True))


class ContinuousBatchScheduler:
    """Mixes decodes with chunks of prefill under a token budget, and pre-empts when pages run out.

    Requests stand in one fixed order: by arrival, where each level of priority counts as having arrived
    `aging_steps` steps sooner. They start in that order and only ever yield to one ahead of them. So the first
    always advances, no two displace each other in turn, and each becomes the first in time.
    """

    def __init__(
        self,
        cache: PagedKVCache | BlockManager,
        *,
        max_step_tokens: int = 2048,
        max_running: int = 256,
        prefix_caching: bool = True,
        aging_steps: int = 1000,
    ) -> None:
        op = "ContinuousBatchScheduler"
        if not isinstance(cache, PagedKVCache | BlockManager):
            raise InvalidInput(f"{op}: expected a PagedKVCache or a BlockManager, got {type(cache).__name__}")
        if not isinstance(prefix_caching, int | np.integer | np.bool_ | None):
            raise InvalidInput(f"{op}: expected prefix_caching to be True or False, got {prefix_caching!r}")
        self.manager = cache if isinstance(cache, BlockManager) else BlockManager(cache)
        self.cache = self.manager.cache
        self.max_step_tokens = min(whole_number(op, "max_step_tokens", max_step_tokens, 1), INT32_MAX)
        # Every running request gets at least one token a step.
        self.max_running = min(whole_number(op, "max_running", max_running, 1), self.max_step_tokens)
        self._prefix_caching = prefix_caching
        self._aging_steps = min(whole_number(op, "aging_steps", aging_steps, 1), 2**63)
        self._ledger, self._journal = self.cache.ledger, self.cache.ledger.journal
        self._requests: dict[Hashable, Request] = {}
        self._open: _OpenStep | None = None
        self._drafts: dict[Request, array[int]] = {}  # proposed since the last commit
        self._followers: dict[Request, Leader] = {}  # running, but waiting for pages that another is computing
        self._leaders: Leaders | None = None  # made for each step in which a request starts
        self._preempted: list[Hashable] = []  # since the last step was handed out
        self._arrivals = itertools.count()
        self._totals = dict.fromkeys(("completed", "cancelled", "preemptions", "steps", "cached_tokens"), 0)
        self._rebuild()

    @property
    def has_work(self) -> bool:
        self._journal.recover()
        return bool(self._requests)

    def counts(self) -> SchedulerCounts:
        self._journal.recover()
        return SchedulerCounts(len(self._requests) - len(self._running), len(self._running), **self._totals)

    @atomic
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
        self._ledger.check_open(op)
        if self._find(op, request_id) is not None:
            raise InvalidInput(f"{op}: expected a request id that is not in use, got {request_id!r}")
        chain = TokenChain(op, prompt, salt, self.cache.page_size)
        if not chain.tokens:
            raise InvalidInput(f"{op}: expected a prompt of at least one token, got none")
        new_tokens = 1 if max_new_tokens is None else whole_number(op, "max_new_tokens", max_new_tokens, 1)
        capacity = self.cache.num_pages * self.cache.page_size
        if (stored := len(chain.tokens) + new_tokens - 1) > capacity:  # the last token is never stored
            raise InvalidInput(f"{op}: request {request_id!r} never fits: it needs {stored} slots of {capacity}")
        rank = (self._totals["steps"] - checked_priority(op, priority) * self._aging_steps, next(self._arrivals))
        request = Request(request_id, chain, salt, (capacity if max_new_tokens is None else stored) + 1, rank)
        self._enqueue(request)
        return request

    def schedule(self) -> Step:
        """Reserves the next step. Unless it is empty, run it, then `commit` it or `rollback`."""
        self._journal.recover()
        if self._open is not None:
            raise InvalidInput("schedule: expected the last step to be committed or rolled back, but it is still open")
        # Two atomic calls, since a copy on write in the second may go to a page that the first has freed.
        return self._reserve_step(self._choose_batch())

    def current_step(self) -> Step:
        """The open step, or a new one if there is none or it has gone stale, as when one of its requests has ended."""
        self._journal.recover()
        if self._open is not None:
            if self._ledger.unchanged_since(self._open.clock, self._open.seqs):
                return self._open.step
            self.rollback(self._open.step)
        return self.schedule()

    @atomic
    def propose(self, request_id: Hashable, tokens: Any) -> None:
        """Offers drafts of the tokens that follow a request's last. They hold until the next commit.

        A step in which the request decodes takes as many as fit its budget and the free pages.
        """
        request, drafts = self._request("propose", request_id), token_array("propose", tokens)
        self._journal.save_item(self._drafts, request)
        self._drafts[request] = drafts

    @atomic
    def commit(self, step: Step, tokens: Any = None, counts: Any = None) -> list[Hashable]:
        """Records that a step has run, and extends each of its `sample_ids` by its token, if these are given.

        With `counts`, each has that many of `tokens`: the drafts that it accepts, and one more. Other drafts are
        rolled back. Returns the requests that have thereby reached their limit, which are now completed.
        """
        opened = self._close_step("commit", step)
        sampled = None if tokens is None else token_array("commit", tokens)
        if counts is not None:
            counts = _checked_counts(step, counts, 0 if sampled is None else len(sampled))
        elif sampled is not None and len(sampled) != (expected := sum(opened.samples)):
            raise InvalidInput(f"commit: expected a token for each of {expected} sample_ids, got {len(sampled)}")
        batch, lengths = opened.batch, step.table.lengths.tolist()
        progress = [request.num_computed for request in batch], [len(request.token_ids) for request in batch]
        self._journal.on_undo(_restore_progress, batch, *progress)
        self._ledger.mark_written(opened.seqs)
        if step.num_drafts is not None:
            sampled = self._accept_drafts(opened, lengths, sampled, counts)
        if self._drafts:
            self._journal.save(self, "_drafts")
            self._drafts = {}
        new_tokens, page_size, finished = iter(sampled or ()), self.cache.page_size, []
        for request, seq, length, samples in zip(batch, opened.seqs, lengths, opened.samples, strict=True):
            token = next(new_tokens, None) if samples else None
            if request.seq != seq:  # it has ended since
                continue
            if length // page_size > request.num_computed // page_size and self._prefix_caching:
                self._publish(request)
            request.num_computed = length
            if token is not None and len(request.token_ids) == length:  # else `extend` has filled the token's place
                request.token_ids.append(token)
                if length + 1 >= request.max_length:
                    finished.append(request)
        self._ledger.trim(opened.seqs)
        for request in finished:
            self._end(request, "completed")
        return [request.id for request in finished]

    @atomic
    def rollback(self, step: Step) -> None:
        """Takes back a step that did not run, or failed. Its tokens will be scheduled again."""
        for request in self._close_step("rollback", step).batch:
            self._cut(request.seq, request.num_computed)

    @atomic
    def extend(self, request_id: Hashable, tokens: Any) -> bool:
        """Adds one token or several. True if the request has thereby reached its limit, and is now completed."""
        request = self._request("extend", request_id)
        new = token_array("extend", [tokens] if isinstance(tokens, (int, np.integer)) else tokens)
        if len(new) > (remaining := request.max_length - len(request.token_ids)):
            raise InvalidInput(f"extend: expected at most {remaining} more tokens for {request_id!r}, got {len(new)}")
        self._journal.on_undo(_restore_progress, [request], [request.num_computed], [len(request.token_ids)])
        awaited = request.state == "waiting" and request.num_computed == len(request.token_ids)
        request.token_ids.extend(new)
        if len(new) == remaining:
            self._end(request, "completed")
        elif awaited:
            self._enqueue(request)
        return len(new) == remaining

    @atomic
    def amend(self, request_ids: Sequence[Hashable], tokens: Any) -> None:
        """Replaces the newest token of each request, in the open step too. It must not have been computed yet.

        So a step can be committed with stand-ins, and the next one planned, while the device is still sampling.
        """
        op = "amend"
        if not np.iterable(request_ids):
            raise InvalidInput(f"{op}: expected a list of request ids, got {request_ids!r}")
        requests, new = [self._request(op, id) for id in request_ids], token_array(op, tokens)
        if len(new) != len(requests):
            raise InvalidInput(f"{op}: expected a token for each of {len(requests)} requests, got {len(new)}")
        for request in requests:
            _check_new_token(op, request)
        self._journal.on_undo(self._replace_newest, requests, [request.token_ids[-1] for request in requests])
        self._replace_newest(requests, new)

    @atomic
    def invalidate(self, request: Request) -> bool:
        """For a request whose newest token stands in for logits of NaN. Its pages leave the prefix cache.

        If it had reused pages, the fault may be another's: it drops that token and starts again, even if that token
        had completed it, and the result is True. Otherwise the fault is its own, and it is for the caller to end.
        """
        op = "invalidate"
        live = self._requests.get(request.id) if isinstance(request, Request) else None
        if not isinstance(request, Request) or not (live is request or (live, request.state) == (None, "completed")):
            raise InvalidInput(f"{op}: expected a Request of this scheduler, live or just completed, got {request!r}")
        _check_new_token(op, request)
        self._ledger.withdraw(request.chain)
        if not request.reused_pages:
            return False
        if live is None:
            self._count("completed", -1)
        self._stop(request, "waiting")
        self._journal.save(request, "num_computed", "reused_pages")
        self._journal.on_undo(request.chain.replace_from, len(request.token_ids) - 1, request.token_ids[-1:])
        request.chain.replace_from(len(request.token_ids) - 1, ())
        request.num_computed, request.reused_pages = 0, False
        self._enqueue(request)
        return True

    @atomic
    def complete(self, request_id: Hashable) -> None:
        """Ends a request and frees its pages. Those that it published stay in the prefix cache."""
        self._end(self._request("complete", request_id), "completed")

    @atomic
    def cancel(self, request_id: Hashable) -> None:
        self._end(self._request("cancel", request_id), "cancelled")

    def _find(self, op: str, request_id: Hashable) -> Request | None:
        try:
            return self._requests.get(request_id)
        except TypeError as error:
            raise InvalidInput(f"{op}: expected a hashable request id, got {request_id!r}") from error

    def _request(self, op: str, request_id: Hashable) -> Request:
        if (request := self._find(op, request_id)) is None:
            raise InvalidInput(f"{op}: expected a waiting or running request, got {request_id!r}")
        return request

    def _close_step(self, op: str, step: Step) -> _OpenStep:
        opened = self._open
        if opened is None and isinstance(step, Step) and not step:
            return _OpenStep(step, [], [], [], -1)
        if opened is None or opened.step is not step:
            raise InvalidInput(f"{op}: expected the open step, which schedule returned last, got another")
        self._journal.save(self, "_open")
        self._open = None
        return opened

    def _accept_drafts(
        self, opened: _OpenStep, lengths: list[int], tokens: array[int] | None, counts: list[int] | None
    ) -> array[int] | None:
        """Cuts the sequences and their `lengths` to the accepted drafts. Returns each request's last token."""
        assert opened.step.num_drafts is not None
        drafts, end, last = opened.step.num_drafts.tolist(), 0, array("i")
        indices = itertools.compress(itertools.count(), opened.samples)
        for index, drafted, count in zip(indices, drafts, counts or [1] * len(drafts), strict=True):
            request, seq, end = opened.batch[index], opened.seqs[index], end + count
            lengths[index] -= drafted
            if tokens is not None:
                last.append(tokens[end - 1])
                if request.seq == seq and len(request.token_ids) == lengths[index]:  # not ended or extended since
                    request.token_ids.extend(tokens[end - count : end - 1])
                    lengths[index] += count - 1
            self._cut(seq, lengths[index])
        return None if tokens is None else last

    def _cut(self, seq: int, length: int) -> None:
        """If someone else has trimmed the sequence, it is emptied, and so counts as pre-empted."""
        if seq in self._ledger:
            self._ledger.truncate(seq, length if self._ledger.can_truncate(seq, length) else 0)

    def _publish(self, request: Request) -> None:
        if request.seq not in self._ledger:
            return
        self._ledger.publish(request.seq, request.chain)
        # A reply keeps only its latest state, or it would soon push every prompt's out of the pool.
        pages = request.num_computed // self.cache.page_size
        if self._ledger.recurrent is not None and pages * self.cache.page_size > request.prompt_length:
            self._ledger.recurrent.withdraw([request.chain.key(pages - 1)])

    def _replace_newest(self, requests: list[Request], tokens: Iterable[int]) -> None:
        opened = self._open
        for request, token in zip(requests, tokens, strict=True):
            request.chain.replace_from(len(request.token_ids) - 1, (token,))
            if opened is not None:
                row, length = opened.sampling.get(request, (-1, -1))
                if length == len(request.token_ids):  # else its newest token is not in the step
                    opened.step.tokens[row] = token

    # A request's changes of state

    def _enqueue(self, request: Request) -> None:
        self._journal.rebuild_on_undo(self._rebuild)
        self._journal.save_item(self._requests, request.id)
        self._requests[request.id] = request
        self._waiting.push(request)

    def _start(self, request: Request) -> None:
        self._journal.rebuild_on_undo(self._rebuild)
        self._journal.save(request, "state", "seq", "num_computed", "cached_tokens", "reused_pages")
        request.seq = self._ledger.allocate(request.chain if self._prefix_caching else None, request.salt)
        request.num_computed = request.cached_tokens = self._ledger.state("schedule", request.seq).length
        request.reused_pages |= request.cached_tokens > 0
        request.state = "running"
        self._count("cached_tokens", request.cached_tokens)
        if self._prefix_caching:
            self._plan_reuse(request)
        bisect.insort(self._running, request, key=_RANK)

    def _plan_reuse(self, request: Request) -> None:
        """Lets it wait for pages that a request ahead is about to compute, and marks the states worth keeping."""
        page_size, chain = self.cache.page_size, request.chain
        self._leaders = self._leaders or Leaders(self._running, page_size)
        leader = self._leaders.find(request)
        self._leaders.add(request)
        if leader is not None:
            self._journal.save_item(self._followers, request)
            self._followers[request] = leader
        if self._ledger.recurrent is not None:
            # Where it leaves an earlier prompt, and where the same prompt would resume.
            self._journal.save(request, "stops")
            request.stops = self._ledger.published_length(chain), chain.reusable_pages() * page_size
            if leader is not None and leader.length not in leader.request.stops:
                self._journal.save(leader.request, "stops")
                leader.request.stops += (leader.length,)

    def _restart_followers(self) -> None:
        """Those whose wait is over start again, now with the pages that they waited for."""
        for request in sorted(self._followers, key=_RANK):
            leader, length = self._followers[request]
            if leader.state != "running" or leader.num_computed >= length:
                self._count("cached_tokens", -request.cached_tokens)
                self._stop(request, "waiting")
                self._start(request)

    def _stop(self, request: Request, state: Any) -> None:
        self._journal.rebuild_on_undo(self._rebuild)
        self._journal.save(request, "state", "seq")
        if request.state == "running":
            del self._running[bisect.bisect_left(self._running, request.rank, key=_RANK)]
            if request.seq in self._ledger:
                self.manager.free(request.seq)
        if request in self._followers:
            self._journal.save_item(self._followers, request)
            del self._followers[request]
        if request in self._drafts:
            self._journal.save_item(self._drafts, request)
            del self._drafts[request]
        request.state, request.seq = state, -1

    def _end(self, request: Request, state: str) -> None:
        self._stop(request, state)
        self._journal.save_item(self._requests, request.id)
        del self._requests[request.id]
        self._waiting.sweep(len(self._requests))
        self._count(state)

    def _preempt(self, request: Request) -> None:
        """It resumes from its tokens, with whatever the prefix cache still has of them."""
        self._stop(request, "waiting")
        self._waiting.push(request)
        self._count("preemptions")
        self._journal.on_undo(self._preempted.__delitem__, slice(len(self._preempted), None))
        self._preempted.append(request.id)

    def _count(self, total: str, amount: int = 1) -> None:
        self._journal.save_item(self._totals, total)
        self._totals[total] += amount

    def _rebuild(self) -> None:
        """The queues follow from the requests' states."""
        requests = self._requests.values()
        self._waiting = WaitingQueue(requests)
        self._running = sorted((request for request in requests if request.state == "running"), key=_RANK)
        self._clock_seen = -1

    # Scheduling

    @atomic
    def _choose_batch(self) -> list[int]:
        """Pre-empts and admits, and returns the backlog of each request that then runs."""
        self._leaders = None
        self._requeue_lost()
        if self._followers:
            self._restart_followers()
        while not groups_have_room(self._ledger, self._running):
            self._preempt(self._running[-1])
        backlogs = _backlogs(self._running)
        # A cheap bound spares most steps the exact count of pages.
        if self._ledger.free_pages < sum(backlogs) // self.cache.page_size + 2 * len(backlogs):
            spare = self._spare_pages()
            while spare < 0:
                spare += self._preempt_last()
            del backlogs[len(self._running) :]
        if self._followers:
            backlogs = self._ready_tokens()
        return self._ready_tokens() if self._admit(backlogs) else backlogs

    def _ready_tokens(self) -> list[int]:
        """The backlogs, in which a follower has nothing to compute yet."""
        backlogs = _backlogs(self._running)
        for request in self._followers:
            backlogs[bisect.bisect_left(self._running, request.rank, key=_RANK)] = 0
        return backlogs

    def _groups_have_room_for(self, request: Request) -> bool:
        if not self._ledger.groups:
            return True
        reused = len(self._ledger.match(request.chain)) if self._prefix_caching else 0
        return groups_have_room(self._ledger, self._running, request, reused)

    def _requeue_lost(self) -> None:
        """Sequences that someone else has freed or cut, by `cache.clear()` for one, count as pre-empted."""
        if self._clock_seen != self._ledger.clock:
            lengths = self._ledger.lengths([request.seq for request in self._running])
            pairs = zip(self._running, lengths, strict=True)
            for request in [request for request, length in pairs if length != request.num_computed]:
                self._preempt(request)
            self._clock_seen = self._ledger.clock

    def _pages_needed(self, running: list[Request]) -> int:
        seqs = [request.seq for request in running]
        return self._ledger.pages_needed("schedule", seqs, np.array(_backlogs(running), np.int64))

    def _spare_pages(self) -> int:
        """What stays free once the running requests have computed every token that they know."""
        return self._ledger.free_pages - self._pages_needed(self._running)

    def _preempt_last(self) -> int:
        """Returns the spare pages that this gains."""
        needed, free = self._pages_needed(self._running[-1:]), self._ledger.free_pages
        self._preempt(self._running[-1])
        return needed + self._ledger.free_pages - free

    def _admit(self, backlogs: list[int]) -> bool:
        """Starts waiting requests in order, if need be at the cost of running ones behind them. True if any moved."""
        running, request, moved = self._running, self._waiting.first(), False
        if request is None:
            return False
        # Candidates come in order, so these sums over the requests ahead of and behind them are kept up as they go.
        ahead = bisect.bisect(running, request.rank, key=_RANK)
        tokens_ahead = sum(backlogs[:ahead])
        if ahead >= self.max_running or tokens_ahead >= self.max_step_tokens:
            return False
        pages_behind, spare = sum(map(self._pages_of, running[ahead:])), self._spare_pages()
        while (request := self._waiting.first()) is not None:
            while ahead < len(running) and running[ahead].rank < request.rank:
                if running[ahead] not in self._followers:
                    tokens_ahead += len(running[ahead].token_ids) - running[ahead].num_computed
                pages_behind -= self._pages_of(running[ahead])
                ahead += 1
            if ahead >= self.max_running or tokens_ahead >= self.max_step_tokens:
                break
            needed = self._ledger.pages_to_start(request.chain) if self._prefix_caching else self._pages_of(request)
            wanted = needed + (self.manager.reserved_pages if ahead else 0)  # the first in line may use the whole pool
            if wanted <= spare + pages_behind and not self._groups_have_room_for(request):
                if ahead == len(running):
                    break
                pages_behind -= self._pages_of(running[-1])
                spare += self._preempt_last()
            elif wanted <= spare and len(running) < self.max_running:
                self._start(request)
                spare -= needed
                pages_behind += self._pages_of(request)  # until the next candidate passes it
            elif wanted <= spare + pages_behind:
                # Victims may hold pages of its prefix, so what it needs is counted again once they have gone.
                while spare < wanted <= spare + pages_behind or len(running) >= self.max_running:
                    pages_behind -= self._pages_of(running[-1])
                    spare += self._preempt_last()
            else:
                break
            moved = True
        return moved

    def _pages_of(self, request: Request) -> int:
        return ceil_div(len(request.token_ids), self.cache.page_size)

    @atomic
    def _reserve_step(self, backlogs: list[int]) -> Step:
        batch = list(itertools.compress(self._running, backlogs))
        wanted = np.fromiter(filter(None, backlogs), np.int32, len(batch))
        seqs = [request.seq for request in batch]
        q_lens = chunk_lengths(self._ledger, batch, wanted, self.max_step_tokens)
        samples, drafts = q_lens == wanted, None
        if self._drafts:
            proposed = [len(self._drafts.get(request, ())) for request in batch]
            drafts = draft_lengths(self._ledger, batch, q_lens, proposed, self.max_step_tokens, self._spare_pages())
        if drafts is not None:
            q_lens = q_lens + drafts
        slots, table = self._ledger.reserve("schedule", seqs, q_lens, self.manager.policy, drafts)
        ends = q_lens.cumsum(dtype=np.int32)
        tokens = np.array([request.token_ids[request.num_computed] for request in batch], np.int32).repeat(q_lens)
        for index in (q_lens > 1).nonzero()[0]:
            request, count = batch[index], int(q_lens[index])
            chunk = request.token_ids[request.num_computed : request.num_computed + count]
            if len(chunk) < count:
                chunk += self._drafts[request][: count - len(chunk)]
            tokens[ends[index] - count : ends[index]] = chunk
        starts = table.lengths - q_lens
        ids, sampled = [request.id for request in batch], samples.tolist()
        step = Step(
            request_ids=ids,
            seqs=seqs[:],
            q_lens=q_lens,
            starts=starts,
            tokens=tokens,
            positions=span_positions(starts, q_lens).astype(np.int32),
            slots=slots,
            table=table,
            sample_ids=list(itertools.compress(ids, sampled)),
            sample_rows=(ends if drafts is None else ends - drafts)[samples] - 1,
            preempted=self._preempted,
            num_drafts=None if drafts is None else drafts[samples],
        )
        self._journal.save(self, "_preempted", "_open")
        self._preempted = []
        if batch:
            self._open = _OpenStep(step, batch, seqs, sampled, self._ledger.clock)
            self._count("steps")
        return step


def _checked_counts(step: Step, given: Any, num_tokens: int) -> list[int]:
    counts = integer_array("commit", "counts", given)
    most = np.ones(len(step.sample_ids), np.int32) if step.num_drafts is None else step.num_drafts + 1
    if len(counts) != len(most) or (counts < 1).any() or (counts > most).any():
        raise InvalidInput(
            f"commit: expected counts from 1 up to {np.array2string(most, threshold=16)}, "
            f"got {np.array2string(counts, threshold=16)}"
        )
    if counts.sum() != num_tokens:
        raise InvalidInput(f"commit: expected {counts.sum()} tokens, as the counts say, got {num_tokens}")
    return list(counts.tolist())


def _backlogs(requests: list[Request]) -> list[int]:
    """How many known tokens each request has yet to compute."""
    return [len(request.token_ids) - request.num_computed for request in requests]


def _check_new_token(op: str, request: Request) -> None:
    if len(request.token_ids) <= max(request.num_computed, request.prompt_length):
        raise InvalidInput(f"{op}: expected a new token that is not yet computed, but {request.id!r} has none")


def _restore_progress(requests: list[Request], computed: list[int], lengths: list[int]) -> None:
    for request, num_computed, length in zip(requests, computed, lengths, strict=True):
        request.num_computed = num_computed
        request.chain.replace_from(length, ())
