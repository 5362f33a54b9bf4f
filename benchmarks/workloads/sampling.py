"""Sampling from f32 logits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc

from ..data import Random, input_sets, to_numpy
from ..timing import device_us, torch_us
from ..workload import Case, Ratio, Workload, WrongResult, spread


@dataclass(frozen=True)
class Problem:
    """`deviation` is that of the normal logits: small is flat, large is peaked."""

    rows: int
    top_k: int | None
    top_p: float = 0.9
    deviation: float = 3.0
    vocabulary: int = 128_256
    device: str = "cuda"

    def logits(self, seed: int = 0) -> Random:
        shape = (self.rows, self.vocabulary)
        return Random(bc.device(self.device), shape, "float32", seed, lambda normal: self.deviation * normal)

    def check(self, logits: Random, tokens: Any) -> None:
        """Each checked token must be one that the filters keep, and a large batch must not be all argmax."""
        greedy = []
        for row in spread(self.rows, 8):
            values, token = logits.rows(row), int(tokens[row])
            if not 0 <= token < self.vocabulary:
                raise WrongResult(f"row {row} drew {token}, which is no token")
            kept = np.partition(values, -self.top_k)[-self.top_k :] if self.top_k else values
            weights = np.exp(kept - kept.max())
            mass_above = weights[kept > values[token]].sum() / weights.sum()
            if values[token] < kept.min() or mass_above > self.top_p + 1e-3:
                raise WrongResult(f"row {row} drew {token}, which the filters remove")
            if weights.max() < 0.5 * weights.sum():
                greedy.append(token == values.argmax())
        if len(greedy) >= 6 and all(greedy):
            raise WrongResult("every row drew its likeliest token")


def case(problem: Problem, control: Problem | None = None) -> Case:
    return Case(
        partial(_ours, problem),
        {"flashinfer": partial(_flashinfer, problem)} if problem.device == "cuda" else {},
        {"standard logits": partial(_ours, control)} if control else {},
        nbytes=4 * problem.rows * problem.vocabulary,
    )


def _ours(problem: Problem) -> float:
    device = bc.device(problem.device)
    sets = [problem.logits(seed) for seed in range(input_sets(device, 4 * problem.rows * problem.vocabulary))]
    out = device.array(np.full(problem.rows, -1, np.int32))
    runs = [partial(bc.sample, x.array, top_k=problem.top_k, top_p=problem.top_p, seed=1, out=out) for x in sets]
    problem.check(sets[0], to_numpy(runs[0]()))
    return device_us(device, *runs)


def _flashinfer(problem: Problem) -> float:
    from flashinfer import sampling

    logits = problem.logits()
    x = logits.torch()

    def run() -> Any:
        if problem.top_k:
            return sampling.top_k_top_p_sampling_from_logits(x, problem.top_k, problem.top_p, seed=1, offset=0)
        return sampling.top_p_sampling_from_probs(sampling.softmax(x), problem.top_p, seed=1, offset=0)

    problem.check(logits, to_numpy(run()))
    return torch_us(run)


def _workloads() -> Iterator[Workload]:
    for name, problem, must, goal in (
        ("sample-k50-p0.9-b1", Problem(1, 50), 4.3, 6),
        ("sample-k50-p0.9-b64", Problem(64, 50), 2.7, 4),
        ("sample-k50-p0.9-b256", Problem(256, 50), 2.5, 3.2),
        ("sample-p0.9-b1", Problem(1, None), 3.8, 5.5),
        ("sample-p0.9-b64", Problem(64, None), 2.7, 4.5),
        ("sample-p0.9-b256", Problem(256, None), 3.2, 4.5),
    ):
        yield Workload(name, partial(case, problem), Ratio(must, goal))
        yield Workload(f"wgpu-{name}", partial(case, replace(problem, device="wgpu")), group="wgpu-ops")
        for shape, deviation in (("flat", 0.01), ("equal", 0.0), ("peaked", 30.0)):
            build = partial(case, replace(problem, deviation=deviation), problem)
            yield Workload(f"{name}-{shape}", build, Ratio(1 / 3, against="standard logits"), "distributions")


WORKLOADS = list(_workloads())
