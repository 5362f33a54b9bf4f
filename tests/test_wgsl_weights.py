"""Quantised weights on wgpu, beyond the conformance cases."""

import numpy as np
import pytest
from stand_in import StandIn

import baracuda as bc
from baracuda.backends import Limits
from baracuda.conformance.cases.weights import random_weight
from baracuda.models.layers.linear import Linear


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_weights_beyond_a_binding_are_split_by_experts_and_rows(with_binding_limit):
    device, x, ids = with_binding_limit(24 << 10), normal(2, 256), np.array([[1, -1], [0, 1]])
    experts, matrix = random_weight("Q4_K", (2, 300, 256), device), random_weight("Q4_K", (300, 256), device)
    expected = bc.reference.moe_gemm(x, experts, ids)
    np.testing.assert_allclose(bc.moe_gemm(device.array(x), experts, ids).numpy(), expected, atol=1e-4)
    np.testing.assert_allclose(bc.dense.linear(device.array(x), matrix).numpy(), x @ matrix.numpy().T, atol=1e-4)
    np.testing.assert_array_equal(bc.dense.embedding([299, 0, 130], matrix).numpy(), matrix.numpy()[[299, 0, 130]])


@pytest.mark.parametrize("name", ["Q6_K", "Q8_0"])
def test_int8_moves_each_value_by_half_a_step_at_most_and_a_bad_row_spoils_no_other(wgpu, name):
    weight, x = random_weight(name, (40, 256), wgpu), normal(6, 256)
    x[1], x[2], x[3] = 0, 1e-20 * x[2], 1e20 * x[3]
    steps = np.abs(x).reshape(6, -1, 32).max(2).repeat(32, 1) / 127
    exact, bound = x @ weight.numpy().T, steps / 2 @ np.abs(weight.numpy().T)
    x[4, 7], x[5, 200] = np.nan, np.inf
    got = bc.dense.linear(wgpu.array(x), weight, activations="int8", kernel="int8_tiled").numpy()
    assert (np.abs(got - exact) <= bound)[:4].all() and np.isnan(got[4:]).all()


@pytest.mark.parametrize(
    ("integer_dots", "name", "activations", "rows", "kernel"),
    [
        (True, "Q4_K", "int8", 512, "int8_tiled"),
        (True, "Q4_K", "int8", 1, "packed_gemv"),
        (True, "Q4_K", None, 512, "tiled"),
        (True, "Q4_K", "fp8", 512, "tiled"),
        (True, "MXFP4", "int8", 512, "tiled"),
        (False, "Q4_K", "int8", 512, "tiled"),
    ],
)
def test_x_is_rounded_only_where_that_is_allowed_and_pays(integer_dots, name, activations, rows, kernel):
    device = StandIn(Limits("wgpu", 128, 16 << 10, 256, integer_dots=integer_dots))
    bc.dense.linear(
        device.empty((rows, 256), "float16"), random_weight(name, (8, 256), device), activations=activations
    )
    assert device.launches[-1].source.name == f"gemm_{kernel}"


@pytest.mark.parametrize(("dtype", "kernel"), [("float16", "int8_tiled"), ("float32", "tiled")])
def test_only_a_16_bit_model_rounds_its_activations(dtype, kernel):
    device = StandIn(Limits("wgpu", 128, 16 << 10, 256, integer_dots=True))
    Linear((random_weight("Q4_K", (8, 256), device),))(device.empty((512, 256), dtype), device.empty((512, 8), dtype))
    assert device.launches[-1].source.name == f"gemm_{kernel}"
