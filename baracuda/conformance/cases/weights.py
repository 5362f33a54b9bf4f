"""Quantised weights of each encoding, through the embedding and every GEMM kernel that a device has."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...backends import Device
from ...dtypes import BF16, E4M3, F16, F32, SHORT_NAMES, U8, DType, HostArray
from ...ops import dense
from ...ops.dense import reference as dense_reference
from ...ops.gemm import kernels
from ...ops.gemm.spec import GemmDesc, GemmShape
from ...ops.moe import moe_gemm, reference
from ...quantized import Weight
from ...quantized.encoding import count_groups
from ...quantized.gguf_blocks import FORMATS
from ..checker import Case, Comparison, poisoned

_Problem = tuple[str, DType, tuple[int, ...]]
_Fp8Problem = tuple[int, DType, tuple[int, ...]]
# Where a block has its f16 scales, if not at its start.
_SCALES_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}


def random_blocks(name: str, shape: tuple[int, ...]) -> HostArray:
    """GGUF blocks for weights of this shape, with any codes and factors, and with scales of a like size."""
    rng, known = np.random.default_rng(shape), FORMATS[name]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // known.block_values, known.block_bytes), U8)
    if name == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 4
    else:
        scales = blocks[..., _SCALES_AT.get(name, 0) :][..., : known.encoding.scale_bytes].view(F16)
        scales[...] = rng.uniform(-0.002, 0.002, scales.shape)
    return blocks.reshape(*shape[:-1], blocks.shape[-2] * known.block_bytes)


def random_weight(name: str, shape: tuple[int, ...], device: Device) -> Weight:
    """`name` is a GGUF format, or a kind, its bits and its group, such as "zeros_4_128"."""
    if name in FORMATS:
        return Weight.from_gguf(random_blocks(name, shape), name, device)
    rng, (kind, *numbers) = np.random.default_rng(shape), name.split("_")
    bits, group = map(int, numbers)
    codes, size = rng.integers(0, 1 << bits, shape, U8), group or -1
    scales, biases = rng.uniform(-0.02, 0.02, (2, *shape[:-1], count_groups(shape[-1], group)))
    if kind == "fp":
        return Weight.from_fp8((codes - (codes % 128 == 127)).view(E4M3), scales, block=(1, size), device=device)
    make = partial(Weight.from_codes, codes, bits=bits, group_size=size, device=device)
    if kind == "shuffled":
        make = partial(make, group_index=rng.permutation(shape[-1]) // group)
    if kind != "biases":
        return make(scales.astype(BF16), zeros=rng.integers(0, 1 << bits, scales.shape))
    return make(scales, biases=biases)


def _kernels(device: Device, weight: Weight, dtype: DType, rows: int) -> list[str | None]:
    """A software adapter is slow to compile, so there the cases' sizes choose the kernels."""
    words, grouped = weight._words, len(weight.shape) == 3
    aligned = words.shape[-1] % 4 == weight.shape[-1] % 8 == 0
    desc = GemmDesc(dtype, words.dtype, dtype, grouped=grouped, aligned=aligned, encoding=weight._encoding)
    able = [] if device.limits.software else kernels.able(desc, GemmShape(rows, *weight.shape[-2:]), device.limits)
    return [kernel.name for kernel in able] or [None]


def linear(
    name: str, dtype: DType, size: tuple[int, ...], device: Device, every_family: bool = True
) -> Iterator[Comparison]:
    """The result is f32, in which a weight that was rounded to x's type would show."""
    (rows, n, k), rng = size, np.random.default_rng(size)
    weight, x = random_weight(name, (n, k), device), rng.standard_normal((rows, k)).astype(dtype)
    values, residual = weight.numpy(), rng.standard_normal((rows, n), np.float32)
    exact, plain = dense_reference.linear(x, values, residual=residual), x.astype(F32) @ values.T + residual
    for kernel in _kernels(device, weight, dtype, rows) if every_family else [None]:
        out = device.array(residual)
        dense.linear(device.array(x), weight, residual=out, out=out, kernel=kernel)
        yield Comparison(f"kernel={kernel}", out.numpy(), exact, plain)


