"""Drafts, graphs for prompts, and steps that are launched ahead: none of them may change a reply."""

import numpy as np
import pytest
from fake_cuda import Gpu
from prerequisites import EXHAUSTIVE
from stand_in import H100, StandIn
from test_families import FAMILIES, IDS, saved  # noqa: F401
from test_interrupts import Interrupter
from tiny_models import assert_greedy, finish, write_checkpoint

import baracuda as bc
from baracuda import models
from baracuda.models import Engine, Sampling
from baracuda.models.drafters import ModelDrafter
from baracuda.models.forward import ForwardPass

PROMPT = list(range(10, 19))
SMALL = {"cache_tokens": 96, "page_size": 4, "max_running": 4, "max_step_tokens": 16}


def run_ahead(monkeypatch, ahead=True):
    monkeypatch.setattr("baracuda.models.engine._RUNS_AHEAD", ("cuda", "wgpu", "cpu") if ahead else ())


def first_layer(folder, device):
    """A draft model that is right some of the time."""
    draft = models.Model.load(folder, device=device, dtype="float32")
    draft.layers = draft.layers[:1]
    return draft


def serve(model, insist=lambda call: call(), **options):
    """Requests of every sort, through a pool that is too small for them."""
    engine = Engine(model, **SMALL | {"cache_tokens": 56} | options)
    narrow = dict.fromkeys(range(3), 6.0)  # so that replies repeat themselves
    kinds = [
        {},
        {"sampling": Sampling(logit_bias=narrow), "logprobs": 2},
        {"sampling": Sampling(repetition_penalty=1.3, frequency_penalty=0.2, logit_bias=narrow)},
        {"sampling": Sampling(logit_bias=narrow), "stop_tokens": range(3), "min_tokens": 7},
        {"allowed": lambda tokens: [len(tokens), 200]},
        {"stop_tokens": range(0, 256, 5)},
        {"sampling": Sampling(temperature=1.5, top_p=0.9, seed=1, logit_bias=narrow), "logprobs": 2},
    ]
    requests = [
        insist(lambda i=i: engine.add(PROMPT + [i] * 3 * i, max_tokens=14, **kinds[i])) for i in range(len(kinds))
    ]
    while engine.has_work:
        insist(engine.step)
        engine.cache.defragment(max_pages=1)
    assert engine.scheduler.counts().preemptions and engine.cache.stats().used_pages == 0
    return engine, requests


def assert_same(requests, expected):
    assert [(r.tokens, r.finish_reason) for r in requests] == [(r.tokens, r.finish_reason) for r in expected]
    for index in 1, -1:
        for got, wanted in zip(requests[index].logprobs, expected[index].logprobs, strict=True):
            assert got == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_drafts_change_no_reply(folder, model, host_model, draft):
    engine, requests = serve(model, draft=first_layer(folder, model.device) if draft == "model" else draft)
    assert_same(requests, serve(host_model)[1])
    assert 0 < engine.acceptance_rate < 1
    assert engine.acceptance_rate == sum(r.accepted for r in requests) / sum(r.drafted for r in requests)


def test_a_model_accepts_all_its_own_drafts(model):
    engine = Engine(model, **SMALL, draft=model, draft_tokens=4)
    request = engine.add(PROMPT, max_tokens=21)
    assert engine.acceptance_rate is None
    finish(engine)
    assert (len(request.tokens), engine.scheduler.counts().steps, engine.acceptance_rate) == (21, 5, 1)


