"""Where a call's sequences lie, and which state each one uses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...backends import Array
from ...dtypes import DType, HostArray
from ...errors import Unsupported
from ..call import Call
from . import spec
from .launch import launch

_TABLE_THREADS = 128
# The tokens of one WGSL dispatch. Old llvmpipe leaves loops after 65,535 passes in all, and a token takes up to 8.
PIECE = 4096


class Batching(NamedTuple):
    """The arguments for continuous batching, as the caller gave them."""

    lens: Any
    state_indices: Any
    has_state: Any
    token_state_indices: Any


_PER_SEQUENCE = Batching._fields[:3]


@dataclass(frozen=True)
class Sequences:
    """The kernels find their sequence in `arrays`.

    A "table" has a row (start, length, slot, resumes) for each; a slot of -1 skips it. Lengths that are on the device
    add a last, skipped row for the tokens that follow them. Without a table, sequence n is the whole of batch row n;
    it has slot n unless there are "slots", and resumes unless "has_state" says otherwise.
    "token_slots" is [B, T] made flat: the slot, if it is in the pool, that gets the state after each token.
    """

    count: int
    tokens: int
    packed: bool
    pool: int
    resumes: bool
    arrays: dict[str, Array | None]
    # The lengths, if the host knows them; and the range of lengths that the kernels serve, passing over the rest.
    lengths: list[int] | None
    min_length: int
    max_length: int

    def within(self, min_length: int, max_length: int) -> "Sequences | None":
        """The sequences whose lengths are in this range, or None if there are known to be none."""
        if self.lengths is None:
            return replace(self, min_length=min_length, max_length=max_length)
        lengths = [length for length in self.lengths if min_length <= length <= max_length]
        return replace(self, lengths=lengths, min_length=min_length, max_length=max(lengths)) if lengths else None

    @property
    def likely_max_length(self) -> int:
        """For lengths on the device, this assumes that none is 0."""
        return self.max_length if self.lengths is not None else self.tokens - max(self.count - 2, 0)

    @property
    def saves_tokens(self) -> bool:
        return "token_slots" in self.arrays

    @property
    def tiled_length(self) -> int:
        """The length to choose kernels for. Those for a single token do not write `token_slots`."""
        return max(self.max_length, 2) if self.saves_tokens else self.max_length

    @property
    def side_by_side(self) -> int:
        """The total length over the maximum length. For lengths on the device, 1."""
        return max(1, sum(self.lengths or ()) // max(self.max_length, 1))

    def view(self, array: Array) -> Array:
        """An array with a leading batch axis, as the kernels index it: by sequence."""
        return array.strided((self.count, *array.shape[1:]), (0, *array.strides[1:])) if self.packed else array

    def arguments(self, call: Call) -> Iterator[dict[str, int]]:
        """The scalars that describe the sequences, once for each launch that they need."""
        scalars = {"sequences": self.count, "tokens": self.tokens, "pool": self.pool, "resumes": int(self.resumes)}
        if self.saves_tokens:
            scalars["token_slots_pitch"] = 0 if self.packed else self.tokens
        if call.limits.backend == "wgpu":
            for done in range(0, max(self.max_length, 1), PIECE):
                yield {**scalars, "done": done, "piece": PIECE}
        else:
            yield {**scalars, "min_length": self.min_length, "max_length": self.max_length}

    def on_host(self) -> Iterator[tuple[int, slice, int, bool]]:
        """On the cpu device: each sequence's batch row, tokens, slot, and whether it resumes."""
        table = self.arrays.get("table")
        for n in range(self.count):
            start, length, slot, resumes = (0, self.tokens, n, self.resumes) if table is None else table.host[n]
            yield 0 if self.packed else n, slice(start, start + length), slot, bool(resumes)


def in_pieces(call: Call, max_length: int) -> bool:
    """Whether a sequence may take several launches, with its state written out between them."""
    return call.limits.backend == "wgpu" and max_length > PIECE


def count_sequences(call: Call, batch: int, tokens: int, lens: Any) -> int:
    spec.check_limit(call, "a token count", batch * tokens, spec.MAX_EXTENT, minimum=0)
    if lens is not None:
        shape = call.view("lens", lens).shape
        if len(shape) != 1 or batch != 1:
            raise call.error(
                f"expected lens of shape [sequences] with a batch of 1, got {shape} with a batch of {batch}"
            )
        batch = shape[0]
    spec.check_limit(call, "a sequence count", batch, spec.MAX_SEQUENCES, minimum=0)
    return batch


