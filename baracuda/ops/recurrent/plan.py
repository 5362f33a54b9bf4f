"""How the recurrent kernels divide their work: pure functions of the problem's sizes and the device's limits."""

from collections.abc import Collection
from typing import NamedTuple

from ... import dtypes
from ...backends import Limits
from ...dtypes import DType
from .kernels import RUN, ceil_div

CHUNK = 64
# Two triangles of ten 16x16 tiles and two rows of gates; see Record in chunks.cu.j2.
RECORD_BYTES = 2 * 10 * 16 * 16 * 2 + 2 * CHUNK * 4
# Below this length the recurrent kernel is faster than one mostly empty chunk.
CHUNKED_FROM = 24
# The blocks of delta_prepare that a multiprocessor holds.
PREPARE_BLOCKS = 6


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
    workers: int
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


def delta_tiles(key_dim: int, value_dim: int, limits: Limits) -> DeltaTiles:
    slices = max(4, _power_of_two(ceil_div(key_dim, 16)))
    rows = RUN * ceil_div(key_dim, RUN * slices)
    if limits.backend == "wgpu":
        return DeltaTiles(64, slices, rows, min(8, 1024 // (slices * rows)))
    return DeltaTiles(min(128, 32 * ceil_div(slices * value_dim, 32 * RUN)), slices, rows, 16)


def why_not_chunked(key_dim: int, value_dim: int, types: Collection[DType], limits: Limits) -> str | None:
    """What the chunked kernel needs and this problem lacks, or None."""
    if limits.backend == "cpu":
        return None
    if limits.arch < 80:
        return "the tensor cores of a CUDA device from sm_80 on"
    if set(types) not in ({dtypes.F16}, {dtypes.BF16}):
        return f"q, k and v all in float16 or all in bfloat16, got {dtypes.names(types)}"
    if key_dim % 8 or value_dim % 8:
        return f"head dims that are multiples of 8, got {key_dim} and {value_dim}"
    needed = 2 * _stage_bytes(key_dim, 1)
    if needed > limits.shared_bytes:
        return f"{needed} bytes of shared memory for a key dim of {key_dim}, got {limits.shared_bytes}"
    return None


def chunk_tiles(key_dim: int, value_dim: int, states: int, limits: Limits) -> ChunkTiles:
    """Workers in one block share its loads, so blocks grow as long as there is one for every multiprocessor."""
    strips, workers = ceil_div(value_dim, 16), 1
    while (
        workers < min(strips, 8 if key_dim <= 128 else 4)
        and states * ceil_div(strips, workers) > limits.multiprocessors
        and 2 * _stage_bytes(key_dim, 2 * workers) <= limits.shared_bytes
    ):
        workers *= 2
    size = _stage_bytes(key_dim, workers)
    return ChunkTiles(32 * (workers + 2), workers, min(3, limits.shared_bytes // size), size)


def scan_tiles(head_dim: int, state_size: int, limits: Limits) -> ScanTiles:
    lanes = max(4, _power_of_two(ceil_div(state_size, 16)))
    runs, rows = ceil_div(state_size, RUN * lanes), 2
    if limits.backend == "wgpu":
        return ScanTiles(64, lanes, runs, rows, min(8, 1024 // (RUN * lanes * runs)))
    return ScanTiles(min(128, 32 * ceil_div(lanes * head_dim, 32 * rows)), lanes, runs, rows, 16)


def conv_tiles(width: int, longest: int, limits: Limits) -> ConvTiles:
    """The edge covers a window, and whatever a run spills into the next row."""
    run = 8 if limits.backend == "cuda" else RUN
    if longest <= 1:
        return ConvTiles(128, run, 0, 1, 4 if limits.backend == "cuda" and width <= 4 else 1)
    return ConvTiles(128, run, 16 if limits.backend == "cuda" else 8, max(8, width), 1)


def _stage_bytes(key_dim: int, workers: int) -> int:
    padded_row = 2 * (16 * ceil_div(key_dim, 16) + 8)
    return RECORD_BYTES + CHUNK * (2 * padded_row + 2 * (16 * workers + 8))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
