"""Attention's shapes, storage types and ways to address keys. Each distinct configuration costs a compile."""

from functools import partial

from ...dtypes import E4M3, E5M2, F16, F32, I8
from ..attention_paths import case, dense, device_table, planned, ragged
from ..attention_problem import Problem

# (queries, keys) of each sequence.
DECODE = [(1, 1), (1, 16), (1, 17), (1, 0), (1, 63), (1, 129), (1, 200)]
SPLIT = [(1, 1500), (1, 5), (1, 513)]
VERIFY = [(8, 700), (3, 3), (5, 130)]
PREFILL = [(150, 150), (1, 1), (64, 64), (33, 257)]
MIXED = [(1, 600), (140, 300), (0, 20), (1, 33), (4, 0), (0, 0), (7, 3), (5, 270)]

FULL: dict[str, object] = {}

CASES = [
    case("decode-bf16-d128", Problem(DECODE, heads=8, kv_heads=2, dim=128), every_family=True),
    case("decode-split-bf16-d128", Problem(SPLIT, heads=8, kv_heads=2, dim=128), every_family=True),
    case("verify-split-bf16-d128", Problem(VERIFY, heads=8, kv_heads=2, dim=128), every_family=True),
    case("prefill-bf16-d128", Problem(PREFILL, heads=8, kv_heads=2, dim=128), every_family=True),
    case("mixed-bf16-d128", Problem(MIXED, heads=8, kv_heads=2, dim=128), every_family=True),
    case("append-split-bf16-d128", Problem([(70, 2100)], heads=8, kv_heads=2, dim=128), every_family=True),
    case("decode-many-sequences", Problem([(1, 1 + i * 7 % 40) for i in range(150)], heads=8, kv_heads=2, dim=128)),
    case("mixed-updated-plan", Problem(MIXED, heads=8, kv_heads=2, dim=128), planned),
    case("mixed-device-table", Problem(MIXED, heads=8, kv_heads=2, dim=128), device_table),
    case("sliced-device-table", Problem(MIXED, heads=8, kv_heads=2, dim=128), partial(device_table, spare_columns=3)),
    case("mixed-huge-scores", Problem(MIXED, heads=8, kv_heads=2, dim=128, q_size=3000)),
    case("mixed-full-f16-hnd", Problem(MIXED, F16, 4, 2, layout="HND", options=FULL), every_family=True),
    case("mixed-f32-d32-page3", Problem(MIXED, F32, 3, 1, 32, page_size=3), every_family=True),
    case("mixed-f16-group7-page1", Problem(MIXED, F16, 14, 2, page_size=1), every_family=True),
    case("mixed-bf16-d256-page64", Problem(MIXED, heads=2, kv_heads=2, dim=256, page_size=64), every_family=True),
    case("mixed-f16-d80-group5-page256", Problem(MIXED, F16, 5, 1, 80, page_size=256)),
    case("mixed-bf16-d96-group6-page24", Problem(MIXED, heads=6, dim=96, page_size=24)),
    case("verify-f16-d8-group64", Problem(VERIFY, F16, 64, 1, 8)),
    case("decode-split-f16-d200-group16", Problem(SPLIT, F16, 16, 1, 200)),
    case("mixed-qk192-v128", Problem(MIXED, heads=2, dim=192, v_dim=128), every_family=True),
    case("mixed-f16-d512", Problem([(1, 300), (40, 70)], F16, 2, 1, 512)),
    case("ragged-mixed-f16-d128", Problem(MIXED, F16, 2, 2, 128), ragged, every_family=True),
    case("dense-prefill-f16-d128", Problem([(260, 260)] * 2, F16, 2, 2, 128), dense, every_family=True),
    case("dense-cross-f32-d40-hnd", Problem([(70, 45)] * 3, F32, 4, 2, 40, layout="HND", options=FULL), dense),
    case("scaled-f16-by-head", Problem(MIXED, F16, 4, 2, scales="head"), every_family=True),
    case("f32-over-f16-plan", Problem(MIXED, F32, 4, 2, 32, kv_dtype=F16), planned),
    case("fp8-e4m3-scalar-scale", Problem(MIXED, dim=128, kv_dtype=E4M3, scales="scalar"), every_family=True),
    case(
        "fp8-e4m3-head-scales-plan", Problem(SPLIT, heads=8, kv_heads=2, dim=128, kv_dtype=E4M3, scales="head"), planned
    ),
    case("fp8-e5m2-head-scales-ragged", Problem(MIXED, F16, 4, 2, 72, kv_dtype=E5M2, scales="head"), ragged),
    case("fp8-e4m3-token-scales-hnd", Problem(MIXED, F16, 4, 2, layout="HND", kv_dtype=E4M3, scales="token")),
    case(
        "int8-token-scales",
        Problem(MIXED, heads=8, kv_heads=2, dim=128, kv_dtype=I8, scales="token"),
        every_family=True,
    ),
    case("int8-token-scales-f32-page3", Problem(MIXED, F32, 3, 3, 24, page_size=3, kv_dtype=I8, scales="token")),
    case("int8-token-scales-dense", Problem([(40, 131)] * 2, F16, 4, 2, kv_dtype=I8, scales="token"), dense),
]
