import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import baracuda as bc
from baracuda.conformance.cases.recurrent import PROBLEMS, conv_problem, delta_problem, scan_problem
from baracuda.dtypes import BF16, F16, F32
from baracuda.ops.recurrent.sequences import PIECE

each_op = pytest.mark.parametrize("op", PROBLEMS)
each_chunked_op = pytest.mark.parametrize("op", ["selective_scan", "gated_delta_rule"])
# bf16 takes long sequences to the tensor cores, where there are any.
each_type = pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
BY_TOKEN = {
    "selective_scan": ("x", "dt", "b", "c"),
    "gated_delta_rule": ("q", "k", "v", "g", "beta"),
    "causal_conv1d": ("x",),
}


def tokens_of(op, span):
    return np.s_[..., span] if op == "causal_conv1d" else np.s_[:, span]


def cut(op, problem, span):
    return problem | {name: problem[name][tokens_of(op, span)] for name in BY_TOKEN[op]}


def on_device(device, problem):
    return {name: device.array(x) if isinstance(x, np.ndarray) else x for name, x in problem.items()}


def assert_close(results, expected, dtype=F32):
    for got, wanted in zip(results, expected, strict=True):
        got, share = np.asarray(got).astype(np.float64), {F32: 1e-5, F16: 2e-3, BF16: 1.6e-2}[dtype]
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, 0, share * np.abs(wanted).max(initial=0), equal_nan=False)


def check(op, problem, device, dtype=F32):
    assert_close(getattr(bc, op)(**on_device(device, problem)), getattr(bc.reference, op)(**problem), dtype)


@each_op
@each_type
@settings(max_examples=6)
@given(cuts=st.lists(st.integers(0, 140), min_size=1, max_size=3))
def test_a_sequence_may_be_split_anywhere(device, op, dtype, cuts):
    problem = PROBLEMS[op](2, 140, dtype) | {"state": None}
    whole, last = getattr(bc.reference, op)(**problem)
    for span in map(slice, [0, *sorted(cuts)], [*sorted(cuts), 140]):
        y, problem["state"] = getattr(bc, op)(**cut(op, problem, span), device=device)
        assert_close([y], [whole[tokens_of(op, span)]], dtype)
    assert_close([problem["state"]], [last], dtype)


@each_op
@settings(max_examples=10)
@given(lens=st.lists(st.integers(0, 70), max_size=5), seed=st.integers(0, 99), resident=st.booleans())
def test_a_ragged_batch_is_its_sequences_one_by_one(device, op, lens, seed, resident):
    random, problem = np.random.default_rng(seed), PROBLEMS[op](1, sum(lens), BF16, pool=6)
    slots, has_state = random.permutation(7)[: len(lens)] - 1, random.random(len(lens)) < 0.7
    batching = {"lens": np.array(lens, np.int64), "state_indices": slots, "has_state": has_state}
    y, pool = getattr(bc, op)(**on_device(device, problem), **(on_device(device, batching) if resident else batching))
    wanted_y, wanted_pool = np.zeros(y.shape), problem["state"].astype(np.float64)
    for end, length, slot, resumes in zip(np.cumsum(lens), lens, slots, has_state, strict=True):
        if slot >= 0:
            span = slice(end - length, end)
            alone = cut(op, problem, span) | {"state": problem["state"][[slot]] if resumes else None}
            wanted_y[tokens_of(op, span)], wanted_pool[[slot]] = getattr(bc.reference, op)(**alone)
    assert_close([y, pool], [wanted_y, wanted_pool], BF16)
    unused = np.setdiff1d(range(6), slots)
    np.testing.assert_array_equal(pool.numpy()[unused], problem["state"][unused])


@pytest.mark.parametrize("stale", [7, np.nan])
def test_a_stale_slot_is_not_read(device, stale):
    pool = np.full((2, 1, 2, 2), stale, F32)
    q, v = [[[[1, 0]]]], [[[[2, 3]]]]
    out, state = bc.gated_delta_rule(
        q, q, v, [[[0]]], [[[0.5]]], pool, state_indices=[1], has_state=[False], device=device
    )
    assert out.tolist() == [[[[1, 1.5]]]] and state is pool
    np.testing.assert_array_equal(pool[:, 0], [np.full((2, 2), stale), [[1, 1.5], [0, 0]]])


