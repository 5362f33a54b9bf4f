"""RMSNorm, a linear layer and the SiLU gate in one dispatch, for a model's decode step on wgpu. It is not public."""

from typing import Any

from ...backends import Array
from ...quantized import Weight
from ..call import Call
from ..gemm.launch import record
from ..gemm.spec import Gemm, Norm
from ..gemm.weights import array_of, as_one_expert, place_weights, view_weights
from ..repeat import remembered

# The rows that a GEMV takes in one pass over the weights.
MAX_TOKENS = 4


def can_norm(weight: Array | Weight) -> bool:
    """The norm's columns must be in the order of the weight's own."""
    return not isinstance(weight, Weight) or weight._order is None


def can_gate(weight: Array | Weight) -> bool:
    """A thread reads two rows of each half, so both halves must be in one binding."""
    stored: Array = array_of(weight)
    is_whole = stored.is_contiguous and stored.nbytes <= stored.device.limits.binding_bytes
    return can_norm(weight) and is_whole and len(stored) % 4 == 0


@remembered
def normed_linear(
    x: Array,
    weight: Array | Weight,
    *,
    norm: Array,
    eps: float,
    out: Array,
    bias: Array | None = None,
    gated: bool = False,
    stream: Any = None,
) -> Any:
    """`linear(rms_norm(x, norm), weight) + bias`, with nothing rounded in between.

    If `gated`, which takes no bias, `out` gets `silu_gate` of that result's two halves.
    """
    call = Call("normed_linear", None, stream, x)
    weights = view_weights(call, "weight", weight)
    result = call.output("out", out, (len(x), weights.shape[0] // (1 + gated)), out.dtype, "any")
    before = Norm(call.input("norm", norm), eps)
    gemm = Gemm(x, place_weights(call, "weight", as_one_expert(weights)), result, bias, norm=before, gated=gated)
    record(call, gemm, "gemv" if weights.encoding is None else "packed_gemv")
    return call.finish(result)
