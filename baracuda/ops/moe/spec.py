"""What a product kernel is specialised for, and the arrays of one product."""

from dataclasses import dataclass

from ...backends import Array
from ...dtypes import DType
from ...errors import Unsupported
from ..call import Call

# Rows, columns and K are int32 in the kernels, with room to round up to a tile.
MAX_EXTENT = 1 << 30
# Some software adapters stop an invocation after 65,535 loop iterations.
MAX_SOFTWARE_K = 1 << 17


@dataclass(frozen=True)
class Form:
    """The types and layout of a product. An operand that is absent has the dtype None."""

    x: DType
    weight: DType
    out: DType
    bias: DType | None = None
    residual: DType | None = None
    scales: DType | None = None
    routed: bool = False
    # N, not K, is the contiguous axis of the weights.
    transposed: bool = False
    # Every line of x and of the weights is a whole number of aligned 16-byte pieces.
    aligned: bool = True
    # Four columns of the output, the bias and the residual are each one aligned access, which matters to CUDA.
    in_quads: bool = True
    # A row of 16-bit results may share a word with other data, which matters to WGSL.
    splits_words: bool = False


@dataclass(frozen=True)
class Assignment:
    """The expert of each pair. With `pairs` and `offsets`, `expert_ids` is in their order; else in the pairs' own."""

    expert_ids: Array
    pairs: Array | None = None
    offsets: Array | None = None


@dataclass(frozen=True)
class Product:
    """out[r] = scales[r] * weights[expert of r] @ x[r // rows_per_x] + bias + residual[r].

    x is [rows / rows_per_x, K], weights [E, N, K] and out [rows, N]. Rows are contiguous; the weights may have N
    contiguous in place of K.
    """

    x: Array
    weights: Array
    out: Array
    bias: Array | None = None
    residual: Array | None = None
    scales: Array | None = None
    assignment: Assignment | None = None
    rows_per_x: int = 1

    @property
    def transposed(self) -> bool:
        return not has_contiguous_rows(self.weights)

    @property
    def stored_weights(self) -> Array:
        """The weights with their contiguous axis last."""
        return self.weights.transpose(0, 2, 1) if self.transposed else self.weights

    def form(self, backend: str) -> Form:
        bias, residual, scales = (None if a is None else a.dtype for a in (self.bias, self.residual, self.scales))
        piece = 16 // self.weights.dtype.itemsize
        return Form(
            self.x.dtype,
            self.weights.dtype,
            self.out.dtype,
            bias,
            residual,
            scales,
            routed=self.assignment is not None,
            transposed=self.transposed,
            aligned=divides_into(self.x, piece) and divides_into(self.stored_weights, piece),
            in_quads=backend != "cuda"
            or all(a is None or divides_into(a, 4) for a in (self.out, self.bias, self.residual)),
            splits_words=backend == "wgpu" and self.out.dtype.itemsize == 2 and not divides_into(self.out, 2),
        )


def has_contiguous_rows(array: Array) -> bool:
    return array.strides[-1] == 1 or array.shape[-1] <= 1


def divides_into(array: Array, count: int) -> bool:
    """Whether each row is a whole number of aligned runs of `count` elements, and rows do not go backwards."""
    if array.address % min(count * array.dtype.itemsize, 16) or array.shape[-1] % count:
        return False
    outer = zip(array.shape[:-1], array.strides, strict=False)
    return all(extent == 1 or (step > 0 and step % count == 0) for extent, step in outer)


def check_operands(call: Call, x: Array, weights: Array, rows: int) -> None:
    """`weights` is [E, N, K]."""
    if x.dtype != weights.dtype and x.dtype.itemsize != 4:
        raise call.error(f"expected x to be float32 or of the weights' type, {weights.dtype.name}, got {x.dtype.name}")
    if x.shape[-1] != weights.shape[-1]:
        raise call.error(f"expected x to have the weights' K = {weights.shape[-1]} last, got shape {x.shape}")
    if max(rows, *weights.shape) > MAX_EXTENT:
        raise call.error(f"expected at most {MAX_EXTENT} rows, N and K, got {rows} rows and {weights.shape[1:]}")
    if call.limits.software and x.shape[-1] > MAX_SOFTWARE_K:
        raise Unsupported(f"{call.op}: a software adapter takes K up to {MAX_SOFTWARE_K}, got {x.shape[-1]}")
