"""The batching loop: add requests at any time, and call `step` while there is work."""

import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

import baracuda as bc
from baracuda.arithmetic import ceil_div
from baracuda.layouts import integer_array, whole_number
from baracuda.paged_kv import Request, Step, atomic
from baracuda.paged_kv.prefix import Salt

from .forward import make_cache, overflow_advice
from .generation import Generation, Sampling, check_vocabulary
from .model import Model
from .runner import StepRunner

_GREEDY = Sampling()
_STAND_IN = 0


class Engine:
    """Serves many requests from one model and one pool of `cache_tokens` tokens of KV.

    A step holds up to `max_running` requests and `max_step_tokens` tokens; longer prompts go in chunks.
    """

    def __init__(
        self,
        model: Model,
        *,
        cache_tokens: int = 16384,
        kv_dtype: Any = None,
        page_size: int = 16,
        max_running: int = 64,
        max_step_tokens: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise bc.InvalidInput(f"Engine: expected a Model, as from Model.load, got {model!r:.60}")
        self.model = model
        page_size = whole_number("Engine", "page_size", page_size, 1)
        num_pages = ceil_div(whole_number("Engine", "cache_tokens", cache_tokens, 1), page_size)
        limit, row_bytes = model.device.limits.binding_bytes, 4 * model.config.vocab_size
        if whole_number("Engine", "max_running", max_running, 1) * row_bytes > limit:
            raise bc.Unsupported(
                f"Engine: the logits of {max_running} requests are beyond the binding limit of {model.device.name}, "
                f"{limit} bytes; at most {limit // row_bytes} can run at once"
            )
        if max_step_tokens is None:
            # Off CUDA, a short step keeps clear of the driver's watchdog and the binding limit.
            max_step_tokens = 2048 if model.device.backend == "cuda" else 256
        max_step_tokens = whole_number("Engine", "max_step_tokens", max_step_tokens, 1)
        sizes = {"max_seqs": min(max_running, max_step_tokens), "max_step_tokens": max_step_tokens}
        self.cache = make_cache(model, num_pages, page_size, kv_dtype, **sizes)
        self.scheduler = bc.ContinuousBatchScheduler(
            self.cache, max_step_tokens=max_step_tokens, max_running=max_running
        )
        max_tokens = min(self.scheduler.max_step_tokens, num_pages * page_size)
        try:
            self._runner = StepRunner(model, self.cache, max_tokens, min(self.scheduler.max_running, max_tokens))
        except MemoryError as error:
            raise bc.Unsupported(f"Engine: the buffers for steps of {max_tokens} tokens do not fit memory") from error
        self._journal = self.cache.ledger.journal
        self._scheduled: dict[Generation, Request] = {}  # every request that has not ended
        # The step on the device. Between calls of `step` there is none, unless one was interrupted.
        self._in_flight: Step | None = None
        self._unreported: list[Generation] = []
        self._abandoned: dict[Generation, None] = {}  # still to be cancelled
        self._overflow_advice = overflow_advice(model, self.cache)  # None once it has been given
        self._stepping = False
        self._only_thread: int | None = threading.get_ident()  # None once a second thread has called

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or self._in_flight is not None or bool(self._unreported)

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
            if self._in_flight is None and not self._unreported and (step := self._schedule()):
                self._run(step)
            if self._in_flight is not None:
                self._schedule()  # the next step, while the device runs this one
                self._post_process(self._in_flight)
            if self._overflow_advice and any(request.finish_reason == "error" for request in self._unreported):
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

    def _schedule(self) -> Step:
        if step := self.scheduler.current_step():
            self._runner.plan(step)
        return step

    def _run(self, step: Step) -> None:
        self._runner.launch(step, cast(list[Generation], step.sample_ids))
        self._commit(step)

    @atomic
    def _commit(self, step: Step) -> None:
        """Stand-ins take the place of the tokens being sampled, so that the next step can be scheduled."""
        self.scheduler.commit(step, [_STAND_IN] * len(step.sample_ids))
        self._journal.save(self, "_in_flight")
        self._in_flight = step

    @atomic
    def _post_process(self, step: Step) -> None:
        """Wait for the step, and put its tokens in the place of their stand-ins."""
        requests, advanced, going_on = cast(list[Generation], step.sample_ids), [], {}
        choices = self._runner.read(requests)
        self._journal.on_undo(_cut_replies, requests, [len(request.tokens) for request in requests])
        for request, ((token,), logprobs) in zip(requests, choices, strict=True):
            scheduled = self._scheduled.get(request)
            if scheduled is None:  # cancelled since
                continue
            if scheduled.state == "cancelled":  # through the scheduler
                self._finish(request, "cancelled")
            elif token < 0:
                if self.scheduler.invalidate(scheduled):
                    continue
                self._finish(request, "error")
            elif token in request.stop_tokens:
                self._finish(request, "stop")
            else:
                request.tokens.append(token)
                if request.logprobs is not None:
                    request.logprobs += logprobs or ()
                if scheduled.state == "completed":
                    self._finish(request, "length")
                else:
                    going_on[request] = token
            advanced.append(request)
        self.scheduler.amend(list(going_on), list(going_on.values()))
        self._journal.save(self, "_in_flight", "_unreported")
        self._in_flight, self._unreported = None, advanced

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


def _cut_replies(requests: list[Generation], lengths: list[int]) -> None:
    for request, length in zip(requests, lengths, strict=True):
        del request.tokens[length:]
        if request.logprobs is not None:
            del request.logprobs[length:]
