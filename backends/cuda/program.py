"""A loaded CUDA kernel, and launches packed ahead of time."""

import ctypes
import itertools
import struct
from collections.abc import Mapping, Set
from typing import Any

from cuda.bindings import driver

from baracuda.errors import Unsupported

from ..base import Array, Grid, Places, Rebinder, Sources
from ..signature import Argument, Buffer, KernelSource, Scalar, TensorMap
from .calls import check, current

_SCALAR_CODES = {"i32": "i4x", "u32": "I4x", "f32": "f4x", "index": "q"}
_MAX_GRID = (2**31 - 1, 65535, 65535)
_TENSOR_MAP_BYTES = 128
_MAX_COORDINATE = 2**31
# The addresses for which a launch keeps each of its tensor maps: enough for a model's layers.
_MAX_TENSOR_MAPS = 128


def _code(argument: Argument) -> str:
    if isinstance(argument, Scalar):
        return _SCALAR_CODES[argument.type]
    return "Q" if isinstance(argument, Buffer) else f"{_TENSOR_MAP_BYTES}s"


def _tensor_map(array: Array, argument: TensorMap) -> bytes:
    size, tile = array.dtype.itemsize, (len(array), *argument.tile[1:]) if argument.fits_rows else argument.tile
    if max(array.shape) > _MAX_COORDINATE:
        raise Unsupported(f"TMA reaches {_MAX_COORDINATE * size} bytes along an axis, got {array!r}")
    kinds = driver.CUtensorMapDataType
    kind = getattr(kinds, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}")
    # An axis of one element may have any stride, but the driver wants a multiple of 16 bytes.
    strides = [step * size if n > 1 else 16 for n, step in zip(array.shape, array.strides, strict=True)]
    encoded = check(
        driver.cuTensorMapEncodeTiled(
            kind,
            array.ndim,
            array.address,
            [driver.cuuint64_t(n) for n in array.shape[::-1]],
            [driver.cuuint64_t(n) for n in strides[-2::-1]],
            [driver.cuuint32_t(n) for n in tile[::-1]],
            [driver.cuuint32_t(1)] * array.ndim,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


class _MovedMaps(dict[int, bytes]):
    """One tensor map, for each address that its array has had."""

    def __init__(self, encoded: bytes, context: Any) -> None:
        self._context = context
        # The driver wants a map aligned to its size.
        self._memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self._start = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % _TENSOR_MAP_BYTES
        ctypes.memmove(self._start, encoded, _TENSOR_MAP_BYTES)
        self._map = driver.CUtensorMap(self._start)

    def __missing__(self, address: int) -> bytes:
        if len(self) >= _MAX_TENSOR_MAPS:
            self.clear()
        with current(self._context):
            check(driver.cuTensorMapReplaceAddress(self._map, address))
        moved = self[address] = ctypes.string_at(self._start, _TENSOR_MAP_BYTES)
        return moved


class CudaProgram:
    def __init__(self, source: KernelSource, cubin: bytes, arch: int, context: Any) -> None:
        self.source, self._context = source, context
        self._module = check(driver.cuModuleLoadData(cubin))
        self.function = check(driver.cuModuleGetFunction(self._module, source.name.encode()))
        if source.shared_bytes:
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(self.function, attribute, source.shared_bytes))
        codes = [_code(argument) for argument in source.arguments]
        self._layout = struct.Struct("<" + "".join(codes))
        self._offsets = [0, *itertools.accumulate(struct.calcsize("<" + code) for code in codes)][:-1]
        self.attributes = []
        if source.overlaps_previous and arch >= 90:
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            self.attributes.append(early)

    def prepare(self, grid: Grid, values: Mapping[str, Any]) -> "CudaLaunch":
        blocks = (*(grid if isinstance(grid, tuple) else (grid,)), 1, 1)[:3]
        if any(n > most for n, most in zip(blocks, _MAX_GRID, strict=True)):
            raise Unsupported(f"{self.source.name}: a grid may have at most {_MAX_GRID} blocks, this needs {blocks}")
        fields = []
        for argument in self.source.arguments:
            value = values[argument.name]
            if isinstance(argument, Buffer):
                value = 0 if value is None else value.address
            elif isinstance(argument, TensorMap):
                with current(self._context):
                    value = b"" if value is None else _tensor_map(value, argument)
            fields.append(value)
        packed = ctypes.create_string_buffer(self._layout.pack(*fields), self._layout.size)
        start = ctypes.addressof(packed)
        pointers = (ctypes.c_void_p * len(fields))(*(start + offset for offset in self._offsets))
        return CudaLaunch(self, blocks, packed, pointers)

    def rebinder(self, launch: "CudaLaunch", places: Places, scalars: Set[str]) -> Rebinder:
        """It patches the launch in place, since the driver copies the arguments when it queues or captures a kernel."""
        packed = memoryview(launch.packed).cast("B")
        words = packed.cast("Q")
        pointers, maps, numbers = [], [], []
        for argument, at in zip(self.source.arguments, self._offsets, strict=True):
            if argument.name in scalars:
                numbers.append((struct.Struct("<" + _code(argument)).pack_into, at, argument.name))
            elif argument.name in places and isinstance(argument, Buffer):
                pointers.append((at // words.itemsize, *places[argument.name]))
            elif argument.name in places:
                field = packed[at : at + _TENSOR_MAP_BYTES]
                maps.append((field, _MovedMaps(bytes(field), self._context), *places[argument.name]))

        def rebind(sources: Sources) -> CudaLaunch:
            addresses = sources.addresses
            for word, index, offset in pointers:
                words[word] = addresses[index] + offset
            for field, moved, index, offset in maps:
                field[:] = moved[addresses[index] + offset]
            for pack_into, at, name in numbers:
                pack_into(packed, at, sources.scalars[name])
            return launch

        return rebind


class CudaLaunch:
    __slots__ = ("_config", "_function", "_parameters", "_pointers", "_stream", "packed", "program")

    def __init__(self, program: CudaProgram, blocks: tuple[int, ...], packed: Any, pointers: Any) -> None:
        config = self._config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = map(int, blocks)
        config.blockDimX, config.blockDimY, config.blockDimZ = program.source.threads, 1, 1
        config.sharedMemBytes = program.source.shared_bytes
        if program.attributes:
            config.attrs = program.attributes
            config.numAttrs = len(program.attributes)
        self._function = program.function
        self.program, self.packed, self._pointers = program, packed, pointers
        self._parameters = ctypes.addressof(pointers)
        self._stream = 0

    def run(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = driver.CUstream(stream)
            self._stream = stream
        result = driver.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if result[0]:
            check(result)