def test_every_family_rolls_back_its_drafts_and_runs_ahead(saved, device, monkeypatch):  # noqa: F811
    if device.limits.software and not EXHAUSTIVE:
        pytest.skip("slow on a software adapter")
    run_ahead(monkeypatch)
    model, guess = models.Model.load(saved.folder, device=device, dtype="float32"), ModelDrafter.drafts

    def spoil_the_second(drafter, requests):
        return {r: [first, second ^ 1, *rest] for r, (first, second, *rest) in guess(drafter, requests).items()}

    monkeypatch.setattr(ModelDrafter, "drafts", spoil_the_second)
    for options in {"draft": model, "draft_tokens": 3}, {}:
        engine = Engine(model, **SMALL, **options)
        requests = [engine.add(IDS[:length], max_tokens=14) for length in (21, 3)]
        finish(engine)
        assert not options or 0 < engine.acceptance_rate < 1
        for request in requests:
            logits = saved.expected(request.prompt + request.tokens[:-1])[len(request.prompt) - 1 :]
            assert (logits.max(axis=1) - logits[np.arange(14), request.tokens]).max() <= 1e-4


@pytest.mark.parametrize("penalty", [0, 0.7])
def test_sampled_replies_keep_their_distribution(folder, model, host_model, penalty):
    """Over all four-token replies from a vocabulary that a bias cuts to two. The draft always guesses the first."""
    if model.device.limits.software and not EXHAUSTIVE:
        pytest.skip("slow on a software adapter")
    prompt, count = [5, 6, 5], 400
    pair = [5, 6]
    draft = first_layer(folder, model.device)
    draft.head = lambda x, out: bc.dense.cast(guesses[: len(out)], "float32", out=out)
    guesses = model.device.array(np.tile(np.eye(258, dtype=np.float32)[5], (64, 1)))
    settings = {"temperature": 3, "frequency_penalty": penalty, "presence_penalty": penalty}
    settings |= {"repetition_penalty": 1 + penalty, "logit_bias": {t: -np.inf for t in range(258) if t not in pair}}
    engine = Engine(model, cache_tokens=1024, page_size=4, draft=draft, draft_tokens=2)
    requests = [engine.add(prompt, max_tokens=4, sampling=Sampling(**settings, seed=seed)) for seed in range(count)]
    finish(engine)

    replies, expected = [[pair[n >> i & 1] for i in range(4)] for n in range(16)], np.full(16, float(count))
    for n, reply in enumerate(replies):
        for i, row in enumerate(models.logits(host_model, prompt + reply[:-1])[len(prompt) - 1 :, pair]):
            seen = np.array([reply[:i].count(token) for token in pair])
            row = np.where(row > 0, row / (1 + penalty), row * (1 + penalty)) - penalty * (seen + (seen > 0))
            expected[n] *= np.exp(row / 3)[pair.index(reply[i])] / np.exp(row / 3).sum()
    observed = np.array([sum(request.tokens == reply for request in requests) for reply in replies])
    assert observed.sum() == count and expected.min() > 5 and 0.1 < engine.acceptance_rate < 0.9
    assert ((observed - expected) ** 2 / expected).sum() < 37.7  # chi-squared with 15 degrees, at p = 0.001


@pytest.mark.parametrize(
    ("options", "message"),
    [({"draft": "eagle"}, "ngram"), ({"draft": "ngram", "draft_tokens": 0}, "draft_tokens"), ({"draft": 1}, "ngram")],
)
def test_a_bad_draft_is_refused(host_model, options, message):
    with pytest.raises(bc.InvalidInput, match=message):
        Engine(host_model, **options)


def test_a_draft_model_needs_the_same_vocabulary(host_model, tmp_path):
    with pytest.raises(bc.InvalidInput, match="vocabulary of 258"):
        Engine(host_model, draft=models.Model.load(write_checkpoint(tmp_path, vocab_size=260), device="cpu"))


def test_running_ahead_changes_no_reply(model, host_model, monkeypatch):
    expected = serve(host_model)[1]
    run_ahead(monkeypatch)
    assert_same(serve(model)[1], expected)


def test_running_ahead_changes_no_draw(model, monkeypatch):
    replies = []
    for ahead in False, True:
        run_ahead(monkeypatch, ahead)
        engine = Engine(model, **SMALL)
        samplings = [Sampling(temperature=1, frequency_penalty=1, seed=seed) for seed in range(6)]
        requests = [engine.add(PROMPT, max_tokens=9 + i, sampling=each) for i, each in enumerate(samplings)]
        finish(engine)
        replies.append([request.tokens for request in requests])
    assert replies[0] == replies[1]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("draft", [None, "model"])
