"""The kernel that joins the partial results of split keys, and zeroes the rows that pad a batch."""

import functools

from ....backends import Limits
from ....kernel import Kernel
from ..spec import Spec
from .family import constants, merge_arguments
from .wgsl import RESULT_WORDS, lanes_for

_BLOCKS_PER_MULTIPROCESSOR = 6


def kernel(spec: Spec, limits: Limits) -> Kernel:
    # The merge reads none of the options, so problems that differ only in them share it.
    dtype = spec.out_dtype
    return _kernel(Spec(spec.heads, 1, 8, spec.v_head_dim, dtype, dtype, 0, dtype), limits.backend, limits.software)


def grid(spec: Spec, limits: Limits, merges: int) -> int:
    """A block takes one head of one row, and CUDA's then loop."""
    rows = merges * spec.heads
    return min(rows, _BLOCKS_PER_MULTIPROCESSOR * limits.multiprocessors) if limits.backend == "cuda" else rows


@functools.cache
def _kernel(spec: Spec, backend: str, software: bool) -> Kernel:
    if backend == "cuda":
        return Kernel("attention/merge", merge_arguments(spec), threads=128, overlaps_previous=True, **constants(spec))
    lanes = lanes_for(spec.v_head_dim)
    threads, batch = (lanes, 1) if software else (min(16 * lanes, 256), 4)
    listed = merge_arguments(spec, **RESULT_WORDS)
    return Kernel(
        "attention/merge", listed, threads=threads, stays_in_bounds=True, lanes=lanes, batch=batch, **constants(spec)
    )
