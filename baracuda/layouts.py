"""Page tables: which pages hold each sequence's keys and values."""

from __future__ import annotations

import contextlib
import operator
import struct
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from baracuda.arithmetic import ceil_div
from baracuda.backends import HOST, Array, HostValue
from baracuda.errors import InvalidInput

__all__ = ["PageTable"]

Int32s = NDArray[np.int32]

INT32_MAX = 2**31 - 1
_DLPACK_HOST_TYPES = (1, 3)  # pageable and pinned host memory


def lives_on_device(value: object) -> bool:
    """Whether `value` is device data, which ops read when they run. An Array of the cpu device is."""
    if isinstance(value, (np.ndarray, list, tuple, range, type)):
        return False
    if isinstance(value, Array):
        return not isinstance(value, HostValue)
    if hasattr(value, "is_cuda"):  # torch's own answer is far cheaper than DLPack's
        return bool(value.is_cuda)
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _DLPACK_HOST_TYPES
    return hasattr(value, "__cuda_array_interface__")


def _needs_read_back(value: object) -> bool:
    return lives_on_device(value) and getattr(value, "device", None) is not HOST


def unwrapped(value: Any) -> Any:
    """A host array or tensor with no axes as a Python scalar; anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 and not lives_on_device(value) else value


def whole_number(op: str, name: str, value: Any, minimum: int = 0) -> int:
    """`value` as an int of at least `minimum`."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and getattr(value, "ndim", 0) == 0 and operator.index(value) >= minimum:
            return operator.index(value)
    raise InvalidInput(f"{op}: expected {name} to be an integer >= {minimum}, got {value!r}")


def switch(op: str, name: str, value: Any) -> bool:
    """`value` as a bool, with None for False. A string or an array does not pass for True."""
    if not isinstance(unwrapped(value), int | None):
        raise InvalidInput(f"{op}: expected {name} to be True or False, got {value!r}")
    return bool(value)


def integer_array(op: str, name: str, values: Any, ndim: int = 1) -> NDArray[Any]:
    """Host integers as an array, in the width they came in."""
    if _needs_read_back(values):
        raise InvalidInput(f"{op}: expected {name} on the host, got a device array")
    try:
        array = np.asarray(values.numpy() if hasattr(values, "numpy") else values)
    except ValueError as error:
        raise InvalidInput(f"{op}: expected {name} to be rectangular, got uneven rows") from error
    except (TypeError, RuntimeError) as error:  # torch's, for bfloat16 or a tensor with gradients
        raise InvalidInput(f"{op}: expected {name} to be {ndim}-D integers, got {values!r:.60}") from error
    if array.shape == (0,):  # an empty list has no rows to show its axes
        array = array.reshape((0,) * ndim)
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise InvalidInput(f"{op}: expected {name} to be {ndim}-D integers, got {array.dtype} of shape {array.shape}")
    return array if array.size else array.astype(np.int32)


def checked_int32(op: str, name: str, array: NDArray[Any], minimum: int = 0) -> Int32s:
    """An int32 copy of `array`, none of whose values is below `minimum`."""
    if array.size and (minimum or array.itemsize < 4 or _largest_unsigned(array) > INT32_MAX):
        low, high = array.min(), array.max()
        if low < minimum or high > INT32_MAX:
            raise InvalidInput(f"{op}: expected {name} in [{minimum}, 2**31), got {low if low < minimum else high}")
    return array.astype(np.int32)


def _largest_unsigned(array: NDArray[Any]) -> int:
    """Read as unsigned, a negative value is huge, so that one pass tests both ends of a range."""
    return int(np.maximum.reduce(array.view(f"u{array.itemsize}"), axis=None, initial=0))


class Generations:
    """A cache's record of when each of its live sequences last lost or changed pages."""

    __slots__ = ("changed_at", "clock")

    def __init__(self) -> None:
        self.clock = 0
        self.changed_at: dict[int, int] = {}


class Snapshot:
    """Ties a table or a list of slots to the moment at which a cache handed it out."""

    __slots__ = ("generations", "seqs", "valid_at")

    def __init__(self, generations: Generations, seqs: Sequence[int]) -> None:
        self.generations = generations
        self.seqs = seqs
        self.valid_at = generations.clock

    def check(self, op: str, what: str) -> None:
        generations = self.generations
        if generations.clock == self.valid_at:
            return
        for seq in self.seqs:
            changed_at = generations.changed_at.get(seq)
            if changed_at is None or changed_at > self.valid_at:
                fate = "freed" if changed_at is None else "moved, cut, copied or forked"
                raise InvalidInput(
                    f"{op}: expected current {what}, got a stale snapshot: "
                    f"sequence {seq} has been {fate} since it was taken"
                )
        self.valid_at = generations.clock


