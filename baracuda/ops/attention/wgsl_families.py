"""The WGSL attention kernels, and their tile sizes for a problem and an adapter."""

import functools
from collections.abc import Iterator

from ...backends import Limits
from ...kernel import Kernel
from .family import Family, arguments, constants, heads_in_tile, merge_arguments
from .spec import Spec
from .wgsl_tiles import DecodeTile, PrefillTile, lanes_for

NAMES = ("decode", "prefill")

# Mesa 22's llvmpipe leaves every loop once an invocation has made 65,535 passes in all.
_SOFTWARE_PASSES = 60_000
_WORDS = {"out": "vec4<u32>", "partials": "vec4<f32>"}


def families(spec: Spec, limits: Limits, forced: str | None) -> tuple[Family, ...]:
    decode = next(tile for tile in _decode_tiles(spec, limits) if tile.shared_bytes <= limits.shared_bytes)
    prefill = next(tile for tile in _prefill_tiles(spec, limits) if tile.shared_bytes <= limits.shared_bytes)
    both = (_family("decode", decode, limits, 2), _family("prefill", prefill, limits, 2))
    return tuple(family for family in both if forced in (None, family.name))


def merge_kernel(spec: Spec, limits: Limits) -> Kernel:
    # The merge reads none of the options, so problems that differ only in them share it.
    return _merge_kernel(Spec(spec.heads, 1, 8, spec.v_head_dim, spec.dtype, spec.dtype, 0), limits.software)


@functools.cache
def _merge_kernel(spec: Spec, software: bool) -> Kernel:
    lanes = lanes_for(spec.v_head_dim)
    threads, batch = (lanes, 1) if software else (min(16 * lanes, 256), 4)
    listed = merge_arguments(spec, **_WORDS)
    return Kernel("attention/merge", listed, threads=threads, lanes=lanes, batch=batch, **constants(spec))


def _decode_tiles(spec: Spec, limits: Limits) -> Iterator[DecodeTile]:
    """The best first."""
    for rows in (8, 4) if spec.group > 4 else (4,):
        if limits.software:
            yield DecodeTile(spec, rows, 64, k_lanes=1, loads=1)
        else:
            loads = 8 if spec.kv_dtype.itemsize == 4 else 16
            for keys in (128, 64):
                yield DecodeTile(
                    spec, rows, keys, k_lanes=min(4, lanes_for(min(spec.head_dim, spec.v_head_dim))), loads=loads
                )
    yield DecodeTile(spec, 4, 64, k_lanes=1, loads=1)


def _prefill_tiles(spec: Spec, limits: Limits) -> Iterator[PrefillTile]:
    """The best first."""
    lanes = max(lanes_for(spec.v_head_dim), 8)
    if limits.software:
        across = min(lanes, 16)
        yield PrefillTile(spec, 32, 4 * across, 8, across, depth=16, slice=16, k_unroll=1, v_unroll=1)
        return
    for across, most_keys in ((32, 128), (16, 128), (16, 64)):
        across = min(across, lanes)
        yield PrefillTile(spec, 64, min(8 * across, most_keys), 8, across, 16, 16, 2, 8, prefetch=True)


def _family(name: str, tile: DecodeTile | PrefillTile, limits: Limits, groups_a_multiprocessor: int) -> Family:
    spec = tile.spec
    heads = heads_in_tile(spec.group, tile.rows)
    # 8-bit rows may start on any multiple of 8 bytes.
    stored = "vec2<u32>" if spec.kv_dtype.itemsize == 1 else "vec4<u32>"
    listed = arguments(spec, q="vec4<u32>", k=stored, v=stored, **_WORDS)
    return Family(
        name,
        Kernel(tile.template, listed, threads=tile.threads, tile=tile, heads=heads, **constants(spec)),
        rows=tile.rows,
        heads=heads,
        keys=tile.keys,
        blocks_an_item=spec.heads // heads * tile.parts,
        resident=limits.multiprocessors * groups_a_multiprocessor,
        least_span=4 if limits.software else 1,
        most_span=_SOFTWARE_PASSES // tile.passes_a_step if limits.software else 1 << 30,
        matrix_bound=name == "prefill",
    )
