"""The dense kernels and their grids. A thread moves runs of `lanes` neighbouring elements."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...arithmetic import ceil_div, next_power_of_two
from ...backends import Array
from ...dtypes import F32, I32, U32, DType
from ...kernel import Buffer, Kernel, Scalar
from ...quantized import Encoding
from ..gemm.weights import plane_arguments

THREADS = 256
# CUDA's RMSNorm holds a row in one block's registers.
MAX_NORM_WIDTH = 32768


@dataclass(frozen=True)
class Rows:
    """Rows of `width` elements, as a backend's kernels cut them up."""

    backend: str
    dtype: DType
    width: int
    # The width of the array that the rows are part of, if they are: its rows need only start on a run.
    pitch: int = 0

    @property
    def lanes(self) -> int:
        """16 bytes on CUDA; in WGSL a pair, so that a word of 16-bit values has one writer."""
        return math.gcd(self.width, self.pitch, 16 // self.dtype.itemsize if self.backend == "cuda" else 2)

    @property
    def runs(self) -> int:
        return self.width // self.lanes

    def grid(self, rows: int) -> int:
        """The blocks that give each run of each row a thread."""
        return ceil_div(rows * self.runs, THREADS)


class NormOptions(NamedTuple):
    offsets_weight: bool
    per_head: bool
    adds: bool = False
    scales_x: bool = False
    gating: Literal["before", "after"] | None = None


def addressing(**arrays: Array) -> dict[str, Any]:
    """The arguments by which a kernel finds row r of each array: `r / inner * outer_step + r % inner * inner_step`.

    The arrays have the same outer axes, and are packed if they have over three.
    """
    values: dict[str, Any] = {}
    for name, array in arrays.items():
        if array.ndim == 3:
            inner, steps = array.shape[1], array.strides[:2]
        else:
            inner, steps = 1, (array.strides[0] if array.ndim == 2 else array.shape[-1], 0)
        values |= {name: array, f"{name}_outer_step": steps[0], f"{name}_inner_step": steps[1]}
        values |= {"rows": math.prod(array.shape[:-1]), "inner": inner}
    return values


def _kernel(
    name: str, rows: Rows, reads: list[str], writes: list[str], *others: Buffer | Scalar, **constants: Any
) -> Kernel:
    # A 16-bit element on its own shares its word with another thread's.
    word = "atomic<u32>" if rows.dtype.itemsize * rows.lanes < 4 else None
    arguments = [
        *(Buffer(array, rows.dtype) for array in reads),
        *(Buffer(array, rows.dtype, write=True, word=word) for array in writes),
        *others,
        *(Scalar(f"{array}_{step}", "index") for array in reads + writes for step in ("outer_step", "inner_step")),
        Scalar("rows", "u32"),
        Scalar("inner", "u32"),
    ]
    constants = {"threads": THREADS, "dtype": rows.dtype, "lanes": rows.lanes, "runs": rows.runs, **constants}
    return Kernel(f"dense/{name}", arguments, overlaps_previous=True, **constants)


def _floats(**wanted: bool) -> list[Scalar]:
    return [Scalar(name, "f32") for name, is_used in wanted.items() if is_used]


@functools.cache
def embedding(rows: Rows, scaled: bool) -> Kernel:
    buffers = Buffer("ids", I32), Buffer("table", rows.dtype)
    scalars = Scalar("table_step", "index"), Scalar("first"), Scalar("end"), Scalar("vocabulary")
    return _kernel("embedding", rows, [], ["out"], *buffers, *scalars, *_floats(scale=scaled), scaled=scaled)


@functools.cache
def quantized_embedding(rows: Rows, encoding: Encoding, scaled: bool) -> Kernel:
    buffers = Buffer("ids", I32), Buffer("weights", U32)
    scalars = Scalar("weight_stride", "index"), *plane_arguments(), Scalar("first"), Scalar("end"), Scalar("vocabulary")
    others: list[Buffer | Scalar] = [*buffers, *scalars, *_floats(scale=scaled)]
    return _kernel("quantized_embedding", rows, [], ["out"], *others, encoding=encoding, scaled=scaled)


@functools.cache
def rms_norm(rows: Rows, weight_type: DType, options: NormOptions) -> Kernel:
    threads = min(max(32, next_power_of_two(rows.runs)), 1024 if rows.backend == "cuda" else THREADS)
    scalars = _floats(eps=True, x_scale=options.scales_x, weight_offset=options.offsets_weight)
    scalars += [Scalar("heads", "u32")] * options.per_head
    reads = ["x", "gate"] if options.gating else ["x"]
    writes = ["residual", "out"] if options.adds else ["out"]
    constants = {"threads": threads, "weight_type": weight_type, **options._asdict()}
    return _kernel("rms_norm", rows, reads, writes, Buffer("weight", weight_type), *scalars, **constants)


@functools.cache
def rope(half: Rows, interleaved: bool) -> Kernel:
    """`half` describes half of the lanes that turn."""
    others = Buffer("positions", I32), Buffer("table", F32), Scalar("length")
    return _kernel("rope", half, ["x"], ["out"], *others, interleaved=interleaved)


@functools.cache
def silu_gate(rows: Rows) -> Kernel:
    return _kernel("silu_gate", rows, ["gate", "up"], ["out"])


@functools.cache
def glu(rows: Rows, activation: str, interleaved: bool, clamps: bool) -> Kernel:
    """`rows` describes the result."""
    scalars = _floats(alpha=activation == "silu", limit=clamps, up_offset=True)
    reads = ["both"] if interleaved else ["gate", "up"]
    return _kernel("glu", rows, reads, ["out"], *scalars, activation=activation, interleaved=interleaved, clamps=clamps)


@functools.cache
def soft_cap(rows: Rows, caps: bool) -> Kernel:
    return _kernel("soft_cap", rows, ["x"], ["out"], *_floats(scale=True, cap=caps), caps=caps)
