"""The append and move kernels, and their launches."""

import functools
from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div, next_power_of_two
from ...backends import Array
from ...dtypes import DType
from ...kernel import Buffer, Kernel, Scalar
from .spec import CHUNK, PoolSpec

_THREADS = 256
_WARP = 32
# A thread of the move kernel has this many loads in flight.
_MOVES_AT_ONCE = 4

Launch = tuple[Kernel, int, dict[str, Any]]


def _chunk_word(dtype: DType) -> str:
    return "vec2<u32>" if dtype.itemsize == 1 else "vec4<u32>"


def _lanes(*dims: int) -> int:
    """The threads that share a row: a power of two, so that a warp holds whole rows."""
    return min(_WARP, next_power_of_two(max(dims) // CHUNK))


@functools.cache
def append_kernel(row_type: DType, page_type: DType, dims: tuple[int, ...], slot_type: DType) -> Kernel:
    """`dims` has the head dim of K, and of V if that is stored."""
    chunks = {side: dim // CHUNK for side, dim in zip("kv", dims, strict=False)}
    arguments: list[Buffer | Scalar] = [Buffer("slots", slot_type)]
    for side in chunks:
        arguments += [
            Buffer(side, row_type, word=_chunk_word(row_type)),
            Buffer(f"{side}_pages", page_type, write=True, word=_chunk_word(page_type)),
            *(Scalar(f"{side}_{axis}_stride", "index") for axis in ("token", "head")),
            *(Scalar(f"{side}_pages_{axis}_stride", "index") for axis in ("page", "token", "head")),
        ]
        if page_type == dtypes.I8:
            arguments.append(Buffer(f"{side}_scale", dtypes.BF16, write=True, word="atomic<u32>"))
            arguments += [Scalar(f"{side}_scale_{axis}_stride", "index") for axis in ("page", "token", "head")]
        elif page_type in dtypes.QUANTIZED:
            arguments += [Buffer(f"{side}_scale", dtypes.F32), Scalar(f"{side}_divisor", "f32")]
    arguments += [Scalar(name, "u32") for name in ("num_rows", "num_heads", "page_size", "num_slots")]
    return Kernel(
        "kv/append",
        arguments,
        threads=_THREADS,
        overlaps_previous=True,
        slot_type=slot_type,
        row_type=row_type,
        page_type=page_type,
        lanes=_lanes(*dims),
        chunks=chunks,
    )


def append_launch(spec: PoolSpec, slots: Array, sides: dict[str, tuple[Array, Array, Array | float]]) -> Launch:
    """For "k" and "v": the new rows, the pages as NHD, and the scales or one divisor for all heads."""
    num_rows = slots.size * spec.num_kv_heads
    values: dict[str, Any] = dict(
        slots=slots, num_rows=num_rows, num_heads=spec.num_kv_heads, page_size=spec.page_size, num_slots=spec.num_slots
    )
    for side, (rows, pages, scale) in sides.items():
        values |= _strided(side, rows, "token", "head") | _strided(f"{side}_pages", pages, "page", "token", "head")
        if isinstance(scale, Array):
            values |= _strided(f"{side}_scale", scale, "page", "token", "head") | {f"{side}_divisor": 0.0}
        else:
            values |= {f"{side}_scale": None, f"{side}_divisor": scale}
    dims = tuple(spec.dims.values())
    kernel = append_kernel(sides["k"][0].dtype, spec.kv_dtype, dims, slots.dtype)
    return kernel, ceil_div(num_rows * _lanes(*dims), _THREADS), values


def _strided(name: str, array: Array, *axes: str) -> dict[str, Any]:
    return {name: array, **{f"{name}_{axis}_stride": step for axis, step in zip(axes, array.strides, strict=False)}}


@functools.cache
def move_kernel(word_bytes: int) -> Kernel:
    word = {16: "vec4<u32>", 8: "vec2<u32>", 2: "atomic<u32>"}[word_bytes]
    arguments: list[Buffer | Scalar] = [
        Buffer("source", dtypes.U16, write=True, word=word),
        Buffer("dest", dtypes.U16, write=True, word=word),
        Buffer("moves", dtypes.I32),
        *(Scalar(name, "index") for name in ("source_bank_words", "dest_bank_words")),
        *(Scalar(name, "u32") for name in ("num_banks", "row_words", "num_moves")),
    ]
    return Kernel("kv/move", arguments, threads=_THREADS, word_bytes=word_bytes, at_once=_MOVES_AT_ONCE)


def word_bytes_for(row_bytes: int) -> int:
    return next(size for size in (16, 8, 2) if row_bytes % size == 0)


def move_launch(source: Array, dest: Array, moves: Array) -> Launch:
    """`source` and `dest` are u16 `[banks, rows, width]` with each bank packed and on 16 bytes; `moves` is `[n, 2]`."""
    num_banks, _, width = source.shape
    word = word_bytes_for(2 * width) // 2
    values = dict(
        source=source,
        dest=dest,
        moves=moves,
        source_bank_words=source.strides[0] // word,
        dest_bank_words=dest.strides[0] // word,
        num_banks=num_banks,
        row_words=width // word,
        num_moves=len(moves),
    )
    threads = ceil_div(len(moves), _MOVES_AT_ONCE) * num_banks * (width // word)
    return move_kernel(2 * word), ceil_div(threads, _THREADS), values
