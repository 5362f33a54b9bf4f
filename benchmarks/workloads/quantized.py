"""Quantised weights: whole models with random weights, and single products."""

import itertools
from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import baracuda as bc
from baracuda import models
from baracuda.backends import HOST
from baracuda.conformance.cases.weights import random_weight
from baracuda.models.placement import Placement
from baracuda.models.tensors import Conversion

from ..data import Random, default_dtype, to_numpy
from ..peers import llama_cpp, vllm_engine
from ..serving import LLAMA_3_8B, STEP_CONTEXT, first_token_us
from ..timing import device_us, torch_us
from ..workload import OURS, Case, Ratio, Workload, expect_close, spread
from . import experts
from .engine import Timed, checked_us, decode_us, served_us
from .linear import linear_case

LLAMA_3_2_1B = LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
# A matrix is stacked from a few pieces of this many rows, since rounding billions of values takes minutes.
_PIECE_ROWS, _PIECES = 512, 3
_BLOCK = 128

Shapes = dict[str, tuple[int, ...]]


class SharedWeights:
    """Makes models of any float type over one copy of the quantised matrices."""

    def __init__(
        self, config: models.ModelConfig, source: Callable[[Shapes], tuple[bc.Array | bc.Weight, ...]]
    ) -> None:
        self._config, self._source = config, source
        self._made: dict[tuple[str, ...], tuple[bc.Array | bc.Weight, ...]] = {}

    def model(self, dtype: str) -> models.Model:
        def weights(shapes: Shapes, convert: Conversion | None = None) -> tuple[bc.Array | bc.Weight, ...]:
            if (names := tuple(shapes)) not in self._made:
                self._made[names] = self._source(shapes)
            return tuple(b if isinstance(b, bc.Weight) else bc.dense.cast(b, dtype) for b in self._made[names])

        return models.Model(self._config, weights)


@lru_cache(maxsize=1)
def gguf_weights(path: Path, device_name: str) -> SharedWeights:
    """Rows that follow each other load the file once."""
    checkpoint = models.Checkpoint(path)
    placement, find = Placement.of(checkpoint, device_name, None, None), checkpoint._tensors.get
    return SharedWeights(checkpoint.config, lambda shapes: placement.place({n: find(n, shapes[n]) for n in shapes}))


def rounded_weights(config: dict[str, Any], format: str, device_name: str) -> SharedWeights:
    """As after `quantize=`: the embedding and the head are floats."""
    device, rng, seeds = bc.device(device_name), np.random.default_rng(0), itertools.count()

    @cache
    def piece(rows: int, k: int, variant: int) -> bc.Weight:
        return bc.Weight.quantize(rng.standard_normal((rows, k), np.float32) / 100, format, "cpu")

    def source(shapes: Shapes) -> tuple[bc.Array | bc.Weight, ...]:
        name, (_, *row) = next(iter(shapes.items()))
        rows = sum(shape[0] for shape in shapes.values())
        if not row:
            return (device.array(np.ones(rows, np.float32)),)
        if ".layers." not in name:
            return (Random(device, (rows, *row), default_dtype(device), next(seeds), lambda x: x / 100).array,)
        heights = [min(_PIECE_ROWS, rows - first) for first in range(0, rows, _PIECE_ROWS)]
        return (bc.Weight.concatenate([piece(n, row[0], rng.integers(_PIECES)) for n in heights], device),)

    return SharedWeights(models.ModelConfig.from_dict(config), source)


def _model_us(timed: Timed, config: dict[str, Any], device_name: str, weights: SharedWeights) -> float:
    return checked_us(timed, config, device_name, lambda _config, _device, dtype: weights.model(dtype))


def gguf_case(timed: Timed, config: dict[str, Any], peers: Mapping[str, Any], device_name: str = "wgpu") -> Case:
    """Each peer is a function of the file."""
    path = llama_cpp.random_model(config, "Q4_K")
    return Case(
        lambda: _model_us(timed, config, device_name, gguf_weights(path, device_name)),
        {impl: partial(time_us, path) for impl, time_us in peers.items()},
    )


def rounded_step_case(
    format: str, seqs: int, config: dict[str, Any] = LLAMA_3_8B, context: int = STEP_CONTEXT, device_name: str = "cuda"
) -> Case:
    timed, engine = partial(decode_us, seqs=seqs, context=context), vllm_engine.QUANTIZED[format]

    def start_vllm(impls: Collection[str]) -> None:
        vllm_engine.keep_running([engine for impl in impls if impl != OURS])

    return Case(
        lambda: _model_us(timed, config, device_name, rounded_weights(config, format, device_name)),
        {vllm_engine.OWN: partial(vllm_engine.time_us, engine, partial(vllm_engine.step_us, seqs=seqs))},
        prepare=start_vllm,
    )


def _fp8(rng: np.random.Generator, *shape: int) -> Any:
    return rng.standard_normal(shape, np.float32).astype(ml_dtypes.float8_e4m3fn)