class PageTable:
    """The pages and the token count of each sequence in a batch. Immutable.

    A host table holds exactly the pages that its lengths reach: sequence `s` lies in
    `indices[indptr[s]:indptr[s + 1]]`. A table made from device arrays (`on_device`) holds only those,
    and never reads them back: `block_table` and `device_lengths`, unless it is CSR.
    """

    page_size: int
    num_seqs: int
    on_device: bool = False
    lengths: Int32s
    indptr: Int32s
    indices: Int32s
    max_page: int
    block_table: Any = None
    device_lengths: Any = None
    _snapshot: Snapshot | None = None
    _device_csr: dict[str, Any] | None = None

    def __init__(self, pages: Any, lengths: Any, page_size: int) -> None:
        op = "PageTable"
        if _needs_read_back(pages) or _needs_read_back(lengths):
            raise InvalidInput(
                f"{op}: expected host arrays, got device arrays, which are never read back; "
                "copy them to the host or use PageTable.from_block_table"
            )
        if getattr(pages, "ndim", None) == 2:
            self._fill_from_rectangle(op, pages, lengths, page_size)
            return
        try:
            needed = self._fill_lengths(op, lengths, page_size, np.fromiter(map(len, pages), np.int64, len(pages)))
            rows = [row[:count] for row, count in zip(pages, needed.tolist(), strict=True) if count]
        except TypeError as error:
            raise InvalidInput(f"{op}: expected a list of page ids for each sequence, got {pages!r:.60}") from error
        self._fill_indices(op, _joined(op, rows))

    @classmethod
    def from_csr(cls, indptr: Any, indices: Any, last_page_len: Any, page_size: int) -> PageTable:
        """FlashInfer's form. A sequence with no pages is empty, whatever its `last_page_len`."""
        op = "PageTable.from_csr"
        page_size, table = _page_size(op, page_size), cls.__new__(cls)
        if any(map(lives_on_device, (indptr, indices, last_page_len))):
            given = {"indices": indices, "last_page_len": last_page_len, "indptr": indptr}
            arrays = {name: _kept_array(op, name, values, 1) for name, values in given.items()}
            ids, last, bounds = arrays.values()
            if bounds.shape[0] != last.shape[0] + 1:
                raise InvalidInput(f"{op}: expected indptr to be {last.shape[0] + 1} offsets, got {bounds.shape[0]}")
            if not lives_on_device(bounds):
                _check_offsets(op, bounds, last.shape[0], ids.shape[0])
            if not lives_on_device(last):
                _check_last_pages(op, last, page_size)
            if not lives_on_device(ids) and not lives_on_device(bounds):
                checked_int32(op, "page ids", ids[bounds[0] : bounds[-1]])
            vars(table).update(page_size=page_size, num_seqs=int(last.shape[0]), on_device=True, _device_csr=arrays)
            return table
        bounds, ids = integer_array(op, "indptr", indptr).astype(np.int64), integer_array(op, "indices", indices)
        last, listed = integer_array(op, "last_page_len", last_page_len).astype(np.int64), bounds[1:] - bounds[:-1]
        fewest = _check_offsets(op, bounds, len(last), len(ids))
        _check_last_pages(op, last, page_size)
        lengths = (listed - 1) * page_size + last
        vars(table).update(
            _extent(checked_int32(op, "lengths", lengths if fewest else lengths * (listed > 0)), page_size)
        )
        ids = ids[bounds[0] : bounds[-1]]
        if len(ids) != table.indptr[-1]:  # an empty last page is surplus
            ids = np.delete(ids, bounds[1:][(listed > 0) & (last == 0)] - 1 - bounds[0])
        table._fill_indices(op, ids)
        return table

    @classmethod
    def from_block_table(cls, block_table: Any, lengths: Any, page_size: int) -> PageTable:
        """vLLM's form: `[seqs, width]` page ids, padded with anything."""
        op = "PageTable.from_block_table"
        table = cls.__new__(cls)
        if not (lives_on_device(block_table) or lives_on_device(lengths)):
            table._fill_from_rectangle(op, block_table, lengths, page_size)
            return table
        block_table, lengths = _kept_array(op, "block_table", block_table, 2), _kept_array(op, "lengths", lengths, 1)
        if not lives_on_device(lengths):
            lengths = checked_int32(op, "lengths", lengths)
        _check_row_count(op, block_table.shape[0], lengths.shape[0])
        vars(table).update(
            page_size=_page_size(op, page_size),
            num_seqs=int(lengths.shape[0]),
            on_device=True,
            block_table=block_table,
            device_lengths=lengths,
        )
        return table

    def check_fresh(self, op: str) -> None:
        """Raises if the cache that made this table has since changed what it names."""
        snapshot = self._snapshot
        if snapshot is not None and snapshot.valid_at != snapshot.generations.clock:
            snapshot.check(op, "pages")

    def __len__(self) -> int:
        return self.num_seqs

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"PageTable is immutable: make a new one to change {name}")

    def __repr__(self) -> str:
        extent = "on_device=True" if self.on_device else f"pages={len(self.indices)}"
        return f"PageTable(num_seqs={self.num_seqs}, page_size={self.page_size}, {extent})"

    def _fill_from_rectangle(self, op: str, block_table: Any, lengths: Any, page_size: int) -> None:
        ids = integer_array(op, "block_table", block_table, 2)
        needed = self._fill_lengths(op, lengths, page_size, np.full(len(ids), ids.shape[1]))
        rows = [row[:count] for row, count in zip(ids, needed.tolist(), strict=True)]
        self._fill_indices(op, np.concatenate(rows) if rows else ids.ravel())

    def _fill_lengths(self, op: str, lengths: Any, page_size: int, listed: NDArray[Any]) -> Int32s:
        """Returns how many of its `listed` pages each sequence reaches."""
        page_size = _page_size(op, page_size)
        tokens = checked_int32(op, "lengths", integer_array(op, "lengths", lengths))
        _check_row_count(op, len(listed), len(tokens))
        needed = ceil_div(tokens, page_size)
        if (short := needed > listed).any():
            seq = short.argmax()
            raise InvalidInput(
                f"{op}: expected {needed[seq]} pages of {page_size} for the {tokens[seq]} tokens "
                f"of sequence {seq}, got {listed[seq]}"
            )
        vars(self).update(_extent(tokens, page_size))
        return needed

    def _fill_indices(self, op: str, ids: NDArray[Any]) -> None:
        vars(self).update(_contents(checked_int32(op, "page ids", ids)))


