"""What a benchmark row is: its inputs, the implementations to time, and the bar that baracuda must clear."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OURS = "baracuda"

Measure = Callable[[], float]
"""Checks one implementation's result, then returns its time in microseconds."""


class WrongResult(Exception):
    """An implementation disagrees with the reference, so its time means nothing."""


@dataclass(frozen=True)
class Ratio:
    """A bar on the baseline's time over baracuda's.

    The baseline is the control that `against` names, or else the fastest peer. A peer in `aside` solves an easier
    problem or has means that baracuda's backend lacks; its time is shown beside the baseline's.

    `set_at` is the baseline's time when the bar was set, for a row on which a faster one has been found since. The
    ratio that is shown is then the fastest's, and the bar still stands on that time.
    """

    must: float
    goal: float | None = None
    against: str | None = None
    aside: tuple[str, ...] = ()
    set_at: float | None = None


@dataclass(frozen=True)
class Limit:
    """A bar on baracuda's own time."""

    us: float


@dataclass(frozen=True)
class Case:
    """One set of inputs and what to time on it. Controls need no other library, so they always run.

    `prepare` is told which implementations will be timed, before the first of them is.
    """

    ours: Measure
    peers: Mapping[str, Measure] = field(default_factory=dict)
    controls: Mapping[str, Measure] = field(default_factory=dict)
    nbytes: int = 0
    flops: int = 0
    prepare: Callable[[Collection[str]], None] = lambda impls: None


@dataclass(frozen=True)
class Workload:
    """A named row. `build` allocates its inputs, and must pickle because a worker process calls it."""

    name: str
    build: Callable[[], Case]
    bar: Ratio | Limit | None = None
    group: str = "standard"
    needs: str | None = None  # A module without which baracuda's own side cannot run.


def expect_close(got: Any, want: Any, tolerance: float) -> None:
    """Raise unless the error's norm is within `tolerance` of the reference's norm. NaN never passes."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    if got.shape != want.shape:
        raise WrongResult(f"expected shape {want.shape}, got {got.shape}")
    error, size = np.linalg.norm(got - want), np.linalg.norm(want)
    if not error <= tolerance * size:
        raise WrongResult(f"error of norm {error:.3g} in a result of norm {size:.3g}; {tolerance:g} of it is allowed")


def spread(count: int, samples: int = 3) -> list[int]:
    """Indices to check: the first, the last and evenly spaced ones between."""
    return sorted({int(index) for index in np.linspace(0, count - 1, samples)})
