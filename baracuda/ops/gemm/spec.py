"""One GEMM: its arrays, its sizes, and what a kernel is specialised for."""

from dataclasses import dataclass
from typing import Any

from ...backends import Array
from ...dtypes import BF16, E4M3, DType
from ...errors import Unsupported
from ...quantized import Encoding
from ...quantized.encoding import CHUNK
from ..alignment import MAX_VECTOR_BYTES, is_vectorizable
from ..call import Call
from .weights import Weights

# Rows, columns and K are int32 in the kernels, and must not overflow when rounded up to a tile.
MAX_EXTENT = 1 << 30
# Some software adapters stop an invocation after 65,535 loop iterations.
MAX_SOFTWARE_K = 1 << 17


@dataclass(frozen=True)
class GemmDesc:
    """The types and layout of a GEMM. An operand that is absent has the dtype None."""

    x: DType
    weight: DType
    out: DType
    bias: DType | None = None
    residual: DType | None = None
    row_scales: DType | None = None
    # Each row has its own expert.
    grouped: bool = False
    # N, not K, is the contiguous axis of the weights.
    transposed: bool = False
    # Every row of x and of the stored weights is a whole number of aligned 16-byte chunks.
    aligned: bool = True
    # CUDA only: four columns of the output, the bias and the residual are each one aligned access.
    vector_epilogue: bool = True
    # WGSL only: a row of 16-bit results may share a word with other data.
    splits_words: bool = False
    # Of quantised weights, whose `weight` is u32. Their rows and those of x are then `aligned` together.
    encoding: Encoding | None = None
    # The type to which x may be rounded, with quantised weights.
    activations: str | None = None
    # WGSL only: a launch computes the blocks from `first_block` to before `end_block`.
    in_passes: bool = False
    # See `Gemm`.
    norm: DType | None = None
    gated: bool = False


@dataclass(frozen=True)
class GemmShape:
    """`rows` is M: tokens, or token-expert pairs."""

    rows: int
    n: int
    k: int
    experts: int = 1


@dataclass(frozen=True)
class Grouping:
    """The expert of each pair. With `pairs` and `offsets`, `expert_ids` is in their order; else in the pairs' own."""

    expert_ids: Array
    pairs: Array | None = None
    offsets: Array | None = None


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, with a packed weight."""

    weight: Array
    eps: float


@dataclass(frozen=True)
class Gemm:
    """out[r] = row_scales[r] * weights[expert of r] @ x[r // rows_per_x] + bias + residual[r].

    x is [rows / rows_per_x, K] and out is [rows, N]. Rows are contiguous. WGSL's GEMVs can apply a `norm` to x
    first. If `gated`, out is [rows, N / 2], the SiLU of the product's first half times its second; there is then one
    matrix, not transposed, N is a multiple of 4, and nothing is added.
    """

    x: Array
    weights: Weights
    out: Array
    bias: Array | None = None
    residual: Array | None = None
    row_scales: Array | None = None
    grouping: Grouping | None = None
    rows_per_x: int = 1
    activations: str | None = None
    norm: Norm | None = None
    gated: bool = False
    # One for each row of x, where a kernel has rounded it to FP8.
    x_scales: Array | None = None

    @property
    def shape(self) -> GemmShape:
        experts, n, k = self.weights.shape
        return GemmShape(self.out.shape[0], n, k, experts)

    def describe(self, backend: str) -> GemmDesc:
        optional = (self.bias, self.residual, self.row_scales)
        bias, residual, row_scales = (None if a is None else a.dtype for a in optional)
        stored = self.weights.stored
        chunk = MAX_VECTOR_BYTES // stored.dtype.itemsize
        x_chunk = chunk if self.weights.encoding is None else MAX_VECTOR_BYTES // self.x.dtype.itemsize
        # An aligned WGSL kernel takes whole chunks of quantised weights.
        ragged = backend == "wgpu" and self.weights.k % CHUNK
        return GemmDesc(
            self.x.dtype,
            stored.dtype,
            self.out.dtype,
            bias,
            residual,
            row_scales,
            grouped=self.grouping is not None,
            transposed=self.weights.transposed,
            aligned=_in_vectors(x_chunk, self.x) and _in_vectors(chunk, stored) and not ragged,
            vector_epilogue=backend != "cuda"
            or _in_vectors(2 if self.gated else 4, self.out, self.bias, self.residual),
            splits_words=backend == "wgpu" and self.out.dtype.itemsize == 2 and not _in_vectors(2, self.out),
            encoding=self.weights.encoding,
            activations=None if self.weights.encoding is None else self.activations,
            in_passes=backend == "wgpu",
            norm=None if self.norm is None else self.norm.weight.dtype,
            gated=self.gated,
        )


def _in_vectors(width: int, *arrays: Array | None) -> bool:
    """TMA takes only positive strides."""
    return all(array is None or is_vectorizable(array, width, min_stride=1) for array in arrays)


def view_x(call: Call, x: Any, weights: Weights) -> Array:
    """Floats; with quantised weights, also FP8."""
    if weights.encoding is not None and (array := call.view("x", x)).dtype == E4M3:
        return array
    return call.floats("x", x)


def result_type(x: Array) -> DType:
    return BF16 if x.dtype == E4M3 else x.dtype


def check_operands(call: Call, x: Array, weights: Weights, rows: int, activations: str | None) -> None:
    """`weights` is [E, N, K]."""
    stored = weights.data.dtype
    if weights.encoding is None and x.dtype != stored and x.dtype.itemsize != 4:
        raise call.error(f"expected x to be float32 or of the weights' type, {stored.name}, got {x.dtype.name}")
    if activations is not None and not (isinstance(activations, str) and activations in ("int8", "fp8")):
        raise call.error(f"expected activations to be 'int8', 'fp8' or None, got {activations!r:.60}")
    if x.shape[-1] != weights.shape[-1]:
        raise call.error(f"expected x to have the weights' K = {weights.shape[-1]} last, got shape {x.shape}")
    if max(rows, *weights.shape) > MAX_EXTENT:
        raise call.error(f"expected at most {MAX_EXTENT} rows, N and K, got {rows} rows and {weights.shape[1:]}")
    if call.limits.software and x.shape[-1] > MAX_SOFTWARE_K:
        raise Unsupported(f"{call.op}: a software adapter takes K up to {MAX_SOFTWARE_K}, got {x.shape[-1]}")
