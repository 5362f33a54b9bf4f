"""Latent attention with each way that its Hopper kernel loads keys, and with the options that change scores."""

from functools import partial

from ...dtypes import E4M3, E5M2, F16, F32
from ..attention_paths import case, dense, planned, ragged
from ..attention_problem import Problem
from .attention_variants import alibi, shuffled_positions, sinks

_mla = partial(Problem, heads=16, dim=576, v_dim=512, page_size=64, latent=True)
_LENS = [(1, 400), (9, 130), (2, 0), (3, 64)]
_WINDOW = {"causal": True, "window_left": 70}
_CAPPED = _WINDOW | {"window_right": 30, "soft_cap": 3.0}

CASES = [
    case("latent-variant-window-sinks", _mla(_LENS, options=_WINDOW, derived=[sinks]), planned),
    case("latent-variant-scores", _mla(_LENS, options=_CAPPED, derived=[shuffled_positions, alibi], out_dtype=F32)),
    case("latent-variant-ragged-h24", _mla(_LENS, heads=24), ragged),
    case("latent-variant-page5-token-scales", _mla(_LENS, F16, page_size=5, kv_dtype=E5M2, scales="token")),
    case("latent-variant-page24-two-heads", _mla(_LENS, kv_heads=2, page_size=24, layout="HND")),
    case("latent-variant-d320-v256", _mla(_LENS, F16, dim=320, v_dim=256, page_size=128)),
    case("latent-variant-d448-v256-fp8", _mla([(5, 150)] * 2, dim=448, v_dim=256, kv_dtype=E4M3), dense),
]
