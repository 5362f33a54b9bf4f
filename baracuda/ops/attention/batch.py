"""One step's sequences, validated: their lengths, where their keys lie, their masks and positions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import backends, dtypes
from ...backends import HOST, Array, Device, HostValue
from ...dtypes import HostArray
from ...errors import InvalidInput
from ...layouts import PageTable, checked_int32, integer_array
from ...masks import BlockMask
from .spec import MAX_LENGTH

# int32 values on the host, or int32 or int64 values that stay on the device.
IndexList = HostArray | Array


@dataclass(frozen=True)
class Batch:
    table: PageTable | None
    q_lens: HostArray
    # With `device_lengths`, only the most that each sequence's row of the table can hold.
    kv_lens: HostArray
    # Each sequence's first entry in `pages`, or its first token.
    kv_starts: HostArray
    # Whether q, k and v have a batch axis, in place of sequences packed along the token axis.
    dense: bool
    total_queries: int
    # The largest of `q_lens`, and of `kv_lens`.
    most_queries: int
    most_keys: int
    pages: IndexList | None
    device_lengths: Array | None
    masks: list[BlockMask] | None
    q_positions: IndexList | None
    kv_positions: IndexList | None

    @property
    def is_decode(self) -> bool:
        return self.most_queries <= 1

    @property
    def one_query_each(self) -> bool:
        return self.most_queries == 1 and self.total_queries == len(self.q_lens)

    @property
    def pool_needed(self) -> int:
        """How many pages, or how many tokens, k and v must have."""
        if self.table is None:
            return int((self.kv_starts + self.kv_lens).max(initial=0))
        return 0 if self.table.on_device else self.table.max_page + 1


def starts(lengths: HostArray) -> HostArray:
    firsts: HostArray = lengths.cumsum() - lengths
    return firsts


def make_batch(
    op: str,
    device: Device,
    keys: Any,
    q_lens: Any,
    mask: Any = None,
    q_positions: Any = None,
    kv_positions: Any = None,
    dense: bool = False,
) -> Batch:
    """`keys` is a PageTable, or the lengths of keys that are not paged."""
    table = keys if isinstance(keys, PageTable) else None
    pages: IndexList | None = None
    device_lengths = None
    if table is None:
        kv_lens = _lengths(op, "kv_lens", keys)
        kv_starts = np.zeros_like(kv_lens) if dense else starts(kv_lens)
        _check_total(op, "keys", 0 if dense else int(kv_lens.sum()))
    elif not table.on_device:
        table.check_fresh(op)
        kv_lens, kv_starts, pages = table.lengths, table.indptr[:-1], table.indices
    else:
        pages = _index_list(op, "block_table", table.block_table, device)
        lengths = _index_list(op, "lengths", table.device_lengths, device)
        room = min(pages.shape[1] * table.page_size, MAX_LENGTH)
        kv_starts = np.arange(len(table)) * pages.shape[1]
        if isinstance(lengths, Array):
            kv_lens, device_lengths = np.full(len(table), room), lengths
        elif (kv_lens := lengths).max(initial=0) > room:
            raise InvalidInput(f"{op}: expected lengths of at most {room}, which a row holds, got {kv_lens.max()}")
    most_keys = int(kv_lens.max(initial=0))
    _check_total(op, "keys in a sequence", most_keys)
    if q_lens is None:
        queries, total, most_queries = np.ones(len(kv_lens), np.int32), len(kv_lens), min(len(kv_lens), 1)
    else:
        queries = _lengths(op, "q_lens", q_lens)
        total, most_queries = int(queries.sum()), int(queries.max(initial=0))
    if len(queries) != len(kv_lens):
        raise InvalidInput(f"{op}: expected q_lens for {len(kv_lens)} sequences, got {len(queries)}")
    _check_total(op, "queries", total)
    if device_lengths is not None and (mask is not None or kv_positions is not None):
        raise InvalidInput(f"{op}: expected lengths on the host beside a mask or kv_positions, got a device array")
    return Batch(
        table,
        queries,
        kv_lens,
        kv_starts,
        dense,
        total,
        most_queries,
        most_keys,
        pages,
        device_lengths,
        _masks(op, mask, queries, kv_lens),
        _positions(op, "q_positions", q_positions, queries, device),
        _positions(op, "kv_positions", kv_positions, kv_lens, device),
    )


def _check_total(op: str, what: str, total: int) -> None:
    if total > MAX_LENGTH:
        raise InvalidInput(f"{op}: expected at most {MAX_LENGTH} {what}, got {total}")


def _lengths(op: str, name: str, values: Any) -> HostArray:
    return checked_int32(op, name, integer_array(op, name, values))


def _index_list(op: str, name: str, values: Any, device: Device, clip: bool = True) -> IndexList:
    """A table's padding may be anything, and is clipped. Without `clip`, host values out of range are refused."""
    array = backends.view(values, f"{op}: {name}")
    if array.device is HOST and (device is HOST or isinstance(array, HostValue)):
        host = integer_array(op, name, array.host, array.ndim)
        if not clip and (far := max(-int(host.min(initial=0)), int(host.max(initial=0)))) > MAX_LENGTH:
            raise InvalidInput(f"{op}: expected {name} within {MAX_LENGTH} of 0, got one {far} from it")
        bounds = np.iinfo(host.dtype)
        return host.clip(max(-MAX_LENGTH, bounds.min), min(MAX_LENGTH, bounds.max)).astype(np.int32)
    if array.device is not device:
        raise InvalidInput(f"{op}: expected {name} on {device.name}, got it on {array.device.name}")
    if array.dtype not in (dtypes.I32, dtypes.I64):
        raise InvalidInput(f"{op}: expected {name} on the device to be int32 or int64, got {array.dtype.name}")
    return array


