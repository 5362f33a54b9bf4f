"""The GEMM on mma.sync tensor cores, fed by cp.async."""

from ....arithmetic import ceil_div
from ....backends import Limits
from ....kernel import Kernel
from ..spec import GemmDesc, GemmShape
from .base import GemmKernel, Tiling, fit, has_tensor_cores, tokens_per_expert


class Mma(GemmKernel):
    name = "mma"

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        if desc.encoding is not None:
            return "weights that are not quantised"
        return None if has_tensor_cores(desc, limits) else "16-bit x on a CUDA device from sm_80 on"

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        """The widest tile that still gives every multiprocessor work."""
        tokens = fit(tokens_per_expert(desc, shape), (16, 32, 64, 128))
        tiles_m = max(min(shape.rows, shape.experts), ceil_div(shape.rows, tokens))
        if tokens == 128 and tiles_m * shape.n >= 128 * limits.multiprocessors:
            return Tiling(128, 128, threads=256, stages=3)
        tokens = min(tokens, 64)
        if tiles_m * shape.n >= 2 * 64 * limits.multiprocessors:
            return Tiling(tokens, 64, threads=128, stages=4)
        return Tiling(tokens, 32, threads=128, stages=6)

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        # The epilogue reuses the stages.
        return self._kernel(desc, tiling, shared_bytes=tiling.stages * tiling.stage_bytes)
