"""The attention kernels, one to a module, and the choice among them."""

import functools
from dataclasses import dataclass

from ....backends import Limits
from ....errors import InvalidInput, Unsupported
from ....kernel import Kernel
from ..spec import Spec
from . import merge, mma, simt, sm90, sm90_mla, wgsl_decode, wgsl_prefill
from .family import Family

# Each that can serve a problem adds those of its tiles that have more rows than any before, until one is matrix-bound.
KERNELS = (
    sm90_mla.OVER_16_BITS,
    mma.FEW_ROWS,
    sm90.KERNEL,
    sm90_mla.OVER_8_BITS,
    mma.MANY_ROWS,
    simt.KERNEL,
    wgsl_decode.KERNEL,
    wgsl_prefill.KERNEL,
)


@dataclass(frozen=True)
class KernelSet:
    # In ascending order of rows.
    families: tuple[Family, ...]
    merge: Kernel

    @property
    def tiles(self) -> list[tuple[int, ...]]:
        """Sets that agree in this can run from one work list."""
        return [(f.rows, f.heads, f.keys, f.blocks_per_item, f.max_span, f.persistent) for f in self.families]


def names(backend: str) -> tuple[str, ...]:
    """What `kernel=` takes."""
    return tuple(dict.fromkeys(kernel.name for kernel in KERNELS if kernel.backend == backend))


@functools.cache
def choose_kernels(op: str, spec: Spec, limits: Limits, forced: str | None, max_q_len: int | None = None) -> KernelSet:
    """With `max_q_len`, the families that only longer queries would reach are left out."""
    if forced is not None and forced not in names(limits.backend):
        raise (Unsupported if any(forced == kernel.name for kernel in KERNELS) else InvalidInput)(
            f"{op}: expected kernel to be one of {', '.join(names(limits.backend))} on {limits.backend}, got {forced!r}"
        )
    found: list[Family] = []
    reasons = []
    for kernel in KERNELS:
        if kernel.backend != limits.backend or forced not in (None, kernel.name) or (found and found[-1].matrix_bound):
            continue
        reason = kernel.why_not(spec, limits)
        reasons.append(f"{kernel.name}: {reason or 'its tiles do not fit the shared memory'}")
        for family in () if reason else kernel.families(spec, limits):
            found += [family] if not found or family.rows > found[-1].rows else []
    if not found:
        raise Unsupported(
            f"{op}: no kernel can serve {spec.dtype.name} queries over {spec.kv_dtype.name} keys with head dims "
            f"{spec.head_dim} and {spec.v_head_dim}; " + "; ".join(dict.fromkeys(reasons))
        )
    # A family whose tile cannot hold a whole group would read KV several times.
    useful = tuple(family for family in found if family.heads == spec.group or family is found[-1])
    return KernelSet(useful if max_q_len is None else reached_by(useful, max_q_len), merge.kernel(spec, limits))


def reached_by(families: tuple[Family, ...], max_q_len: int) -> tuple[Family, ...]:
    return families[: 1 + sum(family.tokens < max_q_len for family in families)]
