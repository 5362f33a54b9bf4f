"""Conformance cases for the recurrent layers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Device
from ...dtypes import BF16, F16, F32, DType, HostArray
from ...ops import recurrent
from ...ops.recurrent import reference, spec, tiling
from ..checker import Case, Comparison, poisoned

Problem = dict[str, Any]
# Lengths around a chunk and a convolution's edge, an empty sequence, a skipped one, and two that start afresh.
_RAGGED: dict[str, list[int]] = {
    "lens": [2, 67, 0, 11, 1, 9, 64],
    "state_indices": [8, 0, 3, -1, 5, 2, 6],
    "has_state": [True, True, False, True, True, False, True],
}
_POOL = 9


def scan_problem(
    batch: int, tokens: int, dtype: DType, *, heads: int = 4, groups: int = 2, p: int = 24, n: int = 16, pool: int = 0
) -> Problem:
    normal = np.random.default_rng(1).standard_normal
    return {
        "x": normal((batch, tokens, heads, p)).astype(dtype),
        "dt": normal((batch, tokens, heads)).astype(dtype),
        "a": -np.exp(normal(heads) - 1).astype(F32),
        "b": normal((batch, tokens, groups, n)).astype(dtype),
        "c": normal((batch, tokens, groups, n)).astype(dtype),
        "d": normal(heads).astype(F32),
        "dt_bias": normal(heads).astype(F32),
        "state": normal((pool or batch, heads, p, n)).astype(F32),
    }


def delta_problem(
    batch: int,
    tokens: int,
    dtype: DType,
    *,
    heads: int = 2,
    key_heads: int = 1,
    k: int = 32,
    v: int = 24,
    pool: int = 0,
) -> Problem:
    random = np.random.default_rng(2)
    queries, keys = random.standard_normal((2, batch, tokens, key_heads, k))
    # Heads forget at different rates; the slowest carries its state across chunks.
    rates = np.geomspace(0.01, 1.0, heads)
    return {
        "q": queries.astype(dtype),
        "k": (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).astype(dtype),
        "v": random.standard_normal((batch, tokens, heads, v)).astype(dtype),
        "g": (-rates * random.random((batch, tokens, heads))).astype(F32),
        "beta": random.random((batch, tokens, heads)).astype(dtype),
        "state": random.standard_normal((pool or batch, heads, k, v)).astype(F32),
        "scale": 0.25,
    }


def conv_problem(
    batch: int, tokens: int, dtype: DType, *, channels: int = 24, width: int = 4, pool: int = 0
) -> Problem:
    normal = np.random.default_rng(3).standard_normal
    return {
        "x": normal((batch, channels, tokens)).astype(dtype),
        "weight": normal((channels, width)).astype(dtype),
        "bias": normal(channels).astype(dtype),
        "state": normal((pool or batch, channels, width)).astype(dtype),
    }


PROBLEMS: dict[str, Callable[..., Problem]] = {
    "selective_scan": scan_problem,
    "gated_delta_rule": delta_problem,
    "causal_conv1d": conv_problem,
}


def compare(
    op: str, problem: Problem, device: Device, *, channels_last: bool = False, **options: Any
) -> Iterator[Comparison]:
    """Run `op` on device copies of the problem's arrays; its lists stay on the host."""
    placed = {name: device.array(x) if isinstance(x, np.ndarray) else x for name, x in problem.items()}
    like = problem["v" if op == "gated_delta_rule" else "x"]
    out = poisoned(device, like.shape, like.dtype)
    if channels_last:
        placed["x"] = device.array(like.transpose(0, 2, 1).copy()).transpose(0, 2, 1)
        out = poisoned(device, like.transpose(0, 2, 1).shape, like.dtype).transpose(0, 2, 1)
    got = getattr(recurrent, op)(**placed, **options, out=(out, None))
    by_token = options.get("kernel") == "recurrent" or "token_state_indices" in problem
    exact = plain = getattr(reference, op)(**problem)
    if op != "causal_conv1d" and not by_token and _takes_tensor_cores(problem, like, device):
        plain = _delta_in_chunks(problem) if op == "gated_delta_rule" else _scan_in_chunks(problem)
    for label, result, wanted, rough in zip(("output", "state"), got, exact, plain, strict=True):
        yield Comparison(label, result.numpy(), wanted, rough.astype(result.dtype))