def describe(
    call: Call, count: int, tokens: int, batching: Batching, pool: int, resumes: bool, update: bool
) -> Sequences:
    """Validate the host values, and bring the table to the device. `pool` is the number of states."""
    views = [None if x is None else call.view(name, x) for name, x in zip(_PER_SEQUENCE, batching, strict=False)]
    if views == [None] * 3:
        return Sequences(count, tokens, False, pool, resumes, {}, [tokens] * count, 0, tokens)
    lens, slots, has_state = views
    for name, array in zip(_PER_SEQUENCE, views, strict=True):
        if array is not None and array.shape != (count,) and (array.shape or array is not has_state):
            raise call.error(f"expected {name} of shape ({count},), one for each sequence, got {array.shape}")
        kinds = (*dtypes.INTEGERS, dtypes.BOOL) if name == "has_state" else dtypes.INTEGERS
        if array is not None and array.size and array.dtype not in kinds:
            raise call.error(f"expected {name} to hold integers, got {array.dtype.name}")

    lengths: list[int] | None = [tokens] * count
    rows, max_length = count, tokens
    if lens is not None and call.is_host_value(lens):
        lengths = lens.host.tolist()
        if min(lengths, default=0) < 0 or sum(lengths) != tokens:
            raise call.error(
                f"expected lens that are not negative and sum to the {tokens} tokens, "
                f"got a sum of {sum(lengths)} and a minimum of {min(lengths, default=0)}"
            )
        max_length = max(lengths, default=0)
    elif lens is not None:
        rows, lengths = count + 1, None

    if slots is not None and call.is_host_value(slots):
        _check_slots(call, "state_indices", slots.host, pool, written=update or in_pieces(call, max_length))

    arrays: dict[str, Array | None]
    if call.on_cpu or all(array is None or call.is_host_value(array) for array in views):
        host = _host_table(count, tokens, pool, resumes, *(None if array is None else array.host for array in views))
        arrays = {"table": call.input("the sequences", host[:rows])}
    else:
        arrays = {
            "lens": _on_device(call, "lens", lens, dtypes.I32, count),
            "slots": _on_device(call, "state_indices", slots, dtypes.I32, count),
            "has_state": _on_device(call, "has_state", has_state, dtypes.BOOL, count),
        }
        # Lengths must be summed first, and WGSL has no bindings to spare for the other two.
        if lens is not None or call.limits.backend == "wgpu":
            table = {"table": call.scratch((count + 1, 4), dtypes.I32)}
            scalars = {"count": count, "tokens": tokens, "pool": pool, "resumes": int(resumes)}
            launch(call, "sequences", 1, reads=arrays, writes=table, scalars=scalars, threads=_TABLE_THREADS)
            arrays = {**table}
    return Sequences(rows, tokens, lens is not None, pool, resumes, arrays, lengths, 0, max_length)


def with_token_slots(call: Call, sequences: Sequences, batch: int, batching: Batching) -> Sequences:
    """Adds `token_state_indices` to sequences that have `state_indices`."""
    name, shape = "token_state_indices", (batch, sequences.tokens)
    view = call.view(name, batching.token_state_indices)
    if view.shape != shape and (1, *view.shape) != shape:
        raise call.error(f"expected {name} of shape {shape}, one for each token, got {view.shape}")
    if in_pieces(call, sequences.max_length):
        raise Unsupported(
            f"{call.op}: on wgpu, expected sequences of at most {PIECE} tokens with {name}, got {sequences.max_length}"
        )
    placed = call.indices(name, view, -1, sequences.pool)
    if call.is_host_value(view):
        slots, starts = view.host.ravel(), call.view("state_indices", batching.state_indices)
        _check_slots(call, name, slots, sequences.pool, written=True)
        if call.is_host_value(starts) and sequences.lengths is not None:
            # A sequence reads its start row before it writes any, but another may run at any time.
            readers = np.bincount(starts.host[starts.host >= 0].astype(np.int64), minlength=sequences.pool)
            named = slots >= 0
            others = (
                readers[slots[named].astype(np.int64)] - (slots == np.repeat(starts.host, sequences.lengths))[named]
            )
            if others.any():
                row = slots[named][others > 0][0]
                raise call.error(f"expected {name} to name no row that another sequence starts from, got {row}")
    return replace(sequences, arrays={**sequences.arrays, "token_slots": placed.strided((placed.size,))})


def _on_device(call: Call, name: str, array: Array | None, dtype: DType, count: int) -> Array | None:
    """CUDA reads integers of any type where they lie, which saves a decode step the launch of a cast."""
    if array is None or (call.limits.backend == "cuda" and array.shape and not call.is_host_value(array)):
        return array
    return call.values(name, array, dtype, (count,))


def _check_slots(call: Call, name: str, slots: HostArray, pool: int, written: bool) -> None:
    wrong = slots[(slots < -1) | (slots >= pool)]
    if wrong.size:
        raise call.error(f"expected {name} from -1 to {pool - 1}, got {wrong[0]}")
    used, times = np.unique(slots[slots >= 0], return_counts=True)
    if written and (times > 1).any():
        raise call.error(f"expected {name} to name each state once, got {used[times > 1][0]} again")


def _host_table(
    count: int,
    tokens: int,
    pool: int,
    resumes: bool,
    lens: HostArray | None,
    slots: HostArray | None,
    has_state: HostArray | None,
) -> HostArray:
    """What the `sequences` kernel makes."""
    table = np.zeros((count + 1, 4), np.int32)
    table[:, 1] = tokens
    if lens is not None:
        table[1:, 0] = np.minimum(np.cumsum(lens.astype(np.int64).clip(0, tokens)), tokens)
        table[:, 1] = np.diff(table[:, 0], append=tokens)
    slots = np.arange(count) if slots is None else slots.astype(np.int64)
    table[:, 2] = [*np.where((slots >= 0) & (slots < pool), slots, -1), -1]
    table[:count, 3] = resumes and (has_state is None or has_state != 0)
    return table