def experts(
    name: str, dtype: DType, size: tuple[int, ...], device: Device, every_family: bool = True
) -> Iterator[Comparison]:
    (tokens, topk, count, n, k), rng = size, np.random.default_rng(size)
    weight, x = random_weight(name, (count, n, k), device), rng.standard_normal((tokens, k)).astype(dtype)
    ids, scales = rng.integers(0, count, (tokens, topk), np.int32), rng.random((tokens, topk), np.float32)
    ids.flat[1::7] = -1
    exact = reference.moe_gemm(x, weight, ids, scales)
    for kernel in _kernels(device, weight, dtype, ids.size) if every_family else [None]:
        out = poisoned(device, exact.shape, dtype)
        moe_gemm(device.array(x), weight, device.array(ids), scales, out=out, kernel=kernel)
        yield Comparison(f"kernel={kernel}", out.numpy(), exact, exact.astype(dtype))


def _int8_experts(name: str, dtype: DType, size: tuple[int, ...], device: Device) -> Iterator[Comparison]:
    """Each 32 values of x are a power of two times whole numbers up to 127, so rounding them loses nothing."""
    (tokens, topk, experts, n, k), rng = size, np.random.default_rng(size)
    weight, whole = random_weight(name, (experts, n, k), device), rng.integers(-127, 128, (tokens, k))
    whole[:, ::32] = 127
    x = (whole * 2.0 ** rng.integers(-8, -4, (tokens, k))[:, np.arange(k) // 32]).astype(dtype)
    ids, kernel = (
        rng.integers(-1, experts, (tokens, topk), np.int32),
        "int8_tiled" if device.backend == "wgpu" else None,
    )
    exact = reference.moe_gemm(x, weight, ids)
    plain = np.einsum("tsnk,tk->tsn", weight.numpy()[ids], x.astype(F32)) * (ids >= 0)[..., None]
    out = moe_gemm(
        device.array(x), weight, ids, out=poisoned(device, exact.shape, dtype), activations="int8", kernel=kernel
    )
    yield Comparison("out", out.numpy(), exact, plain.astype(dtype))


def _fp8_operands(
    group: int, dtype: DType, rows: int, shape: tuple[int, ...], device: Device
) -> tuple[HostArray, Weight]:
    """Small whole numbers, times a power of two for each row of x and any scale for each group of the weights.

    Rounding such an x to FP8 loses nothing, and neither do the few bits in which tensor cores sum FP8 products.
    """
    rng = np.random.default_rng(shape)
    x = rng.integers(-7, 8, (rows, shape[-1])).astype(F32)
    x[:, -1], x[2:3] = 7, 0
    x *= 1 if dtype == E4M3 else 2.0 ** rng.integers(-3, 1, (rows, 1))
    codes = np.arange(-3, 4).astype(E4M3)[rng.integers(0, 7, shape, U8)]
    scales = rng.uniform(-0.02, 0.02, (*shape[:-1], count_groups(shape[-1], group)))
    return x.astype(dtype), Weight.from_fp8(codes, scales, block=(1, group or -1), device=device)


def _fp8_kernel(device: Device) -> str | None:
    return "fp8_wgmma" if device.limits.arch == 90 else None


def fp8_linear(group: int, dtype: DType, size: tuple[int, ...], device: Device) -> Iterator[Comparison]:
    (rows, n, k), rng = size, np.random.default_rng(size)
    x, weight = _fp8_operands(group, dtype, rows, (n, k), device)
    x_scale = rng.uniform(0.5, 2, rows).astype(F32) if dtype == E4M3 else None
    scaled = x.astype(np.float64) * (1 if x_scale is None else x_scale[:, None])
    values, residual = weight.numpy(), rng.standard_normal((rows, n), np.float32).astype(BF16)
    exact, out = dense_reference.linear(scaled, values, residual=residual), device.array(residual)
    kernel = _fp8_kernel(device)
    dense.linear(device.array(x), weight, residual=out, out=out, activations="fp8", x_scale=x_scale, kernel=kernel)
    yield Comparison("out", out.numpy(), exact, exact.astype(BF16))


def fp8_experts(group: int, dtype: DType, size: tuple[int, ...], device: Device) -> Iterator[Comparison]:
    (tokens, topk, experts, n, k), rng = size, np.random.default_rng(size)
    x, weight = _fp8_operands(group, dtype, tokens, (experts, n, k), device)
    ids, scales = rng.integers(0, experts, (tokens, topk), np.int32), rng.random((tokens, topk), np.float32)
    ids.flat[1::7] = -1
    exact = reference.moe_gemm(x.astype(F32), weight, ids, scales)
    out, kernel = poisoned(device, exact.shape, BF16), _fp8_kernel(device)
    moe_gemm(device.array(x), weight, device.array(ids), scales, out=out, activations="fp8", kernel=kernel)
    yield Comparison("out", out.numpy(), exact, exact.astype(BF16))


def _embedding(name: str, dtype: DType, size: tuple[int, ...], device: Device) -> Iterator[Comparison]:
    blocks = random_weight(name, size, device), random_weight(name, (9, size[1]), device)
    ids = np.array([[size[0] + 8, 0, -1], [size[0], size[0] + 9, size[0] - 1]], np.int32)
    exact = dense_reference.embedding(ids, np.concatenate([block.numpy() for block in blocks]))
    got = dense.embedding(device.array(ids), blocks, out=poisoned(device, exact.shape, dtype))
    yield Comparison("out", got.numpy(), exact, exact.astype(dtype))


# (T, N, K)
_LINEAR: list[_Problem] = [
    ("Q4_0", F16, (1, 72, 96)),
    ("Q4_1", F32, (70, 40, 160)),
    ("Q5_0", BF16, (3, 36, 576)),
    ("Q8_0", BF16, (20, 72, 1184)),
    ("Q2_K", F16, (2, 40, 768)),
    ("Q3_K", BF16, (9, 33, 512)),
    ("Q4_K", BF16, (1, 72, 5376)),
    ("Q5_K", F16, (70, 40, 1280)),
    ("Q6_K", F32, (1, 40, 1024)),
    ("MXFP4", BF16, (5, 40, 352)),
    ("shuffled_4_96", F16, (12, 35, 2701)),
    ("biases_8_64", F16, (2, 40, 200)),
    ("fp_8_0", BF16, (33, 40, 1000)),
]
# (T, topk, E, N, K)
_EXPERTS: list[_Problem] = [
    ("MXFP4", F16, (1, 4, 16, 40, 288)),
    ("shuffled_4_128", BF16, (100, 2, 3, 72, 640)),
    ("fp_8_128", F16, (13, 3, 7, 35, 200)),
]
_INT8_EXPERTS: list[_Problem] = [("Q4_K", F16, (70, 2, 2, 72, 512)), ("zeros_6_16", BF16, (9, 2, 3, 35, 77))]
# With the weights' group, and x's type. Long rows give split-K, in which the ring of stages wraps.
_FP8_LINEAR: list[_Fp8Problem] = [(0, E4M3, (50, 72, 9232)), (128, BF16, (50, 72, 18448)), (256, BF16, (150, 328, 528))]
_FP8_EXPERTS: list[_Fp8Problem] = [(128, BF16, (200, 2, 4, 264, 912)), (0, E4M3, (13, 3, 7, 72, 272))]
# (V, D)
_EMBEDDING: list[_Problem] = [("Q6_K", F32, (20, 512)), ("Q5_1", BF16, (20, 96)), ("zeros_3_16", F16, (20, 37))]

CASES = [
    Case(f"weights/{run.__name__.lstrip('_')}-{name}-{SHORT_NAMES[dtype]}", partial(run, name, dtype, size))
    for run, problems in [
        (linear, _LINEAR),
        (experts, _EXPERTS),
        (_int8_experts, _INT8_EXPERTS),
        (_embedding, _EMBEDDING),
    ]
    for name, dtype, size in problems
] + [
    Case(f"weights/{run.__name__}-{group}-{SHORT_NAMES[dtype]}", partial(run, group, dtype, size))
    for run, problems in [(fp8_linear, _FP8_LINEAR), (fp8_experts, _FP8_EXPERTS)]
    for group, dtype, size in problems
]
