"""Mixture-of-experts products, routing and sorting."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc

from ..data import Random, default_dtype, input_sets, to_numpy
from ..timing import device_us, torch_us
from ..workload import Case, Ratio, Workload, WrongResult, expect_close, spread


def moe_case(device_name: str, tokens: int, experts: int = 128, top: int = 8, k: int = 2048, n: int = 1536) -> Case:
    """The routing is given. torch also gets its rows of x gathered, and leaves its output in expert order."""
    device = bc.device(device_name)
    dtype, rng = default_dtype(device), np.random.default_rng(0)
    x, weights = Random(device, (tokens, k), dtype, 1), Random(device, (experts, n, k), dtype, 2)
    # Off CUDA nothing evicts L2, so runs take turns over routings, which read different experts.
    choices = [rng.random((tokens, experts)).argsort()[:, :top].astype(np.int32) for _ in range(input_sets(device, 0))]
    pair_experts = choices[0].ravel()

    def check(out: Any) -> None:
        for pair in spread(tokens * top):
            expect_close(out[pair], weights.rows(pair_experts[pair]) @ x.rows(pair // top), 0.01)

    def ours() -> float:
        out = device.empty((tokens, top, n), dtype)
        routings = [bc.moe_route(device.array(ids), experts) for ids in choices]
        runs = [partial(bc.moe_gemm, x.array, weights.array, routing, out=out) for routing in routings]
        check(to_numpy(runs[0]()).reshape(-1, n))
        return device_us(device, *runs)

    def grouped_mm() -> float:
        import torch

        order = np.argsort(pair_experts, kind="stable")
        ends = torch.tensor(np.bincount(pair_experts, minlength=experts).cumsum(), dtype=torch.int32, device="cuda")
        run = partial(torch._grouped_mm, x.torch()[(order // top).tolist()], weights.torch().mT, offs=ends)
        check(to_numpy(run())[np.argsort(order)])
        return torch_us(run)

    return Case(
        ours,
        {"torch grouped_mm": grouped_mm} if device.backend == "cuda" else {},
        nbytes=len(np.unique(pair_experts)) * n * k * 2,
        flops=2 * tokens * top * n * k if tokens > experts else 0,
    )


def route_case(device_name: str, tokens: int = 4096, experts: int = 128, top: int = 8) -> Case:
    device = bc.device(device_name)
    sets = [Random(device, (tokens, experts), "float32", seed) for seed in range(input_sets(device, 0))]

    def check(weights: Any, indices: Any) -> None:
        logits = sets[0].numpy().astype(np.float64)
        best = np.sort(logits)[:, : -top - 1 : -1]
        expect_close(np.take_along_axis(logits, to_numpy(indices), 1), best, 0)
        expect_close(to_numpy(weights), np.exp(best) / np.exp(best).sum(1, keepdims=True), 1e-5)

    def ours() -> float:
        out = device.empty((tokens, top), "float32"), device.empty((tokens, top), "int32")
        runs = [partial(bc.topk_softmax, logits.array, top, out=out) for logits in sets]
        check(*runs[0]())
        return device_us(device, *runs)

    def topk_then_softmax() -> float:
        logits = sets[0].torch()

        def run() -> tuple[Any, Any]:
            values, indices = logits.topk(top)
            return values.softmax(-1), indices

        check(*run())
        return torch_us(run)

    return Case(ours, {"torch": topk_then_softmax} if device.backend == "cuda" else {})


def argsort_case(device_name: str, rows: int = 64, width: int = 128_256) -> Case:
    device = bc.device(device_name)
    sets = [Random(device, (rows, width), "float32", seed) for seed in range(input_sets(device, 4 * rows * width))]

    def check(result: Any) -> None:
        order = to_numpy(result)
        for row in spread(rows):
            if not np.array_equal(order[row], np.argsort(sets[0].rows(row), kind="stable")):
                raise WrongResult(f"row {row} is not in stable ascending order")

    def ours() -> float:
        out = device.empty((rows, width), "int32")
        runs = [partial(bc.argsort, keys.array, out=out) for keys in sets]
        check(runs[0]())
        return device_us(device, *runs)

    def torch_argsort() -> float:
        run = partial(sets[0].torch().argsort, dim=-1, stable=True)
        check(run())
        return torch_us(run)

    return Case(ours, {"torch": torch_argsort} if device.backend == "cuda" else {})


def _workloads() -> Iterator[Workload]:
    for name, build, bar in (
        ("moe-1tok", partial(moe_case, tokens=1), Ratio(1.25, 1.6)),
        ("moe-4096tok", partial(moe_case, tokens=4096), Ratio(1.12, 1.4)),
        ("route-4096x128-top8", partial(route_case), Ratio(3.8, 6)),
        ("argsort-64x128k", partial(argsort_case), Ratio(1.7, 2.3)),
    ):
        yield Workload(name, partial(build, "cuda"), bar)
        yield Workload(f"wgpu-{name}", partial(build, "wgpu"), group="wgpu-ops")


WORKLOADS = list(_workloads())
