"""The GEMV, for few rows: bound by reading the weights."""

from ....backends import Limits
from ....kernel import Kernel
from ....quantized.encoding import CHUNK
from ...alignment import MAX_VECTOR_BYTES
from ..spec import GemmDesc, GemmShape
from .base import GemmKernel, Tiling, fit, has_tensor_cores


class Gemv(GemmKernel):
    name = "gemv"
    needs_sorted_pairs = False

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        return None if desc.encoding is None or limits.backend == "cuda" else "CUDA for quantised weights"

    def suits(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> bool:
        tensor_cores = has_tensor_cores(desc, limits)
        if desc.gated and limits.backend == "wgpu":
            return True
        if desc.grouped:
            # It reads an expert again for each of its pairs, so it wins while few pairs share one.
            return shape.rows <= (max(2, shape.experts // 4) if tensor_cores else 2 * shape.experts)
        if tensor_cores and desc.encoding is not None:
            # Narrower codes take it longer to decode than to read, and tensor cores need half the instructions.
            return shape.rows == 1 and desc.encoding.bits == 8
        if tensor_cores:
            return shape.rows <= 2
        # The tiled kernel has no split-K, so with few tiles it leaves multiprocessors idle.
        return shape.rows <= 16 or (shape.rows <= 64 and shape.rows * shape.n <= 2048 * limits.multiprocessors)

    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling:
        tokens = 1 if desc.grouped else fit(shape.rows, (1, 2, 4))
        if limits.backend == "wgpu":
            # A software adapter pays for each barrier and gains nothing from many threads.
            if limits.software:
                return Tiling(tokens, 32, threads=32)
            return Tiling(tokens, 32, threads=256) if desc.transposed else Tiling(tokens, 8, threads=64)
        if desc.encoding is not None:
            return Tiling(tokens, 4, threads=fit(shape.k / CHUNK, (32, 64, 128)))
        vector = MAX_VECTOR_BYTES // desc.weight.itemsize
        if desc.transposed:
            return Tiling(tokens, 4 * vector, threads=256)
        return Tiling(tokens, 4, threads=fit(shape.k / vector / 2, (32, 64, 128, 256)))

    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel:
        by_eights = desc.aligned and desc.weight.itemsize == 2 and not desc.transposed
        return self._kernel(desc, tiling, by_eights=by_eights, overlaps_previous=True, stays_in_bounds=True)
