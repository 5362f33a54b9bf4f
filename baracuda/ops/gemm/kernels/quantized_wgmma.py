"""Hopper's GEMM for quantised weights and many tokens. It decodes them in registers, as wgmma's A operand."""

from dataclasses import dataclass

from ....arithmetic import ceil_div, round_up
from ....backends import Limits
from ....kernel import Kernel
from ....quantized import Encoding
from ..spec import GemmDesc, GemmShape
from .base import BLOCK_K, Tiling, fit, has_tensor_cores, tokens_per_expert
from .staged_rows import StagedRows
from .wgmma import Wgmma, count_waves, with_stages, x_maps

# A stage holds two panels of x, so that the usual group of 128 is scaled once.
_BLOCK_K = 2 * BLOCK_K
# Two consumers, one of which multiplies while the other decodes and scales, and a producer.
_COLUMNS, _THREADS = 128, 384
# A panel must start on this many bytes.
_SWIZZLE_BYTES = 1024
# Up to this many tokens, `quantized_mma` is as fast.
_FEW_TOKENS = 32
# An H100's time for a stage, by the tile's tokens, and for a cluster's reduction.
_STAGE_US, _REDUCTION_US = {64: 0.8, 128: 1.0}, 3


@dataclass(frozen=True)
class DecodingTiling(Tiling):
    """A stage holds `weight_bytes` of rows as they are stored, and then x."""

    weight_bytes: int = 0

    @property
    def stage_bytes(self) -> int:
        return self.weight_bytes + 2 * self.tokens * _BLOCK_K


class QuantizedWgmma(Wgmma):
    name = "quantized_wgmma"

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        if desc.encoding is None or limits.arch != 90 or not has_tensor_cores(desc, limits):
            return "a quantised Weight and 16-bit x on an sm_90 CUDA device"
        return None if desc.aligned and shape.k else "rows of x and of the weights that start on 16 bytes"

    def suits(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> bool:
        return tokens_per_expert(desc, shape) > _FEW_TOKENS

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        assert desc.encoding is not None
        weight_bytes = round_up(4 * _COLUMNS * _staged(desc.encoding).row_words, _SWIZZLE_BYTES)

        def tiled(tokens: int, split_k: int) -> Tiling:
            return with_stages(DecodingTiling(tokens, _COLUMNS, _THREADS, 0, split_k, weight_bytes), limits)

        def microseconds(tiling: Tiling) -> float:
            stages = ceil_div(shape.k, _BLOCK_K * tiling.split_k)
            tile_us = stages * _STAGE_US[tiling.tokens] + _REDUCTION_US * (tiling.split_k > 1)
            return count_waves(shape, tiling, limits) * tile_us

        if desc.grouped:
            return tiled(fit(tokens_per_expert(desc, shape), tuple(_STAGE_US)), 1)
        return min((tiled(tokens, split_k) for tokens in _STAGE_US for split_k in (1, 2, 3)), key=microseconds)

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        assert desc.encoding is not None
        x, tail = x_maps(desc, tiling, BLOCK_K)
        options, staged = self._options(desc, tiling), _staged(desc.encoding)
        return self._kernel(desc, tiling, x=x, more=tail, fp8=False, stages_scales=False, staged=staged, **options)


def _staged(encoding: Encoding) -> StagedRows:
    return StagedRows(encoding, _BLOCK_K, max_run=_BLOCK_K)
