"""Bringing a product's arrays into a form that the kernels address, and adding its launches to a call."""

from collections.abc import Iterator
from dataclasses import replace

from ...backends import Array
from ...errors import Unsupported
from ..call import Call
from ..overlap import apart_from
from . import host, plan
from .routing import sort_pairs
from .spec import Product, has_contiguous_rows

# A binding may start this far before its array, and a slice of columns is a multiple of the widest tile.
_BINDING_SLACK = 512
_SLICE_COLUMNS = 128


def place_rows(call: Call, name: str, array: Array) -> Array:
    """In place if its rows are contiguous, whatever their stride and alignment."""
    return call.input(name, array, layout="any" if has_contiguous_rows(array) else "packed")


def place_weights(call: Call, name: str, weights: Array) -> Array:
    """[E, N, K], in place if either K or N is contiguous."""
    if not has_contiguous_rows(weights) and weights.strides[1] == 1:
        return place_rows(call, name, weights.transpose(0, 2, 1)).transpose(0, 2, 1)
    return place_rows(call, name, weights)


def record(call: Call, product: Product, family: str | None) -> None:
    """`family` forces a kernel family."""
    experts, n, k = product.weights.shape
    size = plan.Size(product.out.shape[0], n, k, experts)
    if not call.on_cpu:
        product = _apart_from_out(call, product)
    form = product.form(call.limits.backend)
    if family is not None and family not in (able := plan.families(form, size, call.limits)):
        if family not in plan.FAMILIES:
            raise call.error(f"expected kernel to be one of {', '.join(plan.FAMILIES)}, got {family!r}")
        raise Unsupported(f"{call.op}: {call.device.name} serves these arrays with the kernels {able}, not {family!r}")
    if not product.out.size:
        return
    if call.on_cpu:
        call.launches.append(lambda: host.multiply(product))
        return
    tiling = plan.choose(form, size, call.limits, family)
    assignment = product.assignment
    if assignment is not None and assignment.pairs is None and tiling.family != "gemv":
        assignment = sort_pairs(call, assignment.expert_ids, experts)
    kernel = plan.product_kernel(form, tiling)
    for first_expert, part in _parts(product, call.limits.binding_bytes):
        stored, (count, columns, _) = part.stored_weights, part.weights.shape
        call.launch(
            kernel,
            plan.grid(form, replace(size, n=columns), tiling, call.limits),
            x=part.x,
            weights=stored,
            out=part.out,
            bias=part.bias,
            residual=part.residual,
            scales=part.scales,
            pairs=assignment and assignment.pairs,
            expert_ids=assignment and assignment.expert_ids,
            offsets=assignment and assignment.offsets,
            sorted=assignment is not None and assignment.pairs is not None,
            experts=experts,
            first_expert=first_expert,
            end_expert=first_expert + count,
            rows=size.rows,
            n=columns,
            k=k,
            rows_per_x=part.rows_per_x,
            x_stride=part.x.strides[0],
            expert_stride=stored.strides[0],
            weight_stride=stored.strides[1],
            out_stride=part.out.strides[0],
            residual_stride=0 if part.residual is None else part.residual.strides[0],
        )


def _apart_from_out(call: Call, product: Product) -> Product:
    """Blocks write while others still read, so an input in the output's memory is copied. The residual may be the
    output itself, since each of its elements is read by the thread that writes it."""
    out, changed = product.out, {}
    for name in ("x", "weights", "bias", "scales", "residual"):
        array = getattr(product, name)
        if array is not None and (name != "residual" or array.key != out.key):
            apart = apart_from(call, array, out)
            if apart is not array:
                changed[name] = apart
    return replace(product, **changed) if changed else product  # type: ignore[arg-type]


def _parts(product: Product, binding_bytes: int) -> Iterator[tuple[int, Product]]:
    """Products whose weights each fit one binding, with their first experts: by experts, and then by columns."""
    weights, room = product.weights, binding_bytes - _BINDING_SLACK
    if weights.nbytes == 0 or weights.span()[1] <= binding_bytes:
        yield 0, product
        return
    (experts, n, _), size = weights.shape, weights.dtype.itemsize
    one_expert, one_column = weights[0].span()[1], weights[0, 0].span()[1]
    count = max(1, 1 + (room - one_expert) // max(1, abs(weights.strides[0]) * size))
    columns = (room - one_column) // max(1, abs(weights.strides[1]) * size) // _SLICE_COLUMNS * _SLICE_COLUMNS
    # What cannot be split is left whole, and the backend names the limit.
    columns = n if one_expert <= room or columns <= 0 else columns
    for first in range(0, experts, count):
        for start in range(0, n, columns):
            taken = slice(start, start + columns)
            out, bias, residual = (
                None if a is None else a[..., taken] for a in (product.out, product.bias, product.residual)
            )
            assert out is not None
            yield (
                first,
                replace(product, weights=weights[first : first + count, taken], out=out, bias=bias, residual=residual),
            )
