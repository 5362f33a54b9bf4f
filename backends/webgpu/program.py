"""A WGSL pipeline, its cached bind groups, and dispatches packed ahead of time."""

import struct
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native import _api as native

from baracuda.arithmetic import ceil_div
from baracuda.errors import Error, Unsupported

from ..base import Array, Grid, Limits, Places, Rebinder, Sources
from ..signature import Buffer, KernelSource, Scalar
from .memory import OFFSET_MASK, Block

ARGUMENT_BYTES = 256
# The block serial, offset and size of a binding.
RANGE = struct.Struct("3Q")
Range = tuple[int, int, int]
_BINDING_ALIGNMENT = 256
_MAX_GROUPS = 65535
# A flat grid beyond one axis is folded into rows this long; see flat_group in lib/types.wgsl.j2.
_FOLD = 32768
_MAX_BIND_GROUPS = 4096
_SCALAR_CODES = {"i32": "i", "u32": "I", "f32": "f", "index": "I"}


class Dispatch(NamedTuple):
    program: "WebGpuProgram"
    # A RANGE for each binding. It is the key of the bind group, and bytes remember their hash.
    ranges: bytes
    arguments: bytes
    groups: tuple[int, ...]
    # The part that it takes of the time that one submit may take; 0 if that is not known.
    share: float = 0.0


def _field(scalar: Scalar, value: Any) -> Any:
    return int(value) & 0xFFFFFFFF if scalar.type == "index" else value


def _shader_module(gpu: Any, source: KernelSource) -> Any:
    """Without the counter that wgpu adds to every loop, which stops drivers unrolling it."""
    code = native.new_struct_p("WGPUShaderSourceWGSL *", code=native.to_c_string_view(source.text))
    code.chain.sType = native.lib.WGPUSType_ShaderSourceWGSL
    chain, label = native.ffi.cast("WGPUChainedStruct *", code), native.to_c_string_view("")
    descriptor = native.new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chain, label=label)
    # Only on Vulkan does the driver still guard the buffers when wgpu's bounds checks are off.
    unchecked = source.stays_in_bounds and gpu.adapter.info["backend_type"] == "Vulkan"
    checks = native.lib.WGPUShaderRuntimeChecks_None if unchecked else native.lib.WGPUShaderRuntimeChecks_BoundsChecks
    return native.GPUShaderModule(
        "", native.libf.wgpuDeviceCreateShaderModuleTrusted(gpu._internal, descriptor, checks), gpu
    )