def test_an_interrupt_loses_nothing(folder, host_model, monkeypatch, draft):
    expected, interrupter = serve(host_model)[1], Interrupter(("models/engine", "models/runner", "drafters"), ("call",))
    run_ahead(monkeypatch)
    assert_same(serve(host_model, interrupter.insist, draft=draft and first_layer(folder, "cpu"))[1], expected)
    assert len(interrupter.tried) > 40


def test_read_later_gives_the_values_of_its_time(device):
    array = device.array(np.arange(5, dtype=np.int32))
    read = device.read_later([array[:3], array[:0]])
    array.set(9)
    assert [values.tolist() for values in read()] == [[0, 1, 2], []]


def test_on_cuda_the_host_waits_on_the_side_stream_alone(monkeypatch):
    gpu, waited = Gpu(monkeypatch), []
    device = gpu.open()
    gpu.cuStreamSynchronize = lambda stream: (gpu.ok, waited.append(stream))
    read = device.read_later([device.empty(3, "int32")])
    assert not waited
    assert [values.shape for values in read()] == [(3,)]
    assert waited == [device._side_stream.ptr]


def test_a_warm_engine_replays_prompts_and_mixed_steps(folder, gpu, host_model, monkeypatch):
    engine = Engine(models.Model.load(folder, device=gpu), **SMALL)
    engine.warm()
    with monkeypatch.context() as patch:
        patch.delattr(ForwardPass, "run")
        requests = []
        for length in (3, 21, 9, 1, 14):
            requests.append(engine.add(IDS[-length:], max_tokens=6))
            engine.step()
        finish(engine)
    for request in requests:
        assert_greedy(host_model, request)


def test_identical_prompts_that_arrive_together_share_their_pages(host_model):
    engine = Engine(host_model, page_size=4)
    requests = [engine.add(IDS[:33], max_tokens=4) for _ in range(6)]
    while not requests[-1].tokens:
        engine.step()
    assert engine.cache.stats().used_pages == 8 + 6
    finish(engine)
    assert engine.scheduler.counts().cached_tokens == 5 * 32
    assert all(request.tokens == requests[0].tokens for request in requests)


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_a_warm_engine_compiles_nothing_on_hopper(tmp_path, draft):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    device, rng = StandIn(H100), np.random.default_rng(0)
    model = models.Model.load(write_checkpoint(tmp_path, **sizes), device=device, dtype="bfloat16")
    engine = Engine(model, max_running=8, max_step_tokens=700, draft=draft)
    engine.warm()
    compiled = set(device.programs)
    options = [{}, {"logprobs": 3, "min_tokens": 2, "stop_tokens": 9}, {"allowed": lambda _: [0]}]
    options += [{"sampling": Sampling(temperature=1, top_k=4, presence_penalty=1)}]
    for shared in 0, 300:
        for i, length in enumerate([1, 5, 40, 600, 90, 1100, 17, 3, 260, 2, 2, 2]):
            engine.add([1] * shared + rng.integers(0, 256, length).tolist(), max_tokens=12, **options[i % 4])
            engine.step()
        finish(engine)
    assert not {source.name for source in set(device.programs) - compiled}


@pytest.mark.parametrize("saved", FAMILIES if EXHAUSTIVE else ["qwen3-next"], indirect=True)
def test_no_family_compiles_after_warm(saved):  # noqa: F811
    device = StandIn(H100)
    model = models.Model.load(saved.folder, device=device, dtype="bfloat16")
    engine = Engine(model, cache_tokens=256, max_running=2, max_step_tokens=80, draft=model, draft_tokens=2)
    engine.warm()
    compiled = set(device.programs)
    for length in 1, 100, 17, 40, 3:
        engine.add(np.resize(IDS, length), max_tokens=5)
        engine.step()
    finish(engine)
    assert not {source.name for source in set(device.programs) - compiled}
