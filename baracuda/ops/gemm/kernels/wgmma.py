"""The persistent, warp-specialised GEMM of Hopper: wgmma fed by TMA, with split-K over a cluster."""

import math
from dataclasses import replace
from typing import Any

from ....arithmetic import ceil_div
from ....backends import Limits
from ....dtypes import F32
from ....kernel import Kernel, TensorMap
from ..spec import Gemm, GemmDesc, GemmShape
from .base import BLOCK_K, GemmKernel, Tiling, fit, has_tensor_cores, tokens_per_expert

_WARPGROUP = 128
# The columns of one wgmma, which are its 64 rows.
_PANEL_COLUMNS = 64
# A stage's full and empty mbarriers.
_BARRIER_BYTES = 2 * 8
# The epilogue transposes this many tokens at a time, in rows padded against bank conflicts.
_EPILOGUE_TOKENS, _EPILOGUE_PADDING = 16, 4
# (tokens, columns) for more than 64 rows of one matrix. There are many, so that one fills the card evenly.
_LARGE_TILES = (
    *((tokens, 64) for tokens in (64, 96, 128, 160, 192)),
    *((tokens, 128) for tokens in (128, 192)),
    *((tokens, 192) for tokens in (64, 96, 128)),
    *((tokens, 256) for tokens in (96, 128, 160)),
)
# By a tile's columns, the warpgroups that multiply. Each has one panel or two.
_CONSUMERS = {64: 1, 128: 1, 192: 3, 256: 2}
# The wgmma widths for a grouped tile that is not full: fine steps near the usual fill, coarse ones below.
_PARTIAL_WIDTHS = (16, 32, 64, 96, 112, 128, 144)


