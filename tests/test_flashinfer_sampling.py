"""The same expectations hold for the shim and, where it is installed, for FlashInfer."""

import numpy as np
import pytest
from torch_helpers import assert_close, captured, needs_cuda, torch

import baracuda as bc
from baracuda.integrations import flashinfer as shim

PROBS = [0.05, 0.4, 0.0, 0.25, 0.1, 0.2, 0.0, 0.0]
DRAWS = 2000


@pytest.fixture(params=["shim", "flashinfer"])
def fi(request, place):
    if request.param == "flashinfer" and place != "cuda":
        pytest.skip("FlashInfer needs CUDA")
    return shim if request.param == "shim" else pytest.importorskip("flashinfer")


def only(tokens):
    kept = np.where(np.isin(np.arange(len(PROBS)), tokens), PROBS, 0)
    return kept / kept.sum()


@pytest.mark.parametrize(
    ("name", "arguments", "tokens"),
    [
        ("sampling_from_probs", (), range(8)),
        ("sampling_from_logits", (), range(8)),
        ("top_p_sampling_from_probs", (0.7,), [1, 3, 5]),
        ("top_k_sampling_from_probs", (2,), [1, 3]),
        ("min_p_sampling_from_probs", (0.2,), [1, 3, 4, 5]),
        ("top_k_top_p_sampling_from_probs", (3, 0.7), [1, 3]),
        ("top_k_top_p_sampling_from_logits", (3, 0.7), [1, 3]),
        ("top_k_top_p_sampling_from_probs", (3, 0.7, None, "joint"), [1, 3, 5]),
        ("top_k_top_p_sampling_from_logits", (3, 0.7, None, "joint"), [1, 3, 5]),
    ],
)
def test_distributions(fi, place, name, arguments, tokens):
    rows = torch.tensor([PROBS] * DRAWS, device=place)
    drawn = getattr(fi.sampling, name)(rows.log() if name.endswith("logits") else rows, *arguments)
    shares = np.bincount(drawn.cpu(), minlength=8) / DRAWS
    assert drawn.dtype == torch.int32 and np.array_equal(shares > 0, only(tokens) > 0)
    assert np.abs(shares - only(tokens)).max() < 0.045  # Four standard deviations.


def test_renormalising_and_masking(fi, place):
    probs, k = torch.tensor([PROBS] * 2, device=place), torch.tensor([2, 3], dtype=torch.int32, device=place)
    assert_close(fi.top_p_renorm_probs(probs, 0.7), np.stack([only([1, 3, 5])] * 2))
    assert_close(fi.top_k_renorm_probs(probs, k), np.stack([only([1, 3]), only([1, 3, 5])]))
    assert_close(fi.top_k_mask_logits(probs, 2), np.where([only([1, 3])] * 2, PROBS, -np.inf))
    assert_close(fi.softmax(probs, 0.5), (2 * probs).softmax(-1))


def test_indices_seeds_and_rows_with_nothing_to_draw(fi, place):
    probs = torch.tensor([PROBS, PROBS[::-1], [0] * 8], device=place)
    indices = torch.tensor([1, 0, 1, 1, 0], device=place)
    tokens = fi.top_p_sampling_from_probs(probs[:2], 0.1, indices)
    assert tokens.tolist() == [6, 1, 6, 6, 1] and tokens.dtype == torch.int64
    tokens, valid = fi.top_k_sampling_from_probs(probs, 1, return_valid=True)
    assert tokens.tolist() == [1, 6, 0] and valid.tolist() == [True, True, False]

    def draw(**stream):
        return fi.sampling_from_probs(probs[:1].repeat(64, 1), **stream).tolist()

    assert draw(seed=1, offset=0) == draw(seed=1, offset=0) != draw(seed=1, offset=64)
    assert draw() != draw()
    generator = torch.Generator(place)
    assert (
        draw(generator=generator.manual_seed(3))
        == draw(generator=generator.manual_seed(3))
        != draw(generator=generator)
    )
    with pytest.raises(ValueError, match="NaN"):
        fi.sampling_from_probs(probs * torch.nan, check_nan=True)


def test_a_chain_counts_acceptances_after_a_rejection_too(fi, place):
    one_hot = torch.eye(8, device=place)
    ids = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int32, device=place)
    target = one_hot[torch.tensor([[1, 7, 3, 0], [4, 5, 6, 2]])]
    total = torch.full((2,), 10, dtype=torch.int32, device=place)
    tokens, accepted, emitted = fi.chain_speculative_sampling(one_hot[ids], ids, target, total)
    assert tokens.tolist() == [[1, 7, -1, -1], [4, 5, 6, 2]]
    assert total.tolist() == accepted.tolist() == [12, 13] and emitted.tolist() == [1, 3]


def test_an_unknown_filter_order_is_refused():
    with pytest.raises(bc.InvalidInput, match="filter_apply_order"):
        shim.top_k_top_p_sampling_from_probs(torch.ones(1, 4), 2, 0.5, filter_apply_order="top_p_first")


@needs_cuda
def test_a_captured_sampler_draws_anew(cuda):
    logits = torch.zeros(16, 1000, device="cuda")
    graph, tokens = captured(lambda: shim.top_k_top_p_sampling_from_logits(logits, 500, 0.9))
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(tokens.tolist()))
    assert len(draws) == 3
