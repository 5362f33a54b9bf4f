"""The WGSL attention kernels, and their tile sizes for a problem and an adapter."""

from ...backends import Limits
from ...errors import Unsupported
from ...kernel import Kernel
from .family import Family
from .spec import Spec

NAMES = ("decode", "prefill")


def families(spec: Spec, limits: Limits, forced: str | None) -> tuple[Family, ...]:
    raise Unsupported("attention has no WGSL kernels")


def merge_kernel(spec: Spec, limits: Limits) -> Kernel:
    raise Unsupported("attention has no WGSL kernels")
