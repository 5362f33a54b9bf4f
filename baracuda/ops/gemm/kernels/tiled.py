"""The SIMT GEMM, for many rows without tensor cores."""

from ....backends import Limits
from ....kernel import Kernel
from ..spec import GemmDesc, GemmShape
from .base import GemmKernel, Tiling, fit, tokens_per_expert


class Tiled(GemmKernel):
    name = "tiled"

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        return "CUDA for a gate" if desc.gated and limits.backend != "cuda" else None

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        tokens = fit(tokens_per_expert(desc, shape), (16, 32, 64, 128) if limits.backend == "wgpu" else (64, 128))
        if limits.software or shape.rows * shape.n < 128 * 128 * limits.multiprocessors or tokens < 128:
            return Tiling(min(tokens, 64), 64, threads=256)
        return Tiling(128, 128, threads=256)

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        return self._kernel(desc, tiling, stays_in_bounds=True)