def _takes_tensor_cores(problem: Problem, values: HostArray, device: Device) -> bool:
    keys = problem["k" if "k" in problem else "b"]
    lacking = tiling.why_not_chunked(keys.shape[3], values.shape[3], [keys.dtype], device.limits)
    return device.backend == "cuda" and not lacking and keys.shape[1] >= tiling.MIN_CHUNKED_LENGTH


def _scan_in_chunks(problem: Problem) -> tuple[HostArray, HostArray]:
    x, state = problem["x"], problem["state"]
    step = np.logaddexp(0, problem["dt"].astype(np.float64) + problem["dt_bias"])
    renamed = {"q": problem["c"], "k": problem["b"], "v": x, "g": step * problem["a"], "beta": step, "scale": 1}
    y, state = _delta_in_chunks(problem | renamed | {"state": state if state is None else state.mT}, corrects=False)
    return y, state.mT


def _delta_in_chunks(problem: Problem, corrects: bool = True) -> tuple[HostArray, HostArray]:
    """The plain implementation for tensor cores: chunks, with each operand of a product in the inputs' type."""

    def narrow(x: HostArray) -> HostArray:
        return x.astype(problem["q"].dtype).astype(np.float64)

    q, k, v, g, beta = (problem[name].astype(np.float64) for name in ("q", "k", "v", "g", "beta"))
    if problem.get("normalize_qk"):
        q, k = (narrow(x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + spec.QK_EPS)) for x in (q, k))
    if "a_log" in problem:
        beta, g = reference.gdn_gating(beta, g, problem["a_log"], problem["dt_bias"])
    batching = {name: x for name, x in problem.items() if name in (*_RAGGED, "update_state")}
    heads, out = v.shape[2], np.zeros(v.shape)
    q, k = (np.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))
    walk = reference.Walk(v.shape[:2], problem.get("state"), (heads, k.shape[3], v.shape[3]), **batching)
    for row, span, state in walk.sequences():
        for first in span[:: tiling.CHUNK]:
            at = (row, slice(first, min(first + tiling.CHUNK, span.stop)))
            queries, keys, values, gates, betas = (
                x[at].swapaxes(0, 1) for x in (q, k, v, g[..., None], beta[..., None])
            )
            sums = gates.clip(-1000).cumsum(axis=1)
            decays = np.tril(np.exp(np.tril(sums - sums.mT)))
            updates = betas * values
            if corrects:
                system = np.eye(sums.shape[1]) + np.tril(betas * decays * (keys @ keys.mT), -1)
                errors = values - np.exp(sums) * (keys @ narrow(state))
                updates = narrow(np.linalg.inv(system) * betas.mT) @ narrow(errors)
            read = np.exp(sums) * (queries @ narrow(state)) + narrow(decays * (queries @ keys.mT)) @ narrow(updates)
            out[at] = problem["scale"] * read.swapaxes(0, 1)
            if not corrects:
                out[at] += problem["d"][:, None] * v[at]
            state[...] = np.exp(sums[:, -1:]) * state + keys.mT @ narrow(decays[:, -1:].mT * updates)
    return out, walk.states


def _case(op: str, label: str, dtype: DType, shape: Problem, change: Problem | None = None, **options: Any) -> Case:
    def run(device: Device) -> Iterator[Comparison]:
        problem = PROBLEMS[op](dtype=dtype, **shape)
        problem |= {name: x(problem[name]) if callable(x) else x for name, x in (change or {}).items()}
        return compare(op, problem, device, **options)

    return Case(f"{op}/{label}-{dtypes.SHORT_NAMES[dtype]}", run)


def _batching_cases(op: str, **options: Any) -> list[Case]:
    prefix = "".join(
        f"{value if isinstance(value, str) else name}-".replace("_", "-") for name, value in options.items()
    )
    packed = {"batch": 1, "tokens": sum(_RAGGED["lens"]), "pool": _POOL}
    on_device = {name: np.array(x) for name, x in _RAGGED.items()}
    on_device["state_indices"][4] = _POOL
    return [
        _case(op, f"{prefix}ragged", BF16, packed, _RAGGED, **options),
        _case(op, f"{prefix}device-lens-padded", BF16, {**packed, "tokens": 170}, on_device, **options),
    ]


def _state_cases(op: str) -> list[Case]:
    slots = {"state_indices": np.array([4, -1, 0, 2**31 + 1, 2]), "has_state": np.array([1, 1, 0, 1, 1])}
    return [
        *_batching_cases(op),
        _case(op, "decode-pool", BF16, {"batch": 5, "tokens": 1, "pool": 6}, slots),
        _case(op, "prefill-pool", BF16, {"batch": 5, "tokens": 32, "pool": 6}, slots),
        _case(op, "from-zeros", F16, {"batch": 2, "tokens": 70}, {"state": None}),
        _case(op, "draft", BF16, {"batch": 2, "tokens": 5}, {"update_state": False}),
        _case(op, "narrow-state", F32, {"batch": 2, "tokens": 3}, {"state": lambda state: state.astype(BF16)}),
    ]


