"""Decode, prefill, masks, cascade and 8-bit KV, all through `AttentionPlan.run`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..attention_problem import Inputs, Problem, batch
from ..data import to_numpy
from ..peers import fa3_attention, flashinfer_attention, llama_cpp, torch_attention
from ..timing import device_us
from ..workload import Case, Limit, Measure, Ratio, Workload

K = 1024
SKEWED = Problem((1,) * 256, (32 * K,) * 2 + (8 * K,) * 6 + (2 * K,) * 24 + (512,) * 96 + (100,) * 128)
_MIXED = Problem((2 * K,) + (1,) * 128, (4 * K,) * 129)
_CASCADE = batch(128, 1, 16 * K + 256, shared_prefix=16 * K)
_BLOCKS = batch(1, 16 * K, 16 * K, page_size=None, causal=False, block_density=0.1)
_WGPU_DECODE = batch(16, 1, 4 * K, device="wgpu")
_PREFILL = batch(4, 4 * K, 4 * K)

# cuDNN reads no pages.
_prefill_bar = partial(Ratio, aside=(torch_attention.CUDNN,))


def case(problem: Problem, *, peers: bool = True, controls: dict[str, Problem] | None = None) -> Case:
    """`controls` are other problems to time baracuda on, for comparison."""
    inputs = Inputs(problem)
    memory_bound = max(problem.q_lens) <= 16 and not problem.shared_prefix
    return Case(
        inputs.time,
        _peers(inputs) if peers else {},
        {name: partial(_time, control) for name, control in (controls or {}).items()},
        nbytes=problem.kv_bytes,
        flops=0 if memory_bound else problem.flops,
    )


def update_case(problem: Problem) -> Case:
    """The device's time for planning a step from device metadata, inside a graph."""
    inputs = Inputs(problem)

    def ours() -> float:
        plan = inputs.plan()
        us = device_us(inputs.device, partial(plan.update, *inputs.metadata))
        inputs.check(to_numpy(inputs.bind(plan)()))
        return us

    return Case(ours)


def _time(problem: Problem) -> float:
    return Inputs(problem).time()


def _peers(inputs: Inputs) -> dict[str, Measure]:
    problem = inputs.problem
    if problem.device == "wgpu":
        return llama_cpp.variants(inputs)
    if problem.kv_dtype == "int8":  # No peer has per-token scales, so they read as many bytes of FP8.
        inputs = Inputs(replace(problem, kv_dtype="float8_e4m3fn"))
    peers = {} if problem.block_density else fa3_attention.variants(inputs)
    if not problem.page_size:
        return peers | {"flex_attention": partial(torch_attention.flex_us, inputs)}
    if problem.device_metadata:  # FlashInfer's wrappers plan on the host.
        return peers
    if problem.q_lens == problem.kv_lens and not (problem.kv_dtype or problem.soft_cap):
        peers[torch_attention.CUDNN] = partial(torch_attention.cudnn_us, inputs)
    return peers | flashinfer_attention.variants(inputs)


