"""How fast a device runs each attention kernel, measured once a process on a made-up problem."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .... import dtypes
from ....arithmetic import ceil_div
from ....backends import HOST, Array, Device, Limits, packed_strides
from ....layouts import PageTable
from ...call import Call
from .. import host, launch
from ..batch import Batch, make_batch
from ..kernels import KernelSet
from ..kernels.family import Family
from ..launch import MERGE, Pass
from ..operands import Operands, Scale
from ..schedule.on_host import schedule_on_host
from ..spec import Options, Spec
from ..work_list import Writer, partial_bytes, partial_row

_OP = "calibration"
# A probe grows until it lasts this long, or its arrays reach this size.
_PROBE_MS = 4.0
_PROBE_BYTES = 16 << 20
_WAVES = 4
_MERGE_WAYS = 4
# Operations a millisecond that even a slow adapter manages. Work that is short at this rate is never measured.
_SLOWEST_RATE = 50e6
_SLOWEST_SOFTWARE_RATE = 1e6

# Takes a size. Returns a run that waits for its end, and the units of work in it.
_Probe = Callable[[int], tuple[Callable[[], None], int]]


class Pace(NamedTuple):
    """Milliseconds on a full device: for one key tile of one block of each family, and for merging a partial result."""

    key_tile_ms: Sequence[float]
    partial_ms: float


def block_costs(spans: dtypes.HostArray) -> dtypes.HostArray:
    """In key tiles. Loading a block's queries and storing its result count as one more."""
    return spans + 1


def slowest_ms(spec: Spec, families: Sequence[Family], spans: Sequence[dtypes.HostArray], limits: Limits) -> float:
    """A bound on the time of this work that takes no measurement."""
    scores = sum(
        int(block_costs(family_spans).sum()) * family.blocks_per_item * family.rows * family.keys
        for family, family_spans in zip(families, spans, strict=True)
    )
    rate = _SLOWEST_SOFTWARE_RATE if limits.software else _SLOWEST_RATE
    return 2 * scores * (spec.head_dim + spec.v_head_dim) / rate


def measure_pace(device: Device, spec: Spec, kernels: KernelSet, blocks: Sequence[int]) -> Pace:
    """Families with no `blocks` are not measured."""
    alone = [replace(kernels, families=(family,)) for family in kernels.families]
    key_tile_ms = [_key_tile_ms(device, spec, one) if used else 0.0 for one, used in zip(alone, blocks, strict=True)]
    return Pace(key_tile_ms, _partial_ms(device, spec, alone[0]))


@functools.cache
def wait_ms(device: Device) -> float:
    """What waiting for an idle device costs."""
    return _fastest_ms(device.synchronize)


@functools.cache
def host_score_ms(spec: Spec) -> float:
    """The cpu device's time for one query and one key, in all heads."""

    def probe(size: int) -> tuple[Callable[[], None], int]:
        batch = _batch(HOST, spec, 1, 64, 64 * size)
        options, operands = _options(spec), _operands(HOST, spec, 64, 64 * size)
        return lambda: host.attend(spec, options, batch, operands), 64 * 64 * size

    return _unit_ms(HOST, probe, 16)


