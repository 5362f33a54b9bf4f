"""A request's options: penalties, logit bias, min_tokens, masks and log-probabilities, with and without drafts."""

import pickle

import numpy as np
import pytest
from tiny_models import finish

import baracuda as bc
from baracuda import models
from baracuda.models import Engine, Generation, Sampling
from baracuda.models.sampler import Needs, Sampler, choices_from

PROMPT = list(range(10, 19))
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}


@pytest.fixture(scope="module")
def host_model(folder):
    return models.Model.load(folder, device="cpu")


def small_engine(model, **options):
    return Engine(model, **{"cache_tokens": 160, "page_size": 4, "max_running": 8, "max_step_tokens": 32, **options})


def adjusted(request, reply, logits):
    """The logits from which the token after `reply` is chosen, by the definitions."""
    sampling, values = request.sampling, logits.astype(np.float64)
    for token, bias in (sampling.logit_bias or {}).items():
        values[token] += bias
    for token in {*request.prompt, *reply}:
        values[token] *= 1 / sampling.repetition_penalty if values[token] > 0 else sampling.repetition_penalty
    for token in set(reply):
        values[token] -= reply.count(token) * sampling.frequency_penalty + sampling.presence_penalty
    if len(reply) < request.min_tokens:
        values[list(request.stop_tokens)] = -np.inf
    if request.allowed:
        values[np.setdiff1d(np.arange(len(values)), list(request.allowed(reply)))] = -np.inf
    return values


def assert_scores(found, token, k, logits, tolerance):
    scores = logits - np.log(np.exp(logits.astype(np.float64)).sum())
    assert next(iter(found)) == token and k <= len(found) <= k + 1
    assert np.allclose(list(found.values()), scores[list(found)], atol=tolerance)
    assert np.allclose(sorted(found.values(), reverse=True)[:k], np.sort(scores)[::-1][:k], atol=tolerance)


def test_each_request_of_a_batch_gets_its_own_options(folder, host_model, device):
    engine = small_engine(models.Model.load(folder, device=device), cache_tokens=96)
    options = [
        {},
        {"sampling": Sampling(**PENALTIES), "logprobs": 3},
        {"sampling": Sampling(frequency_penalty=-0.5, logit_bias=dict.fromkeys(range(0, 200, 2), -np.inf))},
        {"sampling": Sampling(logit_bias={7: 90.0}), "stop_tokens": [7], "min_tokens": 5, "logprobs": 0},
        {"allowed": lambda reply: range(len(reply) % 3, 258, 3), "logprobs": 40},
    ]
    requests = [engine.add([index, *PROMPT], max_tokens=20, **own) for index, own in enumerate(options)]
    finish(engine)
    assert engine.scheduler.counts().preemptions
    assert [len(request.tokens) for request in requests] == [20, 20, 20, 5, 20]
    for request in requests:
        rows = models.logits(host_model, request.prompt + request.tokens[:-1])[len(PROMPT) :]
        for place, (token, logits) in enumerate(zip(request.tokens, rows, strict=True)):
            values = adjusted(request, request.tokens[:place], logits)
            assert values[token] > values.max() - 2e-3
            if request.top_logprobs is not None:
                assert_scores(request.logprobs[place], token, request.top_logprobs, logits, 2e-3)
        assert request.logprobs is None if request.top_logprobs is None else len(request.logprobs) == len(rows)


def test_a_plain_request_needs_one_op_and_no_upload(host_model, monkeypatch):
    sampler = Sampler(host_model.device, 4, 40)
    monkeypatch.delattr(bc.Array, "set")
    assert sampler.prepare([Generation([1], 9, Sampling(), frozenset([2]))]) == Needs()
    assert len(sampler.results(1, Needs())) == 1


def test_allowed_may_return_ids_or_a_bitmask(host_model):
    mask = np.zeros(9, np.int32)
    mask[[0, 8]] = -(2**31), 2
    answers = [[31, 257], {31, 257}, np.array([257, 31]), np.int32([31, 257]), mask, mask[None], mask.view(np.uint32)]
    engine, sampling = small_engine(host_model), Sampling(temperature=50, seed=1)
    requests = [engine.add([1], max_tokens=12, sampling=sampling, allowed=lambda _, a=a: a) for a in answers]
    nothing = engine.add([1], max_tokens=12, allowed=lambda _: [])
    finish(engine)
    assert set(requests[0].tokens) == {31, 257} and all(r.tokens == requests[0].tokens for r in requests)
    assert (nothing.tokens, nothing.finish_reason) == ([], "error")


@pytest.mark.parametrize("answer", [[258], [-1], None, "abc", [0.5], np.ones(258, bool)])
def test_a_bad_answer_of_allowed_harms_no_other_request(host_model, answer):
    engine, options = small_engine(host_model), {"max_tokens": 6, "sampling": Sampling(**PENALTIES)}
    expected = list(engine.stream(engine.add(PROMPT, **options)))
    good, bad = engine.add(PROMPT, **options), engine.add([1], max_tokens=6, allowed=lambda r: answer if r else [5])
    with pytest.raises(bc.InvalidInput, match="allowed"):
        finish(engine)
    assert list(engine.stream(good)) == expected
    assert (bad.tokens, bad.finish_reason) == ([5], "error")


