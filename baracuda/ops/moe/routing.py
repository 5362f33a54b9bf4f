"""Routing: token-expert pairs sorted by expert once, for all the GEMMs of a layer."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ... import dtypes
from ..call import Call
from ..gemm.grouping import record_sort
from ..overlap import apart_from
from ..repeat import remembered

MAX_EXPERTS = 1 << 16
# Some software adapters stop an invocation after 65,535 loop iterations; this many pairs take half of them.
MAX_PAIRS = 1 << 24


@dataclass(frozen=True, eq=False)
class Routing:
    """The pairs of a [T, topk] array of expert ids, in the order of their experts and then of their own ids.

    `sorted_token_ids` holds pair ids `t * topk + s`, and `expert_ids` their experts. Expert e has the entries
    `offsets[e]:offsets[e + 1]`. Pairs with no expert come last, with expert -1.
    """

    sorted_token_ids: Any
    expert_ids: Any
    offsets: Any
    shape: tuple[int, ...]
    num_experts: int

    def _call_arguments(self) -> tuple[Any, ...]:
        return self.sorted_token_ids, self.expert_ids, self.offsets, self.shape, self.num_experts


@remembered
def moe_route(expert_ids: Any, num_experts: int, *, out: Any = None, device: Any = None, stream: Any = None) -> Routing:
    """Sort the pairs of `expert_ids` [T, topk] once, for each `moe_gemm` of a layer. Nothing is read back.

    `out` is an earlier Routing of the same sizes, or a tuple (sorted_token_ids, expert_ids, offsets).
    """
    given = (out.sorted_token_ids, out.expert_ids, out.offsets) if isinstance(out, Routing) else out
    call = Call("moe_route", device, stream, expert_ids, *(given if isinstance(given, tuple) else ()))
    if not isinstance(num_experts, Integral) or not 1 <= num_experts <= MAX_EXPERTS:
        raise call.error(f"expected num_experts to be an integer from 1 to {MAX_EXPERTS}, got {num_experts!r}")
    experts, view = int(num_experts), call.view("expert_ids", expert_ids)
    check_pairs(call, view.shape)
    ids = call.indices("expert_ids", view, -1, experts).strided((view.size,))
    forms = zip(("sorted_token_ids", "expert_ids", "offsets"), (view.size, view.size, experts + 1), strict=True)
    results = [
        call.output(f"out's {name}", array, (size,), dtypes.I32)
        for array, (name, size) in zip(call.outs(given, 3), forms, strict=True)
    ]
    record_sort(call, apart_from(call, ids, *results), *results)
    pairs, sorted_ids, offsets = call.finish(*results)
    return Routing(pairs, sorted_ids, offsets, view.shape, experts)


def check_pairs(call: Call, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] * shape[1] > MAX_PAIRS:
        raise call.error(f"expected expert_ids [T, topk] with at most {MAX_PAIRS} pairs, got shape {shape}")
