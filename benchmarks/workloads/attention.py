"""Decode, prefill, masks, cascade and 8-bit KV, all through `AttentionPlan.run`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..attention_problem import Inputs, Problem, batch
from ..peers import flashinfer_attention, onnxruntime_attention, torch_attention
from ..workload import Case, Limit, Measure, Ratio, Workload

K = 1024
SKEWED = Problem((1,) * 256, (32 * K,) * 2 + (8 * K,) * 6 + (2 * K,) * 24 + (512,) * 96 + (100,) * 128)
_MIXED = Problem((2 * K,) + (1,) * 128, (4 * K,) * 129)
_CASCADE = batch(128, 1, 16 * K + 256, shared_prefix=16 * K)
_BLOCKS = batch(1, 16 * K, 16 * K, page_size=None, causal=False, block_density=0.1)
_WGPU_DECODE = batch(16, 1, 4 * K, device="wgpu")

_flashinfer, _flex, _onnx = (partial(Ratio, name) for name in ("flashinfer", "flex_attention", "onnxruntime"))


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


def _time(problem: Problem) -> float:
    return Inputs(problem).time()


def _peers(inputs: Inputs) -> dict[str, Measure]:
    problem = inputs.problem
    if problem.device == "wgpu":
        return {
            name: partial(onnxruntime_attention.attention_us, inputs, capture)
            for name, capture in (("onnxruntime", False), ("onnxruntime captured", True))
        }
    if not problem.page_size:
        return {"flex_attention": partial(torch_attention.flex_us, inputs)}
    if problem.kv_dtype == "int8":  # FlashInfer has no per-token scales, so it reads as many bytes of FP8.
        return flashinfer_attention.variants(Inputs(replace(problem, kv_dtype="float8_e4m3fn")))
    peers = flashinfer_attention.variants(inputs)
    if problem.q_lens == problem.kv_lens:
        peers["torch cudnn"] = partial(torch_attention.cudnn_us, inputs)
    return peers


def _standard() -> Iterator[Workload]:
    for name, problem, bar in (
        ("decode-64x4k", batch(64, 1, 4 * K), _flashinfer(365, 0.98, 1.02)),
        ("decode-1x32k", batch(1, 1, 32 * K), _flashinfer(59.6, 1.0, 1.2)),
        ("decode-8x1k", batch(8, 1, K), _flashinfer(25.9, 1.0, 1.45)),
        ("decode-skewed", SKEWED, _flashinfer(357, 1.0, 1.15)),
        ("verify-32x8-on-4k", batch(32, 8, 4 * K), _flashinfer(195, 1.0, 1.06)),
        ("wgpu-decode-16x4k", _WGPU_DECODE, _onnx(1018, 7.5, 10)),
        ("wgpu-decode-1x32k", batch(1, 1, 32 * K, device="wgpu"), _onnx(528, 6.5, 9.5)),
        ("wgpu-decode-1x1k", batch(1, 1, K, device="wgpu"), _onnx(28.8, 1.3, 1.9)),
        ("prefill-4x4k", batch(4, 4 * K, 4 * K), _flashinfer(1061, 1.0, 1.25)),
        ("prefill-1x16k", batch(1, 16 * K, 16 * K), _flashinfer(3735, 1.0, 1.15)),
        ("prefill-32x512", batch(32, 512, 512), _flashinfer(308, 1.25, 1.8)),
        ("append-512-on-32k", batch(1, 512, 32 * K), _flashinfer(457, 0.95, 1.1)),
        ("mixed-2k+128x4k", _MIXED, _flashinfer(1041, 1.1, 1.35)),
        ("wgpu-prefill-1x4k", batch(1, 4 * K, 4 * K, device="wgpu"), _onnx(12400, 1.8, 2.6)),
        ("window-1k-16k", batch(1, 16 * K, 16 * K, page_size=None, window=K), _flex(840, 1.25, 1.7)),
        ("blocks-10pct-16k", _BLOCKS, _flex(1209, 1.25, 1.6)),
        ("cascade-128x(16k+256)", _CASCADE, Ratio("flashinfer cascade", 428, 2.5, 4.5)),
        ("decode-64x4k-fp8", batch(64, 1, 4 * K, kv_dtype="float8_e4m3fn"), _flashinfer(202, 1.0, 1.1)),
        ("decode-64x4k-int8", batch(64, 1, 4 * K, kv_dtype="int8"), _flashinfer(202, 0.95, 1.08)),
    ):
        yield Workload(name, partial(case, problem), bar)


def _extra() -> Iterator[Workload]:
    mma = batch(4, 4 * K, 4 * K, kernel="mma")
    yield Workload("prefill-4x4k-mma", partial(case, mma, peers=False), Limit(mma.flops / 280e6), "extra")
    for name, kv_dtype in (("fp8", "float8_e4m3fn"), ("int8", "int8")):
        build = partial(case, replace(_WGPU_DECODE, kv_dtype=kv_dtype), peers=False, controls={"f16": _WGPU_DECODE})
        yield Workload(f"wgpu-decode-16x4k-{name}", build, Ratio("f16", None, 1.3), "extra")
    sparse = batch(1, 16 * K, 16 * K, device="wgpu", heads=8, kv_heads=2, page_size=None, causal=False)
    build = partial(case, replace(sparse, block_density=0.1), peers=False, controls={"no mask": sparse})
    yield Workload("wgpu-blocks-10pct-16k", build, Ratio("no mask", None, 5), "extra")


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


WORKLOADS = [*_standard(), *_extra(), *_sweep()]
