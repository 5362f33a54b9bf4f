"""One step's sequences, validated: their lengths, where their keys lie, their masks and positions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import backends, dtypes
from ...backends import HOST, Array, Device
from ...dtypes import HostArray
from ...errors import InvalidInput
from ...layouts import PageTable, checked_int32, integer_array, lives_on_device, table_arrays
from ...masks import BlockMask
from .spec import MAX_LENGTH, Options

# int32 values on the host, or values that stay on the device.
IndexList = HostArray | Array


@dataclass(frozen=True)
class _Sequences:
    table: PageTable | None
    num_seqs: int
    pages: IndexList | None
    # For all sequences, or for each.
    causal: bool | IndexList
    masks: list[BlockMask] | None
    q_positions: IndexList | None
    kv_positions: IndexList | None
    # The sum of the query lengths, and their largest. Where they are on the device: 0, and the most that one may be.
    total_queries: int
    max_q_len: int
    max_kv_len: int


@dataclass(frozen=True)
class Batch(_Sequences):
    """A batch whose lengths the host knows."""

    q_lens: HostArray
    kv_lens: HostArray
    # Each sequence's first entry in `pages`, or its first token.
    kv_starts: HostArray
    # Whether q, k and v have a batch axis, in place of sequences packed along the token axis.
    dense: bool = False

    @property
    def pool_needed(self) -> int:
        """How many pages, or how many tokens, k and v must have."""
        if self.table is None:
            return int((self.kv_starts + self.kv_lens).max(initial=0))
        return 0 if self.table.on_device else self.table.max_page + 1

    def reach_right(self, options: Options) -> HostArray:
        assert not isinstance(self.causal, Array)
        return np.where(self.causal, 0, np.full(self.num_seqs, options.reach[1], np.int32))


@dataclass(frozen=True)
class DeviceBatch(_Sequences):
    """A batch with lengths or causal flags on the device. Kernels clamp them as `read` does."""

    q_lens: IndexList
    # With `page_offsets`, the table is CSR and these are the lengths of the last pages.
    kv_lens: IndexList
    page_offsets: IndexList | None
    # The rows of q that the sequences may take between them.
    max_queries: int
    # The sum of ragged lengths that were given on the host.
    stated_keys: int = 0
    dense = False

    @property
    def pool_needed(self) -> int:
        if self.table is None:
            return self.stated_keys
        return 0 if self.table.on_device else self.table.max_page + 1

    @property
    def table_width(self) -> int:
        return self.pages.shape[1] if self.pages is not None and self.page_offsets is None else 0

    def frozen(self) -> "DeviceBatch":
        """On cpu: with the values that a GPU reads at an update fixed as they are now."""
        names = ("q_lens", "causal") if self.table is not None else ("q_lens", "causal", "kv_lens")
        arrays = {name: value for name in names if isinstance(value := getattr(self, name), Array)}
        copies: dict[str, Any] = {name: array.numpy() for name, array in arrays.items()}
        return replace(self, **copies)

    def read(self) -> Batch:
        """On cpu: the batch that the arrays now describe."""
        ends = np.minimum(_clamped(self.q_lens, self.max_queries).cumsum(), self.max_queries)
        q_lens, kv_lens = np.diff(ends, prepend=0), _clamped(self.kv_lens, self.max_kv_len)
        if self.table is None or self.pages is None:
            kv_starts = np.minimum(starts(kv_lens), MAX_LENGTH)
        elif self.page_offsets is None:
            kv_starts = np.arange(self.num_seqs) * self.table_width
        else:
            offsets, size = _clamped(self.page_offsets, self.pages.size), self.table.page_size
            kv_starts, pages = offsets[:-1], np.diff(offsets).clip(0, self.max_kv_len // size)
            kv_lens = np.where(pages > 0, (pages - 1) * size + np.minimum(kv_lens, size), 0)
        causal = self.causal if isinstance(self.causal, bool) else on_host(self.causal) != 0
        sizes = int(q_lens.sum()), int(q_lens.max(initial=0)), int(kv_lens.max(initial=0))
        shared = self.table, self.num_seqs, self.pages, causal, self.masks, self.q_positions, self.kv_positions
        return Batch(*shared, *sizes, q_lens, kv_lens, kv_starts)


def starts(lengths: HostArray) -> HostArray:
    firsts: HostArray = lengths.cumsum() - lengths
    return firsts


def runs(counts: HostArray) -> tuple[HostArray, HostArray]:
    """For runs of these lengths laid end to end: each element's run, and its place in it."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - starts(counts).repeat(counts)


def on_host(values: IndexList) -> HostArray:
    """On cpu: the values themselves."""
    return values.host if isinstance(values, Array) else values


def _clamped(values: IndexList, high: int) -> HostArray:
    clamped: HostArray = on_host(values).astype(np.float64).clip(0, high).astype(np.int64)
    return clamped


