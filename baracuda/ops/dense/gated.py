"""A linear layer with the SiLU gate in its epilogue, for a model's MLP. It is not public."""

from typing import Any

from ...backends import Array
from ...quantized import Weight
from ..call import Call
from ..gemm.launch import record
from ..gemm.spec import Gemm
from ..gemm.weights import as_one_expert, view_weights
from ..repeat import remembered


@remembered
def gated_linear(x: Array, weight: Array | Weight, *, out: Array, kernel: str | None = None, stream: Any = None) -> Any:
    """`silu_gate` of the two halves of `linear(x, weight)`, which are not rounded, for a weight that `can_gate`.

    wgpu has only its GEMVs for this, which suit few tokens.
    """
    call = Call("gated_linear", None, stream, x)
    weights = view_weights(call, "weight", weight)
    result = call.output("out", out, (len(x), weights.shape[0] // 2), out.dtype, "any")
    record(call, Gemm(x, as_one_expert(weights), result, gated=True), kernel)
    return call.finish(result)
