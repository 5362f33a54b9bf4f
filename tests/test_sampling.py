"""What `sample` draws: its distribution, its kept set, and its independence of the backend and the batch."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import baracuda as bc
from baracuda.ops.sampling.philox import Purpose, Streams, philox

INF, NAN = np.inf, np.nan


def normal(*shape, deviation=2, seed=0):
    return deviation * np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_follows(tokens, probs):
    """A chi-square test at the 0.1% level, with the rare tokens pooled."""
    counts, expected = np.bincount(tokens, minlength=len(probs)), probs * len(tokens)
    assert not counts[probs == 0].any()
    common = expected >= 5
    counts, expected = (np.append(x[common], x[~common].sum()) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    limit = freedom * (1 - 2 / (9 * freedom) + 3.09 * np.sqrt(2 / (9 * freedom))) ** 3  # Wilson and Hilferty
    assert ((counts - expected) ** 2 / expected).sum() < limit


def test_philox_gives_the_published_answers():
    assert philox((0, 0, 0, 0), 0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    digits_of_pi = philox((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), 0x299F31D0_A4093822)
    assert digits_of_pi.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_exponentials_made_by_the_group_are_independent():
    drawn = Streams.of(1, 0, 20_000).exponentials(Purpose.SAMPLE, 40)
    tenths = (-np.expm1(-drawn) * 10).astype(int)
    for first, second in (0, 1), (3, 31), (31, 32):
        assert_follows(10 * tenths[:, first] + tenths[:, second], np.full(100, 0.01))


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 12, "temperature": 1.5}, {"top_p": 0.7}, {"top_k": 40, "top_p": 0.9, "min_p": 0.04, "joint": True}],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(device, filters):
    row = normal(1, 100, deviation=1)
    tokens = bc.sample(row.repeat(1500, 0), seed=1, device=device, **filters)
    assert_follows(tokens, bc.reference.filter_probs(row, **filters)[0])


def test_steps_draw_afresh(device):
    row = normal(1, 40, deviation=1)
    tokens = bc.sample(row.repeat(1000, 0), seed=[7] * 1000, step=np.arange(1000), device=device)
    assert_follows(tokens, bc.reference.filter_probs(row)[0])


@pytest.mark.parametrize("greedy_drafts", [False, True])
def test_verifying_with_the_drafter_s_seed_and_step_gives_the_target(device, greedy_drafts):
    rows = 1500
    target = bc.reference.filter_probs(normal(2, 12, deviation=1, seed=1), top_k=10).astype(np.float32)
    draft = bc.reference.filter_probs(normal(1, 12, deviation=1, seed=2)).astype(np.float32).repeat(rows, 0)
    drafted = bc.sample_probs(draft, temperature=0 if greedy_drafts else 1, seed=3, step=4, device=device)
    chain = None if greedy_drafts else draft[:, None], drafted[:, None], target[None].repeat(rows, 0)
    ids, accepted = bc.verify_chain(*chain, seed=3, step=4, device=device)
    assert_follows(ids[:, 0], target[0])
    assert_follows(ids[accepted == 1, 1], target[1])
    assert (ids[accepted == 0, 1] == -1).all()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"), [(1.0, 50, 0.9, 0.0), (0.6, 2000, 0.95, 0.0), (1.7, 700, 0.8, 0.02)]
)
def test_kept_set_is_that_of_transformers(device, temperature, top_k, top_p, min_p):
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers.generation.logits_process")
    logits = normal(16, 2000)
    warpers = hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k), hf.TopPLogitsWarper(top_p)
    scores = hf.LogitsProcessorList([*warpers, hf.MinPLogitsWarper(min_p)])(None, torch.tensor(logits).double())
    probs = bc.filter_probs(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, device=device)
    np.testing.assert_array_equal(probs > 0, scores.isfinite())
    np.testing.assert_allclose(probs, scores.softmax(-1), atol=1e-6)


@functools.cache
def mixed_batch():
    rng, rows = np.random.default_rng(0), 10_000
    choices = {"temperature": [0.7, 1, 1.4], "top_k": [0, 0, 3, 50], "top_p": [1, 0.9, 0.5], "min_p": [0, 0, 0.05]}
    options = {name: rng.choice(values, rows) for name, values in choices.items()}
    return normal(rows, 160), options | {"seed": rng.integers(2**63, size=rows), "step": rng.integers(99, size=rows)}


def test_backends_draw_the_same_tokens(gpu):
    logits, options = mixed_batch()
    assert (bc.sample(logits, device=gpu, **options) == bc.sample(logits, device="cpu", **options)).mean() >= 0.999


def test_a_row_with_its_own_seed_does_not_depend_on_its_batch(device):
    logits, seeds = normal(9, 1000), np.arange(9)
    options = {"top_p": 0.9, "step": 5, "device": device}
    together = bc.sample(logits, seed=seeds, **options)
    np.testing.assert_array_equal(bc.sample(logits[::-1], seed=seeds[::-1], **options)[::-1], together)
    assert bc.sample(logits[4:5], seed=[4], **options) == together[4]


def test_no_seed_takes_a_fresh_one(device):
    logits = np.zeros((8, 1000), np.float32)
    assert (bc.sample(logits, device=device) != bc.sample(logits, device=device)).any()


@settings(max_examples=40)
@given(
    row=st.lists(st.sampled_from([-INF, -1e30, -3, -1, -0.0, 0.0, 0.5, 2, 1e30, INF]), min_size=1, max_size=70),
    temperature=st.sampled_from([0, 1e-20, 0.5, 1, 100]),
    top_k=st.integers(-1, 80),
    top_p=st.sampled_from([1e-9, 0.3137, 0.9137, 1]),
    min_p=st.sampled_from([0, 0.3, 1]),
    joint=st.booleans(),
)
def test_ties_and_extreme_logits(device, row, **filters):
    logits = np.array([row] * 3, np.float32)
    exact = bc.reference.filter_probs(logits, **filters)
    np.testing.assert_allclose(bc.filter_probs(logits, device=device, **filters), exact, atol=1e-6)
    assert (bc.sample(logits, seed=2, device=device, **filters) == bc.reference.sample(logits, seed=2, **filters)).all()


def test_top_p_that_ends_exactly_on_a_token_takes_no_more(device):
    probs = np.tile(np.float32([0.125, 0.5, 0.25, 0.125]), (100, 1))
    assert set(bc.sample_probs(probs, top_p=0.75, seed=0, device=device)) == {1, 2}
    assert set(bc.sample_probs(probs, top_p=0.76, seed=0, device=device)) == {0, 1, 2, 3}
    assert set(bc.sample_probs(probs, min_p=0.5, seed=0, device=device)) == {1, 2}


def test_bad_rows_give_minus_one(device):
    probs = [[NAN, NAN, NAN], [0, 1, 0], [0, 0, 0], [0.5, -0.1, 0.6], [-0.0, 0, 7]]
    assert bc.sample_probs(probs, seed=0, device=device).tolist() == [-1, 1, -1, -1, 2]
    logits = [[-INF, -INF, -INF], [0, -NAN, INF], [-INF, -1e38, -INF]]
    assert bc.sample(logits, seed=0, device=device).tolist() == [-1, -1, 1]


def test_all_mass_on_the_last_id(device):
    probs = np.zeros((8, 32_001), np.float32)
    probs[:, -1] = 1
    seeds = [0, 1, -1, 2**63 - 1, -(2**63), 2**32, 2**32 - 1, 2**64 - 2]
    assert (bc.sample_probs(probs, top_k=2**30, top_p=1, seed=seeds, step=2**63 - 1, device=device) == 32_000).all()


def test_the_largest_vocabulary(device):
    logits = normal(1, 2**20).repeat(2, 0)
    logits[:, -1] = 14
    options = {"top_k": [0, 300], "top_p": 0.9, "temperature": 1.5, "seed": 3}
    np.testing.assert_array_equal(bc.sample(logits, device=device, **options), bc.reference.sample(logits, **options))


def test_a_draft_that_the_target_rules_out_is_refused_at_a_draw_of_zero(device):
    ids, accepted = bc.verify_chain([[[1, 0]]], [[0]], [[[0, 1], [0, 1]]], uniforms=[[0.0]], device=device)
    assert (ids.tolist(), accepted.tolist()) == ([[1, -1]], [0])


def test_an_empty_residual_falls_back_on_the_target(device):
    ids, accepted = bc.verify_chain([[[0, 1]]], [[1]], [[[0, 1], [1, 0]]], uniforms=[[1.0]], device=device)
    assert (ids.tolist(), accepted.tolist()) == ([[1, -1]], [0])


def test_penalties_reach_the_last_cell_and_no_other(device):
    logits, counts = device.zeros((128, 131_072)), device.zeros((128, 131_072), "int32")
    logits[-1, -1].set(6)
    counts[-1, -1].set(1)
    after = bc.apply_penalties(logits, counts, repetition=2, frequency=0.5, presence=0.25).numpy()
    assert (after[-1, -1], np.count_nonzero(after)) == (2.25, 1)


def test_penalties_with_out_keep_the_logits(device):
    logits, out = device.array([[4, -4, 4]], "float16"), device.zeros((1, 3), "float16")
    assert bc.apply_penalties(logits, [[1, 1, 0]], repetition=2, out=out) is out
    assert (logits.numpy().tolist(), out.numpy().tolist()) == ([[4, -4, 4]], [[2, -8, 4]])


def test_penalties_on_each_kind_of_token(device):
    logits = np.float32([[4, -4, 4, -4, 4]])
    options = {"repetition": 2, "frequency": 1, "presence": 0.5, "prompt_mask": [[0, 1, 1, 1, 0]]}
    assert bc.apply_penalties(logits, [[3, 1, 0, 0, 0]], device=device, **options) is logits
    assert logits.tolist() == [[-1.5, -9.5, 2, -8, 4]]
