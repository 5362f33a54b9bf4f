import numpy as np
import pytest

import baracuda as bc


def states(count=3, dtype=np.float32):
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, 5, 2, 8)).astype(dtype), rng.standard_normal((count, 5, 2)).astype(np.float32)


def assert_merged(result, outs, lses):
    for got, expected in zip(result, bc.reference.merge_states(outs, lses), strict=True):
        np.testing.assert_allclose(np.asarray(got), expected, atol=2e-6)


def test_the_empty_state_is_the_identity(device):
    empty = np.zeros((1, 1, 8), np.float32), np.full((1, 1), -np.inf, np.float32)
    out, lse = bc.merge_state(*empty, *empty, device=device)
    assert (out == 0).all() and lse == -np.inf
    out, lse = bc.merge_state(out, lse, out + 5, np.zeros((1, 1)), device=device)
    assert (out == 5).all() and lse == 0 and lse.dtype == np.float32


def test_merged_parts_are_attention_over_all_keys(device):
    q, k, v = np.random.default_rng(0).standard_normal((3, 9, 2, 8))
    parts = [
        bc.reference.attention(q, k[keys], v[keys], sinks=sinks, return_lse=True)
        for keys, sinks in [(slice(0, 4), None), (slice(4, 4), [1.0, 2.0]), (slice(4, 9), None)]
    ]
    merged = bc.merge_states([out.astype(np.float32) for out, _ in parts], [lse for _, lse in parts], device=device)
    for got, expected in zip(merged, bc.reference.attention(q, k, v, sinks=[1.0, 2.0], return_lse=True), strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-6)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_lists_and_strided_views_of_device_arrays(device, count):
    outs, lses = states(count)
    assert_merged(bc.merge_states(list(map(device.array, outs)), list(map(device.array, lses))), outs, lses)
    views = device.array(outs.swapaxes(0, 1)).transpose(1, 0, 2, 3), device.array(lses.T).transpose()
    assert_merged(bc.merge_states(*views), outs, lses)


def test_no_rows_and_a_single_row(device):
    outs, lses = states()
    assert [x.shape for x in bc.merge_states(outs[:, :0], lses[:, :0], device=device)] == [(0, 2, 8), (0, 2)]
    assert_merged(bc.merge_states(outs[:, 0, 0], lses[:, 0, 0], device=device), outs[:, 0, 0], lses[:, 0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o, s: bc.merge_state(o[0], s[0].T, o[1], s[1], device="cpu"), r"got \(5, 2, 8\) and \(2, 5\)"),
        (lambda o, s: bc.merge_state(o[0], s[0], o[1, :2], s[1, :2], device="cpu"), "one shape and dtype"),
        (lambda o, s: bc.merge_state(o[0], s[0], o[1].astype("f2"), s[1], device="cpu"), "one shape and dtype"),
        (lambda o, s: bc.merge_state(o[0], None, o[1], s[1], device="cpu"), "got None"),
        (lambda o, s: bc.merge_states(o.astype("i4"), s, device="cpu"), "got int32"),
        (lambda o, s: bc.merge_states(list(o), list(s[:2]), device="cpu"), "an lse for each of 3"),
        (lambda o, s: bc.merge_states(o, s, out=o[0], device="cpu"), "tuple of 2"),
        (lambda o, s: bc.MergePlan(3, head_dim=8, dtype="int8", device="cpu"), "got int8"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(bc.InvalidInput, match=message):
        call(*states())


def test_plan(device):
    outs, lses = states()
    plan = bc.MergePlan(3, head_dim=8, dtype="float32", device=device)
    compiled = len(device.programs)
    assert plan.info.backend == device.backend and plan.info.configuration["num_states"] == 3
    assert plan.can_implement(outs, lses) and plan.can_implement(list(outs), list(lses))
    assert not any(plan.can_implement(*x) for x in [states(2), states(3, np.float16), (list(outs), [])])
    assert_merged(plan.run(outs, lses), outs, lses)
    assert len(device.programs) == compiled
    with pytest.raises(bc.InvalidInput, match="at most 3, got 4"):
        plan.update(4)
    plan.close()
    assert plan.workspace_bytes == 0
    with pytest.raises(bc.InvalidInput, match="closed"):
        plan.run(outs, lses)


def test_a_captured_plan_follows_update(gpu):
    outs, lses = states()
    plan, arrays = bc.MergePlan(3, head_dim=8, dtype="float32", device=gpu), (gpu.array(outs), gpu.array(lses))
    graph = gpu.capture(lambda: plan.run(*arrays))
    for count in (3, 1, 2):
        plan.update(count)
        graph.replay()
        assert_merged(graph.result, outs[:count], lses[:count])
