"""A strided view of one device's memory."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from baracuda import dtypes
from baracuda.dtypes import DType, HostArray
from baracuda.errors import InvalidInput

if TYPE_CHECKING:
    from .base import Device

Shape = tuple[int, ...]


def packed_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


class Array:
    """An array on a baracuda device. Slices, transposes and reshapes are views; strides count elements."""

    __slots__ = ("__weakref__", "address", "device", "dtype", "key", "owner", "shape", "strides")

    def __init__(
        self, device: Device, owner: Any, address: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        self.device = device
        self.owner = owner
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.strides = packed_strides(shape) if strides is None else strides
        # Equal keys name the same elements, so a launch prepared for one serves the other.
        self.key = (address, shape, self.strides, dtype)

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
        if 0 in self.shape:
            return self.address, 0
        reach = [(n - 1) * step * self.dtype.itemsize for n, step in zip(self.shape, self.strides, strict=True)]
        return self.address + sum(r for r in reach if r < 0), sum(map(abs, reach)) + self.dtype.itemsize

    def strided(self, shape: Shape, strides: Shape | None = None, offset: int = 0) -> Array:
        """An unchecked view that starts `offset` elements in."""
        address = self.address + offset * self.dtype.itemsize
        return type(self)(self.device, self.owner, address, shape, self.dtype, strides)

    def __getitem__(self, index: Any) -> Array:
        items = list(index) if isinstance(index, tuple) else [index]
        rest = self.ndim - sum(item is not None and item is not Ellipsis for item in items)
        if rest < 0:
            raise IndexError(f"too many indices for an array of shape {self.shape}")
        at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
        items[at : at + 1] = [slice(None)] * rest
        shape, strides, offset = [], [], 0
        axes = zip(self.shape, self.strides, strict=True)
        for item in items:
            extent, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                taken = range(extent)[item or slice(None)]
                shape.append(len(taken))
                strides.append(stride * taken.step)
                offset += stride * taken.start if taken else 0
            else:
                offset += stride * range(extent)[operator.index(item)]
        return self.strided(tuple(shape), tuple(strides), offset)

    def transpose(self, *axes: int) -> Array:
        order = axes or tuple(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise InvalidInput(f"transpose: expected an order of {self.ndim} axes, got {axes}")
        return self.strided(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def reshape(self, *shape: Any) -> Array:
        """A view of another shape. It never copies: strides that cannot give the shape are refused."""
        wanted: Any = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        # NumPy works out the strides on a stand-in whose elements are never read.
        stand_in = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        try:
            result = np.reshape(stand_in, wanted, copy=False)
        except ValueError as error:
            raise InvalidInput(f"reshape: cannot view {self.shape}, strides {self.strides}, as {wanted}") from error
        return self.strided(result.shape, result.strides)

    def view(self, dtype: Any) -> Array:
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

    def numpy(self) -> HostArray:
        """A copy on the host. It waits for the current stream."""
        return self.device.read(self)

    def set(self, values: Any) -> None:
        """Overwrite the elements with host values, broadcast and cast, after the work already queued."""
        try:
            host = np.broadcast_to(np.asarray(values).astype(self.dtype, copy=False), self.shape)
        except ValueError as error:
            raise InvalidInput(f"set: expected values of shape {self.shape}: {error}") from error
        self.device.write(self, host)

    @property
    def host(self) -> HostArray:
        """The elements themselves as a NumPy view. Only for arrays on the cpu device."""
        return self.device.expose(self)  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.device.expose(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype.name}, device={self.device.name!r})"


class HostValue(Array):
    """A view of the caller's list or host array. Unlike an Array on the cpu device, an op may upload it."""

    __slots__ = ()
