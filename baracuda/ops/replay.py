"""One call, remembered: its launches, with each address stated as an offset into one of the call's arrays."""

import itertools
import os
import threading
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from .. import dtypes
from ..backends import HOST, Array, HostValue, library, view
from .call import Call
from .rebuild import Builder, builder
from .signature import MAX_CONTENT_BYTES, Opaque, Signature

Submit = Callable[[list[Any], int | None, object], None]
# The sets of addresses that a replay keeps track of: enough for a model's layers.
_MAX_ADDRESS_SETS = 128


class Replay:
    """The arrays of a call are its arguments, then its new results, then its scratch. Any other is fixed.

    It keeps the fixed arrays alive and no others. A function's are the uploads of its host values, and a plan's are
    also whatever the plan holds.
    """

    def __init__(self, call: Call, arguments: Signature, reads: list[Array], plan: object | None) -> None:
        """Before the call runs. `reads` are the cpu arrays whose elements it has looked at."""
        if not call.replayable:
            raise Opaque
        self._device, self._kind = call.device, call.kind
        self._op = call.op
        self.was_used = False
        made = [result.array for result in call.results.values() if not result.given]
        scratch = [] if plan is not None else call.scratches
        given = [view(x, call.op) for x in arguments.arrays]
        arrays = _Arrays([*given, *made, *scratch], call, plan)
        self._results = [(array.shape, array.dtype) for array in made]
        self._scratch = [array.shape for array in scratch]
        self._launches = _steps(call, arrays, arguments) if call.on_cpu else _launches(call, arrays, arguments)

        self._lists = arguments.lists
        self._contents = [(i, given[i].host.tobytes()) for i in arrays.read_by_value(len(given), reads)]
        self._pinned = [item for item in arguments.scalars.items() if item[0] in arrays.unused_scalars]
        self._default_device = [os.environ.get("BARACUDA_DEVICE")] if call.follows_default else []
        # An upload is ordered only on its own stream.
        self._uploaded_on = [call.stream] if call.uploads else []
        self._fixed = list(arrays.fixed.values())
        self._fixed_addresses = [array.address for array in self._fixed]
        placed = [(i, *_extent(array)) for i, array in enumerate(given) if call.on_cpu or array.device is not HOST]
        # Two arrays overlap if the distance between their addresses lies strictly between two bounds.
        self._pairs = [
            (i, j, low - end, high - start) for (i, low, high), (j, start, end) in itertools.combinations(placed, 2)
        ]
        spans = {array.span() for array in self._fixed if not any(array.owner is x.owner for x in call.uploads)}
        self._fences = [(i, start - high, start + size - low) for i, low, high in placed for start, size in spans]
        self._aliasing = self._aliasing_of(arguments)
        if self._aliasing is None:
            raise Opaque
        # torch's allocator looks after its own tensors in a graph, and holding them would stop their reuse.
        held = [i for i, array in enumerate(arrays.all) if library(array.owner) != "torch"]
        self._held = held if len(held) < len(arrays.all) else None
        self._has_conditions = bool(self._lists or self._contents or self._pinned or self._default_device)
        self._known_apart: set[tuple[int, ...]] = set()
        # The launches for the latest sets of addresses. CUDA's are patched in place, so they serve only the last.
        self._bound: dict[tuple[int, ...], list[Any]] = {}
        self._max_bound = (
            0 if call.on_cpu or arguments.scalars else 1 if call.limits.backend == "cuda" else _MAX_ADDRESS_SETS
        )
        self._returned: Builder | None = None
        self._in_use = threading.Lock()

    def set_returned(self, returned: Any, call: Call, arguments: Signature) -> None:
        """After the call has run: find its arrays in what its function returned."""
        leaves: dict[int, Builder] = {}
        for i, x in enumerate(arguments.arrays):
            leaves[id(x)] = partial(_argument, i)
        made = (result for result in call.results.values() if not result.given)
        for i, result in enumerate(made, len(arguments.arrays)):
            leaves[id(result.handed)] = partial(_result, i, self._kind.deliver, result.present)

        def leaf(value: Any) -> Builder:
            if id(value) not in leaves:
                raise Opaque
            return leaves[id(value)]

        self._returned = builder(returned, leaf)
        if self._returned is None and returned is not None:
            raise Opaque

    def run(self, arguments: Signature, stream: Any, submit: Submit | None, keep: object) -> Any:
        """The call's results; or NotImplemented, with nothing done, if these arguments need other launches."""
        device, kind, arrays, addresses = self._device, self._kind, arguments.arrays, arguments.addresses
        if self._has_conditions and not self._meets_conditions(arguments):
            return NotImplemented
        if tuple(addresses) not in self._known_apart and not self._has_same_aliasing(arguments):
            return NotImplemented
        handle = kind.stream(device) if stream is None else device.resolve_stream(stream, self._op)
        # A CUDA launch is patched in place. A thread that finds it in use takes the long way, so none ever waits.
        if (self._uploaded_on and handle not in self._uploaded_on) or not self._in_use.acquire(False):
            return NotImplemented
        try:
            self.was_used = True
            for shape, dtype in self._results:
                made = kind.empty(device, shape, dtype, handle)
                arrays.append(made)
                addresses.append(kind.address(made))
            for index, shape in enumerate(self._scratch):
                made = device.scratch(index, shape[0], handle)
                arrays.append(made)
                addresses.append(made.address)
            launches = self._bound.get(at := tuple(addresses))
            if launches is None:
                if len(self._bound) >= self._max_bound:
                    self._bound.clear()
                launches = [launch(arguments) for launch in self._launches]
                if self._max_bound and at:
                    self._bound[at] = launches
            held = arrays if self._held is None else [arrays[i] for i in self._held]
            (submit or device.submit)(launches, handle, (held, self._fixed, keep))
        finally:
            self._in_use.release()
        return self._returned and self._returned(arguments)

    def _meets_conditions(self, arguments: Signature) -> bool:
        """Host values that equal those which were validated need no more validation, and no other upload."""
        if arguments.lists != self._lists:
            return False
        for i, contents in self._contents:
            if _as_numpy(arguments.arrays[i]).tobytes() != contents:
                return False
        for name, value in self._pinned:
            if arguments.scalars[name] != value:
                return False
        return not self._default_device or os.environ.get("BARACUDA_DEVICE") in self._default_device

    def _has_same_aliasing(self, arguments: Signature) -> bool:
        aliasing = self._aliasing_of(arguments)
        if aliasing is None or aliasing != self._aliasing:
            return False
        if not aliasing[0]:
            if len(self._known_apart) >= _MAX_ADDRESS_SETS:
                self._known_apart.clear()
            self._known_apart.add(tuple(arguments.addresses))
        return True

    def _aliasing_of(self, arguments: Signature) -> tuple[list[object], object] | None:
        """How the arguments overlap one another and share buffers, or None if one overlaps a fixed array."""
        arrays, at = arguments.arrays, arguments.addresses
        for i, low, high in self._fences:
            if low < at[i] < high:
                return None
        overlaps: list[object] = []
        for i, j, low, high in self._pairs:
            if low < at[j] - at[i] < high:
                overlaps.append((i, j, at[j] - at[i], arrays[i] is arrays[j]))
        return overlaps, self._device.shared_buffers(at, self._fixed_addresses)


