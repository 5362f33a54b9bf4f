"""Choosing a product kernel and its tiles from the problem's size and the device's limits."""

import functools
import math
from dataclasses import dataclass, replace

from ... import dtypes
from ...backends import Argument, Limits
from ...dtypes import DType
from ...kernel import Buffer, Kernel, Scalar, TensorMap
from .spec import Form

FAMILIES = ("gemv", "tiled", "mma", "wgmma")
# A stage of the tensor-core kernels holds 64 values of K for each column and token.
_STAGE_DEPTH = 64
_LINE_BYTES = 128
# (tokens, columns) for more than 64 rows of one matrix.
_WGMMA_TILES = ((64, 64), (128, 64), (128, 128), (96, 256), (128, 256))


@dataclass(frozen=True)
class Size:
    """`rows` counts tokens, or token-expert pairs."""

    rows: int
    n: int
    k: int
    experts: int = 1


@dataclass(frozen=True)
class Tiling:
    """A block computes `tokens` x `columns`; `split` blocks divide K."""

    family: str
    tokens: int
    columns: int
    threads: int
    stages: int = 0
    split: int = 1


def families(form: Form, size: Size, limits: Limits) -> tuple[str, ...]:
    """The kernel families that can serve the problem, slowest for many rows first."""
    if limits.backend == "cpu":
        return ()
    if limits.arch < 80 or form.x.itemsize != 2:
        return FAMILIES[:2]
    return FAMILIES if limits.arch == 90 and form.aligned and size.k else FAMILIES[:3]


