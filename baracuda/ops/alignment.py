"""Whether a kernel may move an array's elements in vectors."""

import math

from ..backends import ALIGNMENT, Array

MAX_VECTOR_BYTES = ALIGNMENT


def is_vectorizable(array: Array, width: int, axis: int = -1, min_stride: float = -math.inf) -> bool:
    """Whether `axis` is a whole number of aligned vectors of `width` elements, and no other has a smaller stride than
    `min_stride`. A vector beyond 16 bytes moves in parts, so it is aligned to 16.
    """
    axis %= array.ndim
    unit = min(width, MAX_VECTOR_BYTES // array.dtype.itemsize)
    others = (step for i, (n, step) in enumerate(zip(array.shape, array.strides, strict=True)) if n > 1 and i != axis)
    return (
        array.strides[axis] == 1
        and array.shape[axis] % width == 0
        and array.address % (unit * array.dtype.itemsize) == 0
        and all(step >= min_stride and step % unit == 0 for step in others)
    )
