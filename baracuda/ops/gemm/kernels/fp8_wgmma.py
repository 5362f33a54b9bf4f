"""Hopper's GEMM for FP8 weights and FP8 x, which it rounds first if it may."""

import functools
from dataclasses import astuple, dataclass, replace

from ....arithmetic import ceil_div
from ....backends import Argument, Limits
from ....dtypes import E4M3, F32, U32, DType
from ....kernel import Buffer, Kernel, Scalar, TensorMap
from ...alignment import MAX_VECTOR_BYTES
from ...call import Call
from ..spec import Gemm, GemmDesc, GemmShape
from .base import Tiling, fit, tokens_per_expert
from .wgmma import Wgmma, fastest, linear_tilings, staged_tiling, with_stages, x_maps

# The values of K in a stage, which share their scales.
_BLOCK_K = 128
# Room for a scale for each column. Stages must start on this many bytes.
_SCALE_BYTES = 1024
# With no more tokens than this a product waits for the weights, so rounding x gains nothing.
_FEW_TOKENS = 32
# (tokens, columns). Tiles between these leave the tensor cores idle while their sums are scaled.
_LARGE_TILES = ((64, 64), (128, 64), (128, 256))


@dataclass(frozen=True)
class ScaledTiling(Tiling):
    """A stage also holds its columns' scales."""

    @property
    def stage_bytes(self) -> int:
        return super().stage_bytes + _SCALE_BYTES


@functools.cache
def _rounding(dtype: DType) -> Kernel:
    buffers = Buffer("x", dtype), Buffer("rounded", E4M3, write=True), Buffer("scales", F32, write=True)
    arguments: list[Argument] = [*buffers, Scalar("k"), Scalar("x_stride", "index")]
    return Kernel("gemm/round_to_fp8", arguments, threads=256, overlaps_previous=True, dtype=dtype)


class Fp8Wgmma(Wgmma):
    name = "fp8_wgmma"
    takes_fp8 = True

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        if limits.arch != 90 or desc.encoding is None or desc.encoding.levels != "e4m3":
            return "FP8 weights on an sm_90 CUDA device"
        if desc.encoding.group % _BLOCK_K:
            return f"a scale for each row, or for a multiple of {_BLOCK_K} values"
        if desc.gated:
            return "no gate"
        if desc.x != E4M3 and desc.activations != "fp8":
            return "FP8 x, or activations='fp8'"
        if not desc.aligned or shape.k % MAX_VECTOR_BYTES:
            return "rows of x and of the weights that start on 16 bytes and are a multiple of 16 long"
        return None

    def suits(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> bool:
        return desc.x == E4M3 or tokens_per_expert(desc, shape) > _FEW_TOKENS

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        assert desc.encoding is not None
        if not desc.grouped:
            # A stage takes as long as one of 16-bit values, which has half as many.
            tiling = fastest(
                linear_tilings(shape.rows, limits, _LARGE_TILES), replace(shape, k=ceil_div(shape.k, 2)), limits
            )
        elif (needed := tokens_per_expert(desc, shape)) > 64:
            # A step's sums leave no registers for more tokens.
            tiling = staged_tiling(128, 256, 1, limits)
        else:
            tiling = staged_tiling(fit(needed, (32, 64)), 64, 1, limits)
        return with_stages(ScaledTiling(*astuple(tiling)), limits) if desc.encoding.group else tiling

    def prepare(self, call: Call, gemm: Gemm, desc: GemmDesc) -> Gemm:
        if desc.x == E4M3:
            return gemm
        x, (rows, k) = gemm.x, gemm.x.shape
        rounded, scales = call.scratch(x.shape, E4M3), call.scratch(rows, F32)
        call.launch(_rounding(desc.x), rows, x=x, rounded=rounded, scales=scales, k=k, x_stride=x.strides[0])
        return replace(gemm, x=rounded, x_scales=scales)

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        is_rounded = desc.x != E4M3
        codes = TensorMap("codes", (1, tiling.columns, _BLOCK_K // U32.itemsize))
        x, tail = x_maps(desc, tiling, _BLOCK_K)
        return self._kernel(
            replace(desc, x=E4M3),
            tiling,
            x=x,
            more=[codes, *tail, *[Buffer("x_scales", F32)] * is_rounded],
            is_rounded=is_rounded,
            stages_scales=isinstance(tiling, ScaledTiling),
            **self._options(desc, tiling),
        )
