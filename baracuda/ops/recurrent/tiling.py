"""How the recurrent kernels divide their work: pure functions of the problem's sizes and the device's limits."""

from collections.abc import Collection
from typing import NamedTuple

from ... import dtypes
from ...arithmetic import ceil_div, next_power_of_two, round_up
from ...backends import Limits
from ...dtypes import DType
from .launch import RUN

CHUNK = 64
# Below this length the recurrent kernel is faster than one mostly empty chunk.
MIN_CHUNKED_LENGTH = 24
# The warps of chunk_records that a multiprocessor holds.
RECORD_WARPS = 12
# The threads of delta_step that it holds.
STEP_THREADS = 512
# For longer rows a second launch costs less than having every thread of conv_tokens test for the edge.
MAX_FUSED_EDGE_TOKENS = 512
# The chunked kernels work on 16 x 16 tiles of 16-bit elements, and pad rows in shared memory against bank conflicts.
_TILE, _ELEMENT_BYTES, _ROW_PADDING = 16, 2, 8
_PRODUCER_WARPS = 2


class DeltaTiles(NamedTuple):
    threads: int
    slices: int
    rows: int
    stage: int

    @property
    def columns(self) -> int:
        return self.threads // self.slices * RUN


class ChunkTiles(NamedTuple):
    threads: int
    consumers: int
    stages: int
    stage_bytes: int


class ScanTiles(NamedTuple):
    threads: int
    lanes: int
    lane_runs: int
    rows: int
    stage: int

    @property
    def block_rows(self) -> int:
        return self.threads // self.lanes * self.rows


class ConvTiles(NamedTuple):
    threads: int
    # Tokens that a thread of conv_tokens takes, and that one of conv_channels takes.
    run: int
    span: int
    # Tokens and channels that a thread of conv_edge takes.
    edge: int
    edge_channels: int


def delta_tiles(key_dim: int, value_dim: int, max_length: int, limits: Limits) -> DeltaTiles:
    slices = max(4, next_power_of_two(ceil_div(key_dim, 16)))
    rows = RUN * ceil_div(key_dim, RUN * slices)
    threads = 64 if limits.backend == "wgpu" else min(128, 32 * ceil_div(slices * value_dim, 32 * RUN))
    return DeltaTiles(threads, slices, rows, _stage(slices * rows, threads, max_length, limits))


def why_not_chunked(key_dim: int, value_dim: int, types: Collection[DType], limits: Limits) -> str | None:
    """What the chunked kernel needs and this problem lacks, or None."""
    if limits.backend == "cpu":
        return None
    if limits.arch < 80:
        return "the tensor cores of a CUDA device from sm_80 on"
    if set(types) not in ({dtypes.F16}, {dtypes.BF16}):
        return f"inputs all in float16 or all in bfloat16, got {dtypes.names(types)}"
    if key_dim % 8 or value_dim % 8:
        return f"state dims that are multiples of 8, got {key_dim} and {value_dim}"
    needed = 2 * _stage_bytes(key_dim, 1, corrects=True)
    if needed > limits.shared_bytes:
        return f"{needed} bytes of shared memory for a state dim of {key_dim}, got {limits.shared_bytes}"
    return None


def chunk_tiles(key_dim: int, value_dim: int, states: int, corrects: bool, limits: Limits) -> ChunkTiles:
    """Consumer warps in one block share its loads, so blocks grow as long as there is one for every multiprocessor."""
    strips, consumers = ceil_div(value_dim, _TILE), 1
    while (
        consumers < min(strips, 8 if key_dim <= 128 else 4)
        and states * ceil_div(strips, consumers) > limits.multiprocessors
        and 2 * _stage_bytes(key_dim, 2 * consumers, corrects) <= limits.shared_bytes
    ):
        consumers *= 2
    size = _stage_bytes(key_dim, consumers, corrects)
    return ChunkTiles(32 * (consumers + _PRODUCER_WARPS), consumers, min(3, limits.shared_bytes // size), size)


def record_bytes(corrects: bool) -> int:
    """The size of Record in chunks.cu.j2."""
    side = CHUNK // _TILE
    attend = side * (side + 1) // 2 * _TILE * _TILE * _ELEMENT_BYTES
    solve = attend if corrects else 0
    from_start = to_end = CHUNK * dtypes.F32.itemsize
    return solve + attend + from_start + to_end


def scan_tiles(head_dim: int, state_size: int, max_length: int, limits: Limits) -> ScanTiles:
    lanes = max(4, next_power_of_two(ceil_div(state_size, 16)))
    runs, rows = ceil_div(state_size, RUN * lanes), 2
    threads = 64 if limits.backend == "wgpu" else min(128, 32 * ceil_div(lanes * head_dim, 32 * rows))
    return ScanTiles(threads, lanes, runs, rows, _stage(RUN * lanes * runs, threads, max_length, limits))


def conv_tiles(width: int, max_length: int, limits: Limits) -> ConvTiles:
    """The edge covers a window, and whatever a run spills into the next row."""
    run = 8 if limits.backend == "cuda" else RUN
    if max_length <= 1:
        return ConvTiles(128, run, 0, 1, 4 if limits.backend == "cuda" and width <= 4 else 1)
    return ConvTiles(128, run, 8, max(8, next_power_of_two(width)), 1)


def _stage(width: int, threads: int, max_length: int, limits: Limits) -> int:
    """The tokens staged at once, of `width` elements each. CUDA holds the next stage in registers."""
    if max_length <= 1:
        return 1
    return max(2, min(8, (1024 if limits.backend == "wgpu" else 2 * RUN * threads) // width))


def _stage_bytes(key_dim: int, consumers: int, corrects: bool) -> int:
    """The size of Stage in chunk_walk.cu.j2."""
    q = k = CHUNK * (round_up(key_dim, _TILE) + _ROW_PADDING) * _ELEMENT_BYTES
    v = CHUNK * (consumers * _TILE + _ROW_PADDING) * _ELEMENT_BYTES
    return record_bytes(corrects) + q + k + v
