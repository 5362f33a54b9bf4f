"""Having a kernel build the work list, for a batch whose lengths are on the device.

The host lays the list out for the capacities and uploads its header. One block then clamps each sequence's lengths,
cuts its queries into tiles, splits their keys by the rules of balance.py, and sorts the items, longest first.

Whatever the arrays hold, the list stays within `Capacity.bounds`: the sequences are cut to the rows of q, which bounds
the tiles, and a tile's splits go by its share of the whole cost, which bounds the pieces.

A table's lengths are read again at each run, and may have grown. So a batch too small to fill the device is split as
if its rows of the table were full; a split with no keys costs little.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .... import dtypes
from ....arithmetic import ceil_div, round_up
from ....backends import Array, Device
from ....errors import Unsupported
from ....kernel import Buffer, Kernel, Scalar
from ...call import Call
from ..batch import DeviceBatch
from ..kernels import reached_by
from ..kernels.family import Family
from ..spec import Options, Spec
from ..work_list import ITEM_FIELDS, LAYOUT, MERGE_WORDS, Extent, Writer
from . import balance
from .capacity import Capacity, FamilyBounds
from .index_lists import IndexLists, add_index_lists
from .mask_tiles import add_mask_tables

_THREADS, _MAX_FAMILIES = {"cuda": 512, "wgpu": 256}, 6
# Beyond this many sequences or query tiles, a thread would outlast the loops of Mesa 22's llvmpipe.
_MAX_SOFTWARE_TILES = 1 << 16
# What the kernel is told of each family.
_PARAMETERS = (
    *("tokens", "keys", "blocks_per_item", "resident", "min_span", "max_span", "matrix_bound", "persistent"),
    "key_tile_work",
    # With batch_invariant, how many ways every tile is split; otherwise 0.
    "fixed_splits",
    # The key tiles that a sequence may come to have before the next update.
    "assumed_key_tiles",
    # The pieces that are reserved for keeping within max_span.
    "spare_pieces",
)
# The kernel's scratch: a record for each sequence and for each query tile.
_SEQUENCE_FIELDS = ("first_query", "q_len", "kv_start", "kv_len", "reach_right", "family", "first_tile")
_QUERY_TILE_FIELDS = ("seq", "family", "key_tiles", "cost", "first_query", "query_count", "splits", "first_partial")
_INPUTS = ("q_lens", "kv_lens", "causal")
_SCALARS = (
    *("num_seqs", "max_queries", "page_size", "table_width", "reach_left", "reach_right", "has_causal", "max_cost"),
    *("family_count", "parameters_start", "masks_start", "sequences_start", "tiles_start"),
)


@functools.cache
def scheduling_kernel(backend: str) -> Kernel:
    """One serves every problem."""
    buffers = [Buffer("work", dtypes.I32, write=True), *(Buffer(name, dtypes.I32) for name in _INPUTS)]
    return Kernel(
        "attention/schedule",
        [*buffers, *map(Scalar, _SCALARS)],
        threads=_THREADS[backend],
        overlaps_previous=True,
        balance=balance,
        MAX_FAMILIES=_MAX_FAMILIES,
        PARAMETERS=_PARAMETERS,
        SEQUENCE_FIELDS=_SEQUENCE_FIELDS,
        QUERY_TILE_FIELDS=_QUERY_TILE_FIELDS,
        **LAYOUT,
    )


@dataclass(frozen=True)
class DeviceSchedule:
    writer: Writer
    lists: IndexLists
    extent: Extent
    # Each of the kernel's inputs: the caller's array, the offset of its values among the writer's, or None.
    inputs: dict[str, Array | int | None]
    scalars: dict[str, int]
    shared_prefixes = 0

    def record(self, call: Call, staged: Array, work: Array) -> None:
        """`staged` holds the writer's words. A kernel copies them in, so that a graph can capture all of this."""
        call.copy(staged, work[: staged.size])
        for copied in self.lists.copied:
            copied.record(call, work)
        inputs: dict[str, Any] = {
            name: staged[x:] if isinstance(x, int) else x if x is None else call.values(name, x, dtypes.I32)
            for name, x in self.inputs.items()
        }
        call.launch(scheduling_kernel(call.device.backend), 1, work=work, **inputs, **self.scalars)


