"""A request's reply as text, which ends before the first of its stop strings."""

import time
from collections.abc import Iterable, Iterator, Sequence

from ..models import Engine, Generation, Tokenizer
from .harmony import without_headers

NO_TOKEN = "the model's logits are not finite; with float16, try --dtype bfloat16"


def acceptance_note(rate: float | None) -> str:
    return "" if rate is None else f"; {rate:.0%} of drafts accepted"


class Reply:
    """`times` holds when each token was streamed."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, request: Generation, stops: Sequence[str] = ()) -> None:
        self._engine, self._tokenizer, self.request, self._stops = engine, tokenizer, request, stops
        self.times: list[float] = []
        self._met_stop = False
        self._searched = 0

    @property
    def finish_reason(self) -> str | None:
        return "stop" if self._met_stop else self.request.finish_reason

    @property
    def summary(self) -> str:
        count = len(self.times)
        speed = f" at {(count - 1) / (self.times[-1] - self.times[0]):.1f} tokens/s" if count > 1 else ""
        rate = self.request.accepted / self.request.drafted if self.request.drafted else None
        return f"{count} new token{'s' * (count != 1)}{speed}{acceptance_note(rate)}"

    def stream(self) -> Iterator[str]:
        """Steps the engine until the reply ends."""
        return self._text(self._timed_tokens())

    def text(self) -> str:
        return "".join(self._text(self.request.tokens))

    def end_if_stopped(self) -> None:
        """For a caller that steps the engine itself. Only the reply's end is decoded, unless it has a stop string."""
        if not self._stops:
            return
        # A character takes at most four tokens.
        start = max(self._searched - 4 * max(map(len, self._stops)), 0)
        tokens, self._searched = self.request.tokens, len(self.request.tokens)
        before = tokens[start - 1 : start] if start else self.request.prompt[-1:]
        tail = "".join(self._tokenizer.stream(tokens[start:], before))
        if any(stop in tail for stop in self._stops):
            self.text()

    def _timed_tokens(self) -> Iterator[int]:
        for token in self._engine.stream(self.request):
            self.times.append(time.perf_counter())
            yield token

    def _text(self, tokens: Iterable[int]) -> Iterator[str]:
        held = ""  # what may yet turn out to begin a stop string
        for piece in self._tokenizer.stream(without_headers(self._tokenizer, tokens), self.request.prompt):
            held += piece
            if found := [(at + len(stop), at) for stop in self._stops if (at := held.find(stop)) >= 0]:
                self._met_stop = True
                self._engine.cancel(self.request)
                yield held[: min(found)[1]]  # the first to be complete, however the text is cut into tokens
                return
            starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
            safe = next(starts, len(held))
            yield held[:safe]
            held = held[safe:]
        yield held
