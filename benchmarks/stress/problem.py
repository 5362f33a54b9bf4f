"""A random problem, and how its results are judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import baracuda as bc

HostArray = NDArray[Any]
T = TypeVar("T")
FLOATS = ("bfloat16", "bfloat16", "float16", "float32")


class Mismatch(Exception):
    """A result differs from the reference."""


class Dice:
    def __init__(self, *key: int) -> None:
        self.rng = np.random.default_rng(key)

    def pick(self, *choices: T) -> T:
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def size(self, low: int, high: int) -> int:
        """From `low` to `high`: mostly evenly, and otherwise evenly in its logarithm."""
        high = max(low, high)
        return int(self.rng.integers(low, high + 1) if self.chance(0.8) else low * (high / low) ** self.rng.random())

    def normal(self, shape: Sequence[int], dtype: Any, spread: float = 1) -> HostArray:
        return (np.float32(spread) * self.rng.standard_normal(shape, np.float32)).astype(dtype)

    def shares(self, total: int, count: int) -> HostArray:
        """`count` whole numbers that add up to `total`: much alike, or very uneven and with zeros."""
        return self.rng.multinomial(total, self.rng.dirichlet(np.full(count, self.pick(0.3, 1, 30))))

    def rows(self, count: int, most: int) -> HostArray:
        """The rows to check, one from each of `most` stretches, and always the last."""
        if count <= most:
            return np.arange(count)
        edges = np.arange(most + 1) * count // most
        return np.append(self.rng.integers(edges[:-2], edges[1:-1]), count - 1)


class Draw(NamedTuple):
    """What a problem is made from. Two that differ only in `values` have arrays of the same shapes and types."""

    # Whatever is compiled into a kernel.
    form: Dice
    # Sizes, and the host values that a graph freezes.
    shape: Dice
    values: Dice
    # About the most that an array may have.
    elements: int


class Expected(NamedTuple):
    result: int
    where: Any
    exact: Any
    allowed: float = 0.0


def near(result: int, where: Any, exact: HostArray, dtype: Any, roundings: float = 1) -> Expected:
    """Wide enough for any draw, and so looser than the conformance cases: this run looks for gross faults."""
    largest = float(np.abs(exact[np.isfinite(exact)]).max(initial=0))
    return Expected(result, where, exact, (roundings * float(ml_dtypes.finfo(dtype).eps) + 3e-4) * largest + 1e-6)


class Planning(NamedTuple):
    """`update` and `run` take the plan, the device arrays and `stream=`."""

    build: Callable[[bc.Device], Any]
    update: Callable[..., None]
    run: Callable[..., Sequence[bc.Array]]


@dataclass(frozen=True)
class Problem:
    """`call` takes device copies of `arrays`, and `stream=`. A plan serves every problem of the same form and shape."""

    label: str
    arrays: dict[str, HostArray]
    call: Callable[..., Sequence[bc.Array]]
    expected: list[Expected]
    planning: Planning | None = None

    def judge(self, results: Sequence[bc.Array], when: str) -> None:
        got = [result.numpy() for result in results]
        # The reference sees a sample of the rows, but a NaN shows in any.
        for index, result in enumerate(got):
            if np.isnan(result.astype(np.float32)).any():
                raise Mismatch(f"{when}: result {index} holds NaN")
        for index, where, exact, allowed in self.expected:
            taken = got[index][where].astype(np.float64)
            wanted = np.broadcast_to(np.asarray(exact, np.float64), taken.shape)
            wrong = np.argwhere(~np.isclose(taken, wanted, rtol=0, atol=allowed))
            if len(wrong):
                at = tuple(wrong[0].tolist())
                raise Mismatch(
                    f"{when}: {len(wrong)} of {taken.size} checked values of result {index} are off by more than "
                    f"{allowed:.3g}; at {at} of them it has {taken[at]:.6g}, not {wanted[at]:.6g}"
                )


def describe(op: str, **fields: Any) -> str:
    return " ".join([op, *(f"{name}={value}" for name, value in fields.items())])
