"""The WGSL attention kernels, and their tile sizes for a problem and an adapter."""

import functools
from collections.abc import Iterator

from ...backends import Limits
from ...kernel import Kernel
from .family import Family, arguments, constants, heads_in_tile, merge_arguments
from .spec import Spec
from .wgsl_tiles import DecodeTile, PrefillTile, Tile, lanes_for

NAMES = ("decode", "prefill")

# Mesa 22's llvmpipe leaves every loop once an invocation has made 65,535 passes in all.
_SOFTWARE_PASSES = 60_000
_WORDS = {"out": "vec4<u32>", "partials": "vec4<f32>"}


def families(spec: Spec, limits: Limits, forced: str | None) -> tuple[Family, ...]:
    choices: list[tuple[str, Iterator[Tile]]] = [("decode", _decode_tiles(spec, limits))]
    if limits.software:
        choices.append(("prefill", _software_prefill_tiles(spec)))
    else:
        # The smaller tile holds a few draft tokens, or one token of a group too large for decode.
        small = 32 if 2 < spec.group <= 8 or spec.group > 16 else 16
        choices += [("prefill", _prefill_tiles(spec, rows)) for rows in (small, 64)]
    return tuple(
        _family(name, next(tile for tile in tiles if tile.shared_bytes <= limits.shared_bytes), limits)
        for name, tiles in choices
        if forced in (None, name)
    )


def merge_kernel(spec: Spec, limits: Limits) -> Kernel:
    # The merge reads none of the options, so problems that differ only in them share it.
    return _merge_kernel(Spec(spec.heads, 1, 8, spec.v_head_dim, spec.dtype, spec.dtype, 0), limits.software)


@functools.cache
def _merge_kernel(spec: Spec, software: bool) -> Kernel:
    lanes = lanes_for(spec.v_head_dim)
    threads, batch = (lanes, 1) if software else (min(16 * lanes, 256), 4)
    listed = merge_arguments(spec, **_WORDS)
    return Kernel(
        "attention/merge", listed, threads=threads, stays_in_bounds=True, lanes=lanes, batch=batch, **constants(spec)
    )


def _decode_tiles(spec: Spec, limits: Limits) -> Iterator[DecodeTile]:
    """The best first, as for prefill."""
    for rows in (8, 4) if spec.group > 4 else (4,):
        if limits.software:
            yield DecodeTile(spec, rows, 64, k_lanes=1, loads=1)
            continue
        k_lanes = min(16 // rows, lanes_for(min(spec.head_dim, spec.v_head_dim)))
        for keys in (128, 64):
            yield DecodeTile(spec, rows, keys, k_lanes, loads=8 if spec.kv_dtype.itemsize == 4 else 16)


def _prefill_tiles(spec: Spec, rows: int) -> Iterator[PrefillTile]:
    for most_across, most_keys in ((32, 128), (16, 128), (16, 64)):
        across = min(max(lanes_for(spec.v_head_dim), 8), most_across)
        yield PrefillTile(spec, rows, min(8 * across, most_keys), across, unrolled=True)


def _software_prefill_tiles(spec: Spec) -> Iterator[PrefillTile]:
    """Little to unroll, since a software adapter takes long to compile."""
    across = min(max(lanes_for(spec.v_head_dim), 8), 16)
    yield PrefillTile(spec, 32, 4 * across, across, unrolled=False)


def _resident(tile: Tile, limits: Limits) -> int:
    """WebGPU does not say how many workgroups run side by side. These bounds are an H100's, through Vulkan."""
    by_registers = (384 if tile.has_few_registers else 256) // tile.threads
    return limits.multiprocessors * min(by_registers, (64 << 10) // (tile.shared_bytes + 1024))


def _family(name: str, tile: Tile, limits: Limits) -> Family:
    spec = tile.spec
    heads = heads_in_tile(spec.group, tile.rows)
    # 8-bit rows may start on any multiple of 8 bytes.
    stored = "vec2<u32>" if spec.kv_dtype.itemsize == 1 else "vec4<u32>"
    listed = arguments(spec, q="vec4<u32>", k=stored, v=stored, **_WORDS)
    kernel = Kernel(
        tile.template, listed, threads=tile.threads, stays_in_bounds=True, tile=tile, heads=heads, **constants(spec)
    )
    return Family(
        name,
        kernel,
        rows=tile.rows,
        heads=heads,
        keys=tile.keys,
        blocks_an_item=spec.heads // heads * tile.parts,
        resident=_resident(tile, limits),
        least_span=4 if limits.software else 1,
        most_span=_SOFTWARE_PASSES // tile.passes_a_step if limits.software else 1 << 30,
        matrix_bound=name == "prefill" and tile.rows > 16,
    )
