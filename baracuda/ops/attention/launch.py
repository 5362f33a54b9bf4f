"""From a work list and a run's arrays to kernel launches."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...backends import Array, Limits
from ...errors import InvalidInput, Unsupported
from ...kernel import Kernel
from . import boxes, cuda_families, wgsl_families
from .family import Family
from .operands import Operands
from .spec import Options, Spec

# On CUDA, blocks loop over the work, so a grid sized for capacities need not be larger than a few waves.
_MOST_WAVES = 4


@dataclass(frozen=True)
class KernelSet:
    # In ascending order of rows.
    families: tuple[Family, ...]
    merge: Kernel


@functools.cache
def choose_kernels(spec: Spec, limits: Limits, forced: str | None) -> KernelSet:
    module = cuda_families if limits.backend == "cuda" else wgsl_families
    if forced is not None and forced not in module.NAMES:
        known = (*cuda_families.NAMES, *wgsl_families.NAMES)
        raise (Unsupported if forced in known else InvalidInput)(
            f"expected kernel to be one of {', '.join(module.NAMES)} on {limits.backend}, got {forced!r}"
        )
    families = module.families(spec, limits, forced)
    # A family whose tile cannot hold a whole group would read KV several times.
    useful = tuple(family for family in families if family.heads == spec.group or family is families[-1])
    return KernelSet(useful, module.merge_kernel(spec, limits))


def _stride_values(name: str, outer: str, array: Array) -> dict[str, int]:
    axes = (outer, "token", "head")
    return {f"{name}_{axis}_stride": array.strides[i] if array.shape[i] > 1 else 0 for i, axis in enumerate(axes)}


def shared_values(spec: Spec, options: Options, operands: Operands, work: Array, partials: Array) -> dict[str, Any]:
    """The arguments that are the same for all launches of a run."""
    scale = spec.head_dim**-0.5 if options.scale is None else options.scale
    values: dict[str, Any] = {
        "work": work,
        "work_words": work.size,
        "partials": partials,
        "q_rows": operands.q_rows,
        "pool_size": operands.pool_size(spec),
        "reach_left": options.reach[0],
        "reach_right": options.reach[1],
        "window_left": options.window_left,
        "window_right": options.window_right,
        "scale": scale * operands.k_scale.scalar,
        "v_scale": operands.v_scale.scalar,
        "soft_cap": options.soft_cap,
    }
    for name, array in (("q", operands.q), ("out", operands.out)):
        values |= {name: array, **_stride_values(name, "batch", array)}
        # Query rows are numbered across the batch, so the batch stride is what their token strides leave over.
        values[f"{name}_batch_stride"] -= array.shape[1] * values[f"{name}_token_stride"]
    stored = {"k": operands.k, "v": operands.v}
    for name, paged in {
        **stored,
        "k_token_scales": operands.k_scale.tokens,
        "v_token_scales": operands.v_scale.tokens,
    }.items():
        if paged is not None:
            values |= {name: paged, **_stride_values(name, "page", paged)}
    for name, array in stored.items():
        values[f"{name}_map"] = boxes.mapped_view(spec, array, work) if work.device.limits.arch == 90 else None
    for name, optional in (
        ("lse", operands.lse),
        ("sinks", operands.sinks),
        ("slopes", operands.slopes),
        ("k_head_scales", operands.k_scale.heads),
        ("v_head_scales", operands.v_scale.heads),
    ):
        values |= {name: optional, f"has_{name}": int(optional is not None)}
    return values


def family_grid(family: Family, limits: Limits, blocks: int, exact: bool) -> int:
    if family.persistent:
        return min(blocks, family.resident)
    return blocks if exact or limits.backend != "cuda" else min(blocks, _MOST_WAVES * family.resident)


def merge_grid(spec: Spec, limits: Limits, merges: int) -> int:
    """A block takes a row, and CUDA's then loop."""
    rows = merges * spec.heads
    return min(rows, 6 * limits.multiprocessors) if limits.backend == "cuda" else rows


def launch_order(families: Sequence[Family], blocks: Sequence[int]) -> list[int]:
    """The largest tiles first: the others then fill the multiprocessors that they leave."""
    return [index for index in reversed(range(len(families))) if blocks[index]]
