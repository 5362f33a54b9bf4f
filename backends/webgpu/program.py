"""A WGSL pipeline, its cached bind groups, and dispatches packed ahead of time."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native import _api as native

from baracuda.errors import Error, Unsupported

from ..base import Array, Grid, Limits
from ..signature import Buffer, KernelSource, Scalar
from .memory import OFFSET_MASK, Block

ARGUMENT_BYTES = 256
# The block serial, offset and size of a binding.
RANGE = struct.Struct("3Q")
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
        groups = grid if isinstance(grid, tuple) else (grid,) if grid <= _MAX_GROUPS else (_FOLD, -(-grid // _FOLD))
        if max(groups) > _MAX_GROUPS:
            raise Unsupported(f"{self._name}: wgpu allows {_MAX_GROUPS} workgroups an axis, this needs {groups}")
        ranges, fields = [], []
        for buffer in self._buffers:
            bound, first = self._range(buffer, values[buffer.name])
            ranges.append(RANGE.pack(*bound))
            fields.append(first)
        for scalar in self._scalars:
            value = values[scalar.name]
            fields.append(int(value) & 0xFFFFFFFF if scalar.type == "index" else value)
        return Dispatch(self, b"".join(ranges), self._packing.pack(*fields), (*map(int, groups), 1, 1)[:3])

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
        del self.bind_groups[ranges]
        for serial, _, _ in RANGE.iter_unpack(ranges):
            if serial in self._blocks:
                self._blocks[serial].bound_in.discard((self, ranges))

    def _range(self, buffer: Buffer, array: Array | None) -> tuple[tuple[int, int, int], int]:
        if array is None or not array.size:
            return (0, 0, _BINDING_ALIGNMENT), 0
        block: Block = array.owner.block
        start, size = 0, block.size
        # Binding the whole buffer lets all its views share one bind group.
        if size > self._limits.binding_bytes:
            low, size = array.span()
            start = (low & OFFSET_MASK) // _BINDING_ALIGNMENT * _BINDING_ALIGNMENT
            size += (low & OFFSET_MASK) - start
            size += -size % 16
            if size > self._limits.binding_bytes:
                raise Unsupported(
                    f"{self._name}: {buffer.name} spans {size} bytes, beyond this adapter's binding limit of "
                    f"{self._limits.binding_bytes} bytes"
                )
        return (block.serial, start, size), ((array.address & OFFSET_MASK) - start) // buffer.dtype.itemsize