def _standard() -> Iterator[Workload]:
    wgpu_prefill_bar = Ratio(1.35, 2.0, aside=(llama_cpp.WITH_MATRIX_UNITS,))
    for name, problem, bar in (
        ("decode-64x4k", batch(64, 1, 4 * K), Ratio(0.99, 1.03)),
        ("decode-1x32k", batch(1, 1, 32 * K), Ratio(1.0, 1.2)),
        ("decode-8x1k", batch(8, 1, K), Ratio(0.95, 1.25)),
        ("decode-skewed", SKEWED, Ratio(1.02, 1.09)),
        ("decode-64x4k-fp8", batch(64, 1, 4 * K, kv_dtype="float8_e4m3fn"), Ratio(1.0, 1.12)),
        ("decode-64x4k-int8", batch(64, 1, 4 * K, kv_dtype="int8"), Ratio(1.0, 1.1)),
        ("verify-32x8-on-4k", batch(32, 8, 4 * K), Ratio(1.0, 1.07, set_at=193)),
        ("prefill-4x4k", _PREFILL, _prefill_bar(1.04, 1.2)),
        ("prefill-1x16k", batch(1, 16 * K, 16 * K), _prefill_bar(1.06, 1.25)),
        ("prefill-32x512", batch(32, 512, 512), _prefill_bar(1.45, 1.9, set_at=288)),
        ("fp8kv-prefill-4x4k", replace(_PREFILL, kv_dtype="float8_e4m3fn"), Ratio(1.0, 1.2)),
        ("softcap-prefill-4x4k", replace(_PREFILL, soft_cap=50.0), Ratio(0.95, 1.1)),
        ("dim64-prefill-4x4k", replace(_PREFILL, heads=64, head_dim=64), _prefill_bar(1.0, 1.2)),
        ("append-512-on-32k", batch(1, 512, 32 * K), Ratio(1.08, 1.25, set_at=459)),
        ("mixed-2k+128x4k", _MIXED, Ratio(1.1, 1.22, set_at=892)),
        ("window-1k-16k", batch(1, 16 * K, 16 * K, page_size=None, window=K), Ratio(1.6, 2.0, set_at=842)),
        ("blocks-10pct-16k", _BLOCKS, Ratio(1.65, 1.95)),
        ("cascade-128x(16k+256)", _CASCADE, Ratio(3.8, 5, set_at=427)),
        ("wgpu-decode-16x4k", _WGPU_DECODE, Ratio(1.8, 2.2, set_at=206)),
        ("wgpu-decode-1x32k", batch(1, 1, 32 * K, device="wgpu"), Ratio(1.5, 2.0)),
        ("wgpu-decode-1x1k", batch(1, 1, K, device="wgpu"), Ratio(1.3, 2.0)),
        ("wgpu-prefill-1x4k", batch(1, 4 * K, 4 * K, device="wgpu"), wgpu_prefill_bar),
    ):
        yield Workload(name, partial(case, problem), bar)


def _device_metadata() -> Iterator[Workload]:
    for name, problem, bar in (
        ("decode-skewed", SKEWED, Ratio(1.0, 1.08)),
        ("decode-8x1k", batch(8, 1, K), Ratio(1.1, 1.4)),
        ("prefill-4x4k", _PREFILL, Ratio(1.03, 1.15)),
        ("mixed-2k+128x4k", _MIXED, Ratio(1.05, 1.2)),
    ):
        on_device = replace(problem, device_metadata=True)
        yield Workload(f"dev-{name}", partial(case, on_device), bar, "dev")
        yield Workload(f"dev-plan-{name}", partial(update_case, on_device), Limit(20), "dev")


def _extra() -> Iterator[Workload]:
    mma = batch(4, 4 * K, 4 * K, kernel="mma")
    yield Workload("prefill-4x4k-mma", partial(case, mma, peers=False), Limit(mma.flops / 280e6), "extra")
    for name, kv_dtype in (("fp8", "float8_e4m3fn"), ("int8", "int8")):
        build = partial(case, replace(_WGPU_DECODE, kv_dtype=kv_dtype), peers=False, controls={"f16": _WGPU_DECODE})
        yield Workload(f"wgpu-decode-16x4k-{name}", build, Ratio(1.3, against="f16"), "extra")
    sparse = batch(1, 16 * K, 16 * K, device="wgpu", heads=8, kv_heads=2, page_size=None, causal=False)
    build = partial(case, replace(sparse, block_density=0.1), peers=False, controls={"no mask": sparse})
    yield Workload("wgpu-blocks-10pct-16k", build, Ratio(5, against="no mask"), "extra")


def _sweep() -> Iterator[Workload]:
    """Neighbours of two standard shapes, where a cliff would show as a lower rate."""
    changes: dict[str, dict[str, Any]] = {
        "base": {},
        "dim64": {"head_dim": 64},
        "dim256": {"head_dim": 256},
        "group1": {"heads": 8},
        "group7": {"heads": 56},
        "group8": {"heads": 64},
        "page1": {"page_size": 1},
        "page64": {"page_size": 64},
        "fp8": {"kv_dtype": "float8_e4m3fn"},
        "plain": {"kernel": "plain"},
    }
    odd_lens = tuple(3001 + 37 * seq for seq in range(61))
    for kind, base, odd in (
        ("decode", batch(64, 1, 4 * K), Problem((1,) * len(odd_lens), odd_lens)),
        ("prefill", batch(4, 4 * K, 4 * K), Problem(odd_lens[::20], odd_lens[::20])),
    ):
        problems = {name: replace(base, **change) for name, change in changes.items()} | {"odd": odd}
        for name, problem in problems.items():
            yield Workload(f"sweep-{kind}-{name}", partial(case, problem, peers=False), group="sweep")


WORKLOADS = [*_standard(), *_device_metadata(), *_extra(), *_sweep()]
