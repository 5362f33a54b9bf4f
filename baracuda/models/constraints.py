"""A request's `allowed`, `logit_bias` and `min_tokens`, as the arrays that the kernels take."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from baracuda.arithmetic import ceil_div
from baracuda.dtypes import HostArray
from baracuda.errors import InvalidInput
from baracuda.layouts import integer_array

from .generation import Generation


def bitmasks(request: Generation, drafts: Sequence[int], vocab_size: int) -> Iterator[HostArray]:
    """The masks for the next token and for the one after each draft, up to a draft that is not allowed.

    Once `allowed` has raised it allows nothing, so that the request ends and does not hold up the others.
    """
    assert request.allowed is not None
    for count in range(len(drafts) + 1):
        try:
            mask = _bitmask(request.allowed([*request.tokens, *drafts[:count]]), vocab_size)
        except Exception:
            request.allowed = lambda _: ()
            raise
        yield mask
        if count < len(drafts) and not mask[drafts[count] // 32] >> drafts[count] % 32 & 1:
            return


def biases(request: Generation, position: int, vocab_size: int) -> Mapping[int, float]:
    """What is added to the logits at this place in the reply. Before `min_tokens`, that bans the stop tokens."""
    given = request.sampling.logit_bias or {}
    if position >= request.min_tokens:
        return given
    return {**given, **{token: -np.inf for token in request.stop_tokens if 0 <= token < vocab_size}}


def _bitmask(answer: Any, vocab_size: int) -> HostArray:
    words = ceil_div(vocab_size, 32)
    is_array = hasattr(answer, "dtype")
    if not is_array and isinstance(answer, Iterable):
        answer = list(answer)
    is_row = is_array and tuple(answer.shape) == (1, words)
    values = integer_array("allowed", "its result", answer[0] if is_row else answer)
    if is_array and len(values) == words and values.dtype.itemsize == 4:
        return values.view(np.int32).copy()  # A grammar engine fills the same row for its next request.
    for wrong in values[(values < 0) | (values >= vocab_size)][:1]:
        raise InvalidInput(f"allowed: expected ids from 0 to {vocab_size - 1} or {words} int32 words, got {wrong}")
    bits = np.zeros(32 * words, bool)
    bits[values] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
