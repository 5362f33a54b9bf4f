"""Shared by the tests of baracuda.integrations."""

import numpy as np
import pytest

import baracuda as bc

torch = pytest.importorskip("torch")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch with CUDA")


def host(x):
    return x.detach().cpu().double().numpy() if isinstance(x, torch.Tensor) else x


def reference(op, *arguments, **options):
    return getattr(bc.reference, op)(*map(host, arguments), **{name: host(x) for name, x in options.items()})


def assert_close(got, want, tolerance=2e-5):
    if isinstance(want, tuple):
        for part, wanted in zip(got, want, strict=True):
            assert_close(part, wanted, tolerance)
    else:
        assert got.shape == want.shape
        np.testing.assert_allclose(host(got), host(want), rtol=tolerance, atol=tolerance)


def captured(function):
    """(graph, what the captured call returned)"""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
