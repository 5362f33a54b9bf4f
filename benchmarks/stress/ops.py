"""A random problem for each op but attention. Where rows or heads are independent, the reference sees a sample."""

from collections.abc import Callable
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import reference

from .problem import FLOATS, Draw, Expected, HostArray, Planning, Problem, describe, near

Arrays = dict[str, Any]


def _width(draw: Draw, most: int) -> int:
    """Whole 16-byte pieces or not, which selects the kernel."""
    return draw.shape.size(1, most // 8) * 8 + draw.form.pick(0, 0, 0, 3)


def merge(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, dim, count = form.pick(*FLOATS), form.pick(64, 128, 80, 7), shape.size(1, 40)
    rows = shape.size(1, elements // (count * 3 * dim))
    outs, lses = values.normal((count, rows, 3, dim), dtype), values.normal((count, rows, 3), "float32", 3)
    empty = values.rng.random(lses.shape) < 0.3
    outs[empty], lses[empty] = np.nan, -np.inf
    at = values.rows(rows, 200)
    out, lse = reference.merge_states(outs[:, at], lses[:, at])
    return Problem(
        describe("merge_states", dtype=dtype, shape=outs.shape),
        {"outs": outs, "lses": lses},
        lambda arrays, **where: bc.merge_states(**arrays, **where),
        [near(0, at, out, dtype), near(1, at, lse, "float32")],
    )


def append(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, heads, dim, size = form.pick(*FLOATS), form.pick(1, 3, 8), form.pick(64, 128, 40), form.pick(1, 3, 16)
    stored, pages = form.pick(dtype, "float8_e4m3fn", "int8"), shape.size(1, elements // (size * heads * dim))
    slots = values.rng.permutation(pages * size)[: shape.size(1, pages * size)]
    rows = {name: values.normal((len(slots), heads, dim), dtype) for name in "kv"}
    pools = {name: np.full((pages, size, heads, dim), np.array(5, stored)) for name in ("k_pages", "v_pages")}
    if stored == "int8":
        pools |= {name: np.full((pages, size, heads), 5, "bfloat16") for name in ("k_scale", "v_scale")}
    exact: dict[str, Any] = {name: x.copy() for name, x in pools.items()}
    at = values.rows(len(slots), 100)
    reference.append_kv(rows["k"][at], rows["v"][at], slots=slots[at], **exact)
    checked = np.divmod(np.append(slots[at], np.setdiff1d(np.arange(pages * size), slots)), size)

    def call(arrays: Arrays, **where: Any) -> Any:
        bc.append_kv(**arrays, **where)
        return [arrays[name] for name in pools]

    return Problem(
        describe("append_kv", dtype=dtype, stored=stored, pages=pools["k_pages"].shape, tokens=len(slots)),
        rows | pools | {"slots": slots},
        call,
        [Expected(index, checked, x[checked]) for index, x in enumerate(exact.values())],
    )


def sample(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, vocabulary = form.pick(*FLOATS), _width(draw, min(elements // 4, 200_000))
    rows = shape.size(1, min(elements // vocabulary, 2000))
    logits = values.normal((rows, vocabulary), dtype, values.pick(0.1, 2, 6))
    choices = {"temperature": [0, 0.7, 1, 1.5], "top_p": [1, 0.903, 0.307], "min_p": [0, 0, 0.05]}
    filters = {name: values.rng.choice(np.array(x, np.float32), rows) for name, x in choices.items()}
    filters["top_k"] = values.rng.choice(np.array([0, 1, 50, 900, 5000], np.int32), rows)
    # With a seed of its own, a row's draw does not depend on the rest.
    arrays = {"logits": logits, "seed": values.rng.integers(2**62, size=rows), **filters}
    at = values.rows(rows, max(200_000 // vocabulary, 4) // 4 + 2)
    exact = reference.sample(**{name: x[at] for name, x in arrays.items()})
    return Problem(
        describe("sample", dtype=dtype, shape=logits.shape),
        arrays,
        lambda arrays, **where: [bc.sample(**arrays, **where)],
        [Expected(0, at, exact)],
        Planning(
            lambda device: bc.SamplingPlan(rows, vocabulary, dtype=dtype, device=device),
            lambda plan, arrays, **where: plan.update(**filters, **where),
            lambda plan, arrays, **where: [plan.run(arrays["logits"], seed=arrays["seed"], **where)],
        ),
    )


def verify(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, drafts, vocabulary = form.pick(*FLOATS), shape.size(1, 7), _width(draw, min(elements // 16, 100_000))
    rows = shape.size(1, elements // 2 // (vocabulary * (drafts + 1)))
    logits = values.normal((rows, drafts + 1, vocabulary), "float32", 3)
    weights = np.exp(logits), np.exp(logits + values.normal(logits.shape, "float32", 0.5))[:, :drafts]
    target, draft = ((x / x.sum(axis=-1, keepdims=True)).astype(dtype) for x in weights)
    arrays = {"draft_probs": draft, "draft_ids": weights[1].argmax(axis=-1), "target_probs": target}
    arrays["seed"], at = values.rng.integers(2**62, size=rows), values.rows(rows, 6)
    exact = reference.verify_chain(**{name: x[at] for name, x in arrays.items()})
    return Problem(
        describe("verify_chain", dtype=dtype, shape=target.shape),
        arrays,
        lambda arrays, **where: bc.verify_chain(**arrays, **where),
        [Expected(index, at, x) for index, x in enumerate(exact)],
    )


def penalties(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, vocabulary = form.pick(*FLOATS), _width(draw, min(elements // 4, 200_000))
    rows = shape.size(1, min(elements // vocabulary, 500))
    logits, ids = values.normal((rows, vocabulary), dtype, 3), values.rng.integers(-1, vocabulary, (rows, 40))
    counts, at = values.rng.integers(0, 2, logits.shape, np.int32), values.rows(rows, 16)
    strengths: dict[str, Any] = {"repetition": 1.25, "frequency": 0.5, "presence": -0.125}
    counted = reference.count_tokens(counts[at], ids[at])

    def call(arrays: Arrays, **where: Any) -> Any:
        counts = bc.count_tokens(arrays["counts"], arrays["ids"], **where)
        return counts, bc.apply_penalties(arrays["logits"], counts, **strengths, **where)

    return Problem(
        describe("apply_penalties", dtype=dtype, shape=logits.shape),
        {"logits": logits, "counts": counts, "ids": ids},
        call,
        [Expected(0, at, counted), near(1, at, reference.apply_penalties(logits[at], counted, **strengths), dtype)],
    )


def sort(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, width = form.pick(*FLOATS, "int32", "int64"), shape.size(1, min(elements // 8, form.pick(1000, 400_000)))
    x = values.normal((shape.size(1, elements // 2 // width), width), dtype, 100)
    k, descending, at = shape.size(1, width), shape.chance(0.5), values.rows(len(x), 100_000 // width + 2)
    exact = (*reference.sort(x[at], descending), *reference.topk(x[at], k))
    return Problem(
        describe("sort and topk", dtype=dtype, shape=x.shape, k=k),
        {"x": x},
        lambda arrays, **where: (*bc.sort(arrays["x"], descending, **where), *bc.topk(arrays["x"], k, **where)),
        [Expected(index, at, result) for index, result in enumerate(exact)],
    )


def experts(draw: Draw) -> Problem:
    """A layer's chain of launches, from the router's logits to the sum."""
    form, shape, values, elements = draw
    dtype, transposed, count = form.pick(*FLOATS), form.chance(0.3), shape.size(2, min(elements >> 11, 128))
    side = int((elements // count) ** 0.5)
    n, k, topk = _width(draw, side), _width(draw, side), shape.size(1, min(count, 8))
    tokens = shape.size(1, elements // (topk * max(n, k, count)))
    x, weights = values.normal((tokens, k), dtype), values.normal((count, *((k, n) if transposed else (n, k))), dtype)
    logits = values.normal((tokens, count), "float32") + values.normal((count,), "float32", values.pick(0, 3))
    at = values.rows(tokens, 128)
    shares, ids = reference.topk_softmax(logits[at], topk)
    parts = reference.moe_gemm(x[at], weights, ids, shares, transposed)

    def call(arrays: Arrays, **where: Any) -> Any:
        shares, ids = bc.topk_softmax(arrays["logits"], topk, **where)
        routing = bc.moe_route(ids, count, **where)
        parts = bc.moe_gemm(arrays["x"], arrays["weights"], routing, shares, transposed, **where)
        return ids, parts, bc.moe_sum(parts, **where)

    return Problem(
        describe("moe_gemm", dtype=dtype, tokens=tokens, topk=topk, weights=weights.shape, transposed=transposed),
        {"x": x, "weights": weights, "logits": logits},
        call,
        [Expected(0, at, ids), near(1, at, parts, dtype), near(2, at, reference.moe_sum(parts), dtype, topk + 1)],
    )


def linear(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, k = form.pick(*FLOATS), _width(draw, min(elements >> 7, 8192))
    n = _width(draw, min(elements // k, 30_000))
    rows = shape.size(1, shape.pick(64, elements // max(n, k)))
    shapes = {"x": (rows, k), "weight": (n, k)}
    shapes |= {"residual": (rows, n)} if form.chance(0.5) else {}
    arrays, at = {name: values.normal(x, dtype) for name, x in shapes.items()}, values.rows(rows, 64)
    exact = reference.linear(**{name: x if name == "weight" else x[at] for name, x in arrays.items()})
    return Problem(
        describe("linear", dtype=dtype, **shapes),
        arrays,
        lambda arrays, **where: [bc.dense.linear(**arrays, **where)],
        [near(0, at, exact, dtype)],
    )


def dense(draw: Draw) -> Problem:
    form, shape, values, elements = draw
    dtype, heads, dim = form.pick(*FLOATS), form.pick(1, 9, 32), form.pick(64, 128, 6)
    width = heads * dim
    tokens = shape.size(1, elements // 2 // width)
    table, weight = values.normal((50, width), dtype), values.normal((width,), dtype)
    up, ids = values.normal((tokens, width), dtype), values.rng.integers(0, 50, tokens)
    angles, at = bc.dense.rope_table(100.0 ** (-np.arange(0, dim, 2) / dim), 50), values.rows(tokens, 64)
    x = table[ids[at]]

    def call(arrays: Arrays, **where: Any) -> Any:
        x = bc.dense.embedding(arrays["ids"], arrays["table"], **where)
        return (
            bc.dense.cast(x, "float32", **where),
            bc.dense.rms_norm(x, arrays["weight"], **where),
            bc.dense.silu_gate(x, arrays["up"], **where),
            bc.dense.rope(x.reshape(-1, heads, dim), arrays["ids"], arrays["angles"], **where),
        )

    turned = reference.rope(x.reshape(-1, heads, dim), ids[at], angles)
    exact = x.astype(np.float64), reference.rms_norm(x, weight), reference.silu_gate(x, up[at]), turned
    return Problem(
        describe("dense", dtype=dtype, shape=(tokens, heads, dim)),
        {"table": table, "ids": ids, "weight": weight, "up": up, "angles": angles},
        call,
        [near(index, at, result, dtype) for index, result in enumerate(exact)],
    )


def _sequences(draw: Draw, token_elements: int, state_elements: int) -> tuple[int, int, dict[str, HostArray]]:
    """The tokens, the rows of the pool, and a packed batch of which some sequences are skipped or start afresh."""
    _, shape, values, elements = draw
    count = shape.size(1, min(elements // state_elements, 300))
    tokens = count if shape.chance(0.2) else shape.size(count, min(elements // token_elements, 4000))
    slots = np.where(values.rng.random(count) < 0.1, -1, values.rng.permutation(count + 2)[:count])
    lens = np.ones(count, np.int64) if tokens == count else values.shares(tokens, count)
    return tokens, count + 2, {"lens": lens, "state_indices": slots, "has_state": values.rng.random(count) < 0.7}


def _recurrent(
    draw: Draw, op: str, arrays: dict[str, HostArray], batch: dict[str, HostArray], axes: dict[str, int]
) -> Problem:
    """One head or channel is checked. `axes` says where each array has them, and the first array's is the output's."""
    lead = next(iter(axes))
    heads = arrays[lead].shape[axes[lead]]
    head = int(draw.values.rng.integers(heads))
    own = {name: x.take([head * x.shape[axes[name]] // heads], axes[name]) for name, x in arrays.items()}
    exact, dtype = getattr(reference, op)(**own, **batch), arrays[lead].dtype
    places = [(*[slice(None)] * axis, [head]) for axis in (axes[lead], 1)]
    return Problem(
        describe(op, dtype=dtype, shape=arrays[lead].shape, state=arrays["state"].shape),
        arrays | batch,
        lambda arrays, **where: getattr(bc, op)(**arrays, **where),
        [near(index, places[index], exact[index], dtype, 4) for index in range(2)],
    )


def scan(draw: Draw) -> Problem:
    form, normal = draw.form, draw.values.normal
    dtype, groups, (p, n) = form.pick(*FLOATS), form.pick(1, 2), form.pick((64, 128), (24, 16), (5, 37))
    heads = groups * form.pick(1, 3, 8)
    tokens, pool, batch = _sequences(draw, heads * max(p, n), heads * p * n)
    shapes = {"x": (heads, p), "dt": (heads,), "b": (groups, n), "c": (groups, n)}
    arrays = {name: normal((1, tokens, *shape), dtype) for name, shape in shapes.items()}
    arrays |= {name: normal((heads,), "float32") for name in ("a", "d", "dt_bias")}
    arrays |= {"a": -np.exp(arrays["a"] - 2), "state": normal((pool, heads, p, n), "float32")}
    axes = dict.fromkeys(shapes, 2) | {"a": 0, "d": 0, "dt_bias": 0, "state": 1}
    return _recurrent(draw, "selective_scan", arrays, batch, axes)


def delta_rule(draw: Draw) -> Problem:
    form, values = draw.form, draw.values
    dtype, key_heads, (k, v) = form.pick(*FLOATS), form.pick(1, 2, 8), form.pick((128, 128), (72, 40), (21, 7))
    heads = key_heads * form.pick(1, 2)
    tokens, pool, batch = _sequences(draw, heads * k, heads * k * v)
    keys = values.normal((1, tokens, key_heads, k), "float32")
    arrays = {
        "v": values.normal((1, tokens, heads, v), dtype),
        "q": values.normal(keys.shape, dtype),
        "k": (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).astype(dtype),
        "g": -values.pick(0.01, 1) * values.rng.random((1, tokens, heads), np.float32),
        "beta": values.rng.random((1, tokens, heads)).astype(dtype),
        "state": values.normal((pool, heads, k, v), "float32"),
    }
    return _recurrent(draw, "gated_delta_rule", arrays, batch, dict.fromkeys(arrays, 2) | {"state": 1})


def convolution(draw: Draw) -> Problem:
    dtype, width, channels = draw.form.pick(*FLOATS), draw.form.pick(4, 4, 2, 7), _width(draw, draw.elements >> 10)
    tokens, pool, batch = _sequences(draw, channels, channels * width)
    shapes = {"x": (1, channels, tokens), "weight": (channels, width), "state": (pool, channels, width)}
    arrays = {name: draw.values.normal(shape, dtype) for name, shape in shapes.items()}
    return _recurrent(draw, "causal_conv1d", arrays, batch, {"x": 1, "weight": 0, "state": 1})


OPS: list[Callable[[Draw], Problem]] = [
    experts,
    sample,
    delta_rule,
    linear,
    sort,
    scan,
    append,
    merge,
    verify,
    penalties,
    dense,
    convolution,
]
