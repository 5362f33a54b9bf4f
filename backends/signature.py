"""A kernel's one argument list, from which come its CUDA signature, WGSL bindings and host packing."""

from dataclasses import dataclass
from typing import Literal

from baracuda.dtypes import DType


@dataclass(frozen=True)
class Buffer:
    """An array argument. None may be passed: a null pointer in CUDA, a dummy binding in WGSL."""

    name: str
    dtype: DType
    write: bool = False
    # The WGSL element type, such as "vec4<u32>" or "atomic<u32>". By default f32, i32, or u32 for the rest.
    word: str | None = None
    # Read-only, contiguous and small: it may be copied into a shared binding when the adapter has too few.
    packable: bool = False


@dataclass(frozen=True)
class Scalar:
    """A by-value argument. An "index" is an i64 in CUDA and a wrapping u32 in WGSL."""

    name: str
    type: Literal["i32", "u32", "f32", "index"] = "i32"


@dataclass(frozen=True)
class TensorMap:
    """An array as Hopper's TMA sees it: tiles of this shape, 128-byte swizzle, zeros out of bounds."""

    name: str
    tile: tuple[int, ...]
    # A tile has as many rows as the array, which has at most `tile[0]`.
    fits_rows: bool = False


Argument = Buffer | Scalar | TensorMap


@dataclass(frozen=True)
class KernelSource:
    """A rendered kernel, with all that a backend needs to compile and launch it."""

    name: str
    text: str
    arguments: tuple[Argument, ...]
    threads: int
    shared_bytes: int
    overlaps_previous: bool
    stays_in_bounds: bool = False