@functools.lru_cache(maxsize=1024)
def choose(form: Form, size: Size, limits: Limits, family: str | None = None) -> Tiling:
    if family is None:
        family = families(form, size, limits)[-1]
        # A GEMV reads an expert again for each of its pairs, so it wins while few pairs share one.
        if form.routed:
            few = size.rows <= (2 * size.experts if family == "tiled" else max(2, size.experts // 4))
        elif family == "tiled":
            # Too few tiles to fill the chip would each walk the whole of K alone.
            few = size.rows <= 16 or (size.rows <= 64 and size.rows * size.n <= 2048 * limits.multiprocessors)
        else:
            few = size.rows <= 2
        family = "gemv" if few else family
    return {"gemv": _gemv, "tiled": _tiled, "mma": _mma, "wgmma": _wgmma}[family](form, size, limits)


def grid(form: Form, size: Size, tiling: Tiling, limits: Limits) -> int:
    """Enough blocks for any routing."""
    down = -(-size.rows // tiling.tokens)
    if form.routed and tiling.family != "gemv":
        down = size.rows // tiling.tokens + size.experts + 1
        down = down if limits.backend == "wgpu" else min(down, size.rows)
    tiles = down * -(-size.n // tiling.columns)
    if tiling.family == "wgmma" and tiling.split == 1:
        # No more blocks than the rounds need, so that all end together.
        slots = limits.multiprocessors
        return min(tiles, slots) if form.routed else -(-tiles // -(-tiles // slots))
    return tiles * tiling.split


def _fit(needed: float, choices: tuple[int, ...]) -> int:
    return next((choice for choice in choices if choice >= needed), choices[-1])


def _tokens_of_an_expert(form: Form, size: Size) -> float:
    """With room for the spread of a random routing."""
    mean = size.rows / size.experts
    return min(size.rows, mean + 2 * mean**0.5) if form.routed else size.rows


def _gemv(form: Form, size: Size, limits: Limits) -> Tiling:
    tokens = 1 if form.routed else _fit(size.rows, (1, 2, 4))
    if limits.backend == "wgpu":
        # A software adapter pays for each barrier and gains nothing from many threads.
        if limits.software:
            return Tiling("gemv", tokens, 32, 32)
        return Tiling("gemv", tokens, 32, 256) if form.transposed else Tiling("gemv", tokens, 4, 64)
    piece = 16 // form.weight.itemsize
    if form.transposed:
        return Tiling("gemv", tokens, 4 * piece, 256)
    return Tiling("gemv", tokens, 4, _fit(size.k / piece / 2, (32, 64, 128, 256)))


def _tiled(form: Form, size: Size, limits: Limits) -> Tiling:
    tokens = _fit(_tokens_of_an_expert(form, size), (16, 32, 64, 128) if limits.backend == "wgpu" else (64, 128))
    if limits.software or size.rows * size.n < 128 * 128 * limits.multiprocessors or tokens < 128:
        return Tiling("tiled", min(tokens, 64), 64, 256)
    return Tiling("tiled", 128, 128, 256)


def _mma(form: Form, size: Size, limits: Limits) -> Tiling:
    tokens = _fit(_tokens_of_an_expert(form, size), (16, 32, 64, 128))
    down = max(min(size.rows, size.experts), -(-size.rows // tokens))
    if tokens == 128 and down * size.n >= 128 * limits.multiprocessors:
        return Tiling("mma", 128, 128, 256, stages=3)
    tokens = min(tokens, 64)
    if down * size.n >= 2 * 64 * limits.multiprocessors:
        return Tiling("mma", tokens, 64, 128, stages=4)
    return Tiling("mma", tokens, 32, 128, stages=6)


def _wgmma(form: Form, size: Size, limits: Limits) -> Tiling:
    needed = _tokens_of_an_expert(form, size)
    if form.routed and needed > 64:
        return _with_stages(Tiling("wgmma", 160, 256, 384), limits)
    if form.routed:
        return _with_stages(Tiling("wgmma", _fit(needed, (32, 64)), 64, 256), limits)
    return min(linear_tilings(size.rows, limits), key=lambda tiling: _microseconds(size, tiling, limits))


def linear_tilings(rows: int, limits: Limits) -> list[Tiling]:
    """Hopper's choices for one matrix. Few rows stream it fastest through narrow tiles, each with one deep ring."""
    tiles = _WGMMA_TILES if rows > 64 else ((_fit(rows, (16, 32, 64)), 64),)
    return [
        _with_stages(Tiling("wgmma", tokens, columns, 384 if columns > 128 else 256, split=split), limits)
        for tokens, columns in tiles
        for split in ((1, 2, 4, 8) if tokens <= 64 else (1, 2) if columns <= 128 else (1,))
    ]


def _microseconds(size: Size, tiling: Tiling, limits: Limits) -> float:
    """An estimate for the wgmma kernel from an H100's rates, good enough to rank tilings."""
    area, blocks = tiling.tokens * tiling.columns, -(-size.rows // tiling.tokens) * -(-size.n // tiling.columns)
    # Large clusters do not pack onto all the multiprocessors.
    usable = limits.multiprocessors * (1 if tiling.split <= 2 else 0.75)
    rounds = math.ceil(blocks * tiling.split / usable)
    multiplying, filling, waiting = area / 49_000, (tiling.tokens + tiling.columns) / 730, 0.16
    steps = rounds * size.k / _STAGE_DEPTH / tiling.split * max(multiplying, filling, waiting)
    reading = 2 * size.n * size.k / 3e6
    writing = rounds * (area / 12_000 if tiling.split == 1 else 2 + area / 6_000)
    return max(steps, reading) + 0.1 * min(steps, reading) + writing


def _with_stages(tiling: Tiling, limits: Limits) -> Tiling:
    """As many stages as fit."""
    stages = (limits.shared_bytes - _turning_bytes(tiling)) // _stage_bytes(tiling)
    return replace(tiling, stages=stages)


def _stage_bytes(tiling: Tiling) -> int:
    """With its two barriers."""
    return (tiling.tokens + tiling.columns) * _LINE_BYTES + 16


def _turning_bytes(tiling: Tiling) -> int:
    """Where a persistent block turns 16 tokens' sums round, while the ring already fills for the next tile."""
    groups = tiling.threads // 128 - 1
    return 16 * (tiling.columns + 4 * groups) * 4 if tiling.family == "wgmma" and tiling.split == 1 else 0


def _quads_of(name: str, dtype: DType, form: Form) -> Buffer:
    return Buffer(name, dtype, word=("vec4<f32>" if dtype.itemsize == 4 else "vec2<u32>") if form.aligned else None)


def _arguments(form: Form, tiling: Tiling) -> list[Argument]:
    arguments: list[Argument] = [_quads_of("x", form.x, form), _quads_of("weights", form.weight, form)]
    if tiling.family == "wgmma":
        arguments[1] = TensorMap("weights", (1, 64 if form.transposed else tiling.columns, 64))
        if not form.routed:
            arguments[0] = TensorMap("x", (tiling.tokens, _STAGE_DEPTH))
    arguments.append(Buffer("out", form.out, write=True, word="atomic<u32>" if form.splits_words else None))
    optional = {"bias": form.bias, "residual": form.residual, "scales": form.scales}
    arguments += [Buffer(name, dtype) for name, dtype in optional.items() if dtype is not None]
    if form.routed:
        arguments += [Buffer(name, dtypes.I32) for name in ("pairs", "expert_ids", "offsets")]
        arguments += [Scalar(name) for name in ("experts", "first_expert", "end_expert", "sorted")]
    arguments += [Scalar(name) for name in ("rows", "n", "k", "rows_per_x")]
    return arguments + [Scalar(f"{name}_stride", "index") for name in ("x", "expert", "weight", "out", "residual")]


@functools.cache
def product_kernel(form: Form, tiling: Tiling) -> Kernel:
    # Fine steps where tiles are mostly that full, coarse ones below.
    narrower = [width for width in (16, 32, 64, 96, 112, 128, 144) if form.routed and width < tiling.tokens]
    return Kernel(
        f"moe/{tiling.family}",
        _arguments(form, tiling),
        threads=tiling.threads,
        shared_bytes=tiling.stages * _stage_bytes(tiling) + _turning_bytes(tiling),
        cluster=tiling.split,
        overlaps_previous=tiling.family in ("gemv", "wgmma"),
        stays_in_bounds=tiling.family == "tiled",
        form=form,
        tiling=tiling,
        widths=[*narrower, tiling.tokens],
    )
