"""Long queries over 8-bit keys, with FP8 products, under a soft cap, and in tall tiles of short heads."""

from functools import partial
from typing import Any

from ...dtypes import E4M3, E5M2, F16, I8
from ..attention_paths import case, ragged
from ..attention_problem import Problem
from .attention import FULL
from .attention_variants import random_masks

# More key tiles than any ring has stages, a query tile with no keys, and a last page that is partly stale.
_long = partial(Problem, [(70, 1190), (150, 150), (40, 0), (33, 257)], dim=128)


def _capped(cap: float, **sizes: Any) -> Problem:
    return _long(options={"causal": True, "soft_cap": cap}, **sizes)


CASES = [
    case("prefill-cap-far-above-scores", _capped(50)),
    case("prefill-cap-near-scores", _capped(50, q_size=9)),
    case("prefill-cap-far-below-scores", _capped(0.01)),
    case("prefill-cap-huge", _capped(1e30)),
    case("prefill-d64", _long(dim=64)),
    # Later key tiles often raise a row's maximum by much.
    case("prefill-rising-maxima-d64", _long(dim=64, q_size=12)),
    case("prefill-rising-maxima-e4m3", _long(kv_dtype=E4M3, q_size=12)),
    case("prefill-e4m3", _long(kv_dtype=E4M3, scales="scalar")),
    case("prefill-int8", _long(heads=8, kv_heads=2, kv_dtype=I8, scales="token")),
    case("prefill-fp8-queries", _long(E4M3, 8, 2, scales="scalar", q_scales="scalar")),
    case("prefill-variant-e5m2-d80-page1", _long(dim=80, page_size=1, kv_dtype=E5M2, scales="head")),
    case("prefill-variant-e5m2-f16-ragged", _long(F16, kv_dtype=E5M2, scales="token"), ragged),
    case("prefill-variant-e4m3-d256-cap", _capped(30, dim=256, kv_dtype=E4M3, scales="head")),
    case("prefill-variant-int8-qk192-v128", _long(dim=192, v_dim=128, kv_dtype=I8, scales="head")),
    case("prefill-variant-fp8-queries-d256", _long(E4M3, dim=256, page_size=64, scales="token")),
    case("prefill-variant-fp8-queries-d48-masks", _long(E4M3, dim=48, options=FULL, derived=[random_masks])),
]
