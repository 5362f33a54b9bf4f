import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import baracuda as bc

NAN, INF = np.nan, np.inf


def test_known_orders(device):
    row = np.float32([2, NAN, -0.0, -INF, 0, 2, -NAN, -3, INF])
    for ops, options in ((bc, {"device": device}), (bc.reference, {})):
        assert ops.argsort(row, **options).tolist() == [3, 7, 2, 4, 0, 5, 8, 1, 6]
        assert ops.argsort(row, True, **options).tolist() == [1, 6, 8, 0, 5, 2, 4, 7, 3]
        assert ops.topk(row, 4, **options)[1].tolist() == [1, 6, 8, 0]


def test_a_nan_router_row_gives_distinct_ids(device):
    logits = np.float32([[0, 3, 1, 2], [NAN] * 4, [-INF] * 4, [-INF, -INF, 5, -INF], [INF, 0, 0, INF]])
    top = 1 / (1 + np.exp(-1))
    for weights, ids in (bc.topk_softmax(logits, 2, device=device), bc.reference.topk_softmax(logits, 2)):
        assert ids.tolist() == [[1, 3], [0, 1], [0, 1], [2, 0], [0, 3]]
        np.testing.assert_allclose(weights, [[top, 1 - top], [NAN, NAN], [0, 0], [1, 0], [0.5, 0.5]], atol=1e-6)


def test_without_renormalize_the_softmax_is_over_the_whole_row(device):
    weights, ids = bc.topk_softmax(np.log([[1, 4, 2, 3]]).tolist(), 2, renormalize=False, device=device)
    assert ids.tolist() == [[1, 3]] and (weights.dtype, ids.dtype) == (np.float32, np.int32)
    np.testing.assert_allclose(weights, [[0.4, 0.3]], atol=1e-6)


def test_64_bit_keys_that_differ_in_either_word(device):
    integers = [2**62 + 1, -1, 2**62, 2**32, -(2**32), 2**32 - 1, -(2**63)]
    floats = [1 + 2**-52, 1.0, -1.0, -1 - 2**-52, 5e-324, 0.0, 1e300]
    for row in (integers, floats):
        assert bc.sort(row, device=device)[0].tolist() == sorted(row)


@settings(max_examples=30)
@given(
    outer=st.lists(st.integers(0, 3), max_size=2),
    width=st.integers(0, 70) | st.sampled_from([511, 513, 1025, 1792, 1793, 3584, 3585, 4352, 8704, 8705, 18000]),
    step=st.sampled_from([1, 2, -1]),
    kept=st.floats(0, 1),
)
def test_negative_values_at_any_width_rank_and_stride(device, outer, width, step, kept):
    stored = np.random.default_rng(width).integers(-50, 0, (*outer, width * abs(step) + 1)).astype(np.float32)
    x, host = (array[..., 1:][..., ::step] for array in (device.array(stored), stored))
    k = int(kept**4 * width)
    for got, wanted in ((bc.sort(x), bc.reference.sort(host)), (bc.topk(x, k), bc.reference.topk(host, k))):
        np.testing.assert_array_equal(got[0], wanted[0])
        np.testing.assert_array_equal(got[1], wanted[1])


def test_in_place_changes_the_view_and_nothing_beside_it(device):
    host = np.uint8([[9, 3, 2, 1, 0], [9, 5, 7, 6, 0]])
    for whole in (device.array(host.copy()), host.copy()):
        view = whole[:, 1:4]
        values, indices = bc.sort(view, in_place=True, device=device)
        assert values is view and np.asarray(indices).tolist() == [[2, 1, 0], [0, 2, 1]]
        assert np.asarray(whole).tolist() == [[9, 1, 2, 3, 0], [9, 5, 6, 7, 0]]


def test_indices_may_overwrite_their_keys(device):
    host = np.random.default_rng(0).integers(-9, 9, (2, 9000), np.int32)
    x = device.array(host.copy())
    np.testing.assert_array_equal(bc.argsort(x, out=x), bc.reference.argsort(host))


def test_rows_go_in_groups_that_fit_a_binding(with_binding_limit):
    host = np.random.default_rng(0).standard_normal((7, 5001)).astype(np.float16)
    x = with_binding_limit(100_000).array(host)
    for got, wanted in zip(bc.sort(x), bc.reference.sort(host), strict=True):
        np.testing.assert_array_equal(got, wanted)


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        ("argsort", (1.0,), {}, r"x \[\.\.\., width\]"),
        ("argsort", (X, -1), {}, "descending to be True or False, got -1"),
        ("argsort", (X,), {"out": X}, "int32"),
        ("argsort", (np.broadcast_to(np.float32(0), 2**29 + 1),), {}, "at most 536870912"),
        ("sort", (X > 0,), {}, "got bool"),
        ("sort", ([2, 1],), {"in_place": True}, "can be written"),
        ("sort", (X,), {"in_place": True, "out": (X, None)}, "in_place"),
        ("sort", (X,), {"out": X}, "tuple of 2"),
        ("sort", (np.int32([2, 1]),), {"out": (np.int32([0, 0]),) * 2}, "two arrays"),
        ("topk", (X, 4), {}, "from 0 to the width, 3, got 4"),
        ("topk", (X, 1.5), {}, "integer"),
        ("topk_sigmoid", (np.ones(1025), 1), {}, "at most 1024"),
        ("topk_sigmoid", (X, 1), {"groups": 2}, "divide 3 experts"),
        ("topk_sigmoid", (X, 1), {"top_groups": 2}, "top_groups <= groups"),
        ("topk_sigmoid", (X, 1), {"groups": 3, "top_groups": 1}, "at least two experts"),
        ("topk_sigmoid", (np.ones(8), 3), {"groups": 4, "top_groups": 1}, "the 2 experts of the top groups"),
        ("topk_sigmoid", (X, 1), {"bias": [0, 0]}, r"bias of shape \(3,\)"),
        ("topk_softmax", (X, -1), {}, "got -1"),
    ],
)
def test_bad_input_is_refused(device, op, arguments, options, message):
    with pytest.raises(bc.InvalidInput, match=f"{op}: .*{message}"):
        getattr(bc, op)(*arguments, **options, device=device)
