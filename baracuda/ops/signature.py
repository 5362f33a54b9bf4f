"""A call's arguments, split into what decides its launches and what may change between two calls that share them."""

import functools
from array import array
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..backends import ALIGNMENT, Array, Device, is_dense, library, view
from ..errors import Error

# A call with a longer list, or with more bytes of host values that its launches depend on, is not remembered.
MAX_LIST_LENGTH = 4096
MAX_CONTENT_BYTES = 32 << 10
_PLAIN = frozenset({bool, int, str})


class Varying(NamedTuple):
    """A number that was validated, and that decides nothing but the kernel arguments named here."""

    value: Any
    arguments: dict[str, Any]


class Opaque(Exception):
    """The call has an argument or a result whose part in the launches cannot be followed."""


class Signature:
    """Calls with equal keys differ only in their arrays' addresses and contents, their lists and their `Varying`s.

    A class may stand for some values by returning them from a method `_call_arguments`.
    """

    __slots__ = ("addresses", "arrays", "key", "lists", "scalars", "varying")

    def __init__(self, values: Iterable[Any], context: Hashable = None) -> None:
        """This is on every call's path, so the usual types are read in place."""
        arrays: list[Any] = []
        addresses: list[int] = []
        self.arrays, self.addresses = arrays, addresses
        self.lists: tuple[Hashable, ...] = ()
        self.varying: tuple[Varying, ...] = ()
        self.scalars: dict[str, Any] = {}
        key: list[Any] = [context]
        for x in values:
            if x is None:
                key.append(None)
            elif (cls := type(x)) is Array:
                if x.form is None:
                    x.form = _token(x.device, x.shape, x.strides, x.dtype, x.address % ALIGNMENT)
                key.append(x.form)
                arrays.append(x)
                addresses.append(x.address)
            elif cls in _tensor_types and x.is_cuda:
                address = x.data_ptr()
                key.append((cls, x.shape, x.stride(), x.dtype, x.get_device(), address % ALIGNMENT))
                arrays.append(x)
                addresses.append(address)
            elif cls in _PLAIN:
                key.append((cls, x))
            elif cls is Varying:
                key.append(cls)
                self.scalars.update(x.arguments)
                self.varying += (x,)
            else:
                key.append(self._read_other(x, cls))
        self.key = tuple(key)

    def unused(self, used: set[str]) -> set[str]:
        """The arguments of each `Varying` that reached no launch under one of these names."""
        return {name for x in self.varying if used.isdisjoint(x.arguments) for name in x.arguments}

    def _read(self, values: Iterable[Any]) -> tuple[Hashable, ...]:
        nested = Signature(values)
        self.arrays += nested.arrays
        self.addresses += nested.addresses
        self.lists += nested.lists
        return nested.key

    def _read_other(self, x: Any, cls: type) -> Hashable:
        if cls is float:
            # The two zeros are equal as numbers, and NaN is not equal to itself.
            return cls, x if x and x == x else repr(x)
        if cls is np.ndarray:
            return self._array(x, x.ctypes.data, (cls, x.shape, x.strides, x.dtype, x.flags.writeable))
        if cls is tuple or cls is list:
            return cls, self._sequence(x)
        if isinstance(x, Device | np.dtype | type) or (cls.__module__, cls.__name__) == ("torch", "dtype"):
            return cls, x
        if isinstance(x, np.generic):
            return cls, x.tobytes()
        if library(x) == "cupy":
            return self._array(x, x.data.ptr, (cls, x.shape, x.strides, x.dtype, x.data.device_id))
        if library(x) == "torch":
            _tensor_types.add(cls)
            if x.is_cuda:
                return self._read((x,))[-1]
            if x.is_cpu and is_dense(x):
                return self._array(x, x.data_ptr(), (cls, x.shape, x.stride(), x.dtype))
        if hasattr(cls, "_call_arguments"):
            return cls, self._read(x._call_arguments())
        raise Opaque

    def _array(self, x: Any, address: int, form: Hashable) -> Hashable:
        self.arrays.append(x)
        self.addresses.append(address)
        return form, address % ALIGNMENT

    def _sequence(self, items: Any) -> Hashable:
        if len(items) > MAX_LIST_LENGTH:
            raise Opaque
        types = set(map(type, items))
        if types == {float}:
            self.lists += (array("d", items).tobytes(),)
        elif types in ({int}, {bool}):
            self.lists += (tuple(items),)
        elif types <= {list, tuple} and len(items) > 1 and sum(map(len, items)) > MAX_LIST_LENGTH:
            raise Opaque
        else:
            return self._read(items)
        return len(items), *types


@functools.lru_cache(maxsize=1 << 14)
def _token(*form: Hashable) -> object:
    """The same object for equal forms, which is hashed and compared far sooner than they are."""
    return object()


# torch.Tensor and its subclasses, as they are met.
_tensor_types: set[type] = set()


def signature(*values: Any) -> Hashable | None:
    """A key that is equal only for arguments that pass the same validation, or None if there is no such key.

    It has the contents of host arrays, so those must be small.
    """
    try:
        read = Signature(values)
        on_host = [view(x, "") for x in read.arrays if isinstance(x, np.ndarray) or getattr(x, "is_cpu", False)]
    except (Opaque, Error):
        return None
    if sum(host.nbytes for host in on_host) > MAX_CONTENT_BYTES:
        return None
    return read.key, *read.lists, *[host.host.tobytes() for host in on_host]