@functools.cache
def _key_tile_ms(device: Device, spec: Spec, kernels: KernelSet) -> float:
    (family,) = kernels.families
    seqs = ceil_div(_WAVES * family.resident, family.blocks_per_item)

    def probe(size: int) -> tuple[Callable[[], None], int]:
        keys = 2 * size * family.keys
        batch = _batch(device, spec, seqs, family.tokens, keys)
        schedule = schedule_on_host(device, spec, _options(spec), [replace(family, min_span=2 * size)], batch)
        operands, whole = _operands(device, spec, batch.total_queries, keys), Pass(0, 0, schedule.extent.blocks[0])
        run = _prepare(device, spec, kernels, schedule.writer, operands, schedule.extent.partials, whole)
        return run, int(block_costs(schedule.spans[0]).sum()) * family.blocks_per_item

    key_bytes = spec.kv_heads * max(spec.head_dim, spec.v_head_dim) * spec.kv_dtype.itemsize
    return _unit_ms(device, probe, min(_PROBE_BYTES // (2 * family.keys * key_bytes), family.max_span // 2))


@functools.cache
def _partial_ms(device: Device, spec: Spec, kernels: KernelSet) -> float:
    def probe(size: int) -> tuple[Callable[[], None], int]:
        rows, writer = 16 * size, Writer(0)
        merges = np.arange(rows, dtype=np.int32)[:, None] * [1, _MERGE_WAYS, 0, 0] + [0, 0, _MERGE_WAYS, 0]
        writer.set(merges=writer.add(merges), merge_count=rows)
        partials, operands = rows * _MERGE_WAYS, _operands(device, spec, rows, 1)
        return _prepare(device, spec, kernels, writer, operands, partials, Pass(MERGE, 0, rows)), partials

    return _unit_ms(device, probe, _PROBE_BYTES // (16 * _MERGE_WAYS * partial_bytes(spec)))


def _unit_ms(device: Device, probe: _Probe, largest: int) -> float:
    with device.outside_capture():
        for power in itertools.count():
            size = min(4**power, max(largest, 1))
            run, units = probe(size)
            if (ms := _fastest_ms(run)) >= _PROBE_MS or size >= largest:
                break
        return max(ms - wait_ms(device), ms / 4) / units


def _fastest_ms(run: Callable[[], None]) -> float:
    """The first run also waits for earlier work, and lets the driver finish compiling."""
    moments = [time.perf_counter()]
    for _ in range(3):
        run()
        moments.append(time.perf_counter())
    return 1e3 * float(np.diff(moments).min())


def _options(spec: Spec) -> Options:
    return Options(soft_cap=float(spec.soft_cap), score_mod=spec.score_mod)


def _batch(device: Device, spec: Spec, seqs: int, queries: int, keys: int) -> Batch:
    """Sequences that all read the same keys."""
    table = PageTable([np.arange(keys)] * seqs, [keys] * seqs, spec.page_size) if spec.page_size else [keys] * seqs
    batch = make_batch(_OP, device, table, [queries] * seqs, Options())
    assert isinstance(batch, Batch)
    return batch if spec.page_size else replace(batch, kv_starts=np.zeros_like(batch.kv_starts))


def _operands(device: Device, spec: Spec, queries: int, keys: int) -> Operands:
    def repeated(shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
        """The same zeros for every token."""
        return device.zeros(shape[2:], dtype).strided(shape, (0, 0, *packed_strides(shape[2:])))

    pool = (ceil_div(keys, spec.page_size), spec.page_size) if spec.page_size else (1, keys)
    k_scale, v_scale = (
        Scale(tokens=None if dtype is None else device.zeros((*pool, spec.kv_heads), dtype))
        for dtype in (spec.k_token_scales, spec.v_token_scales)
    )
    k = device.zeros((*pool, spec.kv_heads, spec.head_dim), spec.kv_dtype)
    v_shape = (*pool, spec.kv_heads, spec.v_head_dim)
    q_scales = None if spec.q_token_scales is None else repeated((1, queries, spec.heads), spec.q_token_scales)
    return Operands(
        q=repeated((1, queries, spec.heads, spec.head_dim), spec.dtype),
        k=k,
        v=k.strided(v_shape, k.strides) if spec.v_in_k else device.zeros(v_shape, spec.kv_dtype),
        out=device.empty((1, queries, spec.heads, spec.v_head_dim), spec.out_dtype),
        lse=None,
        q_scale=Scale(tokens=q_scales),
        k_scale=k_scale,
        v_scale=v_scale,
        sinks=None,
        slopes=device.zeros(spec.heads) if spec.alibi else None,
        results=(),
    )


def _prepare(
    device: Device, spec: Spec, kernels: KernelSet, writer: Writer, operands: Operands, partials: int, only: Pass
) -> Callable[[], None]:
    call, scratch = Call(_OP, device, None), device.zeros((partials, spec.heads, partial_row(spec)))
    values = launch.shared_values(spec, _options(spec), operands, device.upload(writer.words()), scratch)
    launch.record_passes(call, spec, kernels, [only], values)

    def run() -> None:
        call.finish()
        device.synchronize()

    return run
