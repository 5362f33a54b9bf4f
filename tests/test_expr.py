"""Traced expressions mean what the same Python means on plain numbers."""

import math

import numpy as np
import pytest

from baracuda import expr
from baracuda.errors import InvalidInput


def in_place(score, head, q_pos, kv_pos):
    score += head
    score *= 0.5
    return score


FUNCTIONS = {
    "constant": lambda s, h, q, k: 1,
    "arithmetic": lambda s, h, q, k: -s * 2 + h / 4 - (q - k) * np.float32(0.125) + np.int64(1),
    "floor-division": lambda s, h, q, k: (q - k) // 3 + (q - k) // -2 + 7 // (h + 1),
    "remainder": lambda s, h, q, k: (q - k) % 3 + (q - k) % -4 + k % (h + 1),
    "float-floor-division": lambda s, h, q, k: (q - k) * 1.5 // 3.0 + (q - k) % -2.5,
    "constant-powers": lambda s, h, q, k: s**3 / 9 + (h + 1) ** -2 + abs(s) ** 0.5 + k**0 - (q - k) ** 2 / 40,
    "variable-powers": lambda s, h, q, k: 2**-h + (-1) ** k + k % 2**h + 2.0 ** (-8 * (h + 1) / 4) + (q - k) ** (h % 2),
    "comparisons": lambda s, h, q, k: (q > k) + (q >= k) + (s < 0) - (h <= 1) + 2 * (h == k) - (q != k) * 0.5,
    "logic": lambda s, h, q, k: np.where((q >= k) & (h != 1) | (k == 0) ^ (s > 1), s, np.logical_not(h)),
    "bits": lambda s, h, q, k: (q & 3) + (k | h) % 4 + (q ^ k) % 3 + ~h,
    "functions": lambda s, h, q, k: expr.exp(s / 4) + expr.tanh(s) + expr.log(k + 1) + expr.sqrt(h) + abs(q - k) / 4,
    "limits": lambda s, h, q, k: expr.minimum(s, h) + expr.maximum(q - k, -1) / 4 + np.clip(s, -1, 1) + np.floor(k / 4),
    "large-tanh": lambda s, h, q, k: np.tanh(s * 1e6) + np.tanh(s / 1e4) * 1e4,
    "hidden": lambda s, h, q, k: expr.where((q - k) % 3 == 0, s, -math.inf) * 0.5 + 1,
    "hidden-by-log": lambda s, h, q, k: s + np.log((q >= k) * 1.0) / 2,
    "in-place": in_place,
}
HEADS, Q_LEN, KV_LEN = 4, 5, 8
SCORES = np.random.default_rng(0).uniform(-3, 3, (HEADS, Q_LEN, KV_LEN)).astype(np.float32)


def by_python(function):
    expected = np.zeros(SCORES.shape)
    with np.errstate(divide="ignore"):
        for h, q, k in np.ndindex(SCORES.shape):
            expected[h, q, k] = function(float(SCORES[h, q, k]), h, q, k)
    return expected


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-6)])
def test_evaluation_follows_python(name, dtype, tolerance):
    result = expr.trace(FUNCTIONS[name]).evaluate(SCORES.astype(dtype), *np.ogrid[:HEADS, :Q_LEN, :KV_LEN])
    assert (result.dtype, result.shape) == (dtype, SCORES.shape)
    np.testing.assert_allclose(result, by_python(FUNCTIONS[name]), atol=tolerance, rtol=tolerance)


def test_a_squared_distance_does_not_wrap():
    assert expr.trace(lambda s, h, q, k: -((q - k) ** 2) / 2).evaluate(0.0, 0, 100_000, 0) == -5e9
    assert expr.trace(lambda s, h, q, k: (q - k) * (q - k) < 100).evaluate(0.0, 0, 65536, 0) == 0


def test_equality_is_by_structure():
    def scaled(factor):
        return expr.trace(lambda score, head, q_pos, kv_pos: score * factor)

    assert len({scaled(2), scaled(2.0), scaled(np.float32(2)), scaled(3), expr.trace(scaled(3))}) == 2


def test_a_shared_value_is_computed_once():
    def doubled(score, head, q_pos, kv_pos):
        for _ in range(60):
            score = score + score
        return score

    assert len(expr.trace(doubled).source("cuda").splitlines()) == 62


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda s, h, q, k: s if q > k else 0, r"np\.where"),
        (lambda s, h, q, k: 0 < q < k, r"\(a < b\) & \(b < c\)"),
        (lambda s, h, q, k: max(s, 0), r"np\.maximum"),
        (lambda s, h, q, k: math.exp(s), r"np\.exp"),
        (lambda s, h, q, k: np.arange(4.0)[h], "alibi_slopes"),
        (lambda s, h, q, k: [1, 2][h], "indexing"),
        (lambda s, h, q, k: s + np.ones(3), "single number"),
        (lambda s, h, q, k: np.sin(s), r"np\.sin cannot be traced; write it with"),
        (lambda s, h, q, k: np.sum(s), r"np\.sum cannot be traced"),
        (lambda s, h, q, k: s.tanh(), r"np\.tanh"),
        (lambda s, h, q, k: s > 0 & s < 1, "bracket each side"),
        (lambda s, h, q, k: q // 0, "by zero"),
        (lambda s, h, q, k: None, "single number"),
        (lambda s, batch, h, q, k: s, r"\(score, head, q_pos, kv_pos\)"),
        ("score * 2", "expected a function"),
    ],
)
def test_what_cannot_be_traced_is_explained(function, advice):
    with pytest.raises(InvalidInput, match=advice):
        expr.trace(function)