@each_op
@each_type
@pytest.mark.parametrize("spoilt", [0, 1])
def test_nan_in_one_sequence_does_not_reach_another(device, op, dtype, spoilt):
    problem, spans = PROBLEMS[op](1, 75, dtype, pool=2) | {"lens": [37, 38]}, (slice(37), slice(37, 75))
    clean = [x.numpy() for x in getattr(bc, op)(**on_device(device, problem))]
    problem["state"][spoilt] = np.nan
    for name in BY_TOKEN[op]:
        problem[name][tokens_of(op, spans[spoilt])] = np.nan
    y, state = getattr(bc, op)(**problem, device=device)
    kept = tokens_of(op, spans[1 - spoilt])
    assert (y[kept] == clean[0][kept]).all() and (state[1 - spoilt] == clean[1][1 - spoilt]).all()


@each_op
def test_drafts_leave_their_shared_state_alone(device, op):
    problem = PROBLEMS[op](3, 4, F32, pool=2) | {"state_indices": [1, 1, 0], "update_state": False}
    check(op, problem, device)
    before = problem["state"].copy()
    problem["state"].flags.writeable = False
    assert getattr(bc, op)(**problem, device=device)[1] is problem["state"]
    np.testing.assert_array_equal(problem["state"], before)


@each_op
@pytest.mark.parametrize("update_state", [False, True])
def test_out_may_be_an_input_and_takes_the_final_state(device, op, update_state):
    problem = PROBLEMS[op](2, 30, F32)
    placed, wanted = on_device(device, problem), getattr(bc.reference, op)(**problem)
    out = placed["v" if op == "gated_delta_rule" else "x"], device.zeros(problem["state"].shape)
    got = getattr(bc, op)(**placed, update_state=update_state, out=out)
    assert got[0] is out[0] and got[1] is out[1]
    assert_close([*got, placed["state"]], [*wanted, wanted[1] if update_state else problem["state"]])


@each_op
@each_type
def test_strided_views(device, op, dtype):
    problem = PROBLEMS[op](2, 30, dtype)
    arrays = {name: x for name, x in problem.items() if isinstance(x, np.ndarray)}
    pairs = {name: device.array(np.stack([np.full_like(x, np.nan), x], axis=-1)) for name, x in arrays.items()}
    got = getattr(bc, op)(**problem | {name: x[..., 1] for name, x in pairs.items()})
    assert_close(got, getattr(bc.reference, op)(**problem), dtype)
    assert np.isnan(pairs["state"].numpy()[..., 0]).all()


def test_a_transposed_x_gives_a_transposed_y(device):
    problem = conv_problem(2, 30, F32)
    x = device.array(problem["x"].mT).transpose(0, 2, 1)
    got = bc.causal_conv1d(**on_device(device, problem) | {"x": x})
    assert got[0].strides == x.strides
    assert_close(got, bc.reference.causal_conv1d(**problem))


@each_op
@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_nothing_to_do(device, op, batch, tokens):
    check(op, PROBLEMS[op](batch, tokens, F32), device)
    check(op, PROBLEMS[op](batch, tokens, F32) | {"state": None}, device)


@each_op
@pytest.mark.parametrize("update_state", [False, True])
def test_a_sequence_longer_than_one_dispatch(wgpu, op, update_state):
    problem = PROBLEMS[op](1, PIECE + 100, F32, pool=3)
    batching = {"lens": [5, PIECE + 85, 10], "state_indices": [2, 0, -1], "update_state": update_state}
    check(op, problem | batching, wgpu)


@each_op
def test_a_captured_graph_follows_lengths_and_slots_on_the_device(gpu, op):
    problem = PROBLEMS[op](1, 80, BF16, pool=4)
    lens, slots, has_state = gpu.zeros(3, "int32"), gpu.zeros(3, "int64"), gpu.zeros(3, "bool")
    placed = on_device(gpu, problem) | {"lens": lens, "state_indices": slots, "has_state": has_state}
    graph = gpu.capture(lambda: getattr(bc, op)(**placed))
    for step in [([70, 1, 9], [3, 0, 1], [0, 1, 1]), ([1, 1, 0], [1, 2**32 + 2, 3], [1, 1, 1])]:
        for array, values in zip((lens, slots, has_state), step, strict=True):
            array.set(values)
        batching = dict(zip(("lens", "state_indices", "has_state"), step, strict=True))
        wanted = getattr(bc.reference, op)(**problem | batching | {"state": placed["state"].numpy()})
        graph.replay()
        assert_close(graph.result, wanted, BF16)


