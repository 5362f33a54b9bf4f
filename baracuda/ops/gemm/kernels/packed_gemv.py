"""The WGSL GEMV for quantised weights, which it decodes in registers."""

from dataclasses import dataclass

from ....backends import Limits
from ....kernel import Kernel
from ....quantized.encoding import CHUNK
from ..spec import GemmDesc, GemmShape
from .base import Tiling, fit
from .gemv import Gemv

_THREADS = 128


@dataclass(frozen=True)
class TeamTiling(Tiling):
    """Teams of `lanes` threads divide the columns, and a team's threads divide K."""

    lanes: int = 1


class PackedGemv(Gemv):
    name = "packed_gemv"

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        return None if limits.backend == "wgpu" and desc.encoding is not None else "quantised weights on wgpu"

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        if limits.software:
            # It compiles slowly, so a thread has the least work.
            return TeamTiling(1, 16, threads=32, lanes=8)
        tokens = 1 if desc.grouped else fit(shape.rows, (1, 2, 4))
        lanes = fit(shape.k / CHUNK, (8, 16, 32, 64))
        return TeamTiling(tokens, _THREADS // lanes * 4, _THREADS, lanes=lanes)

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        return self._kernel(desc, tiling, by_eights=True, stays_in_bounds=True)
