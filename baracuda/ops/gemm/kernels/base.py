"""What a GEMM kernel's module provides, and what those modules share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....arithmetic import ceil_div
from ....backends import Argument, Limits
from ....dtypes import I32, U32, DType
from ....kernel import Buffer, Kernel, Scalar
from ...call import Call
from ..spec import Gemm, GemmDesc, GemmShape
from ..weights import plane_arguments

# A pipeline stage of the tensor-core kernels holds this much of K, in 16-bit values, for each token and column.
BLOCK_K = 64
_STAGE_ROW_BYTES = 2 * BLOCK_K


@dataclass(frozen=True)
class Tiling:
    """A block computes a work tile of `tokens` x `columns`; `split_k` blocks divide K."""

    tokens: int
    columns: int
    threads: int
    stages: int = 0
    split_k: int = 1

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + self.columns) * _STAGE_ROW_BYTES


class GemmKernel(ABC):
    """`name` is the caller's `kernel=`, and the stem of the templates."""

    name: str
    needs_sorted_pairs = True
    # For the others, FP8 x is widened first.
    takes_fp8 = False

    def why_not(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> str | None:
        """What the kernel needs and this problem lacks, or None."""
        return None

    def suits(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> bool:
        """Whether it is faster here than the kernels after it in the list."""
        return True

    @abstractmethod
    def tiling(self, desc: GemmDesc, shape: GemmShape, limits: Limits) -> Tiling: ...

    @abstractmethod
    def build(self, desc: GemmDesc, tiling: Tiling) -> Kernel: ...

    def prepare(self, call: Call, gemm: Gemm, desc: GemmDesc) -> Gemm:
        """With x as the kernel reads it."""
        return gemm

    def own_values(self, gemm: Gemm, tiling: Tiling) -> dict[str, Any]:
        """The arguments that no other kernel has."""
        return {}

    def grid(self, desc: GemmDesc, shape: GemmShape, tiling: Tiling, limits: Limits) -> int:
        """A block for each work tile, under any routing."""
        tiles_m = ceil_div(shape.rows, tiling.tokens)
        if desc.grouped and self.needs_sorted_pairs:
            # Each expert, and the pairs that have none, may end in a partial tile.
            tiles_m = shape.rows // tiling.tokens + shape.experts + 1
            tiles_m = tiles_m if limits.backend == "wgpu" else min(tiles_m, shape.rows)
        return tiles_m * ceil_div(shape.n, tiling.columns)

    def _kernel(
        self,
        desc: GemmDesc,
        tiling: Tiling,
        x: Argument | None = None,
        weights: Argument | None = None,
        more: Sequence[Argument] = (),
        by_eights: bool = False,
        **options: Any,
    ) -> Kernel:
        """`x` and `weights` replace the plain buffers of those names. `by_eights` is as for `operand`."""
        arguments = [
            x or operand("x", desc.x, desc.aligned, by_eights),
            weights or operand("weights", desc.weight, desc.aligned, by_eights),
            Buffer("out", desc.out, write=True, word="atomic<u32>" if desc.splits_words else None),
            *more,
        ]
        optional = {"bias": desc.bias, "residual": desc.residual, "row_scales": desc.row_scales}
        arguments += [Buffer(name, dtype) for name, dtype in optional.items() if dtype is not None]
        if desc.grouped:
            arguments += [Buffer(name, I32) for name in ("pairs", "expert_ids", "offsets")]
            arguments += [Scalar(name) for name in ("experts", "first_expert", "end_expert", "sorted")]
        if desc.norm is not None:
            arguments += [operand("norm", desc.norm, desc.aligned, by_eights), Scalar("eps", "f32")]
        if desc.in_passes:
            arguments += [Scalar("first_block", "u32"), Scalar("end_block", "u32")]
        arguments += [Scalar(name) for name in ("rows", "n", "k", "rows_per_x")]
        arguments += [Scalar(f"{name}_stride", "index") for name in ("x", "expert", "weight", "out", "residual")]
        if desc.encoding is not None:
            arguments += plane_arguments()
        options |= {"desc": desc, "tiling": tiling, "by_eights": by_eights}
        return Kernel(f"gemm/{self.name}", arguments, threads=tiling.threads, **options)


def operand(name: str, dtype: DType, aligned: bool, by_eights: bool = False) -> Buffer:
    """WGSL loads four aligned elements as one word, or `by_eights`, 16 bytes."""
    if dtype == U32 or by_eights:
        return Buffer(name, dtype, word="vec4<u32>" if aligned else None)
    return Buffer(name, dtype, word=("vec4<f32>" if dtype.itemsize == 4 else "vec2<u32>") if aligned else None)


def has_tensor_cores(desc: GemmDesc, limits: Limits) -> bool:
    return limits.arch >= 80 and desc.x.itemsize == 2


def fit(needed: float, choices: tuple[int, ...]) -> int:
    """The first choice that is enough, or else the last."""
    return next((choice for choice in choices if choice >= needed), choices[-1])


def tokens_per_expert(desc: GemmDesc, shape: GemmShape) -> float:
    """For a random routing: the mean plus two standard deviations."""
    mean = shape.rows / shape.experts
    return min(shape.rows, mean + 2 * mean**0.5) if desc.grouped else shape.rows