def make_batch(
    op: str,
    device: Device,
    keys: Any,
    q_lens: Any,
    options: Options,
    *,
    dense: bool = False,
    max_queries: int | None = None,
) -> Batch | DeviceBatch:
    """`keys` is a PageTable, or the lengths of keys that are not paged. Device `q_lens` need `max_queries`."""
    table = keys if isinstance(keys, PageTable) else None
    pages, kv_lens, page_offsets, max_kv_len = _keys(op, device, keys, dense)
    count = len(kv_lens)
    if device is HOST and max_queries is None and lives_on_device(q_lens):
        # With no capacities they stand for host values, which the cpu can read at no cost.
        q_lens = integer_array(op, "q_lens", q_lens)
    if q_lens is None:
        q_lens, total, max_q_len = np.ones(count, np.int32), count, min(count, 1)
    elif isinstance(q_lens := _lengths(op, "q_lens", q_lens, device), Array):
        total, max_q_len = 0, MAX_LENGTH if max_queries is None else max_queries
    else:
        total, max_q_len = int(q_lens.sum()), int(q_lens.max(initial=0))
    if len(q_lens) != count:
        raise InvalidInput(f"{op}: expected q_lens for {count} sequences, got {len(q_lens)}")
    _check_total(op, "queries", total)
    causal = _causal(op, options.causal, count, device, dense)
    sequences = table, count, pages, causal, None, None, None, total, max_q_len, max_kv_len

    if (
        isinstance(q_lens, Array)
        or isinstance(kv_lens, Array)
        or any(isinstance(x, Array) for x in (page_offsets, causal))
    ):
        if table is not None and not table.on_device:
            kv_lens, page_offsets = _last_page_lengths(table), table.indptr
            sequences = (*sequences[:-1], _csr_limit(table.page_size, table.indices.size))
        bound = max_q_len if isinstance(q_lens, Array) else total
        stated_keys = 0 if table is not None or isinstance(kv_lens, Array) else int(kv_lens.sum())
        unknown = DeviceBatch(*sequences, q_lens, kv_lens, page_offsets, bound, stated_keys)
        if not (refusal := _why_not_on_device(unknown, options, max_queries)):
            masks = _masks(op, options.mask, unknown)
            return replace(unknown, masks=masks, q_positions=_q_positions(op, options.q_positions, unknown, device))
        if device is not HOST:
            raise InvalidInput(f"{op}: {refusal}")
        # On cpu the host can read them at no cost.
        batch = unknown.read()
    elif table is None:
        batch = Batch(*sequences, q_lens, kv_lens, np.zeros_like(kv_lens) if dense else starts(kv_lens), dense)
    elif not table.on_device:
        batch = Batch(*sequences, q_lens, kv_lens, table.indptr[:-1])
    else:
        batch = DeviceBatch(*sequences, q_lens, kv_lens, page_offsets, total).read()
    if options.mask is None and not options.has_positions:
        return batch
    return replace(
        batch,
        masks=_masks(op, options.mask, batch),
        q_positions=_positions(op, "q_positions", options.q_positions, batch.q_lens, device),
        kv_positions=_positions(op, "kv_positions", options.kv_positions, batch.kv_lens, device),
    )


def _why_not_on_device(batch: DeviceBatch, options: Options, max_queries: int | None) -> str | None:
    if isinstance(batch.q_lens, Array) and max_queries is None:
        return "expected max_q_tokens beside q_lens on the device, got a plan with no capacities"
    if options.kv_positions is not None:
        return "expected lengths and causal flags on the host beside kv_positions, got a device array"
    return None


def _keys(op: str, device: Device, keys: Any, dense: bool) -> tuple[IndexList | None, IndexList, IndexList | None, int]:
    """The page ids, lengths and page offsets, and the most keys that a sequence has or can claim."""
    if not isinstance(keys, PageTable):
        lengths = _lengths(op, "kv_lens", keys, device)
        if isinstance(lengths, Array):
            return None, lengths, None, MAX_LENGTH
        _check_total(op, "keys", int(lengths.max(initial=0) if dense else lengths.sum()))
        return None, lengths, None, int(lengths.max(initial=0))
    if not keys.on_device:
        keys.check_fresh(op)
        _check_total(op, "keys in a sequence", longest := int(keys.lengths.max(initial=0)))
        return keys.indices, keys.lengths, None, longest
    lists = [_index_list(op, name, values, device) for name, values in table_arrays(keys).items()]
    pages, lengths, *offsets = lists
    _check_total(op, "page ids", pages.size)
    if offsets:
        return pages, lengths, offsets[0], _csr_limit(keys.page_size, pages.size)
    limit = min(pages.shape[1] * keys.page_size, MAX_LENGTH)
    if not isinstance(lengths, Array) and lengths.max(initial=0) > limit:
        raise InvalidInput(f"{op}: expected lengths of at most {limit}, which a row holds, got {lengths.max()}")
    return pages, lengths, None, limit


