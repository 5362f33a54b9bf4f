import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import baracuda as bc


def test_known_values(device):
    f32 = np.float32
    assert bc.dense.embedding([1, 0], f32([[1, 2], [3, 4]]), device=device).tolist() == [[3, 4], [1, 2]]
    assert bc.dense.rms_norm(f32([1, 7]), f32([5, 10]), eps=0, device=device) == pytest.approx([1, 14])
    assert bc.dense.silu_gate(f32([0, 200]), f32([3, 2]), device=device) == pytest.approx([0, 400])
    quarter_turns = bc.dense.rope_table([np.pi / 2], 3)
    turned = bc.dense.rope(f32([[[1, 2]]] * 3), [0, 1, 2], quarter_turns, device=device)
    np.testing.assert_allclose(turned[:, 0], [[1, 2], [-2, 1], [-1, -2]], atol=1e-6)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "sigmoid"])
def test_the_activations_are_torchs(activation):
    torch = pytest.importorskip("torch")
    gate, options = np.linspace(-9, 9, 101), {"approximate": "tanh"} if activation == "gelu_tanh" else {}
    wanted = getattr(torch.nn.functional, activation.removesuffix("_tanh"))(torch.from_numpy(gate), **options)
    np.testing.assert_allclose(bc.reference.glu(gate, np.ones(101), activation=activation), wanted, atol=1e-12)


def test_partial_and_interleaved_quarter_turns():
    x, table = np.float32([[[1, 2, 3, 4, 5, 6]]]), bc.dense.rope_table([np.pi / 2, 0], 2)
    for interleaved, wanted in [(False, [-3, 2, 1, 4, 5, 6]), (True, [-2, 1, 3, 4, 5, 6])]:
        got = bc.dense.rope(x, [1], table, rotary_dim=4, interleaved=interleaved, device="cpu")
        assert got[0, 0] == pytest.approx(wanted)


@settings(max_examples=12)
@given(outer=st.lists(st.integers(0, 3), max_size=3), step=st.sampled_from([1, 2]))
def test_any_rank_stride_or_empty_axis(device, outer, step):
    rng = np.random.default_rng(0)
    wide = rng.standard_normal((*outer, 8 * step)).astype(np.float32)
    x, host, weight = device.array(wide)[..., ::step], wide[..., ::step], np.arange(8, dtype=np.float32)
    np.testing.assert_allclose(bc.dense.rms_norm(x, weight), bc.reference.rms_norm(host, weight), atol=1e-5)
    np.testing.assert_allclose(bc.dense.silu_gate(x, x), bc.reference.silu_gate(host, host), atol=1e-5)
    for interleaved in (False, True):
        wanted = bc.reference.glu(host, interleaved=interleaved)
        np.testing.assert_allclose(bc.dense.glu(x, interleaved=interleaved), wanted, atol=1e-5)
    np.testing.assert_allclose(bc.dense.soft_cap(x, 2), 2 * np.tanh(host / 2), atol=1e-5)
    ids, table = rng.integers(0, 5, outer), rng.standard_normal((5, 8)).astype(np.float32)
    np.testing.assert_array_equal(bc.dense.embedding(ids, table, device=device), table[ids])


X = np.ones((2, 1, 4), np.float32)
TABLE = np.ones((3, 4), np.float32)


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        ("embedding", ([3], TABLE), {}, "ids from 0 to 2, got 3"),
        ("embedding", ([0.5], TABLE), {}, "integers"),
        ("embedding", ([0], (TABLE, TABLE[:, :2])), {}, "same D"),
        ("rms_norm", (X, TABLE[0, :3]), {}, r"weight of shape \(4,\)"),
        ("rms_norm", (X, TABLE[0]), {"eps": -1}, "eps"),
        ("rms_norm", (X, TABLE[0]), {"residual": TABLE}, "residual of shape"),
        ("rms_norm", (np.ones(32769, np.float32),) * 2, {}, "at most 32768"),
        ("rope", (X, [0, 3], TABLE), {}, "positions from 0 to 2"),
        ("rope", (X[..., :3], [0, 1], TABLE), {}, "even D"),
        ("silu_gate", (X, X.astype(np.float16)), {}, "shape and dtype"),
        ("embedding", ([0], TABLE), {"scale": np.inf}, "scale"),
        ("rms_norm", (X, TABLE[:2]), {}, r"\[H, D\]"),
        ("rms_norm", (X, TABLE[0]), {"x_scale": 2}, "a residual"),
        ("rms_norm", (X, TABLE[0]), {"gate_first": True}, "a gate"),
        ("rms_norm", (X, TABLE[0]), {"gate": TABLE}, "gate of x's shape"),
        ("rope", (X, [0, 1], TABLE), {"rotary_dim": 6}, "rotary_dim of at most 4"),
        ("rope", (X, [0, 1], TABLE), {"rotary_dim": 2}, r"\[positions, 2\]"),
        ("glu", (X,), {"activation": "relu"}, "activation"),
        ("glu", (X,), {"activation": "gelu", "alpha": 2}, "alpha only"),
        ("glu", (X,), {"limit": 0}, "limit to be positive"),
        ("glu", (X[..., :3],), {}, "holds both"),
        ("glu", (X, X), {"interleaved": True}, "up=None"),
        ("soft_cap", (X, np.nan), {}, "cap"),
        ("cast", (X, "int8"), {}, "got int8"),
    ],
)
def test_bad_input_is_refused(device, op, arguments, options, message):
    with pytest.raises(bc.InvalidInput, match=f"{op}: .*{message}"):
        getattr(bc.dense, op)(*arguments, **options, device=device)


def test_an_input_that_needs_a_cast_is_cast_before_it_is_read(device):
    table = np.arange(40, dtype=np.float32).reshape(5, 8)
    ids, x = device.array(np.int64([3, 1])), np.ones((2, 1, 8), np.float32)
    np.testing.assert_array_equal(bc.dense.embedding(ids, device.array(table)), table[[3, 1]])
    np.testing.assert_allclose(bc.dense.rope(device.array(x), ids, table), bc.reference.rope(x, [3, 1], table))
