"""Random batches, masks and combinations of options against the reference."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_expr import FUNCTIONS, HEADS, KV_LEN, Q_LEN, SCORES, by_python

import baracuda as bc
from baracuda import conformance
from baracuda.conformance import attention_paths as paths
from baracuda.conformance.attention_problem import Problem
from baracuda.conformance.cases import attention_variants as variants
from baracuda.dtypes import F16, I8

lengths = st.lists(
    st.tuples(st.sampled_from([0, 1, 1, 2, 5, 16, 17, 33, 70]), st.integers(0, 40) | st.integers(0, 700)),
    min_size=1,
    max_size=5,
)
windows = st.none() | st.integers(0, 300)
bounds = st.fixed_dictionaries({"causal": st.booleans(), "window_left": windows, "window_right": windows})
blocks = st.tuples(st.integers(1, 130), st.integers(1, 130))
seeds = st.integers(0, 2**16)


def assert_conforms(problem, path, device):
    outcome = conformance.check(paths.case("random", problem, path), device)
    assert outcome.passed, outcome


@settings(max_examples=25)
@given(lengths, bounds, st.none() | blocks, st.sampled_from([paths.paged, paths.ragged, paths.cascade]), seeds)
def test_masks_and_windows(device, lens, options, block, path, seed):
    derived = [partial(variants.random_masks, block=block)] if block else []
    problem = Problem(lens, F16, 2, 1, 16, options=options, derived=derived, shared=[(18, 5)], seed=seed)
    assert_conforms(problem, path, device)


@settings(max_examples=8)
@given(
    lengths,
    bounds,
    st.sampled_from([None, 2.0]),
    st.sets(st.sampled_from(["alibi", "sinks", "random_masks", "shuffled_positions"]), min_size=2),
    st.sampled_from([(None, None), (None, "scalar"), (I8, "head"), (I8, "token")]),
    seeds,
)
def test_combinations_of_options(device, lens, options, soft_cap, names, storage, seed):
    derived, options = [getattr(variants, name) for name in sorted(names)], options | {"soft_cap": soft_cap}
    kv_dtype, scales = storage
    problem = Problem(
        lens, F16, 4, 2, 16, kv_dtype=kv_dtype, scales=scales, options=options, derived=derived, seed=seed
    )
    assert_conforms(problem, paths.paged, device)


@pytest.mark.parametrize("names", [list(FUNCTIONS)[:8], list(FUNCTIONS)[8:]], ids=["arithmetic", "functions"])
def test_score_mod_means_the_same_in_a_kernel(device, names):
    """With K and V the identity, q is the scores and log(out) + lse the changed ones."""

    def chosen_by_head(score, head, q_pos, kv_pos):
        result = 0
        for i, name in enumerate(names):
            result = np.where(head // HEADS == i, FUNCTIONS[name](score, head % HEADS, q_pos, kv_pos), result)
        return result

    q, identity = np.tile(SCORES.swapaxes(0, 1), (1, len(names), 1)), np.eye(KV_LEN, dtype=np.float32)[:, None]
    options = {"scale": 1, "q_positions": np.arange(Q_LEN), "return_lse": True, "device": device}
    out, lse = bc.attention(q, identity, identity, score_mod=chosen_by_head, **options)
    with np.errstate(divide="ignore"):
        changed = (np.log(out) + lse[..., None]).swapaxes(0, 1).reshape(len(names), *SCORES.shape)
    for name, got in zip(names, changed, strict=True):
        np.testing.assert_allclose(got, by_python(FUNCTIONS[name]), atol=2e-5, err_msg=name)
