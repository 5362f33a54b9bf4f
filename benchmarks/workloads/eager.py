"""The host's time for a repeated function call on torch tensors: 8 tokens of a model that is 4,096 wide."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

import baracuda as bc

from ..attention_problem import Inputs, batch
from ..data import Random, cuda_ints, to_numpy
from ..timing import Run, host_us
from ..workload import OURS, Case, Ratio, Workload, expect_close
from . import sampling

_TOKENS, _WIDTH = 8, 4096
_ATTENTION = batch(1, 64, 64, page_size=None)
_YARDSTICK = "torch sdpa"
_ROUNDS = 9


def attention_case() -> Case:
    inputs = Inputs(_ATTENTION)
    run = partial(bc.attention, inputs.q.torch(), inputs.k.torch(), inputs.v.torch(), causal=True)
    return _case(run, lambda out: inputs.check(to_numpy(out)))


def append_case() -> Case:
    k, v = (_random((_TOKENS, 8, 128), seed) for seed in (1, 2))
    pools, slots = [_random((64, 16, 8, 128), seed).torch() for seed in (3, 4)], 37 * np.arange(_TOKENS)

    def check(_: None) -> None:
        for pool, rows in zip(pools, (k, v), strict=True):
            expect_close(to_numpy(pool)[slots // 16, slots % 16], rows.numpy(), 0)

    return _case(partial(bc.append_kv, k.torch(), v.torch(), *pools, *cuda_ints(slots)), check)


def rms_norm_case() -> Case:
    import torch

    x, weight = _random((_TOKENS, _WIDTH), 1), _random((_WIDTH,), 2)
    rows = x.rows(np.arange(_TOKENS))
    want = rows / np.sqrt(np.mean(rows**2, 1, keepdims=True)) * weight.rows(np.arange(_WIDTH))
    return _case(
        partial(bc.dense.rms_norm, x.torch(), weight.torch()),
        lambda out: expect_close(to_numpy(out), want, 0.01),
        {"F.rms_norm": partial(torch.nn.functional.rms_norm, x.torch(), (_WIDTH,), weight.torch(), 1e-6)},
    )


def linear_case() -> Case:
    import torch

    x, weight = _random((_TOKENS, _WIDTH), 1), _random((_WIDTH, _WIDTH), 2)
    columns = np.arange(0, _WIDTH, 61)
    want = x.rows(np.arange(_TOKENS)) @ weight.rows(columns).T
    return _case(
        partial(bc.dense.linear, x.torch(), weight.torch()),
        lambda out: expect_close(to_numpy(out)[:, columns], want, 0.01),
        {"F.linear": partial(torch.nn.functional.linear, x.torch(), weight.torch())},
    )


def sample_case() -> Case:
    problem = sampling.Problem(_TOKENS, top_k=50)
    logits = problem.logits()
    run = partial(bc.sample, logits.torch(), top_k=problem.top_k, top_p=problem.top_p, seed=1)
    return _case(run, lambda tokens: problem.check(logits, to_numpy(tokens)))


def _random(shape: tuple[int, ...], seed: int) -> Random:
    return Random(bc.device("cuda"), shape, "bfloat16", seed)


def _case(run: Run, check: Callable[[Any], None], same_op: dict[str, Run] | None = None) -> Case:
    """Hosts differ by half, so every row has torch's attention call on the same host as its yardstick."""
    import torch

    inputs = Inputs(_ATTENTION)
    q, k, v = (x.torch()[None].transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    time = partial(host_us, synchronize=torch.cuda.synchronize, calls=200)
    others: dict[str, Run] = {_YARDSTICK: sdpa, **(same_op or {})}

    @cache
    def medians() -> dict[str, float]:
        """A host's speed drifts by a quarter within seconds, so the calls take turns."""
        calls = {OURS: run} | others
        rounds = [{name: time(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
        return {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}

    def median_us(name: str) -> float:
        return medians()[name]

    def ours() -> float:
        check(run())
        us = median_us(OURS)
        check(run())  # A repeated call takes another path than the first.
        return us

    return Case(ours, controls={name: partial(median_us, name) for name in others})


WORKLOADS = [
    Workload(f"eager-{name}", build, Ratio(must, goal, against=_YARDSTICK), "eager", needs="torch")
    for name, build, must, goal in (
        ("attention", attention_case, 0.7, 1.2),
        ("append-kv", append_case, 0.7, 1.2),
        ("rms-norm", rms_norm_case, 0.9, 1.8),
        ("linear", linear_case, 0.8, 1.2),
        ("sample", sample_case, 0.6, 1.0),
    )
]