class WebGpuProgram:
    """Binding 0 is the uniform block: each buffer's first element, then the scalars. The buffers follow."""

    def __init__(
        self, gpu: Any, limits: Limits, source: KernelSource, uniforms: Any, blocks: Mapping[int, Block]
    ) -> None:
        self._gpu, self._limits, self._name = gpu, limits, source.name
        self._uniforms, self._blocks = uniforms, blocks
        self._buffers = [argument for argument in source.arguments if isinstance(argument, Buffer)]
        self._scalars = [argument for argument in source.arguments if isinstance(argument, Scalar)]
        codes = "I" * len(self._buffers) + "".join(_SCALAR_CODES[scalar.type] for scalar in self._scalars)
        self._packing = struct.Struct(f"<{codes}{ARGUMENT_BYTES - 4 * len(codes)}x")
        kinds: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += [{"type": "storage" if buffer.write else "read-only-storage"} for buffer in self._buffers]
        entries = [{"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": k} for i, k in enumerate(kinds)]
        try:
            self._layout = gpu.create_bind_group_layout(entries=entries)
            self.pipeline = gpu.create_compute_pipeline(
                layout=gpu.create_pipeline_layout(bind_group_layouts=[self._layout]),
                compute={"module": _shader_module(gpu, source), "entry_point": "main"},
            )
        except wgpu.GPUError as error:
            raise Error(f"{source.name}: wgpu could not compile it:\n{error}") from error
        # Writable bindings may not share a buffer with read-only ones, so each has a dummy of its own.
        self._dummies: dict[str, Block] = {}
        self.bind_groups: dict[bytes, Any] = {}

    def prepare(self, grid: Grid, values: Mapping[str, Any]) -> Dispatch:
        groups = grid if isinstance(grid, tuple) else (grid,) if grid <= _MAX_GROUPS else (_FOLD, ceil_div(grid, _FOLD))
        if max(groups) > _MAX_GROUPS:
            raise Unsupported(f"{self._name}: wgpu allows {_MAX_GROUPS} workgroups an axis, this needs {groups}")
        ranges, fields = [], []
        for buffer in self._buffers:
            bound, first = self._range(buffer, values[buffer.name])
            ranges.append(RANGE.pack(*bound))
            fields.append(first)
        fields += [_field(scalar, values[scalar.name]) for scalar in self._scalars]
        return Dispatch(self, b"".join(ranges), self._packing.pack(*fields), (*map(int, groups), 1, 1)[:3])

    def rebinder(self, launch: Dispatch, values: Mapping[str, Any], places: Places, scalars: Set[str]) -> Rebinder:
        first_ranges = [RANGE.pack(*bound) for bound in RANGE.iter_unpack(launch.ranges)]
        first_fields = list(self._packing.unpack(launch.arguments))
        moving = [
            (at, buffer, *places[buffer.name], *_reach(values[buffer.name]))
            for at, buffer in enumerate(self._buffers)
            if buffer.name in places
        ]
        numbers = [(at, s) for at, s in enumerate(self._scalars, len(self._buffers)) if s.name in scalars]

        def rebind(sources: Sources) -> Dispatch:
            ranges, fields = first_ranges.copy(), first_fields.copy()
            for at, buffer, index, offset, before, size in moving:
                whole = sources.arrays[index]
                bound, fields[at] = self._bind(buffer, whole.owner.block, whole.address + offset, before, size)
                ranges[at] = RANGE.pack(*bound)
            for at, scalar in numbers:
                fields[at] = _field(scalar, sources.scalars[scalar.name])
            return Dispatch(self, b"".join(ranges), self._packing.pack(*fields), launch.groups, launch.share)

        return rebind

    def bind_group(self, ranges: bytes) -> Any:
        """Make and cache the bind group for these ranges."""
        if len(self.bind_groups) >= _MAX_BIND_GROUPS:
            self.drop_bind_group(next(iter(self.bind_groups)))
        resources = [{"buffer": self._uniforms, "offset": 0, "size": ARGUMENT_BYTES}]
        for buffer, (serial, offset, size) in zip(self._buffers, RANGE.iter_unpack(ranges), strict=True):
            if not serial and buffer.name not in self._dummies:
                self._dummies[buffer.name] = Block(self._gpu, size)
            block = self._blocks[serial] if serial else self._dummies[buffer.name]
            if serial:
                block.bound_in.add((self, ranges))
            resources.append({"buffer": block.buffer, "offset": offset, "size": size})
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        group = self.bind_groups[ranges] = self._gpu.create_bind_group(layout=self._layout, entries=entries)
        return group

    def drop_bind_group(self, ranges: bytes) -> None:
        self.bind_groups.pop(ranges, None)
        for serial, _, _ in RANGE.iter_unpack(ranges):
            if serial in self._blocks:
                self._blocks[serial].bound_in.discard((self, ranges))

    def _range(self, buffer: Buffer, array: Array | None) -> tuple[Range, int]:
        if array is None or not array.size:
            return (0, 0, _BINDING_ALIGNMENT), 0
        block = array.owner.block
        reach = _reach(array) if block.size > self._limits.binding_bytes else (0, 0)
        return self._bind(buffer, block, array.address, *reach)

    def _bind(self, buffer: Buffer, block: Block, address: int, before: int, size: int) -> tuple[Range, int]:
        """The binding and the first element of an array that spans `size` bytes, from `before` its address."""
        offset = address & OFFSET_MASK
        # Binding the whole buffer lets all its views share one bind group.
        if block.size <= self._limits.binding_bytes:
            return (block.serial, 0, block.size), offset // buffer.dtype.itemsize
        start = (offset - before) // _BINDING_ALIGNMENT * _BINDING_ALIGNMENT
        size += offset - before - start
        size += -size % 16
        if size > self._limits.binding_bytes:
            raise Unsupported(
                f"{self._name}: {buffer.name} spans {size} bytes, beyond this adapter's binding limit of "
                f"{self._limits.binding_bytes} bytes"
            )
        return (block.serial, start, size), (offset - start) // buffer.dtype.itemsize


def _reach(array: Array) -> tuple[int, int]:
    low, size = array.span()
    return array.address - low, size
