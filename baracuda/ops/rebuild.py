"""Making a nested value again with other leaves: a cpu step for other arrays, or a function's other results."""

import dataclasses
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

# Given what a repeated call has, a builder returns its value. A value that never changes has None for a builder.
Builder = Callable[[Any], Any]
_CONSTANTS = (type(None), bool, int, float, str, slice, type, Enum, np.dtype, np.generic)


def builder(
    value: Any, leaf: Callable[[Any], Builder | None], entry: Callable[[Any, Any], Builder | None] | None = None
) -> Builder | None:
    """`leaf` is asked about whatever is not a container or a constant. `entry` may claim a dict's entry by its name."""
    inner = partial(builder, leaf=leaf, entry=entry)
    cls: Any = type(value)
    # A lambda or a nested function may have arrays in its closure.
    if isinstance(value, _CONSTANTS) or (cls is FunctionType and "<" not in value.__qualname__):
        return None
    if cls is list or cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_make")):
        return _filled(list(value), dict(enumerate(map(inner, value))), getattr(cls, "_make", cls))
    if cls is dict:
        parts = {name: (entry and entry(name, item)) or inner(item) for name, item in value.items()}
        return _filled(dict(value), parts, dict)
    if cls is partial:
        keywords = [inner(item) for item in value.keywords.values()]
        parts = dict(enumerate([inner(value.func), *map(inner, value.args), *keywords]))
        items = [value.func, *value.args, *value.keywords.values()]
        return _filled(items, parts, partial(_partial, tuple(value.keywords)))
    if dataclasses.is_dataclass(cls) and hasattr(value, "__dict__"):
        parts = {name: inner(item) for name, item in vars(value).items()}
        return _filled(dict(vars(value)), parts, partial(_instance, type(value)))
    return leaf(value)


def _filled(items: Any, parts: dict[Any, Builder | None], finish: Callable[[Any], Any]) -> Builder | None:
    changing = [(place, part) for place, part in parts.items() if part is not None]
    if not changing:
        return None
    for place, _ in changing:
        items[place] = None  # so that the first call's arrays are not kept alive

    def build(source: Any) -> Any:
        filled = items.copy()
        for place, part in changing:
            filled[place] = part(source)
        return finish(filled)

    return build


def _partial(keywords: tuple[str, ...], items: Any) -> Any:
    if not keywords:
        return partial(*items)
    return partial(*items[: -len(keywords)], **dict(zip(keywords, items[-len(keywords) :], strict=True)))


def _instance(cls: type, fields: dict[str, Any]) -> Any:
    made: Any = object.__new__(cls)
    made.__dict__.update(fields)
    return made