@pytest.mark.filterwarnings("error")
def test_an_empty_mask_is_not_taken_for_an_overflow(folder):
    engine = small_engine(models.Model.load(folder, device="cpu", dtype="float16"))
    request = engine.add(PROMPT, max_tokens=3, allowed=lambda _: [])
    finish(engine)
    assert request.finish_reason == "error"


@pytest.mark.parametrize(
    ("sampling", "options"),
    [
        ({"frequency_penalty": np.nan}, {}),
        ({"presence_penalty": "1"}, {}),
        *(({"logit_bias": bias}, {}) for bias in ([1], {"1": 1}, {-1: 1}, {258: 1}, {1: np.inf}, {1: None})),
        *(({}, {"logprobs": k}) for k in (-1, True, 259)),
        ({}, {"min_tokens": 1.5}),
        ({}, {"allowed": [1]}),
    ],
)
def test_a_bad_option_is_refused(host_model, sampling, options):
    engine = small_engine(host_model)
    with pytest.raises(bc.InvalidInput, match=next(iter(sampling | options))):
        engine.add(PROMPT, max_tokens=3, sampling=Sampling(**sampling), **options)
    assert not engine.has_work


def test_sampling_stays_a_value():
    bias = {np.int64(3): 1}
    sampling = Sampling(logit_bias=bias)
    bias[4] = 2
    assert {sampling, pickle.loads(pickle.dumps(sampling))} == {Sampling(logit_bias={3: 1.0})}


def choose(sampler, device, requests, logits, **options):
    needs, array = sampler.prepare(requests, **options), device.array(logits.reshape(-1, logits.shape[-1]))
    if device.backend == "cpu":
        sampler.run(array, needs)
    else:
        graph = device.capture(lambda: sampler.run(array, needs))
        sampler.prepare([])  # Whatever capturing counted is forgotten.
        sampler.prepare(requests, **options)
        array.set(logits.reshape(array.shape))
        graph.replay()
    return choices_from(requests, needs, [result.numpy() for result in sampler.results(len(requests), needs)])


def test_drafts_leave_a_greedy_reply_as_it_is(device):
    rng, sampler = np.random.default_rng(0), Sampler(device, 4, 36, draft_tokens=3)
    table = rng.standard_normal((40, 36), np.float32)  # the logits at each place of a reply
    requests = [
        Generation([1, 2], 40, Sampling(**PENALTIES, logit_bias={3: 2.0}), frozenset(), top_logprobs=2),
        Generation([3], 40, Sampling(logit_bias={5: 50.0}), frozenset([5]), min_tokens=6),
        Generation([4], 40, Sampling(presence_penalty=2), frozenset(), allowed=lambda r: range(len(r) % 2, 36, 2)),
    ]
    replies = [[] for _ in requests]
    for request, reply in zip(requests, replies, strict=True):
        for logits in table:
            reply.append(int(adjusted(request, reply, logits).argmax()))
    for step in range(8):
        logits, drafts, counts = np.full((4, 4, 36), np.nan, np.float32), [], []
        for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
            at, length, right = len(request.tokens), (step + index) % 4, rng.integers(1, 5)
            drafts.append([(token + (j >= right)) % 36 for j, token in enumerate(reply[at : at + length])])
            logits[index, : length + 1] = table[at : at + length + 1]
            counts.append(min(length, right) + 1)
        choices = choose(sampler, device, requests, logits, drafts=drafts)
        assert [len(choice.tokens) for choice in choices] == counts
        for token, found, row in zip(*choices[0], logits[0], strict=False):
            assert_scores(found, token, 2, row, 1e-5)
        for request, reply, choice in zip(requests, replies, choices, strict=True):
            request.tokens += choice.tokens
            assert request.tokens == reply[: len(request.tokens)]


def test_drafts_keep_the_distribution_of_a_penalised_reply():
    device, count, logits = bc.device("cpu"), 3000, np.float32([1.5, 0.5, 0, -0.5])
    settings = {**PENALTIES, "temperature": 0.9, "logit_bias": {2: 0.5}}
    requests = [
        Generation([1], 9, Sampling(**settings, seed=seed), frozenset([3]), min_tokens=1) for seed in range(count)
    ]
    sampler = Sampler(device, count, 4, draft_tokens=2)
    for _ in range(3):
        choices = choose(sampler, device, requests, np.tile(logits, (count, 3, 1)), drafts=[[0, 0]] * count)
        for request, choice in zip(requests, choices, strict=True):
            request.tokens += choice.tokens
    seen, expected = np.zeros((4, 4, 4)), np.full((4, 4, 4), float(count))
    np.add.at(seen, tuple(np.transpose([request.tokens[:3] for request in requests])), 1)
    for reply in np.ndindex(seen.shape):
        for place, token in enumerate(reply):
            weights = np.exp(adjusted(requests[0], list(reply[:place]), logits) / 0.9)
            expected[reply] *= weights[token] / weights.sum()
    assert not seen[3].any()
    assert ((seen - expected)[:3] ** 2 / expected[:3]).sum() < 82.7  # the 99.9% point at 47 degrees of freedom


def test_a_request_that_is_ahead_keeps_its_counts_and_its_place():
    device, logits = bc.device("cpu"), np.float32([[3, 2, 1, 0]])
    request, sampler = (
        Generation([3], 9, Sampling(presence_penalty=9), frozenset([1]), min_tokens=1),
        Sampler(device, 1, 4),
    )
    assert choose(sampler, device, [request], logits)[0].tokens == [0]
    assert choose(sampler, device, [request], logits, ahead={request})[0].tokens == [1]