def _masks(op: str, mask: Any, q_lens: HostArray, kv_lens: HostArray) -> list[BlockMask] | None:
    if mask is None:
        return None
    masks = list(mask) if isinstance(mask, list | tuple) else [mask] * len(q_lens)
    if len(masks) != len(q_lens):
        raise InvalidInput(f"{op}: expected a mask for each of {len(q_lens)} sequences, got {len(masks)}")
    for seq, (one, queries, keys) in enumerate(zip(masks, q_lens.tolist(), kv_lens.tolist(), strict=True)):
        if not isinstance(one, BlockMask):
            raise InvalidInput(f"{op}: expected a BlockMask (see BlockMask.from_dense), got {type(one).__name__}")
        if one.shape[0] < queries or one.shape[1] != keys:
            raise InvalidInput(
                f"{op}: expected sequence {seq}'s mask to have at least {queries} rows and {keys} columns, "
                f"got {one.shape}"
            )
    return masks


def _positions(op: str, name: str, given: Any, lengths: HostArray, device: Device) -> IndexList | None:
    """Positions for all sequences end to end. Those of one sequence serve all, where the lengths are equal."""
    if given is None:
        return None
    if isinstance(given, list | tuple) and given and np.ndim(given[0]):
        rows = [integer_array(op, name, row) for row in given]
        if [len(row) for row in rows] != lengths.tolist():
            raise InvalidInput(f"{op}: expected {name} of lengths {lengths.tolist()}, got {[len(r) for r in rows]}")
        given = np.concatenate(rows)
    positions, total = _index_list(op, name, given, device, clip=False), int(lengths.sum())
    if positions.ndim == 2 and len(positions) == 1:
        positions = positions[0]
    if positions.ndim == 1 and len(positions) != total and (lengths == len(positions)).all():
        shape = (len(lengths), len(positions))
        if isinstance(positions, Array):
            return positions.strided(shape, (0, *positions.strides))
        return np.broadcast_to(positions, shape)
    a_row_each = positions.ndim == 2 and len(positions) == len(lengths) and (lengths == positions.shape[1]).all()
    if positions.shape != (total,) and not a_row_each:
        raise InvalidInput(
            f"{op}: expected {total} {name}, flat or in a row for each sequence, got shape {positions.shape}"
        )
    return positions
