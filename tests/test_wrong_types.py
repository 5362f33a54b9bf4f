"""Switches, names and sizes of the wrong type are refused by name, never with Python's or NumPy's own error."""

import numpy as np
import pytest
from tiny_models import CONFIG

import baracuda as bc
from baracuda import models

X = np.ones((1, 8, 8), np.float32)
HEADS = dict(num_heads=1, num_kv_heads=1, head_dim=8, dtype="float32", device="cpu")
CALLS = {
    "causal": lambda value: bc.masks.sliding(8, 2, value),
    "causal global": lambda value: bc.masks.global_local(8, 1, 2, value),
    "causal sparsity": lambda value: bc.masks.sliding_sparsity(8, 2, value),
    "nodes_only": lambda value: bc.masks.tree(2, [-1], nodes_only=value),
    "BlockMask": bc.masks.estimate_memory,
    "length": lambda value: bc.dense.rope_table([1.0], value),
    "kernel": lambda value: bc.dense.linear(X[0], X[0], kernel=value, device="cpu"),
    "kernel recurrent": lambda value: bc.gated_delta_rule(*[X[None]] * 3, *[X[:, :1]] * 2, kernel=value, device="cpu"),
    "layout": lambda value: bc.append_kv(X, X, X[None], X[None], [0], layout=value, device="cpu"),
    "activation": lambda value: bc.causal_conv1d(X, X[0, :, :4], activation=value, device="cpu"),
    "joint": lambda value: bc.SamplingPlan(1, 8, joint=value, device="cpu"),
    "in_place": lambda value: bc.sort(X[0].copy(), in_place=value, device="cpu"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_type_is_named(name):
    for value in ("no", np.arange(2), bc.device("cpu").zeros(()), object()):
        with pytest.raises(bc.InvalidInput, match=name.split()[0]):
            CALLS[name](value)


@pytest.mark.parametrize(
    "call",
    [
        lambda: bc.SamplingPlan(2**63, 8, device="cpu"),
        lambda: bc.PenaltyPlan(2**40, 8, device="cpu"),
        lambda: bc.AttentionTimeModel(**HEADS).estimate_ms(8, batch=2**40),
        lambda: bc.dense.rope_table([1.0], 2**40),
        lambda: bc.dense.rope_table("x", 4),
        lambda: bc.dense.rms_norm(X, X[0, 0], eps=10**400, device="cpu"),
        lambda: bc.masks.causal(8, block_size=np.array(1.5)),
        lambda: bc.device("cpu").empty(range(2**40)),
        lambda: bc.sort(np.ndarray, device="cpu"),
        lambda: bc.reference.attention(None, X, X),
        lambda: bc.reference.topk(X, "x"),
        lambda: bc.PageTable([[0]], bc.Array, 4),
    ],
)
def test_an_impossible_value_is_refused(call):
    with pytest.raises(bc.InvalidInput):
        call()


def test_a_tensor_that_numpy_cannot_view_is_refused():
    torch = pytest.importorskip("torch")
    config, sparse = models.ModelConfig.from_dict(CONFIG), torch.ones(1).to_sparse()
    for tensor in (sparse, torch.ones(1, requires_grad=True), torch.ones(1, dtype=torch.bfloat16)):
        with pytest.raises(bc.InvalidInput, match="token ids"):
            config.checked_tokens("prompt", tensor, 8)
        with pytest.raises(bc.InvalidInput, match="lengths"):
            bc.PageTable([[0]], tensor, 4)
    with pytest.raises(bc.InvalidInput, match="dense"):
        bc.sort(sparse, device="cpu")
