"""A model's fused decode step on wgpu."""

from dataclasses import replace

import numpy as np
import pytest

import baracuda as bc
from baracuda import dtypes, models
from baracuda.conformance.cases.weights import random_weight
from baracuda.ops.dense import fused


@pytest.mark.parametrize(
    ("name", "dtype", "size", "gated", "as_gpu"),
    [
        ("Q4_K", "float16", (1, 76, 4352), True, True),
        ("Q5_0", "float32", (2, 37, 96), False, True),
        ("zeros_4_32", "bfloat16", (2, 20, 77), True, False),
        (None, "float16", (1, 76, 1032), True, True),
        (None, "float32", (3, 37, 45), False, False),
    ],
)
def test_a_norm_a_product_and_a_gate_in_one(with_binding_limit, name, dtype, size, gated, as_gpu):
    device, (tokens, n, k), rng = with_binding_limit(128 << 20), size, np.random.default_rng(size)
    device.limits = replace(device.limits, software=device.limits.software and not as_gpu)
    x, norm, matrix, bias = (device.array(rng.standard_normal(s), dtype) for s in ((tokens, k), k, (n, k), n))
    weight, bias = matrix if name is None else random_weight(name, (n, k), device), None if gated else bias
    wide = x.numpy().astype(np.float64)
    normed = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 0.25) * norm.numpy().astype(np.float64)
    exact = normed @ weight.numpy().astype(np.float64).T + (0 if gated else bias.numpy())
    if gated:
        gate, up = np.split(exact, 2, axis=1)
        exact = gate / (1 + np.exp(-gate)) * up
    out = device.array(np.full(exact.shape, np.nan, dtypes.F32))
    fused.normed_linear(x, weight, norm=norm, eps=0.25, bias=bias, gated=gated, out=out)
    np.testing.assert_allclose(out.numpy(), exact, atol=1e-5 * np.abs(exact).max())


def random_model(device, blocks, shuffled):
    """Its matrices are each cut into this many blocks, of which the first is quantised."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {"model_type": "llama", "vocab_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 64, **sizes}
    rng = np.random.default_rng(0)

    def weights(shapes):
        stacked = np.concatenate([rng.standard_normal(shape, np.float32) for shape in shapes.values()])
        if stacked.ndim == 1 or "embed" in next(iter(shapes)):
            return (device.array(stacked),)
        first, *others = np.split(stacked / 8, blocks)
        groups = rng.permutation(first.shape[1]) // 32 if shuffled else None
        scales = rng.uniform(0.005, 0.01, (len(first), first.shape[1] // 32))
        codes = (100 * first).astype(np.int8)
        weight = bc.Weight.from_codes(codes, scales, bits=8, group_size=32, group_index=groups, device=device)
        return (weight, *map(device.array, others))

    return models.Model(models.ModelConfig.from_dict(config), weights)


@pytest.mark.parametrize(
    ("blocks", "shuffled", "norms", "gates"), [(1, False, 1, 0), (2, False, 1, 2), (1, True, 5, 2)]
)
def test_a_few_tokens_fuse_the_norms_and_gates_that_their_weights_allow(
    wgpu, monkeypatch, blocks, shuffled, norms, gates
):
    tokens, names, submit = [5, 9, 2], [], wgpu.submit

    def note(launches, *rest):
        names.extend(launch.program._name for launch in launches)
        submit(launches, *rest)

    monkeypatch.setattr(wgpu, "submit", note)
    got = models.logits(random_model(wgpu, blocks, shuffled), tokens)
    np.testing.assert_allclose(got, models.logits(random_model(bc.device("cpu"), blocks, shuffled), tokens), atol=1e-4)
    assert (names.count("dense_rms_norm"), names.count("dense_silu_gate")) == (norms, gates)
