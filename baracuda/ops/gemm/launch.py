"""Adding a GEMM's launches to a call."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...dtypes import E4M3, F16
from ...errors import Unsupported
from ..call import Call
from ..overlap import apart_from
from . import host, kernels
from .grouping import sorted_grouping
from .reordering import reordered
from .spec import Gemm, GemmDesc, GemmShape
from .watchdog import launch_in_passes


def record(call: Call, gemm: Gemm, forced: str | None) -> None:
    """`forced` is the caller's `kernel=`."""
    if gemm.x.dtype == E4M3 and not call.on_cpu and not _multiplies_fp8(call, gemm, forced):
        wide = call.scratch(gemm.x.shape, F16)
        call.copy(gemm.x, wide)
        gemm = replace(gemm, x=wide)
    if gemm.weights.order is not None:
        gemm = replace(gemm, x=reordered(call, gemm.x, gemm.weights.order))
    if call.on_cpu and forced is None:
        call.launches.append(partial(host.multiply, gemm))
        return
    gemm = _apart_from_out(call, gemm)
    desc, shape = gemm.describe(call.limits.backend), gemm.shape
    if forced is not None:
        _check_forced(call, forced, desc, shape)
    if not gemm.out.size:
        return
    kernel, tiling = kernels.choose(desc, shape, call.limits, forced)
    if gemm.grouping is not None and gemm.grouping.pairs is None and kernel.needs_sorted_pairs:
        gemm = replace(gemm, grouping=sorted_grouping(call, gemm.grouping.expert_ids, shape.experts))
    gemm = kernel.prepare(call, gemm, desc)
    for first_expert, columns, weights in gemm.weights.split(call.limits.binding_bytes):
        count, n, _ = weights.shape
        built, blocks = kernels.build(kernel, desc, tiling), kernel.grid(desc, replace(shape, n=n), tiling, call.limits)
        values = _launch_values(gemm, columns) | weights.launch_values() | kernel.own_values(gemm, tiling)
        values |= {"n": n, "first_expert": first_expert, "end_expert": first_expert + count}
        if call.limits.backend == "wgpu":
            launch_in_passes(call, built, tiling, blocks, values)
        else:
            call.launch(built, blocks, **values)


def _multiplies_fp8(call: Call, gemm: Gemm, forced: str | None) -> bool:
    able = kernels.able(gemm.describe(call.limits.backend), gemm.shape, call.limits)
    return any(kernel.takes_fp8 and forced in (None, kernel.name) for kernel in able)


def _check_forced(call: Call, name: str, desc: GemmDesc, shape: GemmShape) -> None:
    names = [kernel.name for kernel in kernels.KERNELS]
    if not isinstance(name, str) or name not in names:
        raise call.error(f"expected kernel to be one of {', '.join(names)}, got {name!r}")
    if name not in (able := tuple(kernel.name for kernel in kernels.able(desc, shape, call.limits))):
        lacking = "a GPU" if call.on_cpu else kernels.KERNELS[names.index(name)].why_not(desc, shape, call.limits)
        raise Unsupported(
            f"{call.op}: {call.device.name} serves these arrays with the kernels {able}, not {name!r}, "
            f"which needs {lacking}"
        )


def _apart_from_out(call: Call, gemm: Gemm) -> Gemm:
    """Blocks write while others still read, so an input in the output's memory is copied. The residual may be the
    output itself, since each of its elements is read by the thread that writes it."""
    out, changed = gemm.out, dict[str, Any]()
    for name in ("x", "bias", "row_scales", "residual"):
        array = getattr(gemm, name)
        if array is not None and (name != "residual" or array.key != out.key):
            changed[name] = apart_from(call, array, out)
    return replace(gemm, weights=replace(gemm.weights, data=apart_from(call, gemm.weights.data, out)), **changed)


def _launch_values(gemm: Gemm, columns: slice) -> dict[str, Any]:
    """The arguments that do not depend on the weights' storage, for a launch that computes these columns."""
    grouping, (experts, _, k) = gemm.grouping, gemm.weights.shape
    by_column = {"out": gemm.out, "bias": gemm.bias, "residual": gemm.residual}
    if columns != slice(None):
        by_column = {name: None if array is None else array[..., columns] for name, array in by_column.items()}
    return dict(
        by_column,
        x=gemm.x,
        halves=gemm.weights.halves if gemm.gated else None,
        x_scales=gemm.x_scales,
        norm=gemm.norm and gemm.norm.weight,
        eps=gemm.norm and gemm.norm.eps,
        row_scales=gemm.row_scales,
        pairs=grouping and grouping.pairs,
        expert_ids=grouping and grouping.expert_ids,
        offsets=grouping and grouping.offsets,
        sorted=grouping is not None and grouping.pairs is not None,
        experts=experts,
        rows=gemm.out.shape[0],
        k=k,
        rows_per_x=gemm.rows_per_x,
        x_stride=gemm.x.strides[0],
        out_stride=gemm.out.strides[0],
        residual_stride=0 if gemm.residual is None else gemm.residual.strides[0],
    )
