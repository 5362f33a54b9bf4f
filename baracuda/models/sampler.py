"""Choosing each request's next token on the device, with that request's own settings."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np

import baracuda as bc

from .inputs import StepInputs

_SETTING_TYPES = {"temperature": "f4", "top_k": "i4", "top_p": "f4", "min_p": "f4", "repetition_penalty": "f4"}
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
# Settings reach the kernels in device arrays, which nothing else validates.
_VALID: dict[str, tuple[Any, float, float, str]] = {
    "temperature": (Real, 0, _HUGE, "a finite number that is not negative"),
    "top_k": (Integral, -1, 2**31 - 1, "a count, or 0 for all"),
    "top_p": (Real, _TINY, 1, "above 0 and at most 1"),
    "min_p": (Real, 0, 1, "from 0 to 1"),
    "repetition_penalty": (Real, _TINY, _HUGE, "a finite number above 0"),
    "seed": (Integral, 0, 2**63 - 1, "from 0 to 2**63 - 1"),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """As in `bc.sample`; greedy by default. The penalty covers the prompt and the reply, as in transformers."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, low, high, expected) in _VALID.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= value <= high) and not (name == "seed" and value is None):
                raise bc.InvalidInput(f"Sampling: expected {name} to be {expected}, got {value!r}")


@dataclass(eq=False)
class Generation:
    """A request. `tokens` grows with each step, and leaves out the stop token; `finish_reason` is None until the end.

    "error" means that the model gave no possible token, which is what an overflow in float16 leads to.
    """

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
    seed: int = field(init=False)

    def __post_init__(self) -> None:
        self.seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed


class Needs(NamedTuple):
    """Which kernels a step's requests need between them."""

    draws: bool
    penalties: bool


class Sampler:
    """`prepare` uploads a step's settings; `run` then uses device arrays only, so a graph can replay it."""

    def __init__(self, device: bc.Device, max_rows: int, vocab_size: int) -> None:
        self._inputs = StepInputs(device, max_rows, **_SETTING_TYPES, seed="i8", position="i4", count_row="i4")
        self.ids = device.empty(max_rows, "int32")
        # How often each token has occurred: a row for each request that has a penalty, kept from step to step.
        self._counts = device.empty((max_rows, vocab_size), "int32")
        self._count_rows: dict[Generation, int] = {}
        self._counted: dict[Generation, int] = {}

    def prepare(self, requests: Sequence[Generation]) -> Needs:
        self._assign_count_rows([request for request in requests if request.sampling.repetition_penalty != 1])
        needs = Needs(any(request.sampling.temperature for request in requests), bool(self._count_rows))
        if any(needs):
            self._inputs.upload(
                **{name: [getattr(request.sampling, name) for request in requests] for name in _SETTING_TYPES},
                seed=[request.seed for request in requests],
                # A draw depends on the seed and the place in the reply alone: not on the batch, nor on pre-emption.
                position=[len(request.tokens) for request in requests],
                count_row=[self._count_rows.get(request, -1) for request in requests],
            )
        return needs

    def run(self, logits: bc.Array, needs: Needs) -> None:
        rows = len(logits)
        ids, count_rows = self.ids[:rows], self._inputs.first(rows, "count_row")
        if needs.penalties:
            penalty = self._inputs.first(rows, "repetition_penalty")
            bc.apply_penalties(logits, self._counts, repetition=penalty, rows=count_rows)
        if needs.draws:
            names = "temperature", "top_k", "top_p", "min_p", "seed"
            settings: dict[str, Any] = {name: self._inputs.first(rows, name) for name in names}
            bc.sample(logits, **settings, step=self._inputs.first(rows, "position"), out=ids)
        else:
            bc.sample(logits, temperature=0, seed=0, out=ids)
        if needs.penalties:
            bc.count_tokens(self._counts, ids, rows=count_rows)

    def _assign_count_rows(self, requests: list[Generation]) -> None:
        """A request keeps its row if the last step gave it a token; after any other history it is counted afresh."""
        kept = {r: self._count_rows[r] for r in requests if self._counted.get(r) == len(r.tokens)}
        if len(kept) < len(requests):
            self._counted = {}
            free = set(range(len(self._counts))).difference(kept.values())
            for request in requests:
                if request not in kept:
                    row = kept[request] = free.pop()
                    self._counts[row].set(np.bincount(request.prompt + request.tokens, minlength=self._counts.shape[1]))
        self._count_rows, self._counted = kept, {request: len(request.tokens) + 1 for request in kept}
