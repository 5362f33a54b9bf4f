"""argsort, sort, topk and the routers' top-k. Each works along the last axis."""

import math
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Array
from ...layouts import switch, whole_number
from ..call import Call, arrays_in
from ..overlap import apart_from
from ..repeat import remembered
from ..scalars import finite
from . import sigmoid
from .launch import record
from .spec import KEY_TYPES, MAX_SOFTMAX_WIDTH, MAX_WIDTH, Ranking


@remembered
def argsort(x: Any, descending: bool = False, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """The int32 indices that sort each row. Equal values keep their order, and NaN is largest."""
    call = Call("argsort", device, stream, x, out)
    keys = _keys(call, x, MAX_WIDTH)
    indices = call.output("out", out, keys.shape, dtypes.I32)
    record(call, Ranking(_place(call, keys, indices), _rows(indices), call.flag("descending", descending)))
    return call.finish(indices)


@remembered
def sort(
    x: Any,
    descending: bool = False,
    *,
    in_place: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """(values, indices): each row in `argsort`'s order. With `in_place`, the values overwrite x."""
    call = Call("sort", device, stream, x, *arrays_in(out))
    keys, given = _keys(call, x, MAX_WIDTH), call.outs(out, 2)
    in_place = switch("sort", "in_place", in_place)
    if in_place and given[0] is not None:
        raise call.error("expected out to be (None, indices) with in_place=True, got an array for the values")
    values, indices = _outputs(call, (x, given[1]) if in_place else given, "values", keys.shape, keys.dtype)
    keys = _place(call, keys, values, indices)
    record(call, Ranking(keys, _rows(indices), call.flag("descending", descending), _rows(values)))
    return call.finish(values, indices)


@remembered
def topk(x: Any, k: int, *, out: Any = None, device: Any = None, stream: Any = None) -> Any:
    """(values, indices) of each row's k largest, descending. Ties go to the lowest index, and NaN is largest."""
    call = Call("topk", device, stream, x, *arrays_in(out))
    keys = _keys(call, x, MAX_WIDTH)
    values, indices = _outputs(call, call.outs(out, 2), "values", _top_shape(call, keys, k), keys.dtype)
    record(call, Ranking(_place(call, keys, values, indices), _rows(indices), True, _rows(values)))
    return call.finish(values, indices)


@remembered
def topk_softmax(
    x: Any, k: int, renormalize: bool = True, *, out: Any = None, device: Any = None, stream: Any = None
) -> Any:
    """(float32 weights, indices) of `topk`: a softmax over the k logits, or without `renormalize` over the whole row.

    +inf logits share all the mass, a row of -inf gives zeros, and a row with a NaN gives NaN.
    """
    call = Call("topk_softmax", device, stream, x, *arrays_in(out))
    keys = _keys(call, x, MAX_SOFTMAX_WIDTH)
    weights, indices = _outputs(call, call.outs(out, 2), "weights", _top_shape(call, keys, k), dtypes.F32)
    if keys.dtype not in dtypes.FLOATS:
        keys = call.values("x", keys, dtypes.F32)
    keys = _place(call, keys, weights, indices)
    record(call, Ranking(keys, _rows(indices), True, None, _rows(weights), call.flag("renormalize", renormalize)))
    return call.finish(weights, indices)


@remembered
def topk_sigmoid(
    x: Any,
    k: int,
    renormalize: bool = True,
    *,
    bias: Any = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """(float32 weights, indices) of the k experts with the largest `sigmoid(x) + bias`, for logits x [..., E].

    The experts form `groups` equal runs, and only the `top_groups` whose two largest sum highest are chosen from.
    A weight is `scale * sigmoid(x)`, with `renormalize` over the sum of the k sigmoids. E is at most 1,024.
    """
    call = Call("topk_sigmoid", device, stream, x, bias, *arrays_in(out))
    keys = _keys(call, x, sigmoid.MAX_EXPERTS)
    shape, experts = _top_shape(call, keys, k), keys.shape[-1]
    groups = whole_number(call.op, "groups", groups, 1)
    top_groups = groups if top_groups is None else whole_number(call.op, "top_groups", top_groups, 1)
    if experts % groups or top_groups > groups:
        raise call.error(
            f"expected top_groups <= groups, which divide {experts} experts, got {top_groups} and {groups}"
        )
    if top_groups < groups and experts < 2 * groups:
        raise call.error(f"expected groups of at least two experts, got {groups} groups of {experts} in all")
    if shape[-1] > (candidates := experts // groups * top_groups):
        raise call.error(f"expected k to be at most the {candidates} experts of the top groups, got {k}")
    router = sigmoid.Router(groups, top_groups, call.flag("renormalize", renormalize), finite(call, "scale", scale))
    weights, indices = _outputs(call, call.outs(out, 2), "weights", shape, dtypes.F32)
    if bias is not None:
        bias = apart_from(call, call.float_values("bias", bias, (experts,)), weights, indices)
    if keys.dtype not in dtypes.FLOATS:
        keys = call.values("x", keys, dtypes.F32)
    sigmoid.record(call, router, _place(call, keys, weights, indices), bias, _rows(weights), _rows(indices))
    return call.finish(weights, indices)


def _keys(call: Call, x: Any, max_width: int) -> Array:
    if isinstance(x, list | tuple):
        # Other ops take a list of floats as float32, which here would make ties of different values.
        with np.errstate(over="ignore"):
            x = np.asarray(x) if call.view("x", x).dtype == dtypes.F32 else x
    keys = call.view("x", x, KEY_TYPES)
    if not keys.shape or keys.shape[-1] > max_width:
        raise call.error(f"expected x [..., width] with a width of at most {max_width}, got shape {keys.shape}")
    return keys


def _top_shape(call: Call, keys: Array, k: int) -> tuple[int, ...]:
    if (k := whole_number(call.op, "k", k)) > keys.shape[-1]:
        raise call.error(f"expected k to be an integer from 0 to the width, {keys.shape[-1]}, got {k!r}")
    return (*keys.shape[:-1], k)


def _outputs(
    call: Call, given: tuple[Any, ...], name: str, shape: tuple[int, ...], dtype: dtypes.DType
) -> tuple[Array, Array]:
    if given[0] is given[1] is not None:
        raise call.error(f"expected the {name} and the indices in two arrays, got the same one twice")
    return call.output(f"the {name}", given[0], shape, dtype), call.output("the indices", given[1], shape, dtypes.I32)


def _rows(packed: Array) -> Array:
    return packed.strided((math.prod(packed.shape[:-1]), packed.shape[-1]))


def _place(call: Call, keys: Array, *written: Array) -> Array:
    """[rows, width] with contiguous rows, in memory that the kernels do not write."""
    if keys.ndim == 2 and keys.strides[1] == 1:
        return apart_from(call, call.input("x", keys, layout="any"), *written)
    return apart_from(call, _rows(call.input("x", keys)), *written)
