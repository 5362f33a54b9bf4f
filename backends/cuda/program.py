"""A loaded CUDA kernel, and launches packed ahead of time."""

import ctypes
import itertools
import struct
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver

from baracuda.errors import Unsupported

from ..base import Array, Grid
from ..signature import Argument, Buffer, KernelSource, Scalar, TensorMap
from .calls import check, current

_SCALAR_CODES = {"i32": "i4x", "u32": "I4x", "f32": "f4x", "index": "q"}
_MAX_GRID = (2**31 - 1, 65535, 65535)
_TENSOR_MAP_BYTES = 128
_MAX_COORDINATE = 2**31


def _code(argument: Argument) -> str:
    if isinstance(argument, Scalar):
        return _SCALAR_CODES[argument.type]
    return "Q" if isinstance(argument, Buffer) else f"{_TENSOR_MAP_BYTES}s"


def _tensor_map(array: Array, box: tuple[int, ...]) -> bytes:
    size = array.dtype.itemsize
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
            [driver.cuuint32_t(n) for n in box[::-1]],
            [driver.cuuint32_t(1)] * array.ndim,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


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
                    value = b"" if value is None else _tensor_map(value, argument.box)
            fields.append(value)
        packed = ctypes.create_string_buffer(self._layout.pack(*fields))
        start = ctypes.addressof(packed)
        pointers = (ctypes.c_void_p * len(fields))(*(start + offset for offset in self._offsets))
        return CudaLaunch(self, blocks, packed, pointers)


class CudaLaunch:
    __slots__ = ("_config", "_function", "_memory", "_parameters", "_stream")

    def __init__(self, program: CudaProgram, blocks: tuple[int, ...], packed: Any, pointers: Any) -> None:
        config = self._config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = map(int, blocks)
        config.blockDimX, config.blockDimY, config.blockDimZ = program.source.threads, 1, 1
        config.sharedMemBytes = program.source.shared_bytes
        if program.attributes:
            config.attrs = program.attributes
            config.numAttrs = len(program.attributes)
        self._function = program.function
        self._memory = (packed, pointers)
        self._parameters = ctypes.addressof(pointers)
        self._stream = 0

    def run(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = driver.CUstream(stream)
            self._stream = stream
        result = driver.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if result[0]:
            check(result)
