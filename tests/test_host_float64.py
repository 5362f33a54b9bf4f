"""float64 is NumPy's default, so the ops that compute in float32 take it from the host."""

import numpy as np
import pytest

import baracuda as bc


def test_expert_products(device):
    for make in (list, lambda x: np.array(x, np.float64)):
        out = bc.moe_gemm(make([[1, 2]]), make([[[1, 2], [3, 4]]]), [[0]], device=device)
        assert (out.dtype, out.tolist()) == (np.float32, [[[5, 11]]])


def test_penalties_change_only_the_counted_logits(device):
    logits = np.array([[0.1, 3, 1e300]])
    assert bc.apply_penalties(logits, [[0, 1, 0]], repetition=2, device=device) is logits
    assert logits.tolist() == [[0.1, 1.5, 1e300]]


@pytest.mark.parametrize("update", [True, False])
def test_a_pool_of_states_changes_only_in_its_row(device, update):
    pool, key = np.full((2, 1, 2, 2), 0.1), np.array([[[[1.0, 0]]]])
    options = {"state_indices": [1], "has_state": False, "update_state": update, "device": device}
    out, state = bc.gated_delta_rule(key, key, np.array([[[[2.0, 3]]]]), [[[0]]], [[[0.5]]], pool, **options)
    assert state is pool and out.ravel().tolist() == [1, 1.5]
    assert pool.reshape(2, 4).tolist() == [[0.1] * 4, [1, 1.5, 0, 0] if update else [0.1] * 4]


def test_on_the_device_it_is_refused(device):
    with pytest.raises(bc.InvalidInput, match="got float64"):
        bc.causal_conv1d(device.zeros((1, 2, 3), "float64"), np.ones((2, 4)))
