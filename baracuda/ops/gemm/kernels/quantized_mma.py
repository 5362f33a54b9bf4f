"""The GEMM of quantised weights on mma.sync tensor cores, which decodes them in registers."""

from dataclasses import dataclass, replace
from typing import Any

from ....arithmetic import ceil_div
from ....backends import Limits
from ....dtypes import F32
from ....kernel import Kernel
from ....quantized.encoding import CHUNK, Encoding
from ..spec import GemmDesc, GemmShape
from .base import GemmKernel, Tiling, fit, has_tensor_cores, tokens_per_expert
from .staged_rows import StagedRows

_MAX_STAGES = 4
_MAX_RUN = 64
# The epilogue's rows are padded against bank conflicts.
_EPILOGUE_PADDING = 4


@dataclass(frozen=True)
class DeepTiling(Tiling):
    """A stage holds `block_k` values of K, which `threads / columns` warps divide."""

    block_k: int = 0


class _Stage(StagedRows):
    """The weights' rows and then the tokens', whose pitch also puts the rows of a warp's load in different banks."""

    def __init__(self, encoding: Encoding, tiling: DeepTiling) -> None:
        super().__init__(encoding, tiling.block_k, _MAX_RUN)
        self.lane_quads = 2 if self.run >= CHUNK else 1
        self.x_pitch = tiling.block_k + 16 * self.lane_quads
        self.nbytes = 4 * tiling.columns * self.row_words + 2 * tiling.tokens * self.x_pitch


class QuantizedMma(GemmKernel):
    name = "quantized_mma"

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        able = desc.encoding is not None and has_tensor_cores(desc, limits)
        return None if able else "a quantised Weight and 16-bit x on a CUDA device from sm_80 on"

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        """The widest tile that still gives every multiprocessor work. The narrower it is, the more warps divide K."""
        assert desc.encoding is not None
        tokens = fit(tokens_per_expert(desc, shape), (16, 32, 64) if desc.grouped else (2, 8, 16, 32, 64))
        tiles_m = max(min(shape.rows, shape.experts), ceil_div(shape.rows, tokens))
        columns = next((width for width in (128, 64) if tiles_m * shape.n >= 1.5 * width * limits.multiprocessors), 32)
        threads = 256 if tokens <= 16 else 128
        warp_k = 128 if tokens <= 8 or columns == threads else 64
        tiling = DeepTiling(tokens, columns, threads, block_k=warp_k * threads // columns)
        # Two blocks share a multiprocessor, if there are that many. One that is alone needs as many warps as two.
        is_alone = tiles_m * shape.n <= columns * limits.multiprocessors
        if is_alone and tokens <= 16:
            deeper = replace(tiling, threads=2 * threads, block_k=2 * tiling.block_k)
            if 2 * deeper.block_k <= shape.k and 3 * _Stage(desc.encoding, deeper).nbytes <= limits.shared_bytes:
                tiling = deeper
        if 2 * _Stage(desc.encoding, tiling).nbytes > limits.shared_bytes:
            tiling = replace(tiling, block_k=tiling.block_k // 2)
        stages = limits.shared_bytes // (1 if is_alone else 2) // _Stage(desc.encoding, tiling).nbytes
        return replace(tiling, stages=max(2, min(_MAX_STAGES, stages)))

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        assert desc.encoding is not None and isinstance(tiling, DeepTiling)
        stage = _Stage(desc.encoding, tiling)
        # The epilogue reuses the stages, for each warp's sums.
        sums = tiling.threads // tiling.columns * tiling.tokens * (tiling.columns + _EPILOGUE_PADDING)
        shared_bytes = max(tiling.stages * stage.nbytes, sums * F32.itemsize)
        options: dict[str, Any] = {
            "shared_bytes": shared_bytes,
            "min_blocks": 1 if tiling.threads > 256 else 2,
            "staged": stage,
        }
        return self._kernel(desc, tiling, overlaps_previous=True, **options)
