"""How a GEMM's weights are stored. The kernels read them through `gemm/weights` in each language."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...backends import Array
from ...dtypes import F32, HostArray
from ...kernel import Scalar
from ...quantized import Encoding, Weight
from ..call import Call
from .rows import has_contiguous_rows, place_rows

# A binding may start this far before its array.
_BINDING_SLACK = 512
# A slice of columns is a multiple of the widest WGSL tile.
_SLICE_COLUMNS = 128


@dataclass(frozen=True)
class Weights:
    """One matrix for each expert. `data` is [E, N, K], with K or N contiguous.

    Quantised weights have an `encoding` and their `k`, and `data` is their words, [E, N, words of a row].
    """

    data: Array
    encoding: Encoding | None = None
    k: int = 0
    # The column of x that goes with each stored one, if they are not in turn.
    order: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape if self.encoding is None else (*self.data.shape[:-1], self.k)

    @property
    def transposed(self) -> bool:
        """Whether N, not K, is contiguous."""
        return not has_contiguous_rows(self.data)

    @property
    def stored(self) -> Array:
        """The data with its contiguous axis last."""
        return self.data.transpose(0, 2, 1) if self.transposed else self.data

    @property
    def halves(self) -> Array:
        """The data of one matrix, as [2, N / 2, K]."""
        (_, n, k), (_, row, step) = self.data.shape, self.data.strides
        return self.data.strided((2, n // 2, k), (n // 2 * row, row, step))

    def launch_values(self) -> dict[str, Any]:
        stored = self.stored
        values = {"weights": stored, "expert_stride": stored.strides[0], "weight_stride": stored.strides[1]}
        if self.encoding is None:
            return values
        planes = self.encoding.planes(self.k)
        return values | planes._asdict() | {"codes": stored[..., : planes.high_at]}

    def decode(self, expert: int, columns: slice | HostArray) -> HostArray:
        """On the cpu device: f32 [columns, K]."""
        rows = self.data.host[expert, columns]
        return rows.astype(F32, copy=False) if self.encoding is None else self.encoding.decode(rows, self.k)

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
                yield first, columns, replace(self, data=data[first : first + count, columns])


def plane_arguments() -> list[Scalar]:
    """The kernel arguments that say at which words of a quantised row its planes start."""
    return [Scalar(name, "u32") for name in ("high_at", "scales_at", "factors_at", "zeros_at")]


def array_of(weight: Any) -> Any:
    """The array that says where an op's argument lies."""
    return weight._words if isinstance(weight, Weight) else weight


def view_weights(call: Call, name: str, weight: Any) -> Weights:
    """An op's argument where it lies, with whatever axes it has."""
    if isinstance(weight, Weight):
        return Weights(call.view(name, weight._words), weight._encoding, weight.shape[-1], weight._order)
    return Weights(call.floats(name, weight))


def as_one_expert(matrix: Weights) -> Weights:
    data = matrix.data
    return replace(matrix, data=data.strided((1, *data.shape), (0, *data.strides)))


def place_weights(call: Call, name: str, weights: Weights) -> Weights:
    """[E, N, K] on the device, copied only if neither K nor N is contiguous."""
    if weights.encoding is not None:
        return weights
    data = weights.data
    if not has_contiguous_rows(data) and data.strides[1] == 1:
        return Weights(place_rows(call, name, data.transpose(0, 2, 1)).transpose(0, 2, 1))
    return Weights(place_rows(call, name, data))
