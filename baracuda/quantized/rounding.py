"""Rounding floats to the nearest level of a quantised format."""

import numpy as np

from ..dtypes import BF16, E4M3, F32, U8, U32, HostArray
from ..errors import InvalidInput
from .encoding import Encoding, Fields, count_groups

# Each with its default group.
ENCODINGS = {
    "int4": Encoding(4, 128, BF16, has_zeros=True),
    "int8": Encoding(8, 0, F32, zero=128),
    "fp8": Encoding(8, 0, F32, "e4m3"),
}
_LARGEST_E4M3 = 448
# GPUs may flush a smaller scale to zero.
_SMALLEST_SCALE = np.finfo(F32).tiny


def round_rows(rows: HostArray, encoding: Encoding) -> Fields:
    """A group's levels span its values, and one of them is zero."""
    count, k = rows.shape
    groups, width = count_groups(k, encoding.group), min(encoding.group or k, k)
    values = np.zeros((count, groups, width), F32)
    with np.errstate(over="ignore"):
        values.reshape(count, -1)[:, :k] = rows
    low, high = values.min(axis=2, initial=0), values.max(axis=2, initial=0)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InvalidInput("Weight.quantize: expected values that are finite in float32, got NaN or infinity")
    zeros = None
    if encoding.has_zeros:
        top = (1 << encoding.bits) - 1
        scales = _up_to_bfloat16(np.maximum(high / top - low / top, _SMALLEST_SCALE))
        zeros = np.rint(-low / scales)
    else:
        top = _LARGEST_E4M3 if encoding.levels == "e4m3" else encoding.zero - 1
        scales = np.maximum(np.maximum(high, -low) / top, _SMALLEST_SCALE)
    values /= scales[:, :, None]
    if encoding.levels == "e4m3":
        codes = values.astype(E4M3).view(U8)
    else:
        np.rint(values, out=values)
        values += encoding.zero if zeros is None else zeros[:, :, None]
        codes = values.clip(0, (1 << encoding.bits) - 1, out=values).astype(U8)
    return Fields(codes.reshape(count, -1)[:, :k], scales, zeros=zeros)


def _up_to_bfloat16(positive: HostArray) -> HostArray:
    rounded: HostArray = (positive.view(U32) + 0xFFFF & 0xFFFF0000).view(F32)
    return rounded
