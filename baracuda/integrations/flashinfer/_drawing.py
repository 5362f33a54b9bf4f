"""What the samplers share: FlashInfer's seeds and filter values, and draws from the rows that `indices` names."""

from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

import baracuda as bc

Number: TypeAlias = Tensor | float
Count: TypeAlias = Tensor | int
Sampler: TypeAlias = Callable[..., Tensor]

_INT63 = 2**63 - 1
# FlashInfer checks no range. Past these ends, a filter keeps all tokens or only the likeliest.
_RANGES = {"top_k": (0, 2**31 - 1), "top_p": (torch.finfo(torch.float32).tiny, 1.0), "min_p": (0.0, 1.0)}
# The most elements that are copied at once for `indices`.
_CHUNK = 1 << 24
# SplitMix64's increment and its two multipliers, as int64.
_GOLDEN, _MIX_1, _MIX_2 = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def in_range(name: str, value: Any) -> Any:
    """A filter's value as the native op takes it."""
    if name not in _RANGES or value is None:
        return value
    low, high = _RANGES[name]
    if isinstance(value, Real):
        return value if value != value else type(low)(min(max(value, low), high))  # The op refuses NaN by name.
    return torch.as_tensor(value).to(torch.int64 if name == "top_k" else torch.float32).clamp(low, high)


def random_stream(
    like: Tensor, generator: torch.Generator | None, seed: Count | None, offset: Count | None
) -> dict[str, Any]:
    """One seed and step for the batch.

    As in FlashInfer, a seed counts only beside an offset, and only a tensor's first element is read.
    """
    if seed is None or offset is None:
        fresh = torch.randint(2**62, (), generator=generator, device=(generator or like).device)
        return {"seed": fresh.to(like.device), "step": 0}
    return {"seed": _int64("seed", seed), "step": _int64("offset", offset) & _INT63}


def _int64(name: str, value: Any) -> Count:
    if isinstance(value, Tensor) and value.numel() and not value.is_floating_point():
        return value.flatten()[0].view(torch.int64) if value.dtype == torch.uint64 else value.flatten()[0].long()
    if isinstance(value, Tensor) or not hasattr(value, "__index__") or not -(2**63) <= int(value) < 2**64:
        raise bc.InvalidInput(f"sampling: expected {name} to be an integer of 64 bits, got {value!r}")
    return (int(value) + 2**63) % 2**64 - 2**63


def draw(
    sample: Sampler,
    rows: Tensor,
    indices: Tensor | None,
    check_nan: bool,
    return_valid: bool,
    stream: dict[str, Any],
    by_draw: bool = False,
    **filters: Any,
) -> Any:
    """A row with nothing to draw gives token 0, and is not valid.

    A filter has a value for each row or for each draw. Where those are as many, `by_draw` says which.
    """
    if check_nan and rows.isnan().any():
        raise bc.InvalidInput("sampling: expected no NaN under check_nan=True, got some")
    filters = {name: in_range(name, value) for name, value in filters.items()}
    if indices is None:
        drawn = sample(rows, **stream, **filters)
    else:
        drawn = _draw_indexed(sample, rows, indices, stream, by_draw, filters)
    tokens = drawn.clamp(min=0).to(torch.int32 if indices is None else indices.dtype)
    return (tokens, drawn >= 0) if return_valid else tokens


def _draw_indexed(
    sample: Sampler, rows: Tensor, indices: Tensor, stream: dict[str, Any], by_draw: bool, filters: dict[str, Any]
) -> Tensor:
    if rows.ndim != 2 or not rows.numel() or indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
        given = f"{list(rows.shape)} and {indices.dtype} of shape {list(indices.shape)}"
        raise bc.InvalidInput(f"sampling: expected [rows, vocabulary] and 1-D int32 or int64 indices, got {given}")
    named = indices.clamp(0, len(rows) - 1)
    exists = named == indices
    if not indices.is_cuda and not exists.all():
        raise bc.InvalidInput(f"sampling: expected indices below {len(rows)}, got {indices[~exists][0]}")
    named, exists = named.to(rows.device), exists.to(rows.device)
    varying = {name: x.to(rows.device) for name, x in filters.items() if isinstance(x, Tensor) and x.numel() != 1}
    for name, values in varying.items():
        if values.shape not in (rows.shape[:1], indices.shape):
            counts = f"each of {len(rows)} rows or {len(indices)} draws"
            raise bc.InvalidInput(f"sampling: expected {name} for {counts}, got shape {list(values.shape)}")
    of_draws = {name for name, x in varying.items() if len(x) == len(named) and (by_draw or len(x) != len(rows))}
    chunk = max(_CHUNK // rows.shape[1], 1)
    if len(named) > max(chunk, 4 * len(rows)) and not of_draws:
        probs = bc.filter_probs(rows if sample is bc.sample else rows.float().log(), **filters)
        return _search_sums(probs, named, _random_bits(named, **stream)).where(exists, -1)
    drawn = torch.empty_like(named, dtype=torch.int32)
    for first in range(0, len(named), chunk):
        part = slice(first, first + chunk)
        chosen = filters | {name: x[part if name in of_draws else named[part]] for name, x in varying.items()}
        # A draw's random numbers follow its place in the call, so each chunk needs a seed of its own.
        seed = stream["seed"] ^ (first * _GOLDEN & _INT63)
        drawn[part] = sample(rows[named[part]], seed=seed, step=stream["step"], **chosen)
    return drawn.where(exists, -1)


def _search_sums(probs: Tensor, named: Tensor, bits: Tensor) -> Tensor:
    """For many draws a row: each is a binary search of the running sum, and reads no whole row.

    The sum is of integers, so that no rounding can give a share to a token of probability 0.
    """
    sums = (probs * 2.0 ** min(40, 62 - len(probs).bit_length())).long().flatten().cumsum_(0)
    ends = sums.view(probs.shape)[:, -1]
    totals = ends.diff(prepend=ends.new_zeros(1))[named]
    places = torch.searchsorted(sums, ends[named] - 1 - bits % totals.clamp(min=1), right=True)
    return (places % probs.shape[1]).where(totals > 0, -1)


def _random_bits(draws: Tensor, seed: Count, step: Count) -> Tensor:
    """63 bits for each draw. A torch generator would need the seed on the host."""
    start = _mix(_mix(draws.new_zeros(1, dtype=torch.int64) + seed) + step)
    return _mix(start + torch.arange(1, len(draws) + 1, device=draws.device) * _GOLDEN) & _INT63


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser. The masks make torch's signed shifts logical ones."""
    x = (x ^ (x >> 30 & 2**34 - 1)) * _MIX_1
    x = (x ^ (x >> 27 & 2**37 - 1)) * _MIX_2
    return x ^ (x >> 31 & 2**33 - 1)
