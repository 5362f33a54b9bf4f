"""From a work list and a run's arrays to kernel launches: one for each family and one merge, unless work is cut."""

from collections.abc import Sequence
from typing import NamedTuple

from ...arithmetic import next_power_of_two
from ...backends import Array
from ..call import Call
from .kernels import KernelSet, merge
from .kernels.family import Values
from .operands import Operands
from .spec import Options, Spec
from .work_list import Extent

MERGE = -1


class Pass(NamedTuple):
    """`size` of a family's work tiles from `first` on; or that many merges, from the list at word `first`."""

    family: int
    first: int
    size: int
    # Its part of the time that a submit may take; 0 where that was not estimated.
    share: float = 0.0

    def kernel_name(self, kernels: KernelSet) -> str:
        return "merge" if self.family == MERGE else kernels.families[self.family].name


def launch_order(extent: Extent) -> list[int]:
    """The largest tiles first, and then the decodes, which fill the multiprocessors that those leave.

    Sizes between are often absent from a batch, and their idle blocks would hold the decodes up.
    """
    used = [index for index, blocks in enumerate(extent.blocks) if blocks]
    return used[-1:] + used[:-1]


def whole_passes(extent: Extent) -> list[Pass]:
    passes = [Pass(index, 0, extent.blocks[index]) for index in launch_order(extent)]
    return [*passes, Pass(MERGE, 0, extent.merges)] if extent.merges else passes


def needed_passes(passes: Sequence[Pass], needed: Extent, trims: bool) -> list[Pass]:
    """Without those that have no work. With `trims`, also without most of a family's idle blocks.

    WebGPU clears a workgroup's memory even if it then returns at once. Sizes are powers of two, so that few differ.
    """
    counts, kept = (*needed.blocks, needed.merges), []
    for one in passes:
        if count := counts[one.family]:
            size = min(one.size, next_power_of_two(count))
            kept.append(one._replace(size=size) if trims and one.family != MERGE else one)
    return kept


def _stride_values(name: str, outer: str, array: Array) -> dict[str, int]:
    axes = (outer, "token", "head")
    return {f"{name}_{axis}_stride": array.strides[i] if array.shape[i] > 1 else 0 for i, axis in enumerate(axes)}


def shared_values(spec: Spec, options: Options, operands: Operands, work: Array, partials: Array) -> Values:
    """The arguments that are the same for all launches of a run."""
    scale = spec.head_dim**-0.5 if options.scale is None else options.scale
    values: Values = {
        "work": work,
        "work_words": work.size,
        "partials": partials,
        "q_rows": operands.q_rows,
        "pool_size": operands.pool_size(spec),
        "reach_left": options.reach[0],
        "window_left": options.window_left,
        "window_right": options.window_right,
        "scale": scale * operands.q_scale.scalar * operands.k_scale.scalar,
        "v_scale": operands.v_scale.scalar,
        "soft_cap": options.soft_cap,
    }
    for name, array in (("q", operands.q), ("out", operands.out), ("q_token_scales", operands.q_scale.tokens)):
        if array is not None:
            values |= {name: array, **_stride_values(name, "batch", array)}
            # Query rows are numbered across the batch, so the batch stride is what their token strides leave over.
            values[f"{name}_batch_stride"] -= array.shape[1] * values[f"{name}_token_stride"]
    for name, paged in (
        ("k", operands.k),
        ("v", operands.v),
        ("k_token_scales", operands.k_scale.tokens),
        ("v_token_scales", operands.v_scale.tokens),
    ):
        if paged is not None:
            values |= {name: paged, **_stride_values(name, "page", paged)}
    for name, optional in (
        ("lse", operands.lse),
        ("sinks", operands.sinks),
        ("slopes", operands.slopes),
        ("q_head_scales", operands.q_scale.heads),
        ("k_head_scales", operands.k_scale.heads),
        ("v_head_scales", operands.v_scale.heads),
    ):
        values |= {name: optional, f"has_{name}": int(optional is not None)}
    return values


def record_passes(
    call: Call, spec: Spec, kernels: KernelSet, passes: Sequence[Pass], values: Values, exact: bool = True
) -> list[int]:
    """Returns, for each pass, the place of its launch among the call's. Without `exact`, sizes are only bounds."""
    call.pack(kernels.families[0].kernel, values)
    places = []
    for place, (index, first, count, share) in enumerate(passes):
        if index == MERGE:
            own = {"work": values["work"][first:]} if first else {}
            call.launch(
                kernels.merge, merge.grid(spec, call.limits, min(count, max(values["q_rows"], 1))), **values | own
            )
        else:
            family, leads = kernels.families[index], int(place == 0 or share > 0)
            part = {"family": index, "first_tile": first, "tile_limit": first + count, "leads": leads}
            call.launch(family.kernel, family.grid(count, exact), **values, **family.own_values(values), **part)
        places.append(len(call.launches) - 1)
        if share:
            call.launches[-1] = call.device.weighed(call.launches[-1], share)
    return places
