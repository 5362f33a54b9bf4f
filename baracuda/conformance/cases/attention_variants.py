"""Windows, masks, score changes, cascades and chunks."""

from functools import partial
from typing import Any

import numpy as np

from ... import masks
from ...dtypes import F16, F32, I8
from ..attention_paths import cascade, case, chunked, dense, device_table, planned, ragged
from ..attention_problem import Problem
from .attention import FULL, MIXED, VERIFY


def alibi(problem: Problem) -> dict[str, Any]:
    return {"alibi_slopes": np.geomspace(0.25, 2**-8, problem.heads).astype(F32)}


def sinks(problem: Problem) -> dict[str, Any]:
    return {"sinks": np.linspace(-1, 8, problem.heads).astype(F32)}


def random_masks(problem: Problem, block: tuple[int, int] = (48, 80)) -> dict[str, Any]:
    """A mask for each sequence, taller than its queries, of blocks that are empty, full or speckled."""
    rng, made = np.random.default_rng(problem.seed), []
    for queries, keys in problem.lens:
        shares = rng.choice([0, 0, 0.3, 1, 1], (queries // block[0] + 4, keys // block[1] + 1))
        share = shares.repeat(block[0], axis=0).repeat(block[1], axis=1)[: queries + 3, :keys]
        made.append(masks.BlockMask.from_dense(rng.random(share.shape) < share, block))
    return {"mask": made}


def trees(problem: Problem) -> dict[str, Any]:
    """Each sequence's queries are the nodes of its own tree, and sit at their depths."""
    rng = np.random.default_rng(problem.seed)
    options: dict[str, Any] = {"mask": [], "q_positions": [], "kv_positions": []}
    for nodes, keys in problem.lens:
        parents = rng.integers(-1, np.arange(nodes))
        positions = keys - nodes + masks.tree_depths(parents)
        options["mask"].append(masks.tree(keys - nodes, parents))
        options["q_positions"].append(positions)
        options["kv_positions"].append(np.concatenate([np.arange(keys - nodes), positions]))
    return options


def shuffled_positions(problem: Problem) -> dict[str, Any]:
    """Positions in no order, so that a window cannot be found from indices."""
    rng = np.random.default_rng(problem.seed)
    lens = {"q_positions": problem.q_lens, "kv_positions": problem.kv_lens}
    return {name: rng.integers(1000, 1200, sum(counts)) for name, counts in lens.items()}


def _striped(score: Any, head: Any, q_pos: Any, kv_pos: Any) -> Any:
    distance = q_pos - kv_pos
    changed = 4 * np.tanh(score / 4) + np.exp(-abs(distance) / 50) * (head + 1) - distance // 64 / 8
    return np.where((distance % 3 != 1) | (head == 0), changed, -np.inf)


def _far_below_zero(score: Any, head: Any, q_pos: Any, kv_pos: Any) -> Any:
    return -1e30 * (1 + kv_pos % 2)


_WHOLE_BLOCKS = masks.BlockMask.from_csr([0, 2, 2, 5], [0, 3, 1, 2, 4], (384, 600), 128)
_GLOBAL_LOCAL = masks.global_local(330, 5, 40, block_size=32)
_WINDOW = {"causal": True, "window_left": 70}
_CAPPED = {"causal": True, "soft_cap": 3.0, "scale": 0.2}
# All six share 20 pages, and each three 33 more. The last has nothing of its own.
_SHARED = [(20, 6), (33, 3)]
_SHARED_DECODE = [(1, 848 + own) for own in (1, 40, 16, 300, 7, 0)]
_SHARED_MIXED = [(1, 900), (12, 850), (2, 848), (0, 848), (150, 860), (2, 330), (3, 90)]

CASES = [
    case("window-causal", Problem([*MIXED, (200, 420)], options=_WINDOW), every_family=True),
    case("window-two-sided-ragged", Problem(MIXED, options={"window_left": 300, "window_right": 9}), ragged),
    case("window-device-table", Problem(MIXED, options=_WINDOW), device_table),
    case("sinks", Problem(MIXED, derived=[sinks]), every_family=True),
    case("sinks-window-plan", Problem(MIXED, options=_WINDOW, derived=[sinks]), planned),
    case("soft-cap-alibi", Problem(MIXED, F16, 4, 2, options=_CAPPED, derived=[alibi]), every_family=True),
    case("score-mod", Problem(MIXED, F16, 4, 2, options={"score_mod": _striped}), every_family=True),
    case("score-mod-far-below-zero", Problem(VERIFY, F32, dim=16, options={"score_mod": _far_below_zero})),
    case(
        "positions-window-alibi",
        Problem(MIXED, options=_WINDOW | {"window_right": 30}, derived=[shuffled_positions, alibi]),
        every_family=True,
    ),
    case("batch-invariant", Problem([*MIXED, (1, 4097)], options={"causal": True, "batch_invariant": True})),
    case("mask-random", Problem(MIXED, options=FULL, derived=[random_masks]), every_family=True),
    case("mask-random-causal-window", Problem(MIXED, options=_WINDOW, derived=[partial(random_masks, block=(3, 5))])),
    case(
        "mask-random-group3-ragged", Problem(MIXED, F16, 3, 1, 128, derived=[random_masks]), ragged, every_family=True
    ),
    case("mask-whole-blocks", Problem([(384, 600)], options={"mask": _WHOLE_BLOCKS}), dense, every_family=True),
    case("mask-global-local-batch", Problem([(330, 330)] * 2, options={"mask": _GLOBAL_LOCAL}), dense),
    case("mask-trees-alibi", Problem([(15, 900), (7, 7), (31, 160)], options=_WINDOW, derived=[trees, alibi])),
    case(
        "everything-at-once-int8",
        Problem(
            MIXED,
            kv_dtype=I8,
            scales="token",
            options=_CAPPED | {"window_left": 400, "score_mod": _striped},
            derived=[alibi, sinks, random_masks],
        ),
    ),
    case("cascade-decode-two-levels", Problem(_SHARED_DECODE, shared=_SHARED), cascade, every_family=True),
    case("cascade-decode-wide", Problem([(1, 512 + i) for i in range(40)], shared=[(32, 40)]), cascade),
    case("cascade-mixed-sinks", Problem(_SHARED_MIXED, shared=_SHARED, derived=[sinks]), cascade),
    case("cascade-window-alibi", Problem(_SHARED_MIXED, shared=_SHARED, options=_WINDOW, derived=[alibi]), cascade),
    case("cascade-masks", Problem(_SHARED_MIXED, shared=_SHARED, derived=[random_masks]), cascade),
    case("cascade-updated-plan", Problem(_SHARED_DECODE, shared=_SHARED), partial(planned, cascade=True)),
    case("cascade-nothing-shared", Problem(MIXED), cascade),
    case("chunked-causal-sinks", Problem([(300, 700)], derived=[sinks]), chunked),
    case("chunked-batch-mask", Problem([(330, 330)] * 2, options={"mask": _GLOBAL_LOCAL}), chunked),
]
