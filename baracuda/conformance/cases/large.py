"""Cases that grow with the device's multiprocessors: a GPU is filled many times over, and a CPU has little to do.

In `looping-` cases each block takes several tiles in turn, so its rings and counters carry over from one to the next.
Their tiles are short, for racecheck's sake. In `waves-` cases a block takes one tile, but the grid is larger than the
device holds at once, so late blocks run beside the next kernel's first.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from ...backends import Device
from ...dtypes import BF16, E4M3, F16, F32, I8
from ..attention_paths import Path, cascade, paged, planned, ragged, solve
from ..attention_problem import Problem
from ..checker import Case, Comparison
from . import gated, merge, moe, recurrent, sampling, sort, weights
from .attention import FULL
from .attention_variants import alibi, random_masks, shuffled_positions


def _case(name: str, run: Callable[[Device, int], Iterable[Comparison]]) -> Case:
    """`run` is also given the number of multiprocessors."""
    return Case(name, lambda device: run(device, 1 if device.limits.software else device.limits.multiprocessors))


def _lens(count: int, queries: Iterable[int], keys: Iterable[int]) -> list[tuple[int, int]]:
    return list(islice(zip(cycle(queries), cycle(keys)), count))


# Tiles of no key, of part of a step, and of up to three steps.
_KEYS = (40, 130, 0, 17, 64, 5, 270, 33, 128, 9, 21)
_FEW_KEYS = (3, 17, 0, 1, 70, 9, 16)
_GQA: dict[str, Any] = {"heads": 8, "kv_heads": 2, "dim": 128}
_MLA: dict[str, Any] = {"heads": 16, "dim": 576, "v_dim": 512, "page_size": 64, "latent": True}
_WINDOW = {"causal": True, "window_left": 70, "window_right": 30}
_rerun = partial(planned, rerun=True)

# Each sequence is a tile for each KV head. The queries are just too many for the next smaller kernel.
# The configurations are those of other cases, so that they cost no compile.
LOOPING_ATTENTION: dict[str, tuple[Callable[[int], Problem], Path]] = {
    "prefill": (lambda sms: Problem(_lens(3 * sms, (9, 12, 10), _KEYS), **_GQA), paged),
    "prefill-plan": (lambda sms: Problem(_lens(9 * sms, (9, 11), _FEW_KEYS)), _rerun),
    "prefill-ragged": (lambda sms: Problem(_lens(3 * sms, (33, 35), _KEYS), F16, 2, 2, 128), ragged),
    "prefill-page1": (lambda sms: Problem(_lens(3 * sms, (5, 6), _KEYS), F16, 14, 2, page_size=1), paged),
    "prefill-d256": (
        lambda sms: Problem(_lens(3 * sms, (33,), _FEW_KEYS), heads=2, kv_heads=2, dim=256, page_size=64),
        paged,
    ),
    "prefill-masks": (
        lambda sms: Problem(_lens(6 * sms, (9, 20), _KEYS), options=FULL, derived=[random_masks]),
        paged,
    ),
    "prefill-positions": (
        lambda sms: Problem(_lens(6 * sms, (9, 20), _KEYS), options=_WINDOW, derived=[shuffled_positions, alibi]),
        paged,
    ),
    "prefill-int8-plan": (
        lambda sms: Problem(_lens(5 * sms, (9,), _FEW_KEYS), **_GQA, kv_dtype=I8, scales="token"),
        _rerun,
    ),
    "prefill-fp8": (lambda sms: Problem(_lens(5 * sms, (9, 11), _KEYS), dim=128, kv_dtype=E4M3), paged),
    "prefill-fp8-queries": (lambda sms: Problem(_lens(3 * sms, (9, 12, 10), _KEYS), E4M3, **_GQA), paged),
    "decode-int8-plan": (
        lambda sms: Problem(_lens(8 * sms, (1,), _FEW_KEYS), **_GQA, kv_dtype=I8, scales="token"),
        _rerun,
    ),
    "latent-plan": (lambda sms: Problem(_lens(3 * sms, (1, 3), (*_FEW_KEYS, 200)), **_MLA), _rerun),
    "latent-fp8": (
        lambda sms: Problem(_lens(3 * sms, (2,), (*_FEW_KEYS, 200)), **_MLA, kv_dtype=E4M3, scales="scalar"),
        paged,
    ),
    "decode-plan": (lambda sms: Problem(_lens(6 * sms, (1,), _FEW_KEYS), **_GQA), planned),
    "verify-f32-plan": (lambda sms: Problem(_lens(12 * sms, (2, 5), _FEW_KEYS), F32, 3, 1, 32, page_size=3), planned),
    # Prefills on some multiprocessors and decodes on the others.
    "mixed-plan": (lambda sms: Problem(_lens(4 * sms, (9, 1, 10, 5, 12), _KEYS), **_GQA), _rerun),
    # More rows to merge than the merge has blocks: of two parts each, and of many.
    "merge-cascade": (
        lambda sms: Problem(_lens(3 * sms + 8, (3, 2), range(131, 140)), shared=[(8, 3 * sms + 8)]),
        cascade,
    ),
    "merge-splits": (lambda sms: Problem([(2 * sms + 9, 48 * sms)]), paged),
}


def _attention(problem: Callable[[int], Problem], path: Path, device: Device, sms: int) -> Iterable[Comparison]:
    return solve(problem(sms), path, False, device)


def _linear(size: Callable[[int], tuple[int, ...]], device: Device, sms: int) -> Iterable[Comparison]:
    return moe.linear_products(device, types=(BF16,) * 3, size=size(sms), extras="bias residual", every_family=False)


def _experts(size: Callable[[int], tuple[int, ...]], device: Device, sms: int) -> Iterable[Comparison]:
    return moe.expert_products(device, dtype=BF16, size=size(sms), extras="strays weighted", every_family=False)


def _packed(op: str, shape: dict[str, int], lens: Callable[[int], list[int]], device: Device, sms: int) -> Any:
    counts = lens(sms)
    problem = recurrent.PROBLEMS[op](1, sum(counts), BF16, pool=len(counts) + 1, **shape)
    slots = np.random.default_rng(0).permutation(len(counts)).tolist()
    return recurrent.compare(op, problem | {"lens": counts, "state_indices": slots}, device)


_WIDE_STATES = {"selective_scan": {"heads": 4, "p": 128, "n": 16}, "gated_delta_rule": {"heads": 4, "k": 16, "v": 128}}
_STATES = {"selective_scan": {"heads": 4}, "gated_delta_rule": {"heads": 4}, "causal_conv1d": {"channels": 168}}

CASES = [
    *(_case(f"attention/looping-{name}", partial(_attention, *how)) for name, how in LOOPING_ATTENTION.items()),
    # (T, N, K). A tile's steps are no multiple of the ring's stages, so each tile starts at another stage.
    _case("moe/looping-linear-few-rows", partial(_linear, lambda sms: (20, 320 * sms + 8, 264))),
    _case("moe/looping-linear-many-rows", partial(_linear, lambda sms: (290 * sms + 5, 136, 136))),
    _case("moe/looping-linear-three-consumers", partial(_linear, lambda sms: (380 * sms + 5, 184, 392))),
    _case(
        "gated/looping-many-rows",
        lambda device, sms: gated.gated_products(None, BF16, (250 * sms + 5, 244, 328), device, every_family=False),
    ),
    # (T, topk, E, N, K)
    _case("moe/looping-gemm-few-rows", partial(_experts, lambda sms: (8 * sms + 9, 2, 3 * sms + 2, 72, 264))),
    _case("moe/looping-gemm-many-rows", partial(_experts, lambda sms: (20 * sms + 20, 8, 3 * sms + 2, 24, 136))),
    _case(
        "weights/looping-fp8_linear-0",
        lambda device, sms: weights.fp8_linear(0, E4M3, (250 * sms + 5, 248, 656), device),
    ),
    _case(
        "weights/looping-fp8_linear-128",
        lambda device, sms: weights.fp8_linear(128, BF16, (250 * sms + 5, 248, 656), device),
    ),
    _case(
        "weights/looping-fp8_experts-128",
        lambda device, sms: weights.fp8_experts(128, BF16, (20 * sms + 20, 8, 3 * sms + 2, 24, 272), device),
    ),
    _case(
        "weights/looping-decoded-linear",
        lambda device, sms: weights.linear("zeros_4_128", BF16, (250 * sms + 5, 136, 776), device, False),
    ),
    _case(
        "weights/looping-decoded-experts",
        lambda device, sms: weights.experts("Q6_K", F16, (30 * sms + 20, 8, 3 * sms + 2, 24, 768), device, False),
    ),
    # So many states that a block has all its workers, and more chunks than the ring has stages.
    *(
        _case(f"{op}/looping-chunks", partial(_packed, op, shape, lambda sms: [270] * (sms // 8 + 1)))
        for op, shape in _WIDE_STATES.items()
    ),
    *(
        _case(f"{op}/waves-mixed", partial(_packed, op, shape, lambda sms: [1, 25, 1, 3, 24] * 2 * sms))
        for op, shape in _STATES.items()
    ),
    _case("merge/waves-many", lambda device, sms: merge.many_states((3, 40 * sms, 4, 80), BF16, 0, device)),
    _case(
        "sampling/waves-draws",
        lambda device, sms: sampling.draws("normal", 2052, F32, device, sampling.SETTINGS * (2 * sms // 3 + 1)),
    ),
    _case("sampling/waves-verify", lambda device, sms: sampling.chains(333, 2, BF16, False, device, 17 * sms)),
    _case("sort/waves-sort", lambda device, sms: sort.sorts(device, dtype=F16, shapes=[(3 * sms, 9001)])),
    _case("sort/waves-router", lambda device, sms: sort.topk_softmaxes(device, dtype=F32, sizes=[(130 * sms, 128, 8)])),
]
