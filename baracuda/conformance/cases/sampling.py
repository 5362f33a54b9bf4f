"""Sampling, verification, penalties, masks and scores. Tokens must be the reference's own, not merely likely ones."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...arithmetic import ceil_div
from ...backends import Device
from ...dtypes import BF16, F16, F32, I32, DType, HostArray
from ...ops import sampling
from ...ops.sampling import reference
from ..checker import Case, Comparison, poisoned

# Temperature, top-k, top-p and min-p: a row of a batch each.
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.0, 40, 0.5, 0.0),
    (1.0, 1, 1.0, 0.0),
    (0.7, 2, 1.0, 0.0),
    (1.0, 50, 0.9, 0.0),
    (1.3, 200, 0.95, 0.01),
    (1.0, 500, 1.0, 0.0),
    (2.0, 900, 0.8, 0.0),
    (1.0, 3000, 0.9, 0.0),
    (1.0, 2**30, 0.9, 0.0),
    (1.5, -1, 0.3, 0.0),
    (1.0, 0, 0.02, 0.0),
    (0.8, 0, 1.0, 0.05),
]
Shape = Callable[[HostArray], HostArray]
_SHAPES: dict[str, Shape] = {
    "normal": lambda x: 3 * x,
    "flat": lambda x: 0.01 * x,
    "peaked": lambda x: 8 * x,
    "tied": np.round,
    "equal": lambda x: 0 * x,
    "banned": lambda x: np.where(np.arange(x.shape[1]) % 97 == 5, x, -np.inf),
    "sorted": lambda x: np.sort(2 * x),
    "offset": lambda x: 2 * x - 1e5,
    "infinite": lambda x: np.where(x > 2.7, np.inf, x),
}


def _clear_of_edges(values: HostArray, filters: dict[str, Any]) -> HostArray:
    """Each row's top-p moved to the middle of its last token's mass, where rounding cannot change what stays."""
    uncut: dict[str, Any] = filters | {"top_p": 1.0, "min_p": 0.0} | ({"top_k": 0} if filters["joint"] else {})
    moved = []
    for probs, top_p in zip(reference.filter_probs(values, **uncut), filters["top_p"], strict=True):
        edges = np.append(0, np.cumsum(np.sort(probs)[::-1]))
        last = np.searchsorted(edges, top_p)
        moved.append(1.0 if top_p == 1 else edges[last - 1 : last + 1].mean())
    return np.array(moved, F32)


def _plain_probs(values: HostArray, kept: HostArray, temperature: HostArray, from_probs: bool) -> HostArray:
    with np.errstate(all="ignore"):
        logits = np.log(values.astype(F32)) if from_probs else values.astype(F32)
        peak = logits.max(axis=1, keepdims=True)
        weights = np.where(kept, np.where(logits == peak, 1, np.exp((logits - peak) / temperature[:, None])), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def draws(
    shape: str,
    vocabulary: int,
    dtype: DType,
    device: Device,
    settings: Sequence[tuple[float, int, float, float]] = SETTINGS,
    joint: bool = False,
    from_probs: bool = False,
) -> Iterator[Comparison]:
    rows = len(settings)
    logits = _SHAPES[shape](np.random.default_rng(vocabulary).standard_normal((rows, vocabulary)))
    values = (np.exp(logits - logits.max()) if from_probs else logits).astype(dtype)
    temperature, top_k, top_p, min_p = np.array(settings, F32).T
    filters = {"temperature": temperature, "top_k": top_k.astype(I32), "top_p": top_p, "min_p": min_p}
    options = {"joint": joint, "from_probs": from_probs}
    filters["top_p"] = _clear_of_edges(values, filters | options)
    array, on_device = device.array(values), {name: device.array(column) for name, column in filters.items()}

    sample = sampling.sample_probs if from_probs else sampling.sample
    for seed, step in ((2**40 + 7, 3), (np.arange(rows) * 2**33 - 5, np.arange(rows, dtype=I32))):
        drawn = sample(array, **on_device, joint=joint, seed=seed, step=step, out=poisoned(device, (rows,), I32))
        yield Comparison("ids", drawn, reference.sample(values, **filters, **options, seed=seed, step=step))
    with sampling.SamplingPlan(rows, vocabulary, dtype=dtype, device=device, **options, **filters) as plan:
        got = plan.filter_probs(array, out=poisoned(device, values.shape, F32)).numpy()
    exact = reference.filter_probs(values, **filters, **options)
    representable = (exact == 0) | (exact > 1e-30)
    yield Comparison("kept", (got > 0)[representable], (exact > 0)[representable])
    yield Comparison("probs", got, exact, _plain_probs(values, exact > 0, temperature, from_probs))


def _scalar_filters(device: Device) -> Iterator[Comparison]:
    """Enough rows that some winners lie near top-p's floor, on either side."""
    logits = 2 * np.random.default_rng(0).standard_normal((64, 2048), F32)
    filters: dict[str, Any]
    for filters in ({"top_p": 0.6}, {"top_k": 20, "top_p": 0.9, "temperature": 0.8}, {"temperature": 0}):
        drawn = sampling.sample(device.array(logits), seed=11, **filters)
        yield Comparison(str(filters), drawn, reference.sample(logits, seed=11, **filters))


