"""The geometry of an array: its shape, strides and views. `Array` adds what needs a device."""

import functools
import math
import operator
from typing import Any, TypeVar

import numpy as np

from baracuda import dtypes
from baracuda.dtypes import DType
from baracuda.errors import InvalidInput

# No kernel loads more bytes at once, so no launch depends on an address beyond its remainder by this.
ALIGNMENT = 16
S = TypeVar("S", bound="Strided")
Shape = tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def packed_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= int(extent)
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)
def _reshaped(shape: Shape, strides: Shape, *wanted: int) -> tuple[Shape, Shape]:
    # NumPy works out the strides on a stand-in whose elements are never read.
    stand_in = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    result = np.reshape(stand_in, wanted, copy=False)
    return result.shape, result.strides


@functools.lru_cache(maxsize=1024)
def _reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reach = [int((n - 1) * step) * itemsize for n, step in zip(shape, strides, strict=True)]
    return sum(r for r in reach if r < 0), sum(map(abs, reach)) + itemsize


class _OutOfRange(InvalidInput, IndexError):
    """As an IndexError it also ends a loop over an array."""


class Strided:
    __slots__ = ("__weakref__", "address", "device", "dtype", "exposed", "form", "owner", "shape", "strides")

    def __init__(
        self, device: Any, owner: Any, address: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        self.device = device
        self.owner = owner
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.strides = packed_strides(shape) if strides is None else strides
        # The cpu device keeps its NumPy view here.
        self.exposed: Any = None
        # Remembered calls keep a token for all of the above but the address here.
        self.form: object = None

    @property
    def key(self) -> tuple[int, Shape, Shape, DType]:
        """Equal keys name the same elements."""
        return self.address, self.shape, self.strides, self.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        packed = packed_strides(self.shape)
        return (
            self.strides == packed
            or 0 in self.shape
            or all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, packed, strict=True))
        )

    def span(self) -> tuple[int, int]:
        """The lowest address that the array touches, and the bytes from there to its last element's end."""
        before, size = _reach(self.shape, self.strides, self.dtype.itemsize)
        return self.address + before, size

    def strided(self: S, shape: Shape, strides: Shape | None = None, offset: int = 0) -> S:
        """An unchecked view that starts `offset` elements in."""
        address = self.address + offset * self.dtype.itemsize
        return type(self)(self.device, self.owner, address, shape, self.dtype, strides)

    def __getitem__(self: S, index: Any) -> S:
        items = list(index) if isinstance(index, tuple) else [index]
        rest = self.ndim - sum(item is not None and item is not Ellipsis for item in items)
        if rest < 0:
            raise _OutOfRange(f"index: too many indices for an array of shape {self.shape}")
        at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
        items[at : at + 1] = [slice(None)] * rest
        shape, strides, offset = [], [], 0
        axes = zip(self.shape, self.strides, strict=True)
        try:
            for item in items:
                extent, stride = (1, 0) if item is None else next(axes)
                if item is None or type(item) is slice:
                    taken = range(extent)[item or slice(None)]
                    shape.append(len(taken))
                    strides.append(stride * taken.step)
                    offset += stride * taken.start if taken else 0
                elif isinstance(item, bool):
                    raise TypeError("NumPy would take a bool as a mask")
                else:
                    offset += stride * range(extent)[operator.index(item)]
        except IndexError:
            raise _OutOfRange(f"index: expected one within the shape {self.shape}, got {index!r:.60}") from None
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"index: expected integers, slices, None or ..., got {index!r:.60}: {error}") from None
        return self.strided(tuple(shape), tuple(strides), offset)

    def transpose(self: S, *axes: int) -> S:
        order = axes or tuple(reversed(range(self.ndim)))
        if not all(isinstance(axis, int | np.integer) for axis in order) or sorted(order) != list(range(self.ndim)):
            raise InvalidInput(f"transpose: expected an order of {self.ndim} axes, got {axes}")
        return self.strided(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def reshape(self: S, *shape: Any) -> S:
        """A view of another shape. It never copies: strides that cannot give the shape are refused."""
        wanted: Any = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        try:
            result = _reshaped(self.shape, self.strides, *map(operator.index, wanted))
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"reshape: cannot view {self.shape}, strides {self.strides}, as {wanted}") from error
        return self.strided(*result)

    def view(self: S, dtype: Any) -> S:
        """The same bytes as another type. A type of another width rescales the last axis."""
        new = dtypes.resolve(dtype, "view")
        old_size, new_size = self.dtype.itemsize, new.itemsize
        shape, strides = self.shape, self.strides
        if old_size != new_size:
            steps = [n * old_size for n in (*shape[-1:], *strides[:-1])]
            if not shape or strides[-1] != 1 or any(n % new_size for n in (self.address, *steps)):
                raise InvalidInput(f"view: {self!r} with strides {strides} does not divide into {new.name}")
            shape, strides = (*shape[:-1], steps[0] // new_size), (*(n // new_size for n in steps[1:]), 1)
        return type(self)(self.device, self.owner, self.address, shape, new, strides)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype.name}, device={self.device.name!r})"
