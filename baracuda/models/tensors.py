"""A checkpoint's tensors under transformers' names, whatever kind of file holds them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import baracuda as bc

Shape = tuple[int, ...]

_PIECE_VALUES = 1 << 24
# Blocks of a multiple of this many rows keep the columns that they produce aligned.
_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Tensor:
    """`read` gives a run of its rows on the host: floats, or a `Weight` if it is quantised to `bits` a value."""

    shape: Shape
    read: Callable[[slice], NDArray[Any] | bc.Weight]
    bits: float | None = None

    def floats(self, rows: slice) -> NDArray[Any]:
        values = self.read(rows)
        return values.numpy() if isinstance(values, bc.Weight) else values

    def pieces(self, most_rows: int | None = None) -> list[slice]:
        """Runs of rows that are small enough to hold in any form."""
        step = aligned_rows(min(_PIECE_VALUES // math.prod(self.shape[1:]), most_rows or _PIECE_VALUES))
        return cut_rows(self.shape[0], step)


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


def aligned_rows(most: int) -> int:
    return max(most // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE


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
