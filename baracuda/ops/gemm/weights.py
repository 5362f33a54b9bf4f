"""How a GEMM's weights are stored. The kernels read them through `gemm/weights` in each language."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...backends import Array
from ...dtypes import F32, HostArray
from ..call import Call
from .rows import has_contiguous_rows, place_rows

# A binding may start this far before its array.
_BINDING_SLACK = 512
# A slice of columns is a multiple of the widest WGSL tile.
_SLICE_COLUMNS = 128


@dataclass(frozen=True)
class Weights:
    """One matrix for each expert. `data` is [E, N, K], with K or N contiguous."""

    data: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def transposed(self) -> bool:
        """Whether N, not K, is contiguous."""
        return not has_contiguous_rows(self.data)

    @property
    def stored(self) -> Array:
        """The data with its contiguous axis last."""
        return self.data.transpose(0, 2, 1) if self.transposed else self.data

    def launch_values(self) -> dict[str, Any]:
        stored = self.stored
        return {"weights": stored, "expert_stride": stored.strides[0], "weight_stride": stored.strides[1]}

    def decode(self, expert: int, columns: slice) -> HostArray:
        """On the cpu device: f32 [columns, K]."""
        return self.data.host[expert, columns].astype(F32, copy=False)

    def split(self, binding_bytes: int) -> Iterator[tuple[int, slice, "Weights"]]:
        """Parts that each fit one binding, as (first expert, columns, part). Experts are split before columns."""
        data, capacity = self.data, binding_bytes - _BINDING_SLACK
        if data.nbytes == 0 or data.span()[1] <= binding_bytes:
            yield 0, slice(None), self
            return
        experts, n, _ = data.shape
        expert_step, column_step = (max(1, abs(stride) * data.dtype.itemsize) for stride in data.strides[:2])
        expert_bytes, column_bytes = data[0].span()[1], data[0, 0].span()[1]
        count = max(1, 1 + (capacity - expert_bytes) // expert_step)
        width = (capacity - column_bytes) // column_step // _SLICE_COLUMNS * _SLICE_COLUMNS
        # What cannot be split is left whole, and the backend names the limit.
        width = n if expert_bytes <= capacity or width <= 0 else width
        for first in range(0, experts, count):
            for start in range(0, n, width):
                columns = slice(start, start + width)
                yield first, columns, Weights(data[first : first + count, columns])


def place_weights(call: Call, name: str, data: Array) -> Weights:
    """[E, N, K] on the device, copied only if neither K nor N is contiguous."""
    if not has_contiguous_rows(data) and data.strides[1] == 1:
        return Weights(place_rows(call, name, data.transpose(0, 2, 1)).transpose(0, 2, 1))
    return Weights(place_rows(call, name, data))
