"""A checkpoint's tensors under transformers' names, whatever kind of file holds them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

import baracuda as bc
from baracuda import dtypes

Shape = tuple[int, ...]
Block = bc.Array | bc.Weight

# In a tensor's name, this stands for each expert's number. The tensor is their stack.
EACH_EXPERT = "*"

_PIECE_VALUES = 1 << 24
# Blocks of a multiple of this many rows keep the columns that they produce aligned.
_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Tensor:
    """`read` gives a run of its rows on the host: floats, or a `Weight` if it is quantised to `bits` a value.

    A stack of experts is read through its `matrices`. `dtype` is its type on the device, where that is not the model's.
    """

    shape: Shape
    read: Callable[[slice], NDArray[Any] | bc.Weight]
    bits: float | None = None
    may_round: bool = True
    dtype: dtypes.DType | None = None
    stacked: Sequence["Tensor"] = ()
    parts: Sequence["Tensor"] = ()  # those that it concatenates, whose formats may differ

    def floats(self, rows: slice) -> NDArray[Any]:
        values = self.read(rows)
        return values.numpy() if isinstance(values, bc.Weight) else values

    def pieces(self, max_rows: int | None = None) -> list[slice]:
        """Runs of rows that are small enough to hold in any form."""
        step = aligned_rows(min(_PIECE_VALUES // math.prod(self.shape[1:]), max_rows or _PIECE_VALUES))
        return cut_rows(self.shape[0], step)

    def numpy(self) -> NDArray[Any]:
        return np.concatenate([self.floats(rows) for rows in self.pieces()])

    def matrices(self) -> Sequence["Tensor"]:
        def read(index: int, rows: slice) -> NDArray[Any]:
            return self.floats(slice(index, index + 1))[0, rows]

        return self.stacked or [Tensor(self.shape[1:], partial(read, index)) for index in range(self.shape[0])]


# Makes one tensor of the stored ones, in the form that a layer computes with. It reads nothing yet.
Conversion = Callable[..., Tensor]


class WeightSource(Protocol):
    def __call__(self, shapes: dict[str, Shape], convert: Conversion | None = None, /) -> tuple[Block, ...]:
        """Put the named tensors on the device, one below the other, in as many blocks of rows as they need.

        Stacks [E, N, K] are joined within each expert, and give one block.
        """


class Tensors(ABC):
    """Nothing is downloaded or opened before the first use."""

    name: str
    is_quantized: bool

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def download(self) -> None:
        """Fetch every file now, so that none fails after an upload."""

    @abstractmethod
    def _find(self, name: str, shape: Shape) -> Tensor:
        """A tensor that is there, checked against its shape."""

    @abstractmethod
    def _unused(self, used: Iterable[str]) -> list[str]:
        """The stored names of the other tensors that would matter."""

    def get(self, name: str, shape: Shape) -> Tensor:
        if not isinstance(name, str) or name not in self:
            raise bc.InvalidInput(f"model: expected a tensor named {name} in {self.name}")
        return self._find(name, shape)

    def get_all(self, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        """The checkpoint must hold these tensors, and no others that matter."""
        tensors = {name: self.get(name, shape) for name, shape in shapes.items()}
        if unused := sorted(self._unused(shapes)):
            names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
            raise bc.Unsupported(f"model: {self.name} has tensors that its config gives no use: {names}")
        return tensors


def zeros(shape: Shape) -> Tensor:
    return Tensor(shape, np.broadcast_to(np.float32(0), shape).__getitem__)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    def read(rows: slice) -> NDArray[Any]:
        return np.stack([tensor.numpy() for tensor in tensors[rows]])

    return Tensor((len(tensors), *tensors[0].shape), read, tensors[0].bits, stacked=tensors)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return replace(_join([(tensor, slice(0, tensor.shape[0])) for tensor in tensors]), parts=tensors)


def take_rows(tensor: Tensor, runs: Sequence[slice]) -> Tensor:
    return _join([(tensor, run) for run in runs])


def computed(
    tensor: Tensor, function: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray, dtype: dtypes.DType | None = None
) -> Tensor:
    """A function of all of a small tensor, in float32. The result stays in floats, whatever the model is rounded to."""
    values = cache(lambda: function(tensor.numpy().astype(np.float32)))
    shape = function(np.zeros(tensor.shape, np.float32)).shape
    return Tensor(shape, lambda rows: values()[rows], may_round=False, dtype=dtype)


def _join(runs: Sequence[tuple[Tensor, slice]]) -> Tensor:
    """Runs of the rows of tensors, in turn. They stay quantised if all are, and must then be stored alike."""
    starts = [0, *accumulate(run.stop - run.start for _, run in runs)]
    bits = runs[0][0].bits if all(tensor.bits for tensor, _ in runs) else None

    def read(rows: slice) -> NDArray[Any] | bc.Weight:
        pieces = [
            (tensor, slice(run.start + max(rows.start - start, 0), min(run.start + rows.stop - start, run.stop)))
            for (tensor, run), start, end in zip(runs, starts, starts[1:], strict=False)
            if start < rows.stop and rows.start < end
        ]
        if bits is None:
            values = [tensor.floats(own) for tensor, own in pieces]
            return values[0] if len(values) == 1 else np.concatenate(values, dtype=np.float32)
        weights = [cast(bc.Weight, tensor.read(own)) for tensor, own in pieces]
        return weights[0] if len(weights) == 1 else bc.Weight.concatenate(weights)

    return Tensor((starts[-1], *runs[0][0].shape[1:]), read, bits)


def aligned_rows(max_rows: int) -> int:
    return max(max_rows // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE


def cut_rows(count: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def check_shape(name: str, expected: Shape, stored: Shape) -> None:
    if stored != expected:
        raise bc.InvalidInput(f"model: the config gives {name} the shape {expected}, but it has {stored}")


def map_array(path: Path, offset: int, dtype: Any, shape: Shape) -> NDArray[Any]:
    """Each read maps the file anew, so that its pages leave the process with the array."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.asarray(np.memmap(path, np.uint8, "r", offset, nbytes)) if nbytes else np.empty(0, np.uint8)
    return np.ndarray(shape, dtype, raw)
