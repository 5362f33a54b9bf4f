"""The batching loop: add requests at any time, and call `step` while there is work."""

import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import numpy as np

import baracuda as bc
from baracuda.arithmetic import ceil_div
from baracuda.layouts import integer_array, whole_number
from baracuda.paged_kv import Request, Step, atomic
from baracuda.paged_kv.prefix import Salt

from .cache_size import PAGE_SIZE, default_step_tokens
from .drafters import Drafter, ModelDrafter, NgramDrafter
from .forward import make_cache, overflow_advice
from .generation import Generation, Sampling, check_vocabulary
from .model import Model
from .runner import Launch, StepRunner
from .sampler import Choice

_GREEDY = Sampling()
_STAND_IN = 0
MAX_DRAFT_TOKENS = 32
# Where the host can wait for one step while the next is queued behind it.
_RUNS_AHEAD = ("cuda",)


@dataclass(eq=False)
class _Flight:
    """A step on the device, committed with stand-ins for the tokens that it chooses."""

    launch: Launch
    # Requests that had started again by the time it was committed, and for which it counts for nothing.
    void: frozenset[Generation] = frozenset()
    followed: bool = False  # whether a launch behind it has been tried


class Engine:
    """Serves many requests from one model and one pool of `cache_tokens` tokens of KV.

    A step holds up to `max_running` requests and `max_step_tokens` tokens; longer prompts go in chunks.
    With a `draft`, which is "ngram" or a smaller model, it also verifies up to `draft_tokens` guesses for each reply.
    """

    def __init__(
        self,
        model: Model,
        *,
        cache_tokens: int = 16384,
        kv_dtype: Any = None,
        page_size: int = PAGE_SIZE,
        max_running: int = 64,
        max_step_tokens: int | None = None,
        draft: Literal["ngram"] | Model | None = None,
        draft_tokens: int = 4,
    ) -> None:
        if not isinstance(model, Model):
            raise bc.InvalidInput(f"Engine: expected a Model, as from Model.load, got {model!r:.60}")
        self.model = model
        page_size = whole_number("Engine", "page_size", page_size, 1)
        num_pages = ceil_div(whole_number("Engine", "cache_tokens", cache_tokens, 1), page_size)
        draft_tokens = _checked_draft_tokens(model, draft, draft_tokens)
        limit, row_bytes = model.device.limits.binding_bytes, 4 * model.config.vocab_size * (draft_tokens + 1)
        if whole_number("Engine", "max_running", max_running, 1) * row_bytes > limit:
            raise bc.Unsupported(
                f"Engine: the logits of {max_running} requests are beyond the binding limit of {model.device.name}, "
                f"{limit} bytes; at most {limit // row_bytes} can run at once"
            )
        if max_step_tokens is None:
            max_step_tokens = default_step_tokens(model.device)
        max_tokens = min(whole_number("Engine", "max_step_tokens", max_step_tokens, 1), num_pages * page_size)
        max_requests = min(max_running, max_tokens)
        sizes = {"max_seqs": max_requests, "max_step_tokens": max_tokens, "draft_tokens": draft_tokens}
        self.cache = make_cache(model, num_pages, page_size, kv_dtype, **sizes)
        # With no room kept for replies to grow, a full pool pre-empts each newcomer, and computes its prompt twice.
        manager = bc.BlockManager(self.cache, reserved_pages=min(2 * max_requests, num_pages // 32))
        self.scheduler = bc.ContinuousBatchScheduler(manager, max_step_tokens=max_step_tokens, max_running=max_running)
        # Drafts follow from the last step's tokens, so the host needs those first.
        overlaps = draft is None and model.device.backend in _RUNS_AHEAD
        self._drafter: Drafter | None = None if draft is None else NgramDrafter(draft_tokens)
        try:
            self._runner = StepRunner(
                model, self.cache, max_tokens, max_requests, draft_tokens=draft_tokens, overlaps=overlaps
            )
            if isinstance(draft, Model):
                self._drafter = ModelDrafter(draft, draft_tokens, num_pages, page_size, max_tokens, max_requests)
        except MemoryError as error:
            raise bc.Unsupported(f"Engine: the buffers for steps of {max_tokens} tokens do not fit memory") from error
        self._journal = self.cache.ledger.journal
        self._scheduled: dict[Generation, Request] = {}  # every request that has not ended
        self._in_flight: _Flight | None = None
        self._drafted = self._accepted = 0
        self._unreported: list[Generation] = []
        self._abandoned: dict[Generation, None] = {}  # still to be cancelled
        self._overflow_advice = overflow_advice(model, self.cache)  # None once it has been given
        self._stepping = False
        self._only_thread: int | None = threading.get_ident()  # None once a second thread has called

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self._awaits_tokens() or bool(self._unreported)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of all verified drafts that were accepted; None before the first."""
        self._journal.recover()
        return self._accepted / self._drafted if self._drafted else None

    def add(
        self,
        prompt: Any,
        *,
        max_tokens: int,
        sampling: Sampling = _GREEDY,
        stop_tokens: Any = (),
        priority: float = 0,
        salt: str | bytes | None = None,
        min_tokens: int = 0,
        logprobs: int | None = None,
        allowed: Callable[[list[int]], Any] | None = None,
    ) -> Generation:
        """Queue a prompt of token ids. One that can never run raises InvalidInput, and the others are untouched.

        A reply also ends where the model's context does. Only requests of the same `salt` share prefixes.
        No stop token comes before `min_tokens`. `logprobs=k` scores each token and the k likeliest in its place.
        `allowed(tokens_so_far)` returns the ids that may come next, or a row of `bc.apply_token_mask`'s bitmask.
        """
        self._note_thread()
        config = self.model.config
        ids = config.checked_tokens("prompt", prompt, config.context_length - 1)
        max_tokens = min(whole_number("prompt", "max_tokens", max_tokens, 1), config.context_length - len(ids))
        if len(ids) + max_tokens - 1 > (capacity := self.cache.num_pages * self.cache.page_size):
            raise bc.InvalidInput(
                f"prompt: {len(ids)} tokens and a reply of up to {max_tokens} never fit a cache of {capacity} tokens"
            )
        if not isinstance(sampling, Sampling):
            raise bc.InvalidInput(f"prompt: expected sampling to be a Sampling, got {sampling!r}")
        stops = integer_array("prompt", "stop_tokens", list(stop_tokens) if np.iterable(stop_tokens) else [stop_tokens])
        options: dict[str, Any] = {"min_tokens": min_tokens, "top_logprobs": logprobs, "allowed": allowed}
        request = Generation(ids.tolist(), max_tokens, sampling, frozenset(stops.tolist()), **options)
        check_vocabulary(request, config.vocab_size)
        if config.rope.long_frequencies and isinstance(salt, Salt):  # LongRoPE turns a long sequence's keys otherwise.
            salt = repr((config.rope.is_long(len(ids) + max_tokens - 1), salt))
        return self._add(request, ids, priority, salt)

    def cancel(self, request: Generation) -> None:
        """End a request and free its pages. One that has already ended stays as it is.

        From a signal handler that runs in the middle of another call, it takes effect at the next step.
        """
        self._note_thread()
        if self._is_busy() and isinstance(request, Generation):
            self._abandoned[request] = None
        else:
            self._check_request("cancel", request)
            self._cancel(request)

    def step(self) -> list[Generation]:
        """Run one forward pass. Returns the requests that gained a token or ended.

        If it raises, call it again: each phase either happened whole, or can be repeated.
        """
        self._note_thread()
        try:
            self._stepping = True
            self._journal.recover()
            self._cancel_abandoned()
            if not self._unreported:
                if self._drafter is None:
                    self._advance()
                else:
                    self._speculate(self._drafter)
            if self._overflow_advice and any(map(_has_overflowed, self._unreported)):
                advice, self._overflow_advice = self._overflow_advice, None
                warnings.warn(f"Engine: {advice}", RuntimeWarning, stacklevel=2)
            advanced, self._unreported = self._unreported, []
            return advanced
        finally:
            self._stepping = False

    def stream(self, request: Generation) -> Iterator[int]:
        """Yield one request's tokens as they come, stepping the engine for it and for all the others.

        Closing or dropping the stream cancels the request. An exception out of the stream does not.
        """
        self._check_request("stream", request)
        tokens = self._stream(request)
        next(tokens)  # A generator that has not started does not notice being closed.
        return tokens

    def warm(self) -> None:
        """Compile every kernel and capture the usual graphs now, so that no request waits for them."""
        self._note_thread()
        if self.has_work:
            raise bc.InvalidInput("warm: expected an engine with no requests, but it has work")
        if self.model.device.backend == "cpu":
            return
        usual = [Generation([0], 1, sampling, frozenset()) for sampling in (_GREEDY, Sampling(temperature=1))]
        sampling = Sampling(temperature=1, repetition_penalty=2, logit_bias={0: 1})
        every_option = Generation([0], 1, sampling, frozenset(), top_logprobs=1, allowed=lambda _: [0])
        seq = self.cache.allocate()
        try:
            step = replace(self.cache.reserve_step([seq], [1], [0]), request_ids=[usual[0]], sample_ids=[usual[0]])
            self._runner.warm(step, usual, [every_option, replace(usual[0], top_logprobs=0)])
        finally:
            self.cache.free(seq)
        if self._drafter is not None:
            self._drafter.warm()

    def _advance(self) -> None:
        """Finish one step. While the device runs it, the next is planned, and if possible launched behind it."""
        if not self._awaits_tokens():
            self._in_flight = None
            if step := self._schedule():
                self._commit(self._runner.launch(step, _sampling(step)))
        if (flight := self._in_flight) is None:
            return
        step, behind = self._schedule(), None
        if step and self._runner.overlaps and not flight.followed and all(r.allowed is None for r in _sampling(step)):
            # It overwrites the tokens that it is fed, so after an interrupt it is launched from the host's.
            flight.followed = True
            fed = [None if request in flight.void else request for request in flight.launch.step.sample_ids]
            behind = self._runner.launch(step, _sampling(step), after=fed)
        self._land(flight, flight.launch.choices(), behind)

    def _speculate(self, drafter: Drafter) -> None:
        """One step with drafts. Nothing stands until its tokens are back, so an interrupted one is launched again."""
        decoding = {
            request: scheduled
            for request, scheduled in self._scheduled.items()
            if scheduled.state == "running"
            and scheduled.num_computed == len(scheduled.token_ids) - 1
            and len(request.tokens) + 1 < request.max_tokens
            and request.allowed is None
        }
        for request, drafts in drafter.drafts(decoding).items():
            if drafts:
                self.scheduler.propose(request, drafts)
        if step := self._schedule():
            self._accept(step, self._runner.launch(step, _sampling(step)).choices())

    def _awaits_tokens(self) -> bool:
        flight = self._in_flight
        return flight is not None and any(request in self._scheduled for request in flight.launch.step.request_ids)

    def _schedule(self) -> Step:
        if step := self.scheduler.current_step():
            self._runner.plan(step)
        return step

    @atomic
    def _commit(self, launch: Launch, void: frozenset[Generation] = frozenset()) -> None:
        """Stand-ins take the place of the tokens being sampled, so that the next step can be scheduled."""
        self.scheduler.commit(launch.step, [_STAND_IN] * len(launch.sampling))
        self._journal.save(self, "_in_flight")
        self._in_flight = _Flight(launch, void)

    @atomic
    def _land(self, flight: _Flight, choices: list[Choice], behind: Launch | None) -> None:
        """The step `behind` is committed only now that its tokens are real, since a commit publishes pages."""
        chosen = zip(flight.launch.sampling, choices, strict=True)
        restarted = self._hand_out({request: choice for request, choice in chosen if request not in flight.void})
        self._journal.save(self, "_in_flight")
        self._in_flight = None
        if behind is not None:
            self._commit(behind, restarted)

    @atomic
    def _accept(self, step: Step, choices: list[Choice]) -> None:
        """Keep the accepted drafts, and roll the cache back over the others."""
        tokens = [token for choice in choices for token in (*choice.tokens[:-1], _STAND_IN)]
        self.scheduler.commit(step, tokens, [len(choice.tokens) for choice in choices])
        chosen = dict(zip(_sampling(step), choices, strict=True))
        if step.num_drafts is not None:
            self._journal.save(self, "_drafted", "_accepted")
            for (request, choice), drafted in zip(chosen.items(), step.num_drafts.tolist(), strict=True):
                self._journal.save(request, "drafted", "accepted")
                request.drafted += drafted
                request.accepted += len(choice.tokens) - 1
            self._drafted += int(step.num_drafts.sum())
            self._accepted += len(tokens) - len(choices)
        self._hand_out(chosen)

    def _hand_out(self, chosen: dict[Generation, Choice]) -> frozenset[Generation]:
        """Extend the replies, and put each one's last token in the place of its stand-in.

        Returns the requests that start again, because pages that they had reused may have held NaN.
        """
        advanced, going_on, restarted = [], {}, []
        self._journal.on_undo(_cut_replies, list(chosen), [len(request.tokens) for request in chosen])
        for request, choice in chosen.items():
            scheduled = self._scheduled.get(request)
            if scheduled is None:  # ended since
                continue
            if scheduled.state == "cancelled":  # through the scheduler
                self._finish(request, "cancelled")
            elif (unkept := _extend_reply(request, choice)) is None:
                if scheduled.state == "completed":
                    self._finish(request, "length")
                else:
                    going_on[request] = choice.tokens[-1]
            elif unkept >= 0:
                self._finish(request, "stop")
            elif self.scheduler.invalidate(scheduled):
                restarted.append(request)
                if len(choice.tokens) == 1:
                    continue
            else:
                self._finish(request, "error")
            advanced.append(request)
        self.scheduler.amend(list(going_on), list(going_on.values()))
        self._journal.save(self, "_unreported")
        self._unreported = advanced
        return frozenset(restarted)

    @atomic
    def _add(self, request: Generation, ids: Any, priority: float, salt: str | bytes | None) -> Generation:
        self._journal.save_item(self._scheduled, request)
        self._scheduled[request] = self.scheduler.add(
            request, ids, max_new_tokens=request.max_tokens, priority=priority, salt=salt
        )
        return request

    @atomic
    def _cancel(self, request: Generation) -> None:
        if request in self._scheduled:
            self._finish(request, "cancelled")

    def _finish(self, request: Generation, reason: Any) -> None:
        if self._scheduled[request].state in ("waiting", "running"):
            (self.scheduler.cancel if reason == "cancelled" else self.scheduler.complete)(request)
        self._journal.save(request, "finish_reason")
        self._journal.save_item(self._scheduled, request)
        request.finish_reason = reason
        del self._scheduled[request]

    def _stream(self, request: Generation) -> Iterator[int]:
        try:
            yield _STAND_IN  # taken by `stream`
            sent = 0
            while sent < len(request.tokens) or (request.finish_reason is None and self.has_work):
                if sent < len(request.tokens):
                    yield request.tokens[sent]
                    sent += 1
                else:
                    self.step()
        except GeneratorExit:
            self._abandoned[request] = None
            # The garbage collector can get here on any thread, and in the middle of any call.
            if self._only_thread == threading.get_ident() and not (self._is_busy() or self._journal.pending):
                self._cancel_abandoned()
            raise

    def _cancel_abandoned(self) -> None:
        for request in list(self._abandoned):
            self._cancel(request)
            self._abandoned.pop(request, None)

    def _is_busy(self) -> bool:
        return self._stepping or self._journal.open

    def _note_thread(self) -> None:
        if self._only_thread != threading.get_ident():
            self._only_thread = None

    def _check_request(self, op: str, request: Any) -> None:
        self._journal.recover()
        if not isinstance(request, Generation) or (request.finish_reason is None and request not in self._scheduled):
            raise bc.InvalidInput(f"{op}: expected a Generation from this engine's add, got {request!r:.60}")


def _checked_draft_tokens(model: Model, draft: Any, draft_tokens: Any) -> int:
    """The most drafts that a request has in a step, which is 0 without a `draft`."""
    count = whole_number("Engine", "draft_tokens", draft_tokens, 1)
    if count > MAX_DRAFT_TOKENS:
        raise bc.InvalidInput(f"Engine: expected at most {MAX_DRAFT_TOKENS} draft_tokens, got {count}")
    if isinstance(draft, Model):
        if (found := draft.config.vocab_size) != (wanted := model.config.vocab_size):
            raise bc.InvalidInput(f"Engine: expected a draft model with a vocabulary of {wanted} too, got {found}")
    elif draft is not None and not (isinstance(draft, str) and draft == "ngram"):
        raise bc.InvalidInput(f'Engine: expected draft to be "ngram" or a Model, as from Model.load, got {draft!r:.60}')
    return 0 if draft is None else count


def _has_overflowed(request: Generation) -> bool:
    """With a mask, it is likelier that no token was allowed."""
    return request.finish_reason == "error" and request.allowed is None


def _sampling(step: Step) -> list[Generation]:
    return cast(list[Generation], step.sample_ids)


def _extend_reply(request: Generation, choice: Choice) -> int | None:
    """Add the chosen tokens up to a stop token or a -1, and return that if there is one."""
    for index, token in enumerate(choice.tokens):
        if token < 0 or token in request.stop_tokens:
            return token
        request.tokens.append(token)
        if request.logprobs is not None and choice.logprobs is not None:
            request.logprobs.append(choice.logprobs[index])
    return None


def _cut_replies(requests: list[Generation], lengths: list[int]) -> None:
    for request, length in zip(requests, lengths, strict=True):
        del request.tokens[length:]
        if request.logprobs is not None:
            del request.logprobs[length:]
