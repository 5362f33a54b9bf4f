"""A reference takes the arguments that its op takes."""

import numpy as np
import pytest
from torch_helpers import torch

import baracuda as bc

LOGITS = np.random.default_rng(0).standard_normal((8, 50), np.float32)


@pytest.mark.parametrize("seed", [torch.tensor(3), [2**64 - 1, *range(7)]])
def test_seeds(seed):
    np.testing.assert_array_equal(bc.reference.sample(LOGITS, seed=seed), bc.sample(LOGITS, seed=seed, device="cpu"))


def test_penalties_that_are_off_and_one_mask_for_all_rows():
    options = {"repetition": 2, "frequency": None, "prompt_mask": [True, False]}
    assert bc.reference.apply_penalties([[4, 4]] * 3, [[0, 0]] * 3, **options).tolist() == [[2, 4]] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda x: bc.reference.filter_probs(x[0]),
        lambda x: bc.reference.topk_softmax(x, 2)[0],
        lambda x: bc.reference.sort(x)[0],
        lambda x: bc.reference.moe_gemm(x[0], x, [[0], [1]]),
        lambda x: bc.reference.causal_conv1d(x, x[0], x)[0],
        lambda x: bc.reference.merge_state(x, x[..., 0], x, x[..., 1])[0],
        lambda x: bc.reference.silu_gate(x, x),
    ],
)
def test_bfloat16_parameters_of_a_torch_module(call):
    x = torch.nn.Parameter(torch.arange(16).reshape(2, 2, 4).bfloat16())
    np.testing.assert_array_equal(call(x), call(np.arange(16.0).reshape(2, 2, 4)))
