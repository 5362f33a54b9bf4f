"""Rotary position embeddings: their kinds in a `config.json`, and the table of each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import baracuda as bc
from baracuda.dtypes import HostArray

from .options import Options, bad_value

_Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    """Turns the first `width` lanes of a head, by `frequencies` in radians a position, and multiplies them by `scale`.

    LongRoPE turns all of a sequence that outgrows `trained_context` by `long_frequencies` instead.
    With `growth`, the scale rises by that share of the log of how many trained contexts a position has begun.
    """

    frequencies: tuple[float, ...] = ()
    scale: float = 1.0
    interleaved: bool = False
    trained_context: int = 0
    long_frequencies: tuple[float, ...] = ()
    growth: float = 0.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def is_long(self, length: int) -> bool:
        """Whether a sequence that will reach this length takes `long_frequencies`."""
        return bool(self.long_frequencies) and length > self.trained_context

    def table(self, length: int) -> HostArray:
        """A row for each position. Those of LongRoPE's long sequences start at row `trained_context`."""
        if self.is_long(length):
            short = bc.dense.rope_table(self.frequencies, self.trained_context)
            table = np.concatenate([short, bc.dense.rope_table(self.long_frequencies, length)])
        else:
            table = bc.dense.rope_table(self.frequencies, length)
        if self.growth:
            table *= 1 + self.growth * np.log1p(np.arange(length) // self.trained_context)[:, None]
        table *= self.scale
        return table


def rope_options(raw: Options) -> Options:
    """transformers 4 and 5 store them under different keys, and both read some from the top level."""
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    options = raw.section(key)
    if any(isinstance(value, Mapping) for value in options.values()):
        raise bc.Unsupported(f"model: expected one set of {key} for all layers in config.json, got {raw[key]!r:.200}")
    context, trained = raw.integer("max_position_embeddings"), "original_max_position_embeddings"
    defaults = {
        "rope_type": options.get("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "partial_rotary_factor": raw.get("partial_rotary_factor") or 1.0,
        trained: context,
    }
    overruling = {"max_position_embeddings": context, **({trained: raw[trained]} if trained in raw else {})}
    return Options({**defaults, **options, **overruling})


def read_rope(raw: Options, head_dim: int, partial: bool = False) -> Rope:
    """Only a family whose RoPE may be `partial` takes a `partial_rotary_factor`."""
    options = rope_options(raw)
    for level in (raw, options):
        level.require(rope_interleaved=False)
    if not partial:
        options.require(partial_rotary_factor=1.0)
    width = int(head_dim * (share := options.number("partial_rotary_factor")))
    if width % 2 or not 0 < width <= head_dim:
        raise bad_value("partial_rotary_factor", f"a share of {head_dim} lanes that is an even number", share)
    frequencies = options.number("rope_theta") ** (-np.arange(0, width, 2) / width)
    return _KINDS[options.choice("rope_type", _KINDS)](options, frequencies)


def yarn_scale(factor: float, weight: float = 1.0) -> float:
    """By how much YaRN lengthens queries and keys for a context stretched by `factor`."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _plain(options: Options, frequencies: _Frequencies) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _linear(options: Options, frequencies: _Frequencies) -> Rope:
    return _plain(options, frequencies / options.number("factor"))


def _llama3(options: Options, frequencies: _Frequencies) -> Rope:
    factor, low, high = (options.number(name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise bad_value("high_freq_factor", f"at least low_freq_factor ({low})", high)
    # Lanes that turn often within the trained context keep their speed, slow ones are stretched, the rest blend.
    turns = options.number("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.interp(turns, [low, high], [0.0, 1.0])
    return _plain(options, frequencies * (kept + (1 - kept) / factor))


def _yarn(options: Options, frequencies: _Frequencies) -> Rope:
    """As `_llama3`, but the blend is linear in the lane's index."""
    trained, factor = _stretch(options)
    if (theta := options.number("rope_theta")) <= 1:
        raise bad_value("rope_theta", "above 1 with YaRN", theta)

    def pair_that_turns(key: str, default: float) -> float:
        turns = options.number(key) if options.get(key) else default
        return len(frequencies) * math.log(trained / (2 * math.pi * turns), theta)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if "truncate" not in options or options.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    stretched = np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        scale = yarn_scale(factor, options.number("mscale")) / yarn_scale(factor, options.number("mscale_all_dim"))
    else:
        scale = yarn_scale(factor)
    rope = _plain(options, frequencies * (1 - stretched + stretched / factor))
    return replace(rope, scale=options.optional_number("attention_factor") or scale)


def _longrope(options: Options, frequencies: _Frequencies) -> Rope:
    trained, factor = _stretch(options)

    def divided(key: str) -> tuple[float, ...]:
        divisors = [Options({key: value}).number(key) for value in options.items_of(key, len(frequencies))]
        return tuple((frequencies / divisors).tolist())

    scale = options.optional_number("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), trained))
    return Rope(divided("short_factor"), scale, trained_context=trained, long_frequencies=divided("long_factor"))


def _stretch(options: Options) -> tuple[int, float]:
    """The context that the model was trained on, and by what factor it has been stretched."""
    trained = options.integer("original_max_position_embeddings", minimum=2)
    return trained, options.optional_number("factor") or options["max_position_embeddings"] / trained


_KINDS: dict[str, Callable[[Options, _Frequencies], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
