"""Attention whose work list a kernel builds, from lengths that lie on the device."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ...backends import Device
from ...dtypes import BF16, F32
from ...layouts import PageTable
from ...ops import attention as ops
from ...ops.attention import reference
from ..attention_paths import case, device_metadata
from ..attention_problem import Problem
from ..checker import Case, Comparison, poisoned
from .attention import FULL, MIXED, SPLIT
from .attention_variants import random_masks, sinks

_WIDE: dict[str, Any] = {"heads": 8, "kv_heads": 2, "dim": 128}
# More sequences and query tiles than the scheduling kernel has threads.
_MANY = [(i % 3 + 40 * (i % 97 == 0), 1 + i * 7 % 40) for i in range(800)]
_in_plan, _csr, _ragged = (
    partial(device_metadata, **way) for way in ({"in_plan": True}, {"keys": "csr"}, {"keys": "ragged"})
)


def _some_causal(problem: Problem) -> dict[str, Any]:
    return {"causal": np.arange(len(problem.lens)) % 2 == 0}


def _out_of_range(keys: str, device: Device) -> Iterator[Comparison]:
    """Lengths, offsets and page ids of every wrong kind, against the valid batch that they are clamped to."""
    rng, far = np.random.default_rng(0), 2**31 - 1
    q, k, v = (rng.standard_normal(shape).astype(BF16) for shape in ((60, 4, 64), *[(6, 16, 1, 64)] * 2))
    q_lens, clamped_q_lens = [3, -5, 2, 4, 1, far, 7, -far], [3, 0, 2, 4, 1, 50, 0, 0]
    if keys == "ragged":
        table: Any = device.array([20, 6, -1, 0, 70, far, far, -far], "int32")
        wanted = [range(20), range(20, 26), [], [], range(26, 96), [], [], []]
    elif keys == "csr":
        arrays = [-7, 2, 1, 3, 3, 4, far, 0, -far], [5, 0, 2, far, 1], [far, 3, 4, 9, 1, 10, 1, 1]
        indptr, indices, last = (device.array(x, "int32") for x in arrays)
        table = PageTable.from_csr(indptr, indices, last, 16)
        wanted = [[*range(80, 96), *range(16)], [], [*range(16), *range(32, 36)], [], [], range(16, 26), [], []]
    else:
        ids = device.array([[5, 0], [1, 1], [2, -1], [3, 3], [6, far], [-far, 4], [0, 0], [0, 0]], "int32")
        table = PageTable.from_block_table(ids, device.array([far, 9, 20, -4, 32, 21, 5, 5], "int32"), 16)
        wanted = [[*range(80, 96), *range(16)], [], range(32, 48), [], [], range(64, 69), [], []]
    rows = np.concatenate([np.array(keys_seen, int) for keys_seen in wanted])
    flat_k, flat_v = k.reshape(96, 1, 64), v.reshape(96, 1, 64)
    exact = reference.ragged_attention(q, flat_k[rows], flat_v[rows], clamped_q_lens, list(map(len, wanted)))
    out, lengths = poisoned(device, q.shape, BF16), device.array(q_lens, "int32")
    if keys == "ragged":
        ops.ragged_attention(device.array(q), device.array(flat_k), device.array(flat_v), lengths, table, out=out)
    else:
        ops.paged_attention(device.array(q), device.array(k), device.array(v), table, lengths, out=out)
    yield Comparison("out", out.numpy(), exact, exact.astype(F32).astype(BF16))


CASES = [
    case("device-lengths-mixed", Problem(MIXED, **_WIDE), device_metadata, every_family=True),
    case("device-lengths-split-plan", Problem([*SPLIT, (70, 2100)], **_WIDE), _in_plan),
    case("device-lengths-csr-window", Problem(MIXED, options={"window_left": 70}, derived=[sinks]), _csr),
    case("device-lengths-ragged", Problem(MIXED), _ragged),
    case("device-lengths-many-sequences", Problem(_MANY), partial(_csr, in_plan=True)),
    case("device-lengths-masks", Problem(MIXED, options=FULL, derived=[random_masks]), _in_plan, every_family=True),
    case("device-lengths-invariant", Problem(MIXED, options={"causal": True, "batch_invariant": True}), _in_plan),
    case("device-lengths-some-causal", Problem([*MIXED, (9, 9), (50, 60)], derived=[_some_causal]), device_metadata),
    case("some-causal", Problem([*MIXED, (9, 9), (50, 60)], derived=[_some_causal]), every_family=True),
    *(
        Case(f"attention/device-lengths-out-of-range-{keys}", partial(_out_of_range, keys))
        for keys in ("block-table", "csr", "ragged")
    ),
]
