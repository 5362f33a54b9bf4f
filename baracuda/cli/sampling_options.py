"""The options that say how tokens are drawn."""

import argparse
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ..errors import InvalidInput
from ..models import Checkpoint, Sampling

_DRAWING = ("temperature", "top_k", "top_p", "min_p", "seed")
_PENALTY = "repetition_penalty"


def add_sampling_options(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("sampling", description)
    group.add_argument("--temperature", metavar="T", type=float)
    group.add_argument("--top-k", metavar="K", type=int)
    group.add_argument("--top-p", metavar="P", type=float)
    group.add_argument("--min-p", metavar="P", type=float)
    group.add_argument("--repetition-penalty", metavar="R", type=float)
    group.add_argument("--seed", metavar="N", type=int, help="the same prompt and seed give the same reply")


def chosen_sampling(arguments: argparse.Namespace, checkpoint: Checkpoint | None = None) -> Sampling:
    """The flags, over the checkpoint's own settings if one is given."""
    flags = _given(vars(arguments), *_DRAWING, _PENALTY)
    sampling = _sampling(flags)  # A bad flag is refused first, so that the file is not blamed for it.
    if checkpoint is None:
        return sampling
    config = checkpoint.settings("generation_config.json")
    own = _given(config, _PENALTY)
    if config.get("do_sample"):  # Without it, transformers ignores the temperature and the filters too.
        own |= {"temperature": 1.0} | _given(config, "temperature", "top_k", "top_p", "min_p")
    try:
        return _sampling(own | flags)
    except InvalidInput as error:
        raise InvalidInput(f"generation_config.json of {checkpoint.name}: {error}; a flag overrides it") from error


def describe(sampling: Sampling) -> str:
    changed = [field.name for field in fields(Sampling) if getattr(sampling, field.name) != field.default]
    if not sampling.temperature:
        changed = [name for name in changed if name not in _DRAWING]
    settings = [f"{name.replace('_', '-')} {getattr(sampling, name)}" for name in changed]
    return ", ".join(settings if sampling.temperature else ["greedy", *settings])


def _given(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if values.get(name) is not None}


def _sampling(values: dict[str, Any]) -> Sampling:
    return Sampling(**{"temperature": 0.0 if values.keys().isdisjoint(_DRAWING) else 1.0, **values})