def fp8_linear_case(device_name: str, rows: int = 4096, n: int = 28_672, k: int = 4096, repeats: int = 28) -> Case:
    """The weights have one scale, and are `repeats` copies of some rows."""
    device, scale = bc.device(device_name), 1 / 64
    x, values = Random(device, (rows, k), "float8_e4m3fn", 1), _fp8(np.random.default_rng(2), n // repeats, k)

    def check(out: Any) -> None:
        for row in spread(rows):
            expect_close(to_numpy(out[row]), np.tile(values.astype(np.float32) @ x.rows(row), repeats) * scale, 0.01)

    def ours() -> float:
        weight = bc.Weight.concatenate([bc.Weight.from_fp8(values, scale, device="cpu")] * repeats, device)
        run = partial(bc.dense.linear, x.array, weight, out=device.empty((rows, n), "bfloat16"))
        check(run())
        return device_us(device, run)

    def scaled_mm() -> float:
        import torch

        weight = torch.tensor(values.view(np.uint8), device="cuda").repeat(repeats, 1).view(torch.float8_e4m3fn)
        scales = [torch.tensor(value, device="cuda") for value in (1.0, scale)]
        run = partial(torch._scaled_mm, x.torch(), weight.T, *scales, out_dtype=torch.bfloat16)
        check(run())
        return torch_us(run)

    return Case(ours, {"torch scaled_mm": scaled_mm} if device.backend == "cuda" else {}, flops=2 * rows * n * k)


def decoded_linear_case(
    format: str, device_name: str, rows: int = 4096, n: int = 28_672, k: int = 4096, repeats: int = 112
) -> Case:
    """A prompt's product, with 16-bit x. The weights are `repeats` copies of some rows."""
    device = bc.device(device_name)

    def ours() -> float:
        x, part = Random(device, (rows, k), default_dtype(device), 1), random_weight(format, (n // repeats, k), HOST)
        weight = bc.Weight.concatenate([part] * repeats, device)
        run = partial(bc.dense.linear, x.array, weight, out=device.empty((rows, n), x.dtype))
        out, values = run(), part.numpy()
        for row in spread(rows):
            expect_close(to_numpy(out[row]), np.tile(values @ x.rows(row), repeats), 0.01)
        return device_us(device, run)

    def bf16() -> float:
        return linear_case(device_name, rows, n, k).ours()

    return Case(ours, controls={"bf16": bf16}, flops=2 * rows * n * k)


def fp8_moe_case(
    device_name: str, tokens: int = 4096, count: int = 128, top: int = 8, k: int = 2048, n: int = 1536
) -> Case:
    """The `count` experts share their codes, and each has its own block scales. Rounding x is part of the time."""
    device, rng = bc.device(device_name), np.random.default_rng(0)
    ids = rng.random((tokens, count)).argsort()[:, :top].astype(np.int32)

    def ours() -> float:
        x, values = Random(device, (tokens, k), default_dtype(device), 1), _fp8(rng, n, k)
        scales = rng.uniform(0.5, 1.5, (count, n // _BLOCK, k // _BLOCK))
        stacked = np.broadcast_to(values, (count, n, k))
        weights = bc.Weight.from_fp8(stacked, scales, block=(_BLOCK, _BLOCK), device=device)
        routing, out = bc.moe_route(device.array(ids), count), device.empty((tokens, top, n), x.dtype)
        run = partial(bc.moe_gemm, x.array, weights, routing, out=out, activations="fp8")
        got = to_numpy(run()).reshape(-1, n)
        for pair in spread(tokens * top):
            matrix = values.astype(np.float32) * np.kron(scales[ids.flat[pair]], np.ones((_BLOCK, _BLOCK)))
            # Rounding x to FP8 moves a result by about 2.7%.
            expect_close(got[pair], matrix @ x.rows(pair // top), 0.04)
        return device_us(device, run)

    def bf16() -> float:
        return experts.moe_case(device_name, tokens, count, top, k, n).ours()

    return Case(ours, controls={"bf16": bf16}, flops=2 * tokens * top * n * k)


def _gguf_step(config: dict[str, Any]) -> Callable[[], Case]:
    peers = {"llama.cpp": partial(llama_cpp.file_step_us, context=STEP_CONTEXT)}
    return partial(gguf_case, partial(decode_us, seqs=1, context=STEP_CONTEXT), config, peers)


def _gguf_first_token(config: dict[str, Any], prompt: int) -> Callable[[], Case]:
    peer = partial(llama_cpp.first_token_us, prompt=prompt)
    peers = {"llama.cpp": partial(peer, matrix_units=False), llama_cpp.WITH_MATRIX_UNITS: peer}
    timed = partial(served_us, partial(first_token_us, prompt=prompt), cache_bytes=1 << 29)
    return partial(gguf_case, timed, config, peers)


_ROWS: list[tuple[str, Callable[[], Case], Ratio | None]] = [
    ("fp8-linear-4096", partial(fp8_linear_case, "cuda"), Ratio(0.85, 1.0)),
    ("fp8-moe-4096tok", partial(fp8_moe_case, "cuda"), Ratio(1.2, 1.7, against="bf16")),
    ("int4-linear-4096", partial(decoded_linear_case, "zeros_4_128", "cuda"), None),
    ("q4k-linear-4096", partial(decoded_linear_case, "Q4_K", "cuda"), None),
    ("int4-step-8b-b1", partial(rounded_step_case, "int4", 1), Ratio(1.2, 1.7)),
    ("int4-step-8b-b16", partial(rounded_step_case, "int4", 16), Ratio(1.0, 1.4)),
    ("fp8-step-8b-b1", partial(rounded_step_case, "fp8", 1), Ratio(1.05, 1.3)),
    ("wgpu-step-1b-q4k", _gguf_step(LLAMA_3_2_1B), Ratio(0.8, 1.2)),
    ("wgpu-step-8b-q4k", _gguf_step(LLAMA_3_8B), Ratio(1.0, 1.5)),
    ("wgpu-first-512-8b-q4k", _gguf_first_token(LLAMA_3_8B, 512), Ratio(1.2, 2, aside=(llama_cpp.WITH_MATRIX_UNITS,))),
]
WORKLOADS = [Workload(name, build, bar, "quantized") for name, build, bar in _ROWS]
