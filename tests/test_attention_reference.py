"""The reference against torch's attention, and its variants against formulas written out element by element."""

import math

import numpy as np
import pytest

from baracuda import masks
from baracuda.layouts import PageTable
from baracuda.ops.attention import reference


def inputs(q_len=5, kv_len=9, heads=4, kv_heads=2, dim=8, v_dim=16, batch=()):
    rng = np.random.default_rng(0)
    shapes = (q_len, heads, dim), (kv_len, kv_heads, dim), (kv_len, kv_heads, v_dim)
    return [rng.standard_normal((*batch, *shape)) for shape in shapes]


@pytest.mark.parametrize("variant", ["full", "causal", "causal-on-prefix", "scaled", "masked", "alibi"])
def test_against_torch(variant):
    torch = pytest.importorskip("torch")
    q, k, v = inputs(q_len=9 if variant == "causal" else 5, batch=(2,))
    visible = np.random.default_rng(1).random((5, 9)) < 0.6
    slopes, distance = np.array([0.5, 0.25, 0.125, 1.0]), abs(np.arange(4, 9)[:, None] - np.arange(9))
    ours, theirs = {
        "full": ({}, {}),
        "causal": ({"causal": True}, {"is_causal": True}),
        "causal-on-prefix": ({"causal": True}, {"attn_mask": torch.ones(5, 9, dtype=torch.bool).tril(4)}),
        "scaled": ({"scale": 0.9}, {"scale": 0.9}),
        "masked": ({"mask": masks.BlockMask.from_dense(visible, 4)}, {"attn_mask": torch.tensor(visible)}),
        "alibi": ({"alibi_slopes": slopes}, {"attn_mask": torch.tensor(-slopes[:, None, None] * distance)}),
    }[variant]
    tensors = [torch.tensor(x).transpose(1, 2) for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True, **theirs).transpose(1, 2)
    np.testing.assert_allclose(reference.attention(q, k, v, **ours), expected.numpy(), atol=1e-12)


Q_POS, KV_POS = [7, 9, 9, 3, 20], [0, 1, 2, 4, 8, 9, 9, 10, 19]
SLOPES, SINKS = [0.5, 0.25, 0.125, 1.0], [1.0, -2.0, 0.0, 3.0]
# Options, and the logit of head h for query i (at p = i + 4) and key j from the scaled score s; None is hidden.
FORMULAS = {
    "window": ({"window_left": 2, "window_right": 1}, lambda s, h, i, j: s if i + 2 <= j <= i + 5 else None),
    "causal-window": ({"causal": True, "window_left": 0}, lambda s, h, i, j: s if j == i + 4 else None),
    "switched-off": ({"window_left": -1, "soft_cap": 0, "mask": None}, lambda s, h, i, j: s),
    "soft-cap": ({"soft_cap": 0.7}, lambda s, h, i, j: 0.7 * math.tanh(s / 0.7)),
    "alibi": ({"alibi_slopes": SLOPES}, lambda s, h, i, j: s - SLOPES[h] * abs(i + 4 - j)),
    "sinks": ({"sinks": SINKS, "causal": True}, lambda s, h, i, j: s if j <= i + 4 else None),
    "sinks-alone": ({"sinks": SINKS, "score_mod": lambda s, h, p, j: -math.inf}, lambda s, h, i, j: None),
    "tall-mask": ({"mask": masks.sliding(9, 1, causal=False)}, lambda s, h, i, j: s if abs(i + 4 - j) <= 1 else None),
    "positions": (
        {"q_positions": Q_POS, "kv_positions": KV_POS, "causal": True, "window_left": 5, "alibi_slopes": SLOPES},
        lambda s, h, i, j: (
            s - SLOPES[h] * abs(Q_POS[i] - KV_POS[j]) if j <= i + 4 and Q_POS[i] - KV_POS[j] <= 5 else None
        ),
    ),
    "order": (
        {"soft_cap": 2.0, "alibi_slopes": SLOPES, "score_mod": lambda s, h, p, j: s * (h + 1) + (p - j) % 3},
        lambda s, h, i, j: (2 * math.tanh(s / 2) - SLOPES[h] * abs(i + 4 - j)) * (h + 1) + (i + 4 - j) % 3,
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_against_formulas(name):
    options, logit = FORMULAS[name]
    q, k, v = inputs()
    out, lse = reference.attention(q, k, v, return_lse=True, **options)
    for i, h in np.ndindex(5, 4):
        logits = {j: logit(q[i, h] @ k[j, h // 2] / math.sqrt(8), h, i, j) for j in range(9)}
        weights = {j: math.exp(x) for j, x in logits.items() if x is not None}
        total = sum(weights.values()) + (math.exp(SINKS[h]) if "sinks" in options else 0)
        expected = sum(weight / total * v[j, h // 2] for j, weight in weights.items())
        np.testing.assert_allclose(out[i, h], expected, atol=1e-12)
        assert lse[i, h] == pytest.approx(math.log(total) if total else -math.inf)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("scale_shape", [(), (2,), (4, 3, 2)])
def test_every_way_to_address_keys_agrees(layout, scale_shape):
    q, k, v = inputs(kv_len=12)
    scale = np.random.default_rng(1).random(scale_shape) + 0.5
    pools = [x.reshape(4, 3, 2, -1) for x in (k, v)]
    tokens = [[9, 10, 11, 0, 1], [], [3, 4]]
    qs = [q[:2], q[2:3], q[3:]]
    ks, vs = ([(pool * scale[..., None]).reshape(12, 2, -1)[at] for at in tokens] for pool in pools)
    expected = np.concatenate([reference.attention(*x, causal=True) for x in zip(qs, ks, vs, strict=True)])

    def laid_out(x):
        return x.swapaxes(-2, -3) if layout == "HND" else x

    scale = laid_out(scale[..., None])[..., 0] if scale.ndim > 1 else scale
    table, options = PageTable([[3, 0], [], [1, 2]], [5, 0, 2], 3), {"causal": True, "layout": layout}
    for op in (reference.paged_attention, reference.cascade_attention):
        paged = op(q, *map(laid_out, pools), table, [2, 1, 2], k_scale=scale, v_scale=scale, **options)
        np.testing.assert_allclose(paged, expected)
    packed = [laid_out(np.concatenate(x)) for x in (ks, vs)]
    np.testing.assert_allclose(reference.ragged_attention(q, *packed, [2, 1, 2], [5, 0, 2], **options), expected)
    listed = reference.ragged_attention(qs, list(map(laid_out, ks)), list(map(laid_out, vs)), **options)
    np.testing.assert_allclose(np.concatenate(listed), expected)
