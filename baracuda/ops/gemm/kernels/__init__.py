"""The GEMM kernels, one module each, and the choice among them."""

import functools

from ....backends import Limits
from ....kernel import Kernel
from ..spec import GemmDesc, GemmShape
from .base import GemmKernel, Tiling
from .fp8_wgmma import Fp8Wgmma
from .gemv import Gemv
from .int8_tiled import Int8Tiled
from .mma import Mma
from .packed_gemv import PackedGemv
from .quantized_mma import QuantizedMma
from .quantized_wgmma import QuantizedWgmma
from .tiled import Tiled
from .wgmma import Wgmma

# The first that can serve a problem and suits it is chosen.
KERNELS: tuple[GemmKernel, ...] = (
    Fp8Wgmma(),
    Gemv(),
    PackedGemv(),
    Wgmma(),
    Mma(),
    QuantizedWgmma(),
    QuantizedMma(),
    Int8Tiled(),
    Tiled(),
)


def able(desc: GemmDesc, shape: GemmShape, limits: Limits) -> list[GemmKernel]:
    """The kernels that can serve the problem. The cpu device has none."""
    return [kernel for kernel in KERNELS if limits.backend != "cpu" and not kernel.why_not(desc, shape, limits)]


@functools.lru_cache(maxsize=1024)
def choose(desc: GemmDesc, shape: GemmShape, limits: Limits, forced: str | None = None) -> tuple[GemmKernel, Tiling]:
    kernel = next(
        kernel
        for kernel in able(desc, shape, limits)
        if (kernel.suits(desc, shape, limits) if forced is None else kernel.name == forced)
    )
    return kernel, kernel.tiling(desc, shape, limits)


@functools.cache
def build(kernel: GemmKernel, desc: GemmDesc, tiling: Tiling) -> Kernel:
    return kernel.build(desc, tiling)