@each_op
def test_rejected_drafts_roll_back(device, op):
    """Each step has three tokens. The sequence goes on as if the rejected ones had never been."""
    problem = PROBLEMS[op](1, 9, BF16, pool=4)
    placed = on_device(device, cut(op, problem, slice(3)))
    start, saved = device.zeros(1, "int64"), device.zeros((1, 3), "int64")

    def step():
        return getattr(bc, op)(**placed, state_indices=start, token_state_indices=saved, update_state=False)

    graph, row, kept = None if device.backend == "cpu" else device.capture(step), 2, []
    for first, accepted in [(0, 2), (3, 1), (6, 3)]:
        for name in BY_TOKEN[op]:
            placed[name].set(problem[name][tokens_of(op, slice(first, first + 3))])
        rows = [(row + i) % 4 for i in range(3)]
        start.set([row])
        saved.set([rows])
        graph.replay() if graph else step()
        row, kept = rows[accepted - 1], kept + list(range(first, first + accepted))
    _, wanted = getattr(bc.reference, op)(**cut(op, problem, kept) | {"state": problem["state"][2:3]})
    assert_close([placed["state"][row : row + 1]], [wanted])


@each_op
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_indices": None, "lens": [1, 1, 1, 0]}, "the rows to start from"),
        ({"token_state_indices": [2, 3]}, r"of shape \(1, 3\)"),
        ({"token_state_indices": [2, 3, 4]}, "from -1 to 3, got 4"),
        ({"token_state_indices": [2, 2, -1]}, "each state once, got 2 again"),
        ({"token_state_indices": [0, 1, 3]}, "another sequence starts from, got 1"),
        ({"state_indices": [0, 0], "token_state_indices": [0, 2, 3]}, "another sequence starts from, got 0"),
        ({"token_state_indices": [0.5, 1, 2]}, "integers"),
    ],
)
def test_bad_token_rows(op, change, message):
    batching = {"lens": [2, 1], "state_indices": [0, 1], "token_state_indices": [0, 2, 3], "update_state": False}
    assert_refused(op, PROBLEMS[op](1, 3, F32, pool=4) | batching | change, "cpu", message)


def test_what_cannot_keep_each_tokens_state_is_refused(wgpu):
    def problem(tokens):
        return delta_problem(1, tokens, F32) | {"state_indices": [0], "token_state_indices": [-1] * tokens}

    assert_refused("gated_delta_rule", problem(2) | {"kernel": "chunked"}, "cpu", "each chunk", bc.Unsupported)
    assert_refused("gated_delta_rule", problem(PIECE + 1), wgpu, f"at most {PIECE} tokens", bc.Unsupported)


@each_op
def test_lengths_on_the_device_are_cut_to_the_tokens(device, op):
    problem = PROBLEMS[op](1, 40, BF16, pool=4)
    got = getattr(bc, op)(**on_device(device, problem), lens=device.array(np.array([-5, 9, 2**40, 3])))
    assert_close(got, getattr(bc.reference, op)(**problem, lens=[0, 9, 31, 0]), BF16)


def test_gates_at_their_limits(device):
    beta, g = bc.gdn_gating([[-1e30, 0, 1e30]], [[-1e30, 0, 1e30]], [100, 0, 0], [0, 0, 0], device=device)
    np.testing.assert_allclose([beta[0], g[0]], [[0, 0.5, 1], [0, -np.log(2), -1e30]], rtol=1e-6, atol=1e-30)


@each_chunked_op
@pytest.mark.parametrize("kernel", ["recurrent", "chunked"])
@pytest.mark.parametrize("lens", [[1, 1], [70, 0, 3]])
def test_each_kernel_can_be_forced(device, op, kernel, lens):
    problem = PROBLEMS[op](1, sum(lens), F16, pool=len(lens)) | {"lens": lens}
    if kernel == "chunked" and device.backend != "cpu" and device.limits.arch < 80:
        assert_refused(op, problem | {"kernel": kernel}, device, "tensor cores", bc.Unsupported)
    else:
        wanted = getattr(bc.reference, op)(**problem)
        assert_close(getattr(bc, op)(**problem, kernel=kernel, device=device), wanted, F16)


@each_chunked_op
def test_a_decode_step_beside_a_prompt_keeps_float32s_precision(device, op):
    problem = PROBLEMS[op](1, 71, BF16, pool=2)
    _, state = getattr(bc, op)(**on_device(device, problem), lens=device.array([70, 1]))
    assert_close([state[1]], [getattr(bc.reference, op)(**problem, lens=[70, 1])[1][1]])


def test_the_scans_state_keeps_its_precision_through_a_prompt(device):
    problem = scan_problem(1, 200, BF16)
    assert_close(bc.selective_scan(**on_device(device, problem))[1:], bc.reference.selective_scan(**problem)[1:])


def assert_refused(op, problem, device, message, error=bc.InvalidInput):
    before = np.copy(problem["state"])
    with pytest.raises(error, match=f"{op}: .*{message}"):
        getattr(bc, op)(**problem, device=device)
    np.testing.assert_array_equal(problem["state"], before)