def _bad_rows(device: Device) -> Iterator[Comparison]:
    logits = np.random.default_rng(1).standard_normal((4, 300), F32)
    logits[0, 299], logits[1], logits[2, :-1] = np.nan, -np.inf, -np.inf
    for top_k in (0, 1, 5):
        drawn = sampling.sample(device.array(logits), top_k=top_k, top_p=0.9, seed=0)
        yield Comparison("ids", drawn, reference.sample(logits, top_k=top_k, top_p=0.9, seed=0))
    yield Comparison("probs", sampling.filter_probs(device.array(logits[:3])), reference.filter_probs(logits[:3]))


def chains(
    vocabulary: int, drafts: int, dtype: DType, greedy: bool, device: Device, rows: int = 12
) -> Iterator[Comparison]:
    rng = np.random.default_rng(vocabulary)
    logits = 4 * rng.standard_normal((rows, drafts + 1, vocabulary))
    target, draft = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (logits, logits + rng.random(logits.shape)))
    target, draft = target.astype(dtype), draft[:, :drafts].astype(dtype)
    draft_ids = draft.argmax(axis=-1)
    draft_ids[::4, drafts // 2 :] = -1
    arrays = None if greedy else device.array(draft), device.array(draft_ids), device.array(target)
    for uniforms in (None, rng.random((rows, drafts), F32)):
        out = poisoned(device, (rows, drafts + 1), I32), poisoned(device, (rows,), I32)
        got = sampling.verify_chain(*arrays, seed=5, step=2**35, uniforms=uniforms, out=out)
        exact = reference.verify_chain(
            None if greedy else draft, draft_ids, target, seed=5, step=2**35, uniforms=uniforms
        )
        yield from map(Comparison, ("ids", "accepted"), got, exact)


def _penalties(vocabulary: int, dtype: DType, pooled: bool, device: Device) -> Iterator[Comparison]:
    rng, rows = np.random.default_rng(vocabulary), 5
    logits = (3 * rng.standard_normal((rows, vocabulary))).astype(dtype)
    logits[:, ::7] = -np.inf
    counts = rng.poisson(0.5, (8 if pooled else rows, vocabulary)).astype(np.int64 if pooled else I32)
    new_ids, lines = rng.integers(-1, 9, (rows, 60)), [7, -1, 0, 3, 3] if pooled else None
    counted, exact_counts = device.array(counts), reference.count_tokens(counts, new_ids, rows=lines)
    yield Comparison("counts", sampling.count_tokens(counted, device.array(new_ids), rows=lines), exact_counts)

    options: dict[str, Any] = {"repetition": 1.25, "frequency": 0.5, "presence": -0.125, "rows": lines}
    if pooled:
        options |= {"repetition": 0.5 + rng.random(rows, F32), "prompt_mask": rng.random(counts.shape) < 0.3}
    exact = reference.apply_penalties(logits, exact_counts, **options)
    got = sampling.apply_penalties(device.array(logits), counted, **options)
    yield Comparison("logits", got.numpy(), exact, exact.astype(dtype))


def _masks(vocabulary: int, dtype: DType, pooled: bool, device: Device) -> Iterator[Comparison]:
    rng, rows = np.random.default_rng(vocabulary), 5
    padded = rng.standard_normal((rows, vocabulary + 3)).astype(dtype)
    padded[:, ::11] = np.nan
    bitmask = rng.integers(-(2**31), 2**31, (8 if pooled else rows, ceil_div(vocabulary, 32)), I32)
    bitmask[0], bitmask[3] = 0, -1
    array, lines = device.array(padded), [7, -1, 0, 3, 7] if pooled else None
    exact = padded.astype(np.float64)
    exact[:, 1:-2] = reference.apply_token_mask(padded[:, 1:-2], bitmask, rows=lines)
    sampling.apply_token_mask(array[:, 1:-2], device.array(bitmask), rows=lines)
    yield Comparison("logits", array.numpy(), exact)


def _biases(vocabulary: int, dtype: DType, device: Device) -> Iterator[Comparison]:
    rng, rows, width = np.random.default_rng(vocabulary), 5, 300
    logits = rng.standard_normal((rows, vocabulary)).astype(dtype)
    logits[:, ::7], logits[:, 1::7] = -np.inf, np.inf
    ids, values = np.argsort(rng.random(logits.shape))[:, :width], 5 * rng.standard_normal((rows, width), F32)
    ids[1], ids[2, 100:], values[:, ::9] = -1, -1, -np.inf
    exact = reference.apply_logit_bias(logits, ids, values)
    got = sampling.apply_logit_bias(*map(device.array, (logits, ids, values)))
    yield Comparison("logits", got.numpy(), exact, exact.astype(dtype))


def _logprobs(vocabulary: int, dtype: DType, k: int, device: Device) -> Iterator[Comparison]:
    rng = np.random.default_rng(vocabulary)
    rows = [shape(rng.standard_normal((1, vocabulary))) for name, shape in _SHAPES.items() if name != "offset"]
    logits = np.concatenate([*rows, rows[0] - 1e4, rows[0], rows[0], np.full_like(rows[0], -np.inf)]).astype(dtype)
    ids = rng.integers(0, vocabulary, len(logits))
    logits[-2, -1], ids[-3] = np.nan, -1
    out = tuple(poisoned(device, (len(ids), *tail), kind) for tail, kind in (((), F32), ((k,), F32), ((k,), I32)))
    chosen, top, top_ids = sampling.logprobs(device.array(logits), device.array(ids), k, out=out)
    exact = reference.logprobs(logits, ids, k)
    yield Comparison("chosen", chosen.numpy(), exact[0], exact[0].astype(F32))
    if k:
        yield Comparison("largest", top.numpy(), exact[1], exact[1].astype(F32))
        yield Comparison("ids", top_ids, exact[2])


CASES = [
    *(Case(f"sampling/{shape}", partial(draws, shape, 9000, F32)) for shape in _SHAPES),
    Case("sampling/joint", partial(draws, "normal", 5000, F32, joint=True)),
    Case("sampling/one-token", partial(draws, "normal", 1, F32)),
    Case("sampling/odd-vocabulary", partial(draws, "normal", 1031, F32)),
    # A real vocabulary, a few rows to a case: all of them at once take racecheck too long.
    *(
        Case(f"sampling/large-bf16{part}", partial(draws, "normal", 151_936, BF16, settings=SETTINGS[start:end]))
        for part, start, end in [
            ("", 0, 6),
            ("-wide-k", 6, 8),
            ("-radix", 8, 9),
            ("-top-p", 9, 11),
            ("-few-kept", 11, 13),
        ]
    ),
    Case("sampling/odd-vocabulary-f16", partial(draws, "normal", 4099, F16)),
    Case("sampling/probs", partial(draws, "normal", 6000, F32, from_probs=True)),
    Case("sampling/probs-with-zeros", partial(draws, "banned", 2000, F32, joint=True, from_probs=True)),
    Case("sampling/scalar-filters", _scalar_filters),
    Case("sampling/bad-rows", _bad_rows),
    Case("sampling/verify", partial(chains, 9001, 4, F32, False)),
    Case("sampling/verify-greedy-drafts", partial(chains, 50, 3, F32, True)),
    Case("sampling/verify-bf16", partial(chains, 333, 7, BF16, False)),
    Case("sampling/verify-no-drafts", partial(chains, 100, 0, F32, False)),
    Case("sampling/penalties", partial(_penalties, 5000, F32, False)),
    Case("sampling/penalties-pooled-bf16", partial(_penalties, 2051, BF16, True)),
    Case("sampling/mask", partial(_masks, 5000, F32, False)),
    Case("sampling/mask-pooled-f16", partial(_masks, 2051, F16, True)),
    Case("sampling/bias", partial(_biases, 5000, F32)),
    Case("sampling/bias-bf16", partial(_biases, 2051, BF16)),
    Case("sampling/logprobs", partial(_logprobs, 9001, F32, 20)),
    Case("sampling/logprobs-whole-row", partial(_logprobs, 1031, F32, 1031)),
    Case("sampling/logprobs-large-bf16", partial(_logprobs, 151_936, BF16, 0)),
]
