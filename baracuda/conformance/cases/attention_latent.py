"""Latent attention, where V is a view of K; FP8 queries; and outputs of another type than q's."""

from dataclasses import replace
from functools import partial

from ...dtypes import BF16, E4M3, F16, F32, I8
from ..attention_paths import cascade, case, dense, device_metadata, planned, ragged
from ..attention_problem import Problem
from .attention import DECODE, FULL, MIXED
from .attention_variants import random_masks, trees

# DeepSeek's shape: a latent of 512 and 64 rotary lanes.
_mla = partial(Problem, heads=16, dim=576, v_dim=512, page_size=64, latent=True)
_SPECULATION = [(4, 700), (2, 2), (3, 130)]
_MIXED = [(1, 600), (37, 200), (0, 20), (4, 0), (7, 3), (2, 270)]
_SHARED = _mla([(1, 330), (3, 321), (1, 400), (2, 320)], shared=[(5, 4)])
_fp8_queries = partial(Problem, MIXED, E4M3, 8, 2, 128)

CASES = [
    case("latent-decode", _mla([*DECODE, (1, 1500)]), every_family=True),
    case("latent-speculation", _mla(_SPECULATION), every_family=True),
    case("latent-long-queries", _mla([(150, 150), (33, 257)]), every_family=True),
    case("latent-mixed-plan", _mla(_MIXED), planned),
    case("latent-device-lengths", _mla(_MIXED), partial(device_metadata, in_plan=True)),
    case("latent-cascade", _SHARED, cascade),
    case("latent-variant-masks", _mla(_MIXED, options=FULL, derived=[random_masks]), every_family=True),
    case("latent-variant-trees-h32", _mla(_SPECULATION[::2], heads=32, options=FULL, derived=[trees])),
    case("latent-variant-f16-h128-page16", _mla(_SPECULATION[1:], F16, heads=128, page_size=16), every_family=True),
    case("latent-variant-fp8-h64", _mla(_SPECULATION, heads=64, kv_dtype=E4M3, scales="scalar"), every_family=True),
    case("latent-variant-fp8-queries", _mla(_MIXED, E4M3, scales="head", q_scales="kv_head"), every_family=True),
    case("latent-variant-int8-page3", _mla(_MIXED, heads=20, page_size=3, kv_dtype=I8, scales="token")),
    case("latent-variant-f32-ragged", _mla(_MIXED, F32, heads=4), ragged),
    case("latent-variant-apart-plan", replace(_mla(_MIXED), latent=False), planned, every_family=True),
    case("latent-variant-d320-dense", _mla([(20, 70)] * 2, F16, heads=8, dim=320, v_dim=264), dense),
    case("latent-variant-whole-row-plan", Problem(MIXED, kv_heads=2, layout="HND", latent=True), planned),
    case("latent-variant-d72-fp8", Problem(MIXED, dim=72, v_dim=48, kv_dtype=E4M3, latent=True), every_family=True),
    case("latent-variant-width45-plan", Problem(MIXED, dim=72, v_dim=45, kv_dtype=E4M3, latent=True), planned),
    case("fp8-queries-scalar", _fp8_queries(scales="scalar", q_scales="scalar"), every_family=True),
    case("fp8-queries-kv-head-plan", _fp8_queries(scales="head", q_scales="kv_head"), planned),
    case("fp8-queries-variant-token-f32", _fp8_queries(q_scales="token", out_dtype=F32), every_family=True),
    case("fp8-queries-variant-d72-f16", Problem([(40, 131)] * 2, E4M3, dim=72, q_scales="token", out_dtype=F16), dense),
    case("out-variant-f32-of-bf16", Problem(MIXED, q_scales="head", out_dtype=F32), every_family=True),
    case("out-variant-bf16-of-f32", Problem(MIXED, F32, dim=32, out_dtype=BF16)),
]
