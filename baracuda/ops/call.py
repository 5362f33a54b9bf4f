"""One call of an op: it brings the caller's arrays to the device, gathers launches, and hands results back.

Nothing runs before `finish`, so a call that fails validation changes nothing.
"""

import math
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from .. import backends, dtypes
from ..arithmetic import round_up
from ..backends import ALIGNMENT, HOST, Array, Device, HostValue
from ..dtypes import DType, HostArray
from ..errors import InvalidInput
from ..kernel import PACK, Kernel
from .alignment import is_vectorizable
from .copy import copy_launch

Shape = tuple[int, ...]
# What a kernel can address; an array in another form goes through a copy.
#   packed: contiguous, starting on 16 bytes.    rows: the last axis contiguous, and every row starting on 16 bytes.
#   any: any strides and alignment.
Layout = Literal["packed", "rows", "any"]


def find_device(op: str, device: Any, arrays: Collection[Any]) -> Device:
    """The named device, else that of the first device array, else the default."""
    if device is not None:
        return backends.device(device)
    for x in arrays:
        if (found := backends.device_of(x)) is not None:
            return found
    return backends.device()


def current_stream(op: str, device: Device, first_array: Any, stream: Any) -> int | None:
    """The stream that a call with these arguments runs on."""
    if stream is None and device.limits.backend == "cuda":
        return backends.kind_of(first_array).stream(device)
    return device.resolve_stream(stream, op)


def arrays_in(out: Any) -> tuple[Any, ...]:
    """The entries of `out=`, any of which may name the call's device."""
    return tuple(out) if isinstance(out, tuple | list) else ()


def has_layout(array: Array, layout: Layout) -> bool:
    if layout == "any" or not array.size:
        return True
    if layout == "packed" or not array.shape:
        return array.is_contiguous and not array.address % ALIGNMENT
    width = ALIGNMENT // array.dtype.itemsize
    row_starts = array.strided((*array.shape[:-1], width), (*array.strides[:-1], 1))
    return (array.strides[-1] == 1 or array.shape[-1] == 1) and is_vectorizable(row_starts, width, min_stride=0)


def _copy_on_host(source: HostArray, dest: HostArray) -> None:
    np.copyto(dest, _saturated(source, dest.dtype), casting="unsafe")


def _saturated(host: HostArray, dtype: DType) -> HostArray:
    """Indices that int32 cannot hold stay out of range, as in the copy kernel."""
    if dtype == dtypes.I32 and host.dtype in (dtypes.I64, dtypes.U64, dtypes.U32):
        return np.asarray(host.clip(-(2**31) + 1 if host.dtype == dtypes.I64 else 0, 2**31 - 1))
    return host


def _rounded(host: HostArray) -> HostArray:
    backends.check_host_room(host.size * dtypes.F32.itemsize)
    with np.errstate(over="ignore"):
        return host.astype(dtypes.F32)


def _on_views(function: Callable[..., None], *arguments: Any) -> None:
    function(*[x.host if isinstance(x, Array) else x for x in arguments])


@dataclass
class Result:
    """An array that the op writes."""

    array: Array
    # The caller's object for it, which `finish` replaces with the one that it returns.
    handed: Any
    given: bool
    present: Callable[[Any], Any] | None = None


class _Observer(threading.local):
    # Told of each call of this thread that is about to run; None stands for one that was remembered.
    on_finish: "Callable[[Call | None], None] | None" = None


observer = _Observer()


