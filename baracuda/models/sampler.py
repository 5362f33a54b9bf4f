"""Choosing each request's next tokens on the device, with that request's own settings.

With n drafts a request has n + 1 rows of logits, of which row j follows its first j drafts.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import baracuda as bc
from baracuda.arithmetic import ceil_div
from baracuda.dtypes import HostArray

from . import constraints
from .generation import Generation
from .inputs import StepInputs
from .token_counts import TokenCounts

_FILTERS = {"temperature": "f4", "top_k": "i4", "top_p": "f4", "min_p": "f4"}
_PENALTIES = ("repetition", "frequency", "presence")


class Needs(NamedTuple):
    """Which kernels a step's requests need between them, and at what widths. It is the key of a graph."""

    draws: bool = False
    penalties: bool = False
    biases: int = 0
    masks: bool = False
    logprobs: int | None = None
    drafts: int = 0


class Choice(NamedTuple):
    """What a step gave a request: its accepted drafts and one more token, which is -1 if none was possible."""

    tokens: list[int]
    logprobs: list[dict[int, float]] | None


class Sampler:
    """`prepare` uploads a step's settings; `run` then uses device arrays only, so a graph can replay it."""

    def __init__(self, device: bc.Device, max_rows: int, vocab_size: int, draft_tokens: int = 0) -> None:
        self._device, self._max_rows, self._vocab_size, self._draft_tokens = device, max_rows, vocab_size, draft_tokens
        self._height = max_rows * (draft_tokens + 1)
        columns = dict.fromkeys(_PENALTIES, "f4") | dict.fromkeys(("position", "count_row", "mask_row", "draft"), "i4")
        self._inputs = StepInputs(device, self._height, seed="i8", **_FILTERS, **columns)
        self.ids = device.empty(self._height, "int32")
        self._largest_bias = device.array(np.full((self._height, 1), np.finfo(np.float32).max))
        self._counts = TokenCounts(device, max_rows, vocab_size)
        # What only some steps need is allocated by the first of them, and then stays where the graphs expect it.
        self._buffers: dict[Needs, dict[str, bc.Array]] = {}
        self._shared: dict[tuple[str, tuple[int, ...]], bc.Array] = {}

    def prepare(
        self,
        requests: Sequence[Generation],
        ahead: Collection[Generation] = (),
        drafts: Sequence[Sequence[int]] | None = None,
    ) -> Needs:
        """The last token of a request that is `ahead` is still on the device, and not yet among its tokens."""
        n = 0 if drafts is None else self._draft_tokens
        chains = [()] * len(requests) if drafts is None else drafts
        # A draw depends on the seed and the place in the reply alone: not on the batch, nor on pre-emption.
        positions = [len(request.tokens) + (request in ahead) for request in requests]
        masks: dict[int, HostArray] = {}
        biases: dict[int, Mapping[int, float]] = {}
        outcomes: dict[Generation, range] = {}
        for index, (request, position, chain) in enumerate(zip(requests, positions, chains, strict=True)):
            first, sampling = index * (n + 1), request.sampling
            if request.allowed is not None:
                masks.update(enumerate(constraints.bitmasks(request, chain, self._vocab_size), first))
            if sampling.logit_bias or position < request.min_tokens:
                for j in range(len(chain) + 1):
                    biases[first + j] = constraints.biases(request, position + j, self._vocab_size)
            if sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty:
                outcomes[request] = range(position + 1, position + len(chain) + 2)

        asked = [request.top_logprobs for request in requests if request.top_logprobs is not None]
        needs = Needs(
            draws=any(request.sampling.temperature for request in requests),
            penalties=bool(outcomes),
            biases=self._width(max(map(len, biases.values()), default=0)),
            masks=bool(masks),
            logprobs=self._width(max(asked)) if asked else None,
            drafts=n,
        )
        count_rows = self._counts.assign(outcomes)
        if needs not in self._buffers:
            self._buffers[needs] = self._allocate(needs)

        columns: dict[str, Any] = {}
        if needs.draws:
            columns |= {name: [getattr(request.sampling, name) for request in requests] for name in _FILTERS}
            columns |= {"seed": [request.seed for request in requests], "position": positions}
            if n:
                columns = {name: np.repeat(values, n + 1) for name, values in columns.items()}
                columns["position"] += np.tile(np.arange(n + 1), len(requests))
        if needs.penalties:
            columns |= {name: [getattr(r.sampling, f"{name}_penalty") for r in requests] for name in _PENALTIES}
            columns["count_row"] = [count_rows.get(request, -1) for request in requests]
        if n:
            columns["draft"] = [token for chain in chains for token in [*chain, *[-1] * (n - len(chain))]]
        if masks:
            columns["mask_row"] = np.full(max(masks) + 1, -1)
            columns["mask_row"][list(masks)] = range(len(masks))
            self._buffers[needs]["masks"][: len(masks)].set(np.stack(list(masks.values())))
        if needs.biases:
            self._upload_biases(biases, len(requests) * (n + 1), needs)
        if columns:
            self._inputs.upload(**columns)
        return needs

    def run(self, logits: bc.Array, needs: Needs) -> None:
        """Choose from float32 `logits`, which may be overwritten. Rows after those of the requests are padding."""
        rows, buffers, raw = len(logits), self._buffers[needs], logits
        count = rows // (needs.drafts + 1)
        if "adjusted" in buffers:
            logits = bc.dense.cast(raw, "float32", out=buffers["adjusted"][:rows])
        if needs.biases:
            bc.apply_logit_bias(logits, buffers["bias_ids"][:rows], buffers["bias_values"][:rows])
        if needs.masks:
            bc.apply_token_mask(logits, buffers["masks"], rows=self._inputs.first(rows, "mask_row"))
        if needs.penalties:
            self._penalise(logits, count, needs)
        ids = self._verify(logits, count, needs) if needs.drafts else self._sample(logits, needs)
        if needs.penalties:
            bc.count_tokens(self._counts.in_reply, ids, rows=self._inputs.first(count, "count_row"))
        if needs.logprobs is not None:
            bc.logprobs(raw, ids.reshape(rows), needs.logprobs, out=self._scores(rows, needs))

    def results(self, count: int, needs: Needs) -> list[bc.Array]:
        """Where `run` leaves what `choices_from` needs, for the first `count` requests."""
        buffers = self._buffers[needs]
        arrays = [buffers["chains"][:count], buffers["accepted"][:count]] if needs.drafts else [self.ids[:count]]
        return arrays if needs.logprobs is None else [*arrays, *self._scores(count * (needs.drafts + 1), needs)]

    def _width(self, count: int) -> int:
        """A few widths serve every count, and so do a few graphs."""
        width = 32 if count else 0
        while width < count:
            width *= 4
        return min(width, self._vocab_size)

    def _allocate(self, needs: Needs) -> dict[str, bc.Array]:
        rows, vocab_size = self._height, self._vocab_size
        forms: dict[str, tuple[tuple[int, ...], str]] = {}
        if needs.biases:
            forms |= {"bias_ids": ((rows, needs.biases), "int32"), "bias_values": ((rows, needs.biases), "float32")}
        if needs.masks:
            forms["masks"] = (rows, ceil_div(vocab_size, 32)), "int32"
        if needs.drafts:
            forms["probs"] = (rows, vocab_size), "float32"
            forms |= {"chains": ((self._max_rows, needs.drafts + 1), "int32"), "accepted": ((self._max_rows,), "int32")}
            if needs.penalties:  # Drafts are counted in a copy, since they may not be accepted.
                forms["draft_counts"] = (self._max_rows, vocab_size), "int32"
        if needs.logprobs is not None:
            forms["chosen"] = (rows,), "float32"
            forms |= {"top": ((rows, needs.logprobs), "float32"), "top_ids": ((rows, needs.logprobs), "int32")}
            # Log-probabilities are those of the raw logits.
            if needs.biases or needs.masks or needs.penalties or (needs.drafts and needs.draws):
                forms["adjusted"] = (rows, vocab_size), "float32"
        for name, (shape, dtype) in forms.items():
            if (name, shape) not in self._shared:
                self._shared[name, shape] = self._device.empty(shape, dtype)
        return {name: self._shared[name, shape] for name, (shape, _) in forms.items()}

    def _upload_biases(self, biases: Mapping[int, Mapping[int, float]], rows: int, needs: Needs) -> None:
        """Padding keeps whatever ids it had: the kernel checks their range, and nothing reads those rows."""
        ids, values = np.full((rows, needs.biases), -1, np.int32), np.zeros((rows, needs.biases), np.float32)
        for row, bias in biases.items():
            ids[row, : len(bias)], values[row, : len(bias)] = list(bias), list(bias.values())
        self._buffers[needs]["bias_ids"][:rows].set(ids)
        self._buffers[needs]["bias_values"][:rows].set(values)

    def _columns(self, count: int, names: Collection[str]) -> dict[str, Any]:
        return {name: self._inputs.first(count, name) for name in names}

    def _drafts(self, count: int) -> bc.Array:
        return self._inputs.first(count * self._draft_tokens, "draft").reshape(count, self._draft_tokens)

    def _scores(self, rows: int, needs: Needs) -> tuple[bc.Array, ...]:
        return tuple(self._buffers[needs][name][:rows] for name in ("chosen", "top", "top_ids"))

    def _penalise(self, logits: bc.Array, count: int, needs: Needs) -> None:
        counts, rows = self._counts.in_reply, self._inputs.first(count, "count_row")
        options = self._columns(count, _PENALTIES) | {"prompt_mask": self._counts.in_prompt, "rows": rows}
        if needs.drafts:
            source, counts = counts, self._buffers[needs]["draft_counts"]
            bc.dense.cast(source.view("float32"), "float32", out=counts.view("float32"))  # which copies the bits
        for j in range(needs.drafts + 1):
            if j:
                bc.count_tokens(counts, self._drafts(count)[:, j - 1], rows=rows)
            bc.apply_penalties(logits[j :: needs.drafts + 1], counts, **options)

    def _sample(self, logits: bc.Array, needs: Needs) -> bc.Array:
        rows = len(logits)
        settings: dict[str, Any]
        if needs.draws:
            settings = self._columns(rows, (*_FILTERS, "seed")) | {"step": self._inputs.first(rows, "position")}
        else:
            settings = {"temperature": 0, "seed": 0}
        bc.sample(logits, **settings, out=(ids := self.ids[:rows]))
        return ids

    def _verify(self, logits: bc.Array, count: int, needs: Needs) -> bc.Array:
        """A draft stands if it is the token that would be drawn in its place, so a seed's reply is the same without it.

        For a greedy draft that is as likely as its acceptance by rejection sampling.
        """
        rows, buffers = len(logits), self._buffers[needs]
        probs, out = buffers["probs"][:rows], (buffers["chains"][:count], buffers["accepted"][:count])
        if needs.draws:  # Each row's drawn token becomes its greedy one.
            bc.apply_logit_bias(logits, self._sample(logits, needs).reshape(rows, 1), self._largest_bias[:rows])
        bc.filter_probs(logits, temperature=0, out=probs)
        bc.verify_chain(None, self._drafts(count), probs.reshape(count, needs.drafts + 1, -1), seed=0, out=out)
        return out[0]


def choices_from(requests: Sequence[Generation], needs: Needs, results: Sequence[HostArray]) -> list[Choice]:
    """Each request's part of `Sampler.results`, once those are on the host."""
    if needs.drafts:
        chains = [ids[: kept + 1] for ids, kept in zip(results[0].tolist(), results[1].tolist(), strict=True)]
    else:
        chains = results[0][:, None].tolist()
    choices = []
    for index, (request, tokens) in enumerate(zip(requests, chains, strict=True)):
        scores = None
        if (k := request.top_logprobs) is not None:
            chosen, top, top_ids = results[-3:]
            scores = [
                {token: float(chosen[row]), **dict(zip(top_ids[row, :k].tolist(), top[row, :k].tolist(), strict=True))}
                for row, token in enumerate(tokens, index * (needs.drafts + 1))
            ]
        choices.append(Choice(tokens, scores))
    return choices
