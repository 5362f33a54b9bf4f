"""The SiLU gate in the epilogue of every GEMM kernel that has it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...backends import Device
from ...dtypes import BF16, F16, F32, SHORT_NAMES, DType
from ...ops.dense import reference
from ...ops.dense.gated import gated_linear
from ...ops.gemm import kernels
from ...ops.gemm.spec import GemmDesc, GemmShape
from ..checker import Case, Comparison, poisoned
from .weights import random_weight


def gated_products(
    name: str | None, dtype: DType, size: tuple[int, ...], device: Device, every_family: bool = True
) -> Iterator[Comparison]:
    """`name` is that of a quantised format, if any."""
    (rows, n, k), rng = size, np.random.default_rng(size)
    x = rng.standard_normal((rows, k), np.float32).astype(dtype)
    weight = random_weight(name, (n, k), device) if name else device.array(rng.normal(0, 2 / k**0.5, (n, k)), dtype)
    values = weight.numpy().astype(F32)
    exact, plain = (
        reference.silu_gate(*np.split(both, 2, axis=1))
        for both in (reference.linear(x, values), x.astype(F32) @ values.T)
    )
    names: list[str | None] = [None]
    if every_family and device.backend == "cuda":
        desc = GemmDesc(
            dtype, dtype, dtype, aligned=k % 8 == 0, encoding=getattr(weight, "_encoding", None), gated=True
        )
        names = [kernel.name for kernel in kernels.able(desc, GemmShape(*size), device.limits)]
    for kernel in names:
        out = gated_linear(device.array(x), weight, out=poisoned(device, exact.shape, dtype), kernel=kernel)
        yield Comparison(f"kernel={kernel}", out.numpy(), exact, plain.astype(dtype))


# (T, N, K). On Hopper the first has split-K.
_PROBLEMS = [(None, BF16, (3, 140, 2120)), (None, F32, (2, 76, 45)), ("Q4_K", F16, (18, 140, 512))]

CASES = [
    Case(f"gated/{name or 'floats'}-{SHORT_NAMES[dtype]}", partial(gated_products, name, dtype, size))
    for name, dtype, size in _PROBLEMS
]
