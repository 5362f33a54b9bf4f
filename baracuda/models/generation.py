"""A request and its sampling settings."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, cast

import numpy as np

from baracuda.errors import InvalidInput
from baracuda.layouts import whole_number

_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
# Settings reach the kernels in device arrays, which nothing else validates.
_VALID: dict[str, tuple[Any, float, float, str]] = {
    "temperature": (Real, 0, _HUGE, "a finite number that is not negative"),
    "top_k": (Integral, -1, 2**31 - 1, "a count, or 0 for all"),
    "top_p": (Real, _TINY, 1, "above 0 and at most 1"),
    "min_p": (Real, 0, 1, "from 0 to 1"),
    "repetition_penalty": (Real, _TINY, _HUGE, "a finite number above 0"),
    "seed": (Integral, 0, 2**63 - 1, "from 0 to 2**63 - 1"),
    "frequency_penalty": (Real, -_HUGE, _HUGE, "a finite number"),
    "presence_penalty": (Real, -_HUGE, _HUGE, "a finite number"),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """As in `bc.sample`; greedy by default. `logit_bias` maps ids to what is added to their logits; -inf bans one.

    The repetition penalty covers the prompt and the reply, as in transformers. The other two cover the reply alone.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name, (kind, low, high, expected) in _VALID.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= value <= high) and not (name == "seed" and value is None):
                raise InvalidInput(f"Sampling: expected {name} to be {expected}, got {value!r}")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))


@dataclass(eq=False)
class Generation:
    """A request. `tokens` grows with each step, and leaves out the stop token; `finish_reason` is None until the end.

    "error" means that no token was possible: none was allowed, or float16 overflowed. `logprobs` is None unless it was
    asked for, and then holds an {id: log-probability} for each of `tokens`.
    """

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
    _: KW_ONLY
    min_tokens: int = 0
    top_logprobs: int | None = None
    allowed: Callable[[list[int]], Any] | None = None
    seed: int = field(init=False)
    logprobs: list[dict[int, float]] | None = field(init=False)
    # The draft tokens that were verified, and those that were kept.
    drafted: int = field(init=False, default=0)
    accepted: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed
        self.min_tokens = whole_number("prompt", "min_tokens", self.min_tokens)
        if self.top_logprobs is not None:
            self.top_logprobs = whole_number("prompt", "logprobs", self.top_logprobs)
        self.logprobs = None if self.top_logprobs is None else []
        if self.allowed is not None and not callable(self.allowed):
            raise InvalidInput(f"prompt: expected allowed to be a function of the reply, got {self.allowed!r:.60}")


def check_vocabulary(request: Generation, vocab_size: int) -> None:
    """Refuse a request that names more tokens, or other tokens, than the model has."""
    if (request.top_logprobs or 0) > vocab_size:
        raise InvalidInput(f"prompt: expected logprobs from 0 to {vocab_size}, got {request.top_logprobs}")
    if (largest := max(request.sampling.logit_bias or [0])) >= vocab_size:
        raise InvalidInput(f"prompt: expected the ids of logit_bias from 0 to {vocab_size - 1}, got {largest}")


def _checked_bias(given: Any) -> dict[int, float]:
    """A copy, which the caller's later changes do not reach."""
    if not isinstance(given, Mapping):
        raise InvalidInput(f"Sampling: expected logit_bias to be a dict of ids and numbers, got {given!r:.60}")
    for value in given.values():
        if not (isinstance(value, Real) and (abs(cast(float, value)) <= _HUGE or value == -np.inf)):
            raise InvalidInput(f"Sampling: expected each value of logit_bias to be finite or -inf, got {value!r}")
    return {whole_number("Sampling", "each id of logit_bias", id_): float(value) for id_, value in given.items()}