def _rollback_cases(op: str) -> list[Case]:
    """The first sequence's second token overwrites its start row. A skipped sequence's tokens write nothing."""
    drafts = {
        "state_indices": np.array([4, -1, 0]),
        "has_state": np.array([True, True, False]),
        "token_state_indices": np.array([[1, 4, 2], [3, 5, 6], [-1, 7, 2**32 + 8]]),
        "update_state": False,
    }
    saved = np.full(32, -1, np.int32)
    saved[[0, 1, 2, 9, 10, 25, 26, 29]] = 1, 4, 6, 7, 2**31 - 1, 2, -7, 3
    packed = {"lens": np.array([2, 24, 0, 1]), "state_indices": np.array([8, 0, 5, 9]), "token_state_indices": saved}
    single = {"state_indices": [2, 0], "token_state_indices": [[1], [3]], "update_state": False}
    return [
        _case(op, "rollback-drafts", BF16, {"batch": 3, "tokens": 3, "pool": 9}, drafts),
        _case(op, "rollback-packed", BF16, {"batch": 1, "tokens": 32, "pool": 10}, packed),
        _case(op, "rollback-one-token", BF16, {"batch": 2, "tokens": 1, "pool": 4}, single),
    ]


def _raw_inputs(**more: Any) -> Problem:
    """For two heads: q, k and the gates as a model's projections give them. The first token's q and k are zeros."""

    def unscaled(x: HostArray) -> HostArray:
        sizes = np.arange(x[..., 0].size).reshape(*x.shape[:-1], 1) % 7
        return np.asarray(x * sizes * 0.3).astype(x.dtype)

    def logits(x: HostArray) -> HostArray:
        return (2 * np.random.default_rng(x.itemsize).standard_normal(x.shape)).astype(BF16)

    parameters = {"a_log": np.array([-4, 0.5], F32), "dt_bias": np.array([0.5, -1], BF16)}
    return {"q": unscaled, "k": unscaled, "g": logits, "beta": logits, "normalize_qk": True, **parameters, **more}


def _every_fifth(value: float) -> Callable[[HostArray], HostArray]:
    return lambda x: np.where(np.arange(x.size).reshape(x.shape) % 5 == 2, value, x).astype(x.dtype)


def _gating(dtype: DType, device: Device) -> Iterator[Comparison]:
    normal = np.random.default_rng(4).standard_normal
    fused = (8 * normal((3, 50, 14))).astype(dtype)
    fused[0, :4] = np.array([6e4, -6e4, 100, -100])[:, None]
    parameters = [normal(7).astype(F32), normal(7).astype(dtype)]
    both, outs = device.array(fused), (poisoned(device, (3, 50, 7), F32), poisoned(device, (3, 50, 7), F32))
    got = recurrent.gdn_gating(both[..., :7], both[..., 7:], *map(device.array, parameters), out=outs)
    exact = reference.gdn_gating(fused[..., :7], fused[..., 7:], *parameters)
    for name, result, wanted in zip(("beta", "g"), got, exact, strict=True):
        # Apart, so that the huge values set no tolerance for the others.
        for label, rows in ((f"{name} of huge inputs", slice(1)), (name, slice(1, None))):
            yield Comparison(label, result.numpy()[rows], wanted[rows], wanted[rows].astype(F32))


_scan, _delta, _conv = (partial(_case, op) for op in PROBLEMS)
_QWEN = {"k": 128, "v": 128}