class Wgmma(GemmKernel):
    name = "wgmma"

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        if desc.encoding is not None:
            return "weights that are not quantised"
        if limits.arch != 90 or not has_tensor_cores(desc, limits):
            return "16-bit x on an sm_90 CUDA device"
        if not (desc.aligned and shape.k):
            return "rows of x and of the weights that start on 16 bytes and are a positive multiple of 8 long"
        return None

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        if not desc.grouped:
            return fastest(linear_tilings(shape.rows, limits), shape, limits)
        needed = tokens_per_expert(desc, shape)
        return (
            staged_tiling(160, 256, 1, limits) if needed > 64 else staged_tiling(fit(needed, (32, 64)), 64, 1, limits)
        )

    def own_values(self, gemm: Gemm, tiling: Tiling) -> dict[str, Any]:
        return {} if gemm.grouping else {"x_tail": gemm.x[(len(gemm.x) - 1) // tiling.tokens * tiling.tokens :]}

    def grid(self, desc: GemmDesc, shape: GemmShape, tiling: Tiling, limits: Limits) -> int:
        tiles = super().grid(desc, shape, tiling, limits)
        if tiling.split_k > 1:
            return tiles * tiling.split_k
        if desc.grouped:
            return min(tiles, limits.multiprocessors)
        # The fewest blocks that take the same number of waves, which evens out the last wave.
        return ceil_div(tiles, ceil_div(tiles, limits.multiprocessors))

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        weights_tile = (1, BLOCK_K, _PANEL_COLUMNS) if desc.transposed else (1, tiling.columns, BLOCK_K)
        halves = TensorMap("halves", (2, tiling.columns // _consumers(tiling) // 2, BLOCK_K))
        x, tail = x_maps(desc, tiling, BLOCK_K)
        return self._kernel(
            desc,
            tiling,
            x=x,
            weights=halves if desc.gated else TensorMap("weights", weights_tile),
            more=tail,
            fp8=False,
            stages_scales=False,
            **self._options(desc, tiling),
        )

    def _options(self, desc: GemmDesc, tiling: Tiling) -> dict[str, Any]:
        partial_widths = [width for width in _PARTIAL_WIDTHS if desc.grouped and width < tiling.tokens]
        return {
            "shared_bytes": tiling.stages * (tiling.stage_bytes + _BARRIER_BYTES) + _epilogue_bytes(tiling),
            "cluster": tiling.split_k,
            "overlaps_previous": True,
            "widths": [*partial_widths, tiling.tokens],
            "epilogue_tokens": _EPILOGUE_TOKENS,
            "epilogue_padding": _EPILOGUE_PADDING,
        }


def x_maps(desc: GemmDesc, tiling: Tiling, block_k: int) -> tuple[TensorMap | None, list[TensorMap]]:
    """For whole tiles of rows, and for the last. TMA takes far longer over rows that are out of bounds."""
    tile = tiling.tokens, block_k
    return (None, []) if desc.grouped else (TensorMap("x", tile), [TensorMap("x_tail", tile, fits_rows=True)])


def fastest(tilings: list[Tiling], shape: GemmShape, limits: Limits) -> Tiling:
    return min(tilings, key=lambda tiling: _microseconds(shape, tiling, limits))


def linear_tilings(rows: int, limits: Limits, large: tuple[tuple[int, int], ...] = _LARGE_TILES) -> list[Tiling]:
    """The candidates for one matrix. For few rows, narrow tiles with deep pipelines read it fastest."""
    tiles = large if rows > 64 else ((fit(rows, (16, 32, 64)), 64),)
    return [
        staged_tiling(tokens, columns, split_k, limits)
        for tokens, columns in tiles
        for split_k in ((1, 2, 4, 8) if tokens <= 64 else (1, 2) if columns <= 128 else (1,))
    ]


def _consumers(tiling: Tiling) -> int:
    return tiling.threads // _WARPGROUP - 1


def staged_tiling(tokens: int, columns: int, split_k: int, limits: Limits) -> Tiling:
    """One producer warpgroup beside the consumers."""
    return with_stages(Tiling(tokens, columns, (1 + _CONSUMERS[columns]) * _WARPGROUP, split_k=split_k), limits)


def with_stages(tiling: Tiling, limits: Limits) -> Tiling:
    """As many as fit."""
    stages = (limits.shared_bytes - _epilogue_bytes(tiling)) // (tiling.stage_bytes + _BARRIER_BYTES)
    return replace(tiling, stages=stages)


def _epilogue_bytes(tiling: Tiling) -> int:
    """A persistent block's stages already fill for its next tile. A cluster has one tile, and reuses them."""
    row_bytes = (tiling.columns + _consumers(tiling) * _EPILOGUE_PADDING) * F32.itemsize
    return _EPILOGUE_TOKENS * row_bytes if tiling.split_k == 1 else 0


def count_waves(shape: GemmShape, tiling: Tiling, limits: Limits) -> int:
    """For one matrix. Large clusters do not pack onto all the multiprocessors."""
    tiles = ceil_div(shape.rows, tiling.tokens) * ceil_div(shape.n, tiling.columns)
    return math.ceil(tiles * tiling.split_k / (limits.multiprocessors * (1 if tiling.split_k <= 2 else 0.75)))


def _microseconds(shape: GemmShape, tiling: Tiling, limits: Limits) -> float:
    """An estimate from an H100's rates, good enough to rank tilings."""
    area, waves = tiling.tokens * tiling.columns, count_waves(shape, tiling, limits)
    mma_time, load_time, latency = area / 56_000, (tiling.tokens + tiling.columns) / 1100, 0.12
    mainloop = waves * shape.k / BLOCK_K / tiling.split_k * (max(mma_time, load_time, latency) + 0.1 * load_time)
    dram_time = 2 * shape.n * shape.k / 3e6
    epilogue = waves * (0.6 + area / 10_000 if tiling.split_k == 1 else 3.6 + area / 4_000)
    return max(mainloop, dram_time) + 0.1 * min(mainloop, dram_time) + epilogue
