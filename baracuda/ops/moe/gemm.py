"""The grouped GEMM of each token with its experts' weights."""

from typing import Any

from ...backends import Array
from ..call import Call
from ..gemm.launch import record
from ..gemm.rows import place_rows
from ..gemm.spec import Gemm, Grouping, check_operands, result_type, view_x
from ..gemm.weights import Weights, array_of, place_weights, view_weights
from ..overlap import apart_from
from ..repeat import remembered
from .bias import record_bias
from .routing import MAX_EXPERTS, Routing, check_pairs


@remembered
def moe_gemm(
    x: Any,
    weights: Any,
    expert_ids: Any,
    topk_weights: Any = None,
    transposed: bool = False,
    *,
    bias: Any = None,
    out: Any = None,
    activations: str | None = None,
    kernel: str | None = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """`out[t, s] = weights[expert_ids[t, s]] @ x[t(, s)] * topk_weights[t, s]`: [T, topk, N] in x's dtype.

    x is [T, K] or [T, topk, K] and the weights are [E, N, K], or [E, K, N] if `transposed`. Expert -1 gives zeros.
    `expert_ids` is [T, topk], or a Routing made from it. `kernel` forces a kernel.
    `bias` [E, N] is added to each product, and weighted with it.
    The weights may be a quantised `Weight`, and `activations` then allows rounding x to "int8" or "fp8".
    x may then also be float8_e4m3fn, which gives bfloat16; its scales belong in `topk_weights`.
    """
    routing = expert_ids if isinstance(expert_ids, Routing) else None
    ids = expert_ids if routing is None else routing.expert_ids
    call = Call("moe_gemm", device, stream, x, array_of(weights), ids, topk_weights, bias, out)
    weights = view_weights(call, "weights", weights)
    x = view_x(call, x, weights)
    transposed = call.flag("transposed", transposed)
    if len(weights.shape) != 3 or not 1 <= weights.shape[0] <= MAX_EXPERTS:
        axes = "[E, K, N]" if transposed else "[E, N, K]"
        raise call.error(f"expected weights {axes} with 1 to {MAX_EXPERTS} experts, got shape {weights.shape}")
    if transposed and weights.encoding is not None:
        raise call.error("expected transposed=False with a quantised Weight, which is always [E, N, K]")
    weights = Weights(weights.data.transpose(0, 2, 1)) if transposed else weights
    experts, n, _ = weights.shape
    pairs = call.view("expert_ids", ids).shape if routing is None else routing.shape
    check_pairs(call, pairs)
    if x.shape[:-1] not in (pairs, pairs[:1]):
        raise call.error(f"expected x [T, K] or [T, topk, K] for expert_ids of shape {pairs}, got shape {x.shape}")
    rows = pairs[0] * pairs[1]
    check_operands(call, x, weights, rows, activations)
    if routing is None:
        grouping = Grouping(call.indices("expert_ids", ids, -1, experts).strided((rows,)))
    else:
        grouping = _grouping_of(call, routing, experts, rows)
    scales = None if topk_weights is None else call.float_values("topk_weights", topk_weights, pairs).strided((rows,))
    bias = None if bias is None else call.float_values("bias", bias, (experts, n))

    result = call.output("out", out, (*pairs, n), result_type(x))
    if x.ndim == 2:
        inputs, rows_per_x = place_rows(call, "x", x), pairs[1]
    else:
        inputs, rows_per_x = _pair_rows(call, x), 1
    weights = place_weights(call, "weights", weights)
    flat = result.strided((rows, n))
    if bias is not None:
        # These are read after the product is written.
        bias, scales = apart_from(call, bias, flat), None if scales is None else apart_from(call, scales, flat)
    record(call, Gemm(inputs, weights, flat, None, None, scales, grouping, rows_per_x, activations), kernel)
    if bias is not None:
        record_bias(call, bias, grouping, scales, flat)
    return call.finish(result)


def _grouping_of(call: Call, routing: Routing, experts: int, rows: int) -> Grouping:
    if routing.num_experts != experts:
        raise call.error(f"expected a routing for the weights' {experts} experts, got one for {routing.num_experts}")
    return Grouping(
        call.indices("routing.expert_ids", routing.expert_ids, -1, experts, (rows,)),
        call.indices("routing.sorted_token_ids", routing.sorted_token_ids, 0, rows, (rows,)),
        call.indices("routing.offsets", routing.offsets, 0, rows + 1, (experts + 1,)),
    )


def _pair_rows(call: Call, x: Array) -> Array:
    """[T, topk, K] as [T * topk, K], in place if one stride leads from row to row."""
    tokens, topk, k = x.shape
    x = place_rows(call, "x", x)
    if min(tokens, topk) > 1 and x.strides[0] != topk * x.strides[1]:
        x = call.input("x", x)
    return x.strided((tokens * topk, k), (x.strides[0 if topk == 1 else 1], 1))
