"""What the WGSL attention kernels share."""

from collections.abc import Iterable
from typing import Any

from ....arithmetic import next_power_of_two
from ....backends import Limits
from ....dtypes import DType
from ....kernel import Kernel
from ..spec import MAX_LENGTH, Spec
from .family import Family, arguments, constants, heads_in_tile

WORD_BYTES, QUAD_BYTES = 4, 16
RESULT_WORDS = {"out": "vec4<u32>", "partials": "vec4<f32>"}
# Mesa 22's llvmpipe leaves every loop once an invocation has made 65,535 iterations in all.
_SOFTWARE_ITERATIONS = 60_000
# For the loop over key tiles itself, and the last iteration of each inner loop, which only finds that it has ended.
SPARE_ITERATIONS = 8
# WebGPU does not say how many workgroups run side by side. These bounds are an H100's, through Vulkan.
_SHARED_BYTES_PER_MULTIPROCESSOR, _RESERVED_BYTES = 64 << 10, 1024


def lanes_for(dim: int) -> int:
    """The power of two of threads that covers a row with eight elements each."""
    return next_power_of_two(dim // 8)


def _word_of(dtype: DType) -> str:
    # 8-bit rows may start on any multiple of 8 bytes.
    return "vec2<u32>" if dtype.itemsize == 1 else "vec4<u32>"


def first_that_fits(name: str, spec: Spec, limits: Limits, tiles: Iterable[Any]) -> Family:
    tile = next(tile for tile in tiles if tile.shared_bytes <= limits.shared_bytes)
    heads = heads_in_tile(spec.group, tile.rows)
    stored = _word_of(spec.kv_dtype)
    listed = arguments(spec, q=_word_of(spec.dtype), k=stored, v=stored, **RESULT_WORDS)
    by_registers = (384 if tile.has_few_registers else 256) // tile.threads
    by_memory = _SHARED_BYTES_PER_MULTIPROCESSOR // (tile.shared_bytes + _RESERVED_BYTES)
    template = {"tile": tile, "heads": heads, **constants(spec)}
    return Family(
        name,
        Kernel(f"attention/{name}", listed, threads=tile.threads, stays_in_bounds=True, **template),
        rows=tile.rows,
        heads=heads,
        keys=tile.keys,
        blocks_per_item=spec.heads // heads * tile.parts,
        resident=limits.multiprocessors * min(by_registers, by_memory),
        min_span=4 if limits.software else 1,
        max_span=_SOFTWARE_ITERATIONS // tile.iterations_per_key_tile if limits.software else MAX_LENGTH,
        matrix_bound=tile.rows > 16,
    )
