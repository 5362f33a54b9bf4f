"""Whole layers built from the recurrent ops, against transformers' plain PyTorch code on random weights."""

import sys
from functools import partial

import numpy as np
import pytest

import baracuda as bc

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

HIDDEN = 32
# A prompt of more than one chunk, a second stretch, and two decode steps.
STEPS = (70, 5, 1, 1)


@pytest.fixture(autouse=True)
def without_gpu_only_packages(monkeypatch):
    """transformers takes their kernels if it can import them, even for tensors on the host."""
    for package in ("fla", "causal_conv1d", "mamba_ssm"):
        monkeypatch.setitem(sys.modules, package, None)


def reference_op(name):
    def run(*arguments, **options):
        results = getattr(bc.reference, name)(*arguments, **options)
        return torch.tensor(results).float() if name == "rms_norm" else [torch.tensor(x).float() for x in results]

    return run


def check_layer(layer, rebuilt, op):
    torch.manual_seed(0)
    for parameter in layer.eval().requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    hidden = torch.randn(2, sum(STEPS), HIDDEN)
    states = {"conv": None, "recurrent": None}
    got = torch.cat([rebuilt(layer, part, op, states) for part in hidden.split(STEPS, dim=1)], dim=1)
    np.testing.assert_allclose(got, layer(hidden), atol=5e-5)


def mamba2():
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    sizes = {"hidden_size": HIDDEN, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 24, "chunk_size": 16}
    return Mamba2Mixer(Mamba2Config(**sizes, time_step_limit=(0.05, 2.0)), 0), rebuilt_mamba2


def rebuilt_mamba2(layer, hidden, op, states):
    gate, mixed, dt = layer.in_proj(hidden).split([layer.intermediate_size, layer.conv_dim, layer.num_heads], dim=-1)
    mixed, states["conv"] = op("causal_conv1d")(mixed.mT, layer.conv1d.weight[:, 0], states["conv"], layer.conv1d.bias)
    x, b, c = mixed.mT.split([layer.intermediate_size, *[layer.n_groups * layer.ssm_state_size] * 2], dim=-1)
    x, b, c = x.unflatten(2, (layer.num_heads, -1)), *(each.unflatten(2, (layer.n_groups, -1)) for each in (b, c))
    y, states["recurrent"] = op("selective_scan")(
        x, dt, -layer.A_log.exp(), b, c, layer.D, layer.dt_bias, states["recurrent"], *layer.time_step_limit
    )
    norm = {"eps": layer.norm.variance_epsilon, "gate": gate, "gate_first": True}
    return layer.out_proj(op("rms_norm")(y.flatten(2), layer.norm.weight, **norm))


def qwen3_next():
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config = Qwen3NextConfig(hidden_size=HIDDEN, linear_key_head_dim=16, linear_value_head_dim=24, **heads)
    return Qwen3NextGatedDeltaNet(config, 0), rebuilt_qwen3_next


def rebuilt_qwen3_next(layer, hidden, op, states):
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    mixed = torch.cat([x.flatten(2) for x in qkv], dim=-1)
    mixed, states["conv"] = op("causal_conv1d")(mixed.mT, layer.conv1d.weight[:, 0], states["conv"])
    parts = mixed.mT.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    q, k, v = (part.reshape(like.shape) for part, like in zip(parts, qkv, strict=True))
    options = {"normalize_qk": True, "a_log": layer.A_log, "dt_bias": layer.dt_bias, "scale": layer.head_k_dim**-0.5}
    out, states["recurrent"] = op("gated_delta_rule")(q, k, v, a, b, states["recurrent"], **options)
    return layer.out_proj(op("rms_norm")(out, layer.norm.weight, gate=z).flatten(2))


@pytest.mark.parametrize("model", [mamba2, qwen3_next])
def test_the_references(model):
    check_layer(*model(), reference_op)


@pytest.mark.parametrize("model", [mamba2, qwen3_next])
def test_the_ops(model, device):
    check_layer(*model(), lambda name: partial(getattr(bc.dense if name == "rms_norm" else bc, name), device=device))