def _csr_limit(page_size: int, page_count: int) -> int:
    return min(page_count, MAX_LENGTH // page_size) * page_size


def _last_page_lengths(table: PageTable) -> HostArray:
    return (table.lengths - 1) % table.page_size + 1


def _check_total(op: str, what: str, total: int) -> None:
    if total > MAX_LENGTH:
        raise InvalidInput(f"{op}: expected at most {MAX_LENGTH} {what}, got {total}")


def _on_device(op: str, name: str, values: Any, device: Device, allowed: tuple[dtypes.DType, ...]) -> Array:
    array = device.borrow(values, f"{op}: {name}")
    if array is None:
        where = backends.view(values, f"{op}: {name}").device.name
        raise InvalidInput(f"{op}: expected {name} on {device.name}, got it on {where}")
    if array.dtype not in (allowed if device is not HOST else (*allowed, *dtypes.INTEGERS)):
        raise InvalidInput(f"{op}: expected {name} on the device to be {dtypes.names(allowed)}, got {array.dtype.name}")
    return array


def _stays_on_device(values: Any, device: Device) -> bool:
    """To a GPU, an array of the cpu device is host values."""
    return lives_on_device(values) and (device is HOST or getattr(values, "device", None) is not HOST)


def _lengths(op: str, name: str, values: Any, device: Device) -> IndexList:
    if not _stays_on_device(values, device):
        return checked_int32(op, name, integer_array(op, name, values))
    array = _on_device(op, name, values, device, dtypes.INTEGERS)
    if array.ndim != 1:
        raise InvalidInput(f"{op}: expected {name} to be 1-D integers, got shape {array.shape}")
    return array


def _causal(op: str, given: Any, count: int, device: Device, dense: bool) -> bool | IndexList:
    if isinstance(given, bool):
        return given
    flags: IndexList
    if _stays_on_device(given, device):
        flags = _on_device(op, "causal", given, device, (dtypes.BOOL, *dtypes.INTEGERS))
    else:
        flags = backends.view(given, f"{op}: causal").host
        if not np.isin(flags, (0, 1)).all() or (flags.size and flags.dtype.kind not in "biu"):
            raise InvalidInput(f"{op}: expected causal to be True or False, or one of them for each sequence")
        flags = flags.astype(np.int32)
    if flags.shape != (count,):
        raise InvalidInput(f"{op}: expected causal for each of {count} sequences, got shape {flags.shape}")
    if dense and isinstance(flags, Array):
        raise InvalidInput(
            f"{op}: expected causal on the host for a dense batch; ragged_attention takes it on the device"
        )
    return flags


def _index_list(op: str, name: str, values: Any, device: Device, clip: bool = True) -> IndexList:
    """A table's padding may be anything, and is clipped. Without `clip`, host values out of range are refused."""
    if _stays_on_device(values, device):
        return _on_device(op, name, values, device, (dtypes.I32, dtypes.I64))
    array = backends.view(values, f"{op}: {name}")
    host = integer_array(op, name, array.host, array.ndim)
    if not clip and (far := max(-int(host.min(initial=0)), int(host.max(initial=0)))) > MAX_LENGTH:
        raise InvalidInput(f"{op}: expected {name} within {MAX_LENGTH} of 0, got one {far} from it")
    bounds = np.iinfo(host.dtype)
    return host.clip(max(-MAX_LENGTH, bounds.min), min(MAX_LENGTH, bounds.max)).astype(np.int32)


def _masks(op: str, mask: Any, batch: Batch | DeviceBatch) -> list[BlockMask] | None:
    """A mask is held against the lengths that the host knows."""
    if mask is None:
        return None
    masks = list(mask) if isinstance(mask, list | tuple) else [mask] * batch.num_seqs
    if len(masks) != batch.num_seqs:
        raise InvalidInput(f"{op}: expected a mask for each of {batch.num_seqs} sequences, got {len(masks)}")
    q_lens = [0] * len(masks) if isinstance(batch.q_lens, Array) else batch.q_lens.tolist()
    kv_lens = batch.kv_lens.tolist() if isinstance(batch, Batch) else [None] * len(masks)
    for seq, (one, queries, keys) in enumerate(zip(masks, q_lens, kv_lens, strict=True)):
        if not isinstance(one, BlockMask):
            raise InvalidInput(f"{op}: expected a BlockMask (see BlockMask.from_dense), got {type(one).__name__}")
        if one.shape[0] < queries or keys not in (None, one.shape[1]):
            columns = "" if keys is None else f" and {keys} columns"
            raise InvalidInput(
                f"{op}: expected sequence {seq}'s mask to have at least {queries} rows{columns}, got {one.shape}"
            )
    return masks


def _q_positions(op: str, given: Any, batch: DeviceBatch, device: Device) -> IndexList | None:
    """Beside query lengths on the device, there is one for each row that a sequence may take."""
    lengths = np.array([batch.max_queries]) if isinstance(batch.q_lens, Array) else batch.q_lens
    return _positions(op, "q_positions", given, lengths, device)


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
