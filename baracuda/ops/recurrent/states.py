"""The state of one call: which array the kernels read and write, and what the caller gets back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import dtypes
from ...backends import Array
from ...dtypes import DType
from ..call import Call, Shape
from .sequences import Batching, count_sequences, describe, in_pieces, with_token_slots


class States:
    """`array` holds the states that the sequences start from; the kernels write it back if `update`."""

    def __init__(
        self,
        call: Call,
        state: Any,
        out: Any,
        update_state: bool,
        batching: Batching,
        *,
        batch: int,
        tokens: int,
        shape: Shape,
        dtype: DType,
    ) -> None:
        """`shape` is that of one sequence's state, and `dtype` that of a new one. `out` is for the final states."""
        self._call, self._given = call, state
        self._result: Array | None
        self._also_write: Array | None = None
        self.update = True
        count = count_sequences(call, batch, tokens, batching.lens)
        self._saves_tokens = batching.token_state_indices is not None
        if self._saves_tokens and batching.state_indices is None:
            raise call.error("expected state_indices, the rows to start from, with token_state_indices, got None")
        if state is None:
            if batching.state_indices is not None:
                raise call.error("expected a pool of states for state_indices to pick from, got state=None")
            self.array = self._result = call.output("out[1]", out, (count, *shape), dtype, "any")
        else:
            self._adopt(
                count if batching.state_indices is None else None, shape, out, call.flag("update_state", update_state)
            )
        self.sequences = describe(call, count, tokens, batching, len(self.array), state is not None, self.update)
        if self._saves_tokens:
            self.sequences = with_token_slots(call, self.sequences, batch, batching)

    def _adopt(self, rows: int | None, shape: Shape, out: Any, update_state: bool) -> None:
        call = self._call
        view = call.floats("state", self._given)
        if view.shape[1:] != shape or rows not in (None, view.shape[0]):
            wanted = ", ".join(map(str, ("slots" if rows is None else rows, *shape)))
            raise call.error(f"expected state of shape ({wanted}), got {view.shape}")
        if out is not None and call.view("out[1]", out).key == view.key:
            if not (update_state or self._saves_tokens):
                raise call.error("expected out[1] to be another array when update_state=False, got the state itself")
            out = None
        if out is not None and self._saves_tokens:
            raise call.error("expected out[1] to be None or the pool with token_state_indices, got another array")
        copy = None if out is None else call.output("out[1]", out, view.shape, view.dtype, "any")
        if update_state or self._saves_tokens:
            self.array, self.update = call.inout_floats("state", self._given), update_state
            self._result, self._also_write = self.array if copy is None else copy, copy
        elif copy is None:
            self.array, self._result, self.update = call.input("state", view, layout="any"), None, False
        else:
            call.copy(call.input("state", view, layout="any"), copy)
            self.array = self._result = copy

    @contextmanager
    def carried(self) -> Iterator[tuple[Array, bool]]:
        """The array to launch on and whether to update it. Between WGSL's pieces, states must be kept, and in f32."""
        call = self._call
        if not in_pieces(call, self.sequences.max_length) or (self.update and self.array.dtype == dtypes.F32):
            yield self.array, self.update
            return
        carry = call.scratch(self.array.shape, dtypes.F32)
        call.copy(self.array, carry)
        yield carry, True
        if self.update:
            call.copy(carry, self.array)

    def finish(self, y: Array) -> tuple[Any, Any]:
        """Run the call, and return (y, state) as the caller's kind."""
        if self._result is None:
            return self._call.finish(y), self._given
        if self._also_write is not None:
            self._call.copy(self.array, self._also_write)
        result, state = self._call.finish(y, self._result)
        return result, state
