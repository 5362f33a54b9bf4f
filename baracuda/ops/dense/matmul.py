"""A linear layer: a GEMM with one matrix of weights."""

from typing import Any

from ... import dtypes
from ..call import Call, Layout
from ..gemm.launch import record
from ..gemm.rows import has_contiguous_rows, place_rows
from ..gemm.spec import Gemm, check_operands, result_type, view_x
from ..gemm.weights import array_of, as_one_expert, place_weights, view_weights
from ..repeat import remembered


@remembered
def linear(
    x: Any,
    weight: Any,
    *,
    bias: Any = None,
    residual: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    activations: str | None = None,
    x_scale: Any = None,
    kernel: str | None = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """`x @ weight.T + bias + residual`, summed in f32, for x [T, K] and weight [N, K].

    x has the weight's dtype, or is float32. With a quantised `Weight` it is of any float type, and `activations`
    allows rounding it to "int8" or "fp8". The result has `out_dtype`, else the dtype of `out`, else that of x.
    x may then also be float8_e4m3fn, times `x_scale`, which is a number or [T]; the result defaults to bfloat16.
    `residual` [T, N] may be `out`, and `out` may be a slice of columns. `kernel` forces a kernel.
    """
    call = Call("linear", device, stream, x, array_of(weight), bias, residual, out)
    weight = view_weights(call, "weight", weight)
    x = view_x(call, x, weight)
    if x.ndim != 2 or len(weight.shape) != 2:
        raise call.error(f"expected x [T, K] and weight [N, K], got shapes {x.shape} and {weight.shape}")
    matrices, shape = as_one_expert(weight), (x.shape[0], weight.shape[0])
    check_operands(call, x, matrices, shape[0], activations)
    if x_scale is not None and x.dtype != dtypes.E4M3:
        raise call.error(f"expected x_scale only with float8_e4m3fn x, got {x.dtype.name}")
    scales = None if x_scale is None else call.values("x_scale", x_scale, dtypes.F32, shape[:1])
    added = {}
    for name, given, wanted in (("bias", bias, shape[1:]), ("residual", residual, shape)):
        if given is not None:
            array = call.view(name, given)
            if array.shape != wanted:
                raise call.error(f"expected {name} of shape {wanted}, got {array.shape}")
            stored = array.dtype in dtypes.FLOATS
            added[name] = place_rows(call, name, array) if stored else call.values(name, array, dtypes.F32)

    target = None if out is None else call.view("out", out, dtypes.FLOATS)
    dtype = result_type(x if target is None else target) if out_dtype is None else dtypes.resolve(out_dtype, "linear")
    if dtype not in dtypes.FLOATS:
        raise call.error(f"expected out_dtype to be {dtypes.names(dtypes.FLOATS)}, got {dtype.name}")
    layout: Layout = "any" if target is not None and target.ndim == 2 and has_contiguous_rows(target) else "packed"
    result = call.output("out", out, shape, dtype, layout)
    x, weights = place_rows(call, "x", x), place_weights(call, "weight", matrices)
    gemm = Gemm(x, weights, result, added.get("bias"), added.get("residual"), scales, activations=activations)
    record(call, gemm, kernel)
    return call.finish(result)