CASES = [
    *(case for op in PROBLEMS for case in _state_cases(op) + _rollback_cases(op)),
    *_batching_cases("selective_scan", kernel="recurrent"),
    _scan("prefill", BF16, {"batch": 1, "tokens": 150, "p": 64, "n": 128}),
    # Eight chunks go round the ring of stages more than twice.
    _scan("long-prefill", BF16, {"batch": 1, "tokens": 470, "p": 64, "n": 128}),
    _scan("prefill-state-256", F16, {"batch": 1, "tokens": 66, "p": 8, "n": 256}),
    _scan("prefill-huge-steps", BF16, {"batch": 1, "tokens": 70}, {"dt": _every_fifth(1e20)}),
    _scan("decode", BF16, {"batch": 3, "tokens": 1, "p": 64, "n": 128}),
    _scan("state-256", F16, {"batch": 1, "tokens": 19, "p": 10, "n": 256}),
    _scan("odd-sizes", F16, {"batch": 2, "tokens": 18, "heads": 3, "groups": 3, "p": 5, "n": 37}),
    _scan("clamped", F32, {"batch": 2, "tokens": 33}, {"dt_min": 0.3, "dt_max": 1.5, "d": None, "dt_bias": None}),
    _scan("slow-decay", F32, {"batch": 1, "tokens": 200}, {"a": lambda a: a / 50}),
    _scan("huge-steps", F32, {"batch": 1, "tokens": 12}, {"dt": _every_fifth(1e4)}),
    _scan("vanishing-steps", F32, {"batch": 1, "tokens": 12}, {"dt": _every_fifth(-1e30)}),
    *_batching_cases("gated_delta_rule", kernel="recurrent"),
    _delta("prefill-among-decodes", BF16, {"batch": 1, "tokens": 72, "pool": 4}, {"lens": [1, 70, 0, 1]}),
    _delta("decode", BF16, {"batch": 3, "tokens": 1, **_QWEN}),
    _delta("prefill", BF16, {"batch": 1, "tokens": 150, **_QWEN}),
    _delta("long-prefill", BF16, {"batch": 1, "tokens": 470, **_QWEN}),
    _delta("prefill", F32, {"batch": 2, "tokens": 70, "heads": 6, "key_heads": 2}),
    _delta("slow-decay", F32, {"batch": 1, "tokens": 200, "k": 128}),
    _delta("key-256", F16, {"batch": 1, "tokens": 66, "k": 256, "v": 16}),
    _delta("key-72", F16, {"batch": 2, "tokens": 128, "k": 72, "v": 40}),
    _delta("odd-sizes", F16, {"batch": 2, "tokens": 19, "heads": 3, "key_heads": 3, "k": 21, "v": 7}),
    _delta("many-states", BF16, {"batch": 9, "tokens": 30, "heads": 8, "k": 16, "v": 104}),
    _delta("no-memory", BF16, {"batch": 1, "tokens": 70}, {"g": _every_fifth(-np.inf)}),
    _delta("equal-keys", BF16, {"batch": 1, "tokens": 70}, {"k": lambda k: k[:, [0] * 70], "beta": np.ones_like}),
    _delta("raw-decode", BF16, {"batch": 3, "tokens": 1, **_QWEN}, _raw_inputs()),
    _delta("raw-decode-and-empty", BF16, {"batch": 1, "tokens": 2, "pool": 3}, _raw_inputs(lens=[1, 0, 1])),
    _delta("raw-prefill", BF16, {"batch": 2, "tokens": 70, **_QWEN}, _raw_inputs()),
    _delta("raw-ragged", BF16, {"batch": 1, "tokens": 154, "pool": _POOL}, _raw_inputs(**_RAGGED)),
    _delta(
        "raw-rollback",
        F16,
        {"batch": 1, "tokens": 11, "pool": 12, "k": 21, "v": 7},
        _raw_inputs(state_indices=[11], token_state_indices=np.arange(11), update_state=False),
    ),
    *_batching_cases("causal_conv1d", channels_last=True),
    _conv("decode", BF16, {"batch": 3, "tokens": 1, "channels": 700}),
    _conv("prefill", BF16, {"batch": 2, "tokens": 96}),
    _conv("spilling-rows", BF16, {"batch": 2, "tokens": 43, "width": 8}),
    _conv("odd-sizes", F16, {"batch": 3, "tokens": 21, "channels": 5, "width": 3}, {"bias": None, "activation": None}),
    _conv("channels-last", BF16, {"batch": 2, "tokens": 37, "channels": 520}, channels_last=True),
    _conv("channels-last-odd", F16, {"batch": 2, "tokens": 19, "channels": 7, "width": 2}, channels_last=True),
    _conv("width-1", F32, {"batch": 1, "tokens": 12, "width": 1}),
    _conv("width-13", F32, {"batch": 2, "tokens": 41, "width": 13}),
    _conv("huge-inputs", F32, {"batch": 1, "tokens": 20}, {"x": _every_fifth(1e30)}),
    *(Case(f"gdn_gating/fused-{dtypes.SHORT_NAMES[dtype]}", partial(_gating, dtype)) for dtype in (F32, BF16)),
]