class Call:
    """`arrays` are the op's array arguments: results are of the first one's kind, and any may name the device."""

    def __init__(self, op: str, device: Any, stream: Any, *arrays: Any) -> None:
        self.op = op
        self.device = find_device(op, device, arrays)
        self.limits = self.device.limits
        self.on_cpu = self.device is HOST
        self.kind = backends.kind_of(arrays[0] if arrays else None)
        # Only a bc.Array says which device it is for. With other arrays, BARACUDA_DEVICE has a say.
        self.follows_default = device is None and not (arrays and type(arrays[0]) is Array)
        self.stream: int | None = None
        if arrays and not self.kind.on_host:
            self.view("the first array", arrays[0])
        self.stream = self.kind.stream(self.device) if stream is None else self.device.resolve_stream(stream, op)
        self.launches: list[Any] = []
        # For each launch on a GPU, its kernel's arguments.
        self.launch_values: list[dict[str, Any]] = []
        self.scratches: list[Array] = []
        self.uploads: list[Array] = []
        # False if the host has work to do after the launches, so that they cannot simply be submitted again.
        self.replayable = self.on_cpu or not self.kind.on_host
        # What the launches use and the caller may not hold.
        self.keep: list[object] = []
        # A plan replaces these two.
        self.allocate_scratch: Callable[[int], Array] = partial(self.device.empty, dtype=dtypes.U8, stream=self.stream)
        self.submit: Callable[[list[Any], int | None, object], None] = self.device.submit
        self._copies_back: list[tuple[Array, Array]] = []
        self._changes_back: list[tuple[Array, Array]] = []
        # By the id of the array.
        self.results: dict[int, Result] = {}

    def error(self, message: str) -> InvalidInput:
        return InvalidInput(f"{self.op}: {message}")

    def flag(self, name: str, value: Any) -> bool:
        """Only True or False, so that an axis, a string or an array in a switch's place does not pass for True."""
        if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
            raise self.error(f"expected {name} to be True or False, got {value!r}")
        return bool(value)

    def view(self, name: str, x: Any, allowed: Collection[DType] | None = None) -> Array:
        """`x` where it lies, for its shape and dtype: on this call's device or, for host values, on the cpu."""
        if x is None:
            raise self.error(f"expected an array for {name}, got None")
        array = backends.view(x, f"{self.op}: {name}", self.stream)
        if array.device is not self.device and not self.is_host_value(array):
            if (here := self.device.borrow(array, self.op)) is None:
                raise self.error(f"expected {name} on {self.device.name}, got it on {array.device.name}")
            array = here
        if allowed is not None and array.dtype not in allowed:
            raise self.error(f"expected {name} to be {dtypes.names(allowed)}, got {array.dtype.name}")
        return array

    def floats(self, name: str, x: Any) -> Array:
        """A `view` of floats. A list, or host float64, which is NumPy's default, is rounded to float32."""
        array = self.view(name, x)
        if isinstance(x, list | tuple) or (self.is_host_value(array) and array.dtype == dtypes.F64):
            return HOST.wrap(_rounded(array.host))
        return array if array.dtype in dtypes.FLOATS else self.view(name, array, dtypes.FLOATS)

    def input(self, name: str, x: Any, allowed: Collection[DType] | None = None, layout: Layout = "packed") -> Array:
        """`x` on the device, in this layout. It may be the caller's object or a `view` of it."""
        array = self.view(name, x, allowed)
        return self._place(array, array.dtype, layout)

    def values(self, name: str, x: Any, dtype: DType, shape: Shape | None = None) -> Array:
        """A parameter or index array of any numeric type, cast, broadcast to `shape` and packed on the device."""
        array = self.view(name, x)
        if dtype in dtypes.INTEGERS and array.size and array.dtype not in (*dtypes.INTEGERS, dtypes.BOOL):
            raise self.error(f"expected {name} to hold integers, got {array.dtype.name}")
        if shape is not None and array.shape != shape:
            extra = len(shape) - array.ndim
            if extra < 0 or any(n not in (1, m) for n, m in zip(array.shape, shape[extra:], strict=True)):
                raise self.error(f"expected {name} of shape {shape}, got {array.shape}")
            steps = (0 if n == 1 else step for n, step in zip(array.shape, array.strides, strict=True))
            array = array.strided(shape, (*[0] * extra, *steps))
        return self._place(array, dtype, "packed")

    def float_values(self, name: str, x: Any, shape: Shape) -> Array:
        """`values` of exactly this shape, in their own float type or else in float32."""
        array = self.view(name, x)
        if array.shape != shape:
            raise self.error(f"expected {name} of shape {shape}, got {array.shape}")
        return self.values(name, array, array.dtype if array.dtype in dtypes.FLOATS else dtypes.F32)

    def indices(self, name: str, x: Any, low: int, high: int, shape: Shape | None = None) -> Array:
        """int32 `values`. Host ones must lie in [low, high); a kernel must skip device ones that do not."""
        array = self.view(name, x)
        if array.dtype == dtypes.BOOL:
            raise self.error(f"expected {name} to hold integers, got a mask of bools")
        if array.size and self.is_host_value(array) and array.dtype in dtypes.INTEGERS:
            lowest, highest = int(array.host.min()), int(array.host.max())
            if lowest < low or highest >= high:
                raise self.error(f"expected {name} from {low} to {high - 1}, got {lowest if lowest < low else highest}")
        return self.values(name, array, dtypes.I32, shape)

    def is_host_value(self, array: Array) -> bool:
        """Whether a `view` is of a list, scalar or host array, whose values are to be validated."""
        return isinstance(array, HostValue)

    def inout(self, name: str, x: Any, allowed: Collection[DType] | None = None, layout: Layout = "packed") -> Array:
        """An array that the op updates in place. As a result it is the caller's own object."""
        return self._writable(name, x, self.view(name, x, allowed), layout, read_first=True)

    def inout_floats(self, name: str, x: Any) -> Array:
        """An `inout` of any layout. For host float64 the op updates a float32 copy, whose changes are written back."""
        target = self.view(name, x)
        if not (self.is_host_value(target) and target.dtype == dtypes.F64):
            return self.inout(name, x, dtypes.FLOATS, "any")
        self._check_writable(name, x, target)
        array = self.input(name, _rounded(target.host))
        self._changes_back.append((array, target))
        self.results[id(array)] = Result(array, x, True)
        self.replayable = False
        return array

    def output(self, name: str, out: Any, shape: Shape, dtype: DType, layout: Layout = "packed") -> Array:
        """The array for a result, every element of which the op writes: the caller's `out`, or a new one."""
        if out is None:
            made = self.kind.empty(self.device, shape, dtype, self.stream)
            array = self.view(name, made)
            self.results[id(array)] = Result(array, made, False)
            return array
        target = self.view(name, out, (dtype,))
        if target.shape != shape:
            raise self.error(f"expected {name} of shape {shape}, got {target.shape}")
        return self._writable(name, out, target, layout, read_first=False)

    def present(self, result: Array, function: Callable[[Any], Any]) -> None:
        """Hand a new result back as `function` of it, such as a transposed view."""
        self.results[id(result)].present = function

    def outs(self, out: Any, count: int) -> tuple[Any, ...]:
        """The `out=` of an op with several results, as one entry for each."""
        if out is not None and not (isinstance(out, tuple | list) and len(out) == count):
            raise self.error(f"expected out to be a tuple of {count} arrays, got {type(out).__name__}")
        return (None,) * count if out is None else tuple(out)

    def scratch(self, shape: int | Shape, dtype: DType) -> Array:
        """Memory for this call alone, not cleared."""
        shape = (int(shape),) if isinstance(shape, int | np.integer) else shape
        memory = self.allocate_scratch(math.prod(shape) * dtype.itemsize)
        self.keep.append(memory)
        self.scratches.append(memory)
        return Array(self.device, memory.owner, memory.address, shape, dtype)

    def launch(self, kernel: Kernel, grid: int | Shape, /, **values: Any) -> None:
        """Add a launch; an empty grid adds none. `values` has an entry for each of the kernel's arguments."""
        if 0 in (grid if isinstance(grid, tuple) else (grid,)):
            return
        aliased: frozenset[str] = frozenset()
        if self.limits.backend == "wgpu":
            self.pack(kernel, values)
            owners = {b.name: values[b.name].owner for b in kernel.buffers if values[b.name] is not None}
            written = [owners[b.name] for b in kernel.buffers if b.write and b.name in owners]
            aliased = frozenset(b.name for b in kernel.buffers if not b.write and owners.get(b.name) in written)
        self.launches.append(kernel.program(self.device, aliased).prepare(grid, values))
        names = [argument.name for argument in kernel.arguments] + [PACK.name] * (PACK.name in values)
        self.launch_values.append({name: values[name] for name in names})
        # torch's allocator looks after its own tensors in a graph, and holding them would stop their reuse.
        self.keep += [v for v in values.values() if isinstance(v, Array) and not hasattr(v.owner, "data_ptr")]

    def compute(self, function: Callable[..., None], *arguments: Any) -> None:
        """Add a step on the cpu device. Arguments that are Arrays reach `function` as NumPy's views of them.

        Arrays may also lie in tuples, lists, dicts and dataclasses, and those stay Arrays. A step with a closure or
        any other object works, but its call is not remembered.
        """
        self.launches.append(partial(_on_views, function, *arguments))

    def pack(self, kernel: Kernel, values: dict[str, Any]) -> None:
        """Copy packable arrays into their shared binding. `launch` does it, unless `values` has it already.

        They have no gaps, but may be transposed, and keep their strides.
        """
        packed = [] if PACK.name in values else kernel.packed(self.limits)
        sizes = [0 if values[b.name] is None else round_up(values[b.name].nbytes, 16) for b in packed]
        if packed:
            pack = values[PACK.name] = self.scratch(sum(sizes) // 4, PACK.dtype)
            for i, buffer in enumerate(packed):
                first = values[f"{buffer.name}_at"] = sum(sizes[:i]) // buffer.dtype.itemsize
                if sizes[i]:
                    array = values[buffer.name]
                    self.copy(array, pack.view(array.dtype).strided(array.shape, array.strides, offset=first))

    def copy(self, source: Array, dest: Array) -> None:
        """Add a copy between two device arrays of one shape, with any strides and types."""
        if self.on_cpu:
            self.compute(_copy_on_host, source, dest)
        else:
            kernel, grid, values = copy_launch(source, dest)
            self.launch(kernel, grid, **values)

    def finish(self, *results: Array) -> Any:
        """Run the launches, and return the results as the caller's kind: one, a tuple, or None."""
        for source, dest in self._copies_back:
            if dest.device is self.device:
                self.copy(source, dest)
        if observer.on_finish is not None:
            observer.on_finish(self)
        self.submit(self.launches, self.stream, self.keep)
        for source, dest in self._copies_back:
            if dest.device is not self.device:
                dest.host[...] = self.device.read(source, self.stream)
        for source, dest in self._changes_back:
            updated = self.device.read(source, self.stream)
            np.copyto(dest.host, updated, where=updated != _rounded(dest.host))
        entries = [self.results[id(result)] for result in results]
        for entry in entries:
            if not entry.given:
                made = self.kind.deliver(entry.handed, self.stream)
                entry.handed = made if entry.present is None else entry.present(made)
        handed = tuple(entry.handed for entry in entries)
        return handed if len(handed) > 1 else handed[0] if handed else None

    def _place(self, array: Array, dtype: DType, layout: Layout) -> Array:
        if array.dtype == dtype and array.device is self.device and self._addresses(array, layout):
            return array
        if self.is_host_value(array):
            backends.check_host_room(array.size * dtype.itemsize)
            host = _saturated(array.host, dtype).astype(dtype, copy=False)
            if self.on_cpu:
                return HOST.wrap(np.asarray(host, order="C"))
            self.uploads.append(self.device.upload(host, self.stream))
            return self.uploads[-1]
        staged = self.scratch(array.shape, dtype)
        self.copy(array, staged)
        return staged

    def _addresses(self, array: Array, layout: Layout) -> bool:
        return (layout != "packed" or array.is_contiguous) if self.on_cpu else has_layout(array, layout)

    def _check_writable(self, name: str, given: Any, target: Array) -> None:
        if isinstance(given, list | tuple | int | float) or (
            target.device is HOST and not target.owner.flags.writeable
        ):
            raise self.error(f"expected {name} to be an array that can be written, got a read-only one or a list")
        if target.size and any(n > 1 and step == 0 for n, step in zip(target.shape, target.strides, strict=True)):
            raise self.error(f"expected {name} to have an element of its own for each index, got a broadcast view")

    def _writable(self, name: str, given: Any, target: Array, layout: Layout, read_first: bool) -> Array:
        self._check_writable(name, given, target)
        # WGSL writes whole words, so the last word of a row must not be shared with other data.
        written = target.nbytes if layout == "packed" or not target.shape else target.shape[-1] * target.dtype.itemsize
        splits_word = self.limits.backend == "wgpu" and layout != "any" and written % 4
        if target.device is self.device and self._addresses(target, layout) and not splits_word:
            array = target.strided(target.shape, target.strides)
        else:
            self.replayable &= target.device is self.device
            if read_first and target.device is not self.device:
                array = self.device.upload(target.host, self.stream)
            else:
                array = self.scratch(target.shape, target.dtype)
                if read_first:
                    self.copy(target, array)
            self._copies_back.append((array, target))
        self.results[id(array)] = Result(array, given, True)
        return array
