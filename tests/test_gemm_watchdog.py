"""On wgpu, matrix products keep each submit short."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import baracuda as bc
from baracuda.ops.gemm import watchdog


@pytest.fixture
def device_taking(with_binding_limit, monkeypatch):
    """Opens a device, which has no remembered calls, on which a block takes this part of a submit."""

    def open_device(share):
        monkeypatch.setattr(watchdog, "_block_ms", lambda *_: share * watchdog._PASS_MS)
        device = with_binding_limit(128 << 20)
        device.limits = replace(device.limits, multiprocessors=1)
        return device

    return open_device


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize("kernel", ["gemv", "tiled"])
def test_a_long_product_is_cut_and_adds_its_residual_once(device_taking, kernel):
    device = device_taking(0.4)
    x, w, residual = whole_numbers(70, 32), whole_numbers(130, 32), whole_numbers(70, 130)
    arrays = device.array(x), device.array(w)
    for _ in range(2):  # the second call is a remembered one
        out, before = device.array(residual), device.submits
        bc.dense.linear(*arrays, residual=out, out=out, kernel=kernel)
        assert device.submits - before >= 3
        np.testing.assert_array_equal(out.numpy(), x @ w.T + residual)


@pytest.mark.parametrize("kernel", ["gemv", "tiled"])
def test_a_long_grouped_product_is_cut(device_taking, kernel):
    device = device_taking(0.4)
    x, w, ids = whole_numbers(9, 32), whole_numbers(3, 70, 32), np.arange(18).reshape(9, 2) % 4 - 1
    out = bc.moe_gemm(device.array(x), device.array(w), ids, kernel=kernel)
    assert device.submits >= 3
    np.testing.assert_array_equal(out.numpy(), np.einsum("tsnk,tk->tsn", w[ids], x) * (ids >= 0)[..., None])


def test_products_share_a_submit_only_as_far_as_their_time_allows(device_taking):
    device = device_taking(0.3)
    x, w, out = device.array(whole_numbers(1, 32)), device.array(whole_numbers(4, 32)), device.empty((1, 4), "float32")

    def products():
        for _ in range(12):
            bc.dense.linear(x, w, out=out)

    with device.batch():
        products()
    assert device.submits == 4
    device.capture(products).replay()
    assert device.submits == 8


@pytest.mark.parametrize("grouped", [False, True])
def test_measuring_a_kernel_changes_no_array_and_is_done_once(with_binding_limit, monkeypatch, grouped):
    monkeypatch.setattr(watchdog, "_UNMEASURED_SHARE", 0)
    monkeypatch.setattr(watchdog, "_paces", {})
    device, x, w = with_binding_limit(128 << 20), whole_numbers(1, 64), whole_numbers(2, 40, 64)
    for rows in (40, 36):
        out, weights = device.array(np.ones((1, rows), np.float32)), device.array(w[:, :rows])
        if grouped:
            graph = device.capture(partial(bc.moe_gemm, device.array(x), weights, [[1]], out=out.reshape(1, 1, rows)))
        else:
            graph = device.capture(partial(bc.dense.linear, device.array(x), weights[1], residual=out, out=out))
        assert (out.numpy() == 1).all()
        graph.replay()
        np.testing.assert_array_equal(out.numpy(), x @ w[1, :rows].T + (not grouped))
    (pace,) = watchdog._paces.values()
    assert pace > 0
