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


# For what the shim itself decides. A software adapter would compile many kernels, and show nothing more.
not_on_wgpu = pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)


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


@pytest.mark.parametrize("half", [{"seed": 1}, {"offset": 4}])
@not_on_wgpu
def test_a_seed_or_an_offset_alone_leaves_the_draw_to_the_generator(fi, place, half):
    probs, generator = torch.tensor([PROBS] * 64, device=place), torch.Generator(place)
    draws = [fi.sampling_from_probs(probs, **half).tolist() for _ in "ab"]
    draws += [fi.sampling_from_probs(probs, generator=generator.manual_seed(3), **x).tolist() for x in (half, {})]
    assert draws[0] != draws[1] and draws[2] == draws[3]


@not_on_wgpu
def test_seeds_and_offsets_take_all_64_bits(place):
    probs, big = torch.tensor([PROBS] * 64, device=place), 2**64 - 5
    unsigned = torch.tensor([big], dtype=torch.uint64, device=place)
    forms = big, -5, unsigned, unsigned.view(torch.int64)
    assert len({tuple(shim.sampling_from_probs(probs, seed=x, offset=x).tolist()) for x in forms}) == 1


@pytest.mark.parametrize("as_tensor", [False, True])
@not_on_wgpu
def test_filters_beyond_their_ranges_keep_all_or_the_likeliest(place, as_tensor):
    probs = torch.tensor([PROBS] * 300, device=place)

    def given(value):
        return torch.full((300,), value, device=place) if as_tensor else value

    for sample, values, tokens in [
        (shim.top_p_sampling_from_probs, (0, -1.0), {1}),
        (shim.top_p_sampling_from_probs, (1.5,), {0, 1, 3, 4, 5}),
        (shim.top_k_sampling_from_probs, (-7, 2**40), {0, 1, 3, 4, 5}),
        (shim.top_k_sampling_from_probs, (2.0,), {1, 3}),
        (shim.min_p_sampling_from_probs, (-0.5,), {0, 1, 3, 4, 5}),
    ]:
        for value in values:
            assert set(sample(probs, given(value), seed=1, offset=0).tolist()) == tokens
    assert_close(shim.top_p_renorm_probs(probs, given(0.0))[0], only([1]))


@not_on_wgpu
def test_five_million_draws_from_a_few_long_rows(place):
    probs = torch.zeros(3, 32_000, device=place)
    probs[0, :8], probs[2, -8:] = torch.tensor(PROBS), torch.tensor(PROBS)
    indices = torch.arange(5_000_000, dtype=torch.int32, device=place) % 3
    top_p = torch.tensor([1, 1, 0.7], device=place)
    tokens, valid = shim.top_p_sampling_from_probs(probs, top_p, indices, seed=1, offset=0, return_valid=True)
    assert tokens.dtype == torch.int32 and torch.equal(valid, indices != 1)
    for drawn, want in ((tokens[::3], only(range(8))), (tokens[2::3] - 31_992, only([1, 3, 5]))):
        shares = np.bincount(drawn.cpu(), minlength=8) / len(drawn)
        assert np.array_equal(shares > 0, want > 0) and np.abs(shares - want).max() < 0.0016  # Four deviations.
    streams = [(1, 0), (1, 0), (1, 1), (2, 0)]
    draws = [shim.sampling_from_logits(probs.log(), indices[:900], seed=s, offset=o).tolist() for s, o in streams]
    assert draws[0] == draws[1] and len(set(map(tuple, draws))) == 3


@not_on_wgpu
def test_draws_with_filters_of_their_own_go_in_independent_chunks(place, monkeypatch):
    monkeypatch.setattr(shim._drawing, "_CHUNK", 8 * 100)
    top_k = torch.tensor([1, 3] * 125, device=place)
    tokens = shim.top_k_sampling_from_probs(torch.tensor([PROBS], device=place), top_k, top_k * 0).tolist()
    assert set(tokens[::2]) == {1} and set(tokens[1::2]) == {1, 3, 5} and tokens[:100] != tokens[100:200]


@not_on_wgpu
def test_under_a_permutation_top_k_follows_the_draw_and_top_p_the_row(fi, place):
    probs, indices = torch.tensor([PROBS] * 200, device=place), torch.arange(200, device=place).flip(0).int()
    narrow = torch.arange(200, device=place) < 100
    by_k = fi.top_k_sampling_from_probs(probs, torch.where(narrow, 1, 2).int(), indices)
    by_p = fi.top_p_sampling_from_probs(probs, torch.where(narrow, 0.1, 0.5), indices)
    assert [set(half.tolist()) for half in (*by_k.chunk(2), *by_p.chunk(2))] == [{1}, {1, 3}, {1, 3}, {1}]


def test_indices_that_name_no_row_are_refused():
    with pytest.raises(bc.InvalidInput, match="indices below 2, got 2"):
        shim.sampling_from_probs(torch.ones(2, 4), torch.tensor([0, 2]))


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
@pytest.mark.parametrize("count", [None, 40, 20_000])
def test_a_captured_sampler_draws_anew(cuda, count):
    logits, indices = torch.zeros(16, 1000, device="cuda"), count and torch.arange(count, device="cuda") % 16
    graph, tokens = captured(lambda: shim.top_k_top_p_sampling_from_logits(logits, 500, 0.9, indices))
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(tokens.tolist()))
    assert len(draws) == 3
