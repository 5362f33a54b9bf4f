"""The WGSL GEMM for many rows that rounds x to int8, and multiplies it with the weights' codes as integers."""

import functools
from dataclasses import replace

from ....arithmetic import ceil_div
from ....backends import Argument, Limits
from ....dtypes import U32, DType
from ....kernel import Buffer, Kernel, Scalar
from ....quantized.encoding import CHUNK
from ...call import Call
from ..spec import Gemm, GemmDesc, GemmShape
from .base import Tiling, operand, tokens_per_expert
from .tiled import Tiled

# A chunk of rounded x is its 32 codes, then its scale and three sums.
_CHUNK_WORDS = 12
_ROUNDING_THREADS = 64
# From this K on, rounded x is no larger than x, so it fits a binding if x does.
_MIN_K = 4 * CHUNK


@functools.cache
def _rounding(dtype: DType, aligned: bool) -> Kernel:
    buffers = operand("x", dtype, aligned), Buffer("rounded", U32, write=True, word="vec4<u32>")
    arguments: list[Argument] = [*buffers, Scalar("rows", "u32"), Scalar("k"), Scalar("x_stride", "index")]
    return Kernel("gemm/round_to_int8", arguments, threads=_ROUNDING_THREADS, dtype=dtype, aligned=aligned)


class Int8Tiled(Tiled):
    name = "int8_tiled"

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        if limits.backend != "wgpu" or desc.encoding is None or desc.encoding.levels != "int":
            return "integer weights on wgpu"
        return None if desc.activations == "int8" else "activations='int8'"

    def suits(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> bool:
        return limits.integer_dots and shape.k >= _MIN_K

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        """Its tiles lose more speed by having few tokens than few columns."""
        tiling, fills_device = (
            super().tiling(desc, shape, limits),
            shape.rows * shape.n >= 128 * 64 * limits.multiprocessors,
        )
        is_tall = fills_device and not limits.software and tokens_per_expert(desc, shape) > 64
        return replace(tiling, tokens=128) if is_tall else tiling

    def prepare(self, call: Call, gemm: Gemm, desc: GemmDesc) -> Gemm:
        x, (rows, k) = gemm.x, gemm.x.shape
        chunks = ceil_div(k, CHUNK)
        rounded, grid = call.scratch((rows, chunks * _CHUNK_WORDS), U32), ceil_div(rows * chunks, _ROUNDING_THREADS)
        call.launch(_rounding(desc.x, desc.aligned), grid, x=x, rounded=rounded, rows=rows, k=k, x_stride=x.strides[0])
        return replace(gemm, x=rounded)

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        x, weights = Buffer("x", U32, word="vec4<u32>"), Buffer("weights", U32)
        return self._kernel(desc, tiling, x, weights, stays_in_bounds=True)