def table_arrays(table: PageTable) -> dict[str, Any]:
    """What a table on the device was made from: its page ids, its lengths and, if it is CSR, its offsets."""
    if not table.on_device:
        return {}
    return table._device_csr or {"block_table": table.block_table, "lengths": table.device_lengths}


def snapshot_table(indices: Int32s, lengths: Int32s, page_size: int, snapshot: Snapshot) -> PageTable:
    """A cache's own table, which needs no validation and takes over the arrays."""
    table = PageTable.__new__(PageTable)
    vars(table).update(_extent(lengths, page_size), **_contents(indices), _snapshot=snapshot)
    return table


def _extent(lengths: Int32s, page_size: int) -> dict[str, Any]:
    indptr = np.zeros(len(lengths) + 1, np.int32)
    np.add.accumulate(ceil_div(lengths, page_size), out=indptr[1:])
    lengths.flags.writeable = indptr.flags.writeable = False
    return {"page_size": page_size, "num_seqs": len(lengths), "lengths": lengths, "indptr": indptr}


def _contents(indices: Int32s) -> dict[str, Any]:
    indices.flags.writeable = False
    return {"indices": indices, "max_page": int(indices.max(initial=-1))}


def _joined(op: str, rows: list[Any]) -> NDArray[Any]:
    if rows and all(isinstance(row, np.ndarray) and row.ndim == 1 for row in rows):
        return integer_array(op, "page ids", np.concatenate(rows))
    flat: list[Any] = []
    for row in rows:
        flat += row if isinstance(row, list) else integer_array(op, "page ids", row).tolist()
    with contextlib.suppress(struct.error):  # several times as fast as NumPy, which is left to say what is wrong
        return np.frombuffer(struct.pack(f"{len(flat)}i", *flat), np.int32)
    return integer_array(op, "page ids", flat)


def _page_size(op: str, given: Any) -> int:
    if (size := whole_number(op, "page_size", given, 1)) > INT32_MAX:
        raise InvalidInput(f"{op}: expected page_size below 2**31, got {size}")
    return size


def _check_row_count(op: str, rows: int, lengths: int) -> None:
    if rows != lengths:
        raise InvalidInput(f"{op}: expected a length for each of {rows} sequences, got {lengths}")


def _kept_array(op: str, name: str, values: Any, ndim: int) -> Any:
    """A device array as it is, and a copy of host values."""
    if not lives_on_device(values):
        return integer_array(op, name, values, ndim).copy()
    if len(values.shape) != ndim or "int" not in str(values.dtype):
        raise InvalidInput(
            f"{op}: expected {name} to be {ndim}-D integers, got {values.dtype} of shape {tuple(values.shape)}"
        )
    return values


def _check_offsets(op: str, indptr: NDArray[Any], seqs: int, pages: int) -> int:
    """Returns the fewest pages that a sequence lists."""
    bounds = indptr.astype(np.int64, copy=False)
    fewest = int((bounds[1:] - bounds[:-1]).min(initial=1))
    if len(bounds) != seqs + 1 or bounds[0] < 0 or bounds[-1] > pages or fewest < 0:
        raise InvalidInput(
            f"{op}: expected indptr to be {seqs + 1} non-decreasing offsets into "
            f"{pages} indices, got {np.array2string(bounds, threshold=8)}"
        )
    return fewest


def _check_last_pages(op: str, last: NDArray[Any], page_size: int) -> None:
    if _largest_unsigned(last.astype(np.int64, copy=False)) > page_size:
        worst = last.min() if last.min() < 0 else last.max()
        raise InvalidInput(f"{op}: expected last_page_len from 0 to {page_size}, got {worst}")
