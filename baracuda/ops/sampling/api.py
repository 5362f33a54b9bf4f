"""The public sampling ops. Every parameter is a scalar or one value a row, on the host or on the device."""

from typing import Any

from ..call import Call, arrays_in
from ..repeat import remembered, remembered_with
from . import constraints, draw, penalties, rows, scores, settings, verify
from .settings import FILTERS, PENALTIES, RANDOMNESS, seed_or_fresh


@remembered_with(settings.mark_seeded)
def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    joint: bool = False,
    seed: Any = None,
    step: Any = 0,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """One int32 token for each row of `logits` [B, V], or -1 for a row with NaN or with no possible token.

    Temperature comes first, then top-k, top-p on what is left, and min-p; `joint` tests top-p on the whole row.
    Tokens tied at a cut all stay. Temperature 0 and `top_k=1` give the first of the largest logits.
    """
    values = (temperature, top_k, top_p, min_p, seed_or_fresh(seed), step)
    return _sample(Call("sample", device, stream, logits, out, *values), logits, values, joint, False, out)


@remembered_with(settings.mark_seeded)
def sample_probs(
    probs: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    joint: bool = False,
    seed: Any = None,
    step: Any = 0,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """`sample`, from probabilities. They need not sum to 1; a row with a negative one gives -1."""
    values = (temperature, top_k, top_p, min_p, seed_or_fresh(seed), step)
    return _sample(Call("sample_probs", device, stream, probs, out, *values), probs, values, joint, True, out)


def _sample(call: Call, given: Any, values: tuple[Any, ...], joint: bool, from_probs: bool, out: Any) -> Any:
    array = rows.view(call, "probs" if from_probs else "logits", given, "rows", "vocabulary")
    chosen = settings.read(call, len(array), FILTERS + RANDOMNESS, values)
    return call.finish(draw.record_sample(call, array, chosen, call.flag("joint", joint), from_probs, out))


@remembered_with(settings.mark_varying)
def filter_probs(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    joint: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """The float32 distribution [B, V] that `sample` draws from; zeros for a row where it gives -1."""
    values = (temperature, top_k, top_p, min_p)
    call = Call("filter_probs", device, stream, logits, out, *values)
    array = rows.view(call, "logits", logits, "rows", "vocabulary")
    chosen = settings.read(call, len(array), FILTERS, values)
    return call.finish(draw.record_filter(call, array, chosen, call.flag("joint", joint), False, out))


@remembered_with(settings.mark_seeded)
def verify_chain(
    draft_probs: Any,
    draft_ids: Any,
    target_probs: Any,
    *,
    seed: Any = None,
    step: Any = 0,
    uniforms: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Speculative sampling: [B, n, V], [B, n], [B, n + 1, V] -> (ids [B, n + 1], accepted [B]).

    A row of ids holds its accepted drafts, one token from the residual or the bonus token, and then -1.
    A draft id of -1 ends a row. `draft_probs=None` means greedy drafts. `uniforms` [B, n] replaces the accept draws.
    """
    chain = verify.Chain(target_probs, draft_probs, draft_ids, uniforms, seed_or_fresh(seed), step)
    call = Call("verify_chain", device, stream, *chain, *arrays_in(out))
    return call.finish(*verify.record(call, chain, *call.outs(out, 2)))


@remembered_with(settings.mark_varying)
def apply_penalties(
    logits: Any,
    counts: Any,
    *,
    repetition: Any = 1.0,
    frequency: Any = 0.0,
    presence: Any = 0.0,
    prompt_mask: Any = None,
    rows: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """Penalise `logits` [B, V] in place where `counts` is above 0, and return them.

    A token that is only in `prompt_mask` gets the repetition penalty alone. `rows` [B] picks each row's counts and
    mask from a pool; -1 leaves a row as it is. With `out`, the result goes there and the logits stay as they are.
    """
    values = (repetition, frequency, presence)
    call = Call("apply_penalties", device, stream, logits, counts, prompt_mask, rows, out, *values)
    chosen = settings.read(call, len(penalties.view_logits(call, logits)), PENALTIES, values)
    return call.finish(penalties.record_penalties(call, logits, counts, prompt_mask, rows, chosen, out))


@remembered
def count_tokens(counts: Any, ids: Any, *, rows: Any = None, device: Any = None, stream: Any = None) -> Any:
    """Add `ids` ([B] or [B, n]; -1 is skipped) to `counts` in place, and return them. `rows` is as in the penalties."""
    call = Call("count_tokens", device, stream, counts, ids, rows)
    return call.finish(penalties.record_count(call, counts, ids, rows))


@remembered
def apply_token_mask(logits: Any, bitmask: Any, *, rows: Any = None, device: Any = None, stream: Any = None) -> Any:
    """Set to -inf, in place, the `logits` [B, V] of the tokens that are not allowed, and return them.

    `bitmask` is int32 [B, ceil(V / 32)]: token t is allowed if bit t % 32 of word t // 32 is set.
    `rows` [B] picks each row's mask from a pool; -1 leaves a row as it is.
    """
    call = Call("apply_token_mask", device, stream, logits, bitmask, rows)
    return call.finish(constraints.record_mask(call, logits, bitmask, rows))


@remembered
def apply_logit_bias(logits: Any, ids: Any, values: Any, *, device: Any = None, stream: Any = None) -> Any:
    """Add `values` to the `logits` [B, V] of `ids` [B, n] in place, and return them.

    An id of -1 is skipped, and a value of -inf bans its token. A row may name a token only once.
    """
    call = Call("apply_logit_bias", device, stream, logits, ids, values)
    return call.finish(constraints.record_bias(call, logits, ids, values))


@remembered
def logprobs(logits: Any, ids: Any, k: int = 0, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """From `logits` [B, V]: (the float32 log-probabilities of `ids` [B], the k largest [B, k], their ids [B, k]).

    The largest come first, and ties go to the lowest id. An id of -1 gives -inf, and a row with a NaN gives NaN.
    """
    call = Call("logprobs", device, stream, logits, ids, *arrays_in(out))
    return call.finish(*scores.record(call, logits, ids, k, call.outs(out, 3)))