class _Arrays:
    """Finds which of a call's arrays each launch's array is a view of."""

    def __init__(self, arrays: list[Array], call: Call, plan: object | None) -> None:
        self.all, self._call, self.plan = arrays, call, plan
        self._spans = [array.span() for array in arrays]
        self._used: set[int] = set()
        self.fixed: dict[object, Array] = {}
        self.unused_scalars: set[str] = set()

    def place(self, array: Array) -> tuple[int, int] | None:
        """The index of the array that holds this one, and its offset in bytes. None if it is fixed."""
        holders = self._holders(array)
        if self.plan is not None and not isinstance(array, HostValue):
            # What a plan holds does not move with an argument, even if it lies between that one's elements.
            holders = [i for i in holders if self.all[i].owner is array.owner]
        if holders:
            index = next((i for i in holders if self.all[i].key == array.key), holders[0])
            self._used.update(holders)
            return index, array.address - self.all[index].address
        from_host = isinstance(array, HostValue) or any(array.owner is x.owner for x in self._call.uploads)
        if array.nbytes > MAX_CONTENT_BYTES if from_host else self.plan is None:
            raise Opaque
        self.fixed[array.key] = array
        return None

    def read_by_value(self, count: int, reads: list[Array]) -> list[int]:
        """Those of the first `count` arrays on whose contents the launches or their validation may depend."""
        looked_at: set[int] = set()
        for array in reads:
            holders = self._holders(array) if array.size else []
            if array.device is not HOST or (array.size and not holders and not isinstance(array, HostValue)):
                raise Opaque
            looked_at.update(holders)
        written = {i for result in self._call.results.values() for i in self._holders(result.array)}
        if any(i >= count or i in written for i in looked_at):
            raise Opaque
        # An op may have validated the caller's own object, unseen: indices, or whatever no launch takes as it is.
        for i, array in enumerate(self.all[:count]):
            if isinstance(array, HostValue) and (i not in self._used or array.dtype not in dtypes.FLOATS):
                looked_at.add(i)
            elif array.device is not HOST and array.size and i not in self._used:
                raise Opaque  # such as a CUDA tensor that was read as a number
        if sum(self.all[i].nbytes for i in looked_at) > MAX_CONTENT_BYTES:
            raise Opaque
        return sorted(looked_at)

    def _holders(self, array: Array) -> list[int]:
        start, size = array.span()
        return [
            i
            for i, (low, length) in enumerate(self._spans)
            if low <= start and start + size <= low + length and (self.all[i].device is HOST) == (array.device is HOST)
        ]


