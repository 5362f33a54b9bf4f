"""A run's launches: one for each family and one merge, unless long work has been cut."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..call import Call
from . import launch
from .family import Family
from .launch import KernelSet
from .spec import Spec
from .work import Extent

MERGE = -1


class Pass(NamedTuple):
    """`size` of a family's blocks from `first` on; or that many merges, from the list at word `first` of the work."""

    family: int
    first: int
    size: int
    # 0 where it was not estimated.
    ms: float = 0.0


def whole_passes(families: Sequence[Family], room: Extent) -> list[Pass]:
    passes = [Pass(index, 0, room.blocks[index]) for index in launch.launch_order(families, room.blocks)]
    return [*passes, Pass(MERGE, 0, room.merges)] if room.merges else passes


def record_passes(
    call: Call, spec: Spec, kernels: KernelSet, passes: Sequence[Pass], values: dict[str, Any], exact: bool
) -> list[int]:
    """Returns, for each pass, the place of its launch among the call's."""
    call.pack(kernels.families[0].kernel, values)
    places = []
    for place, (index, first, count, ms) in enumerate(passes):
        if index == MERGE:
            own_list = {"work": values["work"][first:]} if first else {}
            call.launch(kernels.merge, launch.merge_grid(spec, call.limits, count), **values | own_list)
        else:
            family, leads = kernels.families[index], int(place == 0 or ms > 0)
            part = {"family": index, "first_work": first, "work_limit": first + count, "leads": leads}
            call.launch(family.kernel, launch.family_grid(family, call.limits, count, exact), **values, **part)
        places.append(len(call.launches) - 1)
    return places
