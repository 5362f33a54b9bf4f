"""Judging a device's results against the float64 reference."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .. import dtypes
from ..backends import Array, Device
from ..dtypes import HostArray
from ..errors import Error

# A result may be this many times as far from the reference as a plain implementation is.
PLAIN_FACTOR = 2
# The rounding floor, relative to the largest value: half a unit of the storage type, and a few of f32 for
# sums taken in another order and for a GPU's approximate exp.
F32_FLOOR = 16 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Comparison:
    """One result. `plain` comes from a plain implementation with the same storage type and f32 arithmetic;
    without it, `got` must equal `exact`."""

    label: str
    got: Any
    exact: Any
    plain: Any = None

    def allowed(self) -> float:
        if self.plain is None:
            return 0.0
        exact, stored = np.asarray(self.exact, np.float64), np.asarray(self.got).dtype
        largest = float(np.abs(exact[np.isfinite(exact)]).max(initial=0))
        floor = (float(ml_dtypes.finfo(stored).eps) / 2 + F32_FLOOR) * largest
        plain_error = distance(self.plain, exact)
        if not np.isfinite(plain_error):
            raise Error(f"{self.label}: the plain implementation is itself wrong, so it sets no tolerance")
        return PLAIN_FACTOR * plain_error + floor


@dataclass(frozen=True)
class Case:
    """A named problem, such as "attention/decode-bf16". `run` solves it on a device through the public API."""

    name: str
    run: Callable[[Device], Iterable[Comparison]]


@dataclass(frozen=True)
class Outcome:
    """`error` and `allowed` are those of the comparison that came nearest to its tolerance, named in `detail`."""

    name: str
    passed: bool
    error: float
    allowed: float
    seconds: float
    detail: str


def distance(got: Any, wanted: Any) -> float:
    """The largest absolute difference. NaN and infinities must match exactly, and so must the shapes."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        return float("inf")
    if got.dtype.kind in "iub" and wanted.dtype.kind in "iub":
        return 0.0 if np.array_equal(got, wanted) else max(1.0, float(np.abs(got * 1.0 - wanted).max()))
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return float("inf")
    return float(np.abs(got[finite] - wanted[finite]).max(initial=0))


def check(case: Case, device: Device) -> Outcome:
    """Run one case. An error that baracuda raises is a miss, not the end of the run."""
    start = time.perf_counter()
    try:
        rows = [(distance(c.got, c.exact), c.allowed(), c.label) for c in case.run(device)]
    except Error as error:
        rows = [(float("inf"), 0.0, f"{type(error).__name__}: {error}")]
    worst, allowed, label = max(
        rows or [(float("inf"), 0.0, "the case compared nothing")],
        key=lambda row: row[0] / row[1] if row[1] else float("inf") if row[0] else 0.0,
    )
    return Outcome(case.name, worst <= allowed, worst, allowed, time.perf_counter() - start, label)


def poisoned(device: Device, shape: tuple[int, ...], dtype: Any) -> Array:
    """An output array in which an element that is never written shows: NaN, or a huge integer."""
    resolved = dtypes.resolve(dtype)
    host: HostArray = np.full(shape, np.iinfo(resolved).max - 1 if resolved.kind in "iu" else np.nan).astype(resolved)
    return device.array(host)