def _extent(array: Array) -> tuple[int, int]:
    """The bytes that the array reaches, from its address. An empty one counts as a byte, so it overlaps itself."""
    start, size = array.span()
    return start - array.address, start - array.address + max(size, 1)


def _launches(call: Call, arrays: _Arrays, arguments: Signature) -> list[Builder]:
    if len(call.launches) != len(call.launch_values):
        raise Opaque
    builders, used = [], set()
    for launch, values in zip(call.launches, call.launch_values, strict=True):
        found = {name: arrays.place(x) for name, x in values.items() if isinstance(x, Array) and x.size}
        scalars = values.keys() & arguments.scalars.keys()
        if any(values[name] != arguments.scalars[name] for name in scalars):
            raise Opaque
        places = {name: place for name, place in found.items() if place is not None}
        if (rebind := call.device.rebinder(launch, values, places, scalars)) is None:
            raise Opaque
        builders.append(rebind)
        used |= scalars
    arrays.unused_scalars = arguments.unused(used)
    return builders


def _steps(call: Call, arrays: _Arrays, arguments: Signature) -> list[Builder]:
    """A cpu step is a `partial` whose arrays are found by looking through its arguments."""
    used: set[str] = set()

    def leaf(value: Any) -> Builder | None:
        if isinstance(value, MethodType) and value.__self__ is arrays.plan:
            return None
        if not isinstance(value, Array):
            raise Opaque
        if not value.size:
            return partial(_constant, HOST.allocate(value.shape, value.dtype, None))
        if (place := arrays.place(value)) is None:
            return None
        if arrays.all[place[0]].key == value.key:
            return partial(_whole, place[0])
        return partial(_part, *place, value.shape, value.dtype, value.strides)

    def entry(name: Any, value: Any) -> Builder | None:
        if name not in arguments.scalars:
            return None
        if isinstance(value, Array) or value != arguments.scalars[name]:
            raise Opaque
        used.add(name)
        return lambda source: source.scalars[name]

    builders = [builder(step, leaf, entry) or partial(_constant, step) for step in call.launches]
    arrays.unused_scalars = arguments.unused(used)
    return builders


def _as_numpy(x: Any) -> Any:
    return x if type(x) is np.ndarray else view(x, "").host


def _constant(value: Any, source: Signature) -> Any:
    return value


def _argument(index: int, source: Signature) -> Any:
    return source.arrays[index]


def _result(index: int, deliver: Callable[..., Any], present: Callable[[Any], Any] | None, source: Signature) -> Any:
    result = deliver(source.arrays[index], None)
    return result if present is None else present(result)


def _whole(index: int, source: Signature) -> Array:
    x = source.arrays[index]
    return x if type(x) is Array else HOST.wrap(x, source.addresses[index]) if type(x) is np.ndarray else view(x, "")


def _part(index: int, offset: int, shape: Any, dtype: Any, strides: Any, source: Signature) -> Array:
    whole = _whole(index, source)
    return Array(HOST, whole.owner, whole.address + offset, shape, dtype, strides)