@each_op
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, r"state of shape \(1, .*got \(2, "),
        ({"state": np.zeros((1, 2, 3), F32)}, r"state of shape .*got \(1, 2, 3\)"),
        ({"state": None, "state_indices": [0]}, "a pool of states"),
        ({"lens": [2, 3]}, "sum to the 6 tokens, got a sum of 5"),
        ({"lens": [7, -1]}, "a minimum of -1"),
        ({"lens": [2.5, 3.5]}, "lens to hold integers"),
        ({"state_indices": [2]}, "from -1 to 1, got 2"),
        ({"state_indices": [0, 1]}, r"state_indices of shape \(1,\)"),
        ({"lens": [3, 3], "state_indices": [1, 1]}, "each state once, got 1 again"),
        ({"lens": [3, 3], "has_state": [True]}, r"has_state of shape \(2,\)"),
        ({"lens": [3, 3], "out": (np.zeros(3, F32), None)}, r"out\[0\] of shape"),
    ],
)
def test_bad_states_and_batches(device, op, change, message):
    assert_refused(op, PROBLEMS[op](1, 6, F32, pool=2) | change, device, message)


@pytest.mark.parametrize(
    ("op", "problem", "message"),
    [
        ("selective_scan", scan_problem(1, 2, F32, groups=3), "multiple of those of b and c, got 4 and 3"),
        ("selective_scan", scan_problem(1, 2, F32) | {"a": [-1.0]}, r"a of shape \(4,\)"),
        ("selective_scan", scan_problem(1, 2, F32) | {"dt_min": 2, "dt_max": 1}, "dt_min <= dt_max"),
        ("gated_delta_rule", delta_problem(1, 2, F32) | {"g": [[0.0]]}, r"g of shape \(1, 2, 2\)"),
        ("gated_delta_rule", delta_problem(1, 2, F32) | {"scale": np.nan}, "scale to be a number"),
        ("gated_delta_rule", delta_problem(1, 2, F32) | {"kernel": "fast"}, "got 'fast'"),
        ("gated_delta_rule", delta_problem(1, 2, F32) | {"a_log": [0, 0]}, "both of a_log and dt_bias"),
        ("gated_delta_rule", delta_problem(2, 2, F32) | {"lens": [2, 2]}, "with a batch of 1"),
        ("causal_conv1d", conv_problem(1, 2, F32) | {"activation": "relu"}, "got 'relu'"),
        ("causal_conv1d", conv_problem(1, 2, F32) | {"weight": np.ones((24, 1, 4))}, r"weight of shape \(24, W\)"),
        ("causal_conv1d", conv_problem(1, 2, F32) | {"x": np.ones((1, 24), F32)}, r"x of shape \[B, C, T\]"),
    ],
)
def test_bad_arguments(op, problem, message):
    assert_refused(op, problem, "cpu", message)


@pytest.mark.parametrize(
    ("op", "size"), [("selective_scan", {"n": 257}), ("gated_delta_rule", {"k": 257}), ("causal_conv1d", {"width": 17})]
)
def test_limits(op, size):
    assert_refused(op, PROBLEMS[op](1, 2, F32, **size), "cpu", "at most (256|16), got", bc.Unsupported)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_convolution_of_more_than_2_to_the_31_elements(cuda, channels_last):
    channels, tokens = 8200, 1 << 18
    x = cuda.zeros((1, tokens, channels) if channels_last else (1, channels, tokens), F16)
    x = x.transpose(0, 2, 1) if channels_last else x
    x[0, -1, -3:].set([1, 2, 3])
    y, state = bc.causal_conv1d(x, np.tile([4.0, 3, 2, 1], (channels, 1)), activation=None)
    assert y[0, -1, -4:].numpy().tolist() == [0, 1, 4, 10] and state[0, -1].numpy().tolist() == [0, 1, 2, 3]


@each_op
@pytest.mark.parametrize("tokens", [1, 70])
def test_the_last_slot_of_a_pool_of_more_than_2_to_the_31_elements(cuda, op, tokens):
    problem = PROBLEMS[op](1, tokens, F16)
    first = problem["state"] = problem["state"].astype(F16)
    pool = cuda.empty((2**31 // first.size + 2, *first.shape[1:]), F16)
    pool[-1:].set(first)
    y, _ = getattr(bc, op)(**on_device(cuda, problem) | {"state": pool}, state_indices=[len(pool) - 1])
    assert_close([y, pool[-1:]], getattr(bc.reference, op)(**problem), F16)