def _parameters(spec: Spec, options: Options, batch: DeviceBatch, family: Family, bounds: FamilyBounds) -> list[int]:
    invariant = options.batch_invariant and not family.matrix_bound
    reachable = min(batch.max_kv_len, options.reach[0] + family.tokens)
    own = {
        "min_span": balance.invariant_span(family) if invariant else family.min_span,
        "key_tile_work": balance.key_tile_work(spec, family),
        "fixed_splits": balance.INVARIANT_SPLITS if invariant else int(options.batch_invariant),
        "assumed_key_tiles": ceil_div(reachable, family.keys) if spec.page_size and not family.matrix_bound else 0,
        "spare_pieces": bounds.forced,
    }
    return [own[name] if name in own else getattr(family, name) for name in _PARAMETERS]


def schedule_on_device(
    device: Device,
    spec: Spec,
    options: Options,
    families: tuple[Family, ...],
    batch: DeviceBatch,
    capacity: Capacity | None,
) -> DeviceSchedule:
    writer, page_count = Writer(len(families)), 0 if batch.pages is None else batch.pages.size
    reached = families if capacity else reached_by(families, batch.max_q_len)
    capacity = capacity or Capacity(batch.num_seqs, batch.max_queries, page_count)
    bounds = capacity.bounds(spec, options, reached, batch)
    tiles = sum(bound.tiles for bound in bounds)
    if device.limits.software and max(tiles, batch.num_seqs) > _MAX_SOFTWARE_TILES:
        raise Unsupported(
            f"attention: expected at most {_MAX_SOFTWARE_TILES} sequences and query tiles with lengths on a software "
            f"adapter, got {max(tiles, batch.num_seqs)}"
        )

    given = (
        batch.q_lens,
        None if spec.page_size else batch.kv_lens,
        None if isinstance(batch.causal, bool) else batch.causal,
    )
    inputs = {name: writer.add(x) if isinstance(x, np.ndarray) else x for name, x in zip(_INPUTS, given, strict=True)}
    parameters = [_parameters(spec, options, batch, *pair) for pair in zip(reached, bounds, strict=True)]
    scalars = {
        "num_seqs": batch.num_seqs,
        "max_queries": batch.max_queries,
        "page_size": spec.page_size,
        "table_width": batch.table_width,
        "reach_left": options.reach[0],
        "reach_right": 0 if batch.causal is True else options.reach[1],
        "has_causal": int(inputs["causal"] is not None),
        # So that the costs of all tiles add up in 31 bits.
        "max_cost": (2**31 - 1) // max(tiles, balance.MAX_WAVES),
        "family_count": len(reached),
        "parameters_start": writer.add(np.array(parameters, np.int32)),
        "masks_start": add_mask_tables(writer, batch.masks, reached, batch.max_q_len) if batch.masks else 0,
    }
    table = {"lengths": batch.kv_lens, "page_offsets": batch.page_offsets} if spec.page_size else {}
    lists = add_index_lists(writer, device, pages=batch.pages, q_positions=batch.q_positions, **table)
    scalars["sequences_start"] = writer.reserve(batch.num_seqs * round_up(len(_SEQUENCE_FIELDS), 4))
    scalars["tiles_start"] = writer.reserve(tiles * round_up(len(_QUERY_TILE_FIELDS), 4))
    blocks = [0] * len(families)
    for index, (family, bound) in enumerate(zip(reached, bounds, strict=True)):
        writer.set_family(index, items=writer.reserve(bound.items * len(ITEM_FIELDS)))
        blocks[index] = bound.items * family.blocks_per_item
    writer.set(merges=writer.reserve(MERGE_WORDS * capacity.q_tokens), padding_end=capacity.q_tokens)
    writer.set(max_kv_len=batch.max_kv_len, page_count=page_count)
    extent = Extent(tuple(blocks), capacity.q_tokens, sum(bound.partials for bound in bounds), writer.size)
    return DeviceSchedule(writer, lists, extent, inputs, scalars)
