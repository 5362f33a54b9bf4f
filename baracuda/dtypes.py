"""The element types that baracuda stores, and the spellings that it accepts for them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .errors import InvalidInput

DType = np.dtype[Any]
HostArray = NDArray[Any]

F64: DType = np.dtype(np.float64)
F32: DType = np.dtype(np.float32)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
I64: DType = np.dtype(np.int64)
U64: DType = np.dtype(np.uint64)
BOOL: DType = np.dtype(np.bool_)

FLOATS = (F32, F16, BF16)
QUANTIZED = (E4M3, E5M2, I8)
INTEGERS = (I8, U8, I16, U16, I32, U32, I64, U64)

# These are also the type names in CUDA templates.
SHORT_NAMES: dict[DType, str] = {
    F64: "f64", F32: "f32", F16: "f16", BF16: "bf16", E4M3: "e4m3", E5M2: "e5m2", I8: "i8", U8: "u8",
    I16: "i16", U16: "u16", I32: "i32", U32: "u32", I64: "i64", U64: "u64", BOOL: "bool",
}  # fmt: skip

# NumPy counts bytes in "i8" and "f16"; here they count bits.
_SPELLINGS: dict[str, DType] = {
    **{name: dtype for dtype, name in SHORT_NAMES.items()},
    **{dtype.name: dtype for dtype in SHORT_NAMES},
    "half": F16, "fp16": F16, "fp32": F32, "fp8": E4M3, "fp8_e4m3": E4M3, "fp8_e5m2": E5M2,
}  # fmt: skip


def resolve(dtype: Any, op: str = "dtype") -> DType:
    """Turn a name, or a NumPy, ml_dtypes or torch type, into a NumPy dtype."""
    if isinstance(dtype, np.dtype) and dtype in SHORT_NAMES:
        return dtype
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.").lower()
    if name not in _SPELLINGS:
        raise InvalidInput(f"{op}: expected one of the dtypes {names(SHORT_NAMES)}, got {dtype!r}")
    return _SPELLINGS[name]


def names(dtypes: Any) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def bits(dtype: DType) -> DType:
    """The unsigned integer type of the same width."""
    return np.dtype(f"u{dtype.itemsize}")
