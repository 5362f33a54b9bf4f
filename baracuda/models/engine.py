"""The batching loop: add requests at any time, and call `step` while there is work."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

import baracuda as bc
from baracuda.layouts import integer_array, whole_number
from baracuda.paged_kv import Step

from .forward import make_cache
from .model import Model
from .runner import StepRunner
from .sampler import Generation, Sampling

_GREEDY = Sampling()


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
        self.model = model
        page_size = whole_number("Engine", "page_size", page_size, 1)
        num_pages = -(-whole_number("Engine", "cache_tokens", cache_tokens, 1) // page_size)
        limit, row_bytes = model.device.limits.binding_bytes, 4 * model.config.vocab_size
        if whole_number("Engine", "max_running", max_running, 1) * row_bytes > limit:
            raise bc.Unsupported(
                f"Engine: the logits of {max_running} requests are beyond the binding limit of {model.device.name}, "
                f"{limit} bytes; at most {limit // row_bytes} can run at once"
            )
        self.cache = make_cache(model, num_pages, page_size, kv_dtype)
        if max_step_tokens is None:
            # Off CUDA, a short step keeps clear of the driver's watchdog and the binding limit.
            max_step_tokens = 2048 if model.device.backend == "cuda" else 256
        self.scheduler = bc.ContinuousBatchScheduler(
            self.cache, max_step_tokens=max_step_tokens, max_running=max_running
        )
        self._runner = StepRunner(model, self.cache, self.scheduler.max_step_tokens, self.scheduler.max_running)
        self._next: Step | None = None
        # The requests whose tokens are still on the device. Between steps there are none, unless one was interrupted.
        self._sampling: list[Generation] = []

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._sampling)

    def add(
        self,
        prompt: Any,
        *,
        max_tokens: int,
        sampling: Sampling = _GREEDY,
        stop_tokens: Any = (),
        priority: float = 0,
        salt: str | bytes | None = None,
    ) -> Generation:
        """Queue a prompt of token ids. One that can never run raises InvalidInput, and the others are untouched.

        A reply also ends where the model's context does. Only requests of the same `salt` share prefixes.
        """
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
        request = Generation(ids.tolist(), max_tokens, sampling, frozenset(stops.tolist()))
        self.scheduler.add(request, ids, max_new_tokens=max_tokens, priority=priority, salt=salt)
        return request

    def cancel(self, request: Generation) -> None:
        """End a request and free its pages. One that has already ended stays as it is."""
        self._collect_tokens()
        if request.finish_reason is None:
            self.scheduler.cancel(request)
            request.finish_reason = "cancelled"

    def step(self) -> list[Generation]:
        """Run one forward pass. Returns the requests that gained a token or ended.

        The next step is planned while the device runs this one, with stand-ins for the tokens being sampled.
        """
        if not self._sampling and (step := self._plan_next()):
            requests = cast(list[Generation], step.sample_ids)
            self._runner.launch(step, requests)
            self.scheduler.commit(step, [0] * len(requests))
            self._next, self._sampling = None, requests
        self._plan_next()
        return self._collect_tokens()

    def stream(self, request: Generation) -> Iterator[int]:
        """Yield one request's tokens as they come, stepping the engine for it and for all the others."""
        sent = 0
        while sent < len(request.tokens) or (request.finish_reason is None and self.has_work):
            if sent < len(request.tokens):
                yield request.tokens[sent]
                sent += 1
            else:
                self.step()

    def _plan_next(self) -> Step | None:
        if self._next is not None:
            try:
                self._next.table.check_fresh("step")
                return self._next
            except bc.InvalidInput:  # One of its requests has ended since, or its pages have moved.
                self.scheduler.rollback(self._next)
                self._next = None
        if step := self.scheduler.schedule():
            try:
                self._runner.plan(step)
            except BaseException:
                self.scheduler.rollback(step)
                raise
            self._next = step
        return self._next

    def _collect_tokens(self) -> list[Generation]:
        """Wait for the step that was launched, and put its tokens in the place of their stand-ins."""
        tokens = self._runner.read(len(self._sampling))
        requests, self._sampling, going_on = self._sampling, [], []
        for request, token in zip(requests, tokens, strict=True):
            # The scheduler has completed such a request by itself.
            at_limit = len(request.tokens) + 1 == request.max_tokens
            if token < 0 or token in request.stop_tokens:
                request.finish_reason = "error" if token < 0 else "stop"
                if not at_limit:
                    self.scheduler.complete(request)
            else:
                request.tokens.append(token)
                if at_limit:
                    request.finish_reason = "length"
                else:
                    going_on.append(request)
        self.scheduler.amend(going_on, [request.tokens[-1] for request in going_on])
        return requests
