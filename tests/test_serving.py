import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import assert_greedy, finish, write_checkpoint

import baracuda as bc
from baracuda import models
from baracuda.models import Engine, Sampling
from benchmarks import soak

PROMPT = list(range(10, 19))


def small_engine(model, **options):
    return Engine(model, **{"cache_tokens": 160, "page_size": 4, "max_running": 8, "max_step_tokens": 32, **options})


def alone(model, prompt, **options):
    engine = small_engine(model)
    return list(engine.stream(engine.add(prompt, **options)))


def test_200_requests_through_a_small_pool(model, host_model):
    rng, engine = np.random.default_rng(0), small_engine(model, cache_tokens=320, max_running=16, max_step_tokens=96)
    prefixes = [[], *rng.integers(0, 256, (2, 24)).tolist()]
    limits = rng.integers(1, 14, 200).tolist()
    requests = [
        engine.add(prefixes[i % 3] + rng.integers(0, 256, rng.integers(1, 40)).tolist(), max_tokens=limit)
        for i, limit in enumerate(limits)
    ]
    moved = 0
    while engine.has_work:
        engine.step()
        moved += engine.cache.defragment(max_pages=2).pages_moved
    counts = engine.scheduler.counts()
    assert min(counts.preemptions, counts.cached_tokens, moved) > 0
    assert engine.cache.stats().free_pages == engine.cache.stats().total_pages
    for request, limit in zip(requests, limits, strict=True):
        assert (len(request.tokens), request.finish_reason) == (limit, "length")
        assert_greedy(host_model, request)


def test_a_request_samples_the_same_alone_and_when_pre_empted_in_a_batch(model):
    settings = [
        Sampling(),
        Sampling(temperature=1.5, seed=2**40),
        Sampling(temperature=1, top_k=20, top_p=0.9, min_p=0.01, repetition_penalty=1.5, seed=1),
        Sampling(repetition_penalty=3),
    ]
    engine = small_engine(model, cache_tokens=48)
    requests = [engine.add(PROMPT, max_tokens=16, sampling=sampling) for sampling in settings]
    finish(engine)
    assert engine.scheduler.counts().preemptions
    assert [r.tokens for r in requests] == [alone(model, PROMPT, max_tokens=16, sampling=s) for s in settings]
    assert len({tuple(request.tokens) for request in requests}) == len(settings)


def test_the_penalty_covers_the_prompt_and_the_reply(model, host_model):
    prompt = list(range(0, 256, 4))
    tokens = alone(model, prompt, max_tokens=30, sampling=Sampling(repetition_penalty=2))
    logits = models.logits(host_model, prompt + tokens[:-1])[len(prompt) - 1 :]
    for i, row in enumerate(logits):
        seen = prompt + tokens[:i]
        row[seen] = np.where(row[seen] > 0, row[seen] / 2, row[seen] * 2)
    assert logits.argmax(axis=1).tolist() == tokens


def test_the_ways_a_request_ends(host_model):
    reply, engine = alone(host_model, PROMPT, max_tokens=8), small_engine(host_model, cache_tokens=256)
    stopped = engine.add(PROMPT, max_tokens=8, stop_tokens=reply[5])
    cancelled, unstarted = engine.add(PROMPT, max_tokens=8), engine.add(PROMPT, max_tokens=8)
    stopped_last = engine.add(PROMPT, max_tokens=1, stop_tokens=reply)
    at_the_context = engine.add([1] * 126, max_tokens=50)
    engine.cancel(unstarted)
    while not cancelled.tokens:  # It first waits for the pages that it shares with the one ahead.
        engine.step()
    engine.cancel(cancelled)
    finish(engine)
    engine.cancel(stopped)
    assert (stopped.finish_reason, stopped.tokens) == ("stop", reply[: reply.index(reply[5])])
    assert (cancelled.finish_reason, cancelled.tokens, unstarted.tokens) == ("cancelled", reply[:1], [])
    assert (stopped_last.finish_reason, stopped_last.tokens) == ("stop", [])
    assert (at_the_context.finish_reason, len(at_the_context.tokens)) == ("length", 2)
    assert engine.cache.stats().used_pages == 0


def test_nan_ends_only_the_request_that_meets_it(model):
    reply = alone(model, PROMPT, max_tokens=4)
    model.embedding[0][257].set(np.nan)
    engine = small_engine(model)
    broken, sound = engine.add([1, 257], max_tokens=4), engine.add(PROMPT, max_tokens=4)
    finish(engine)
    assert (broken.finish_reason, broken.tokens, sound.tokens) == ("error", [], reply)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_of_float16_in_v_spoils_no_shared_page(tmp_path, device):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    weights = {name: tensor.copy() for name, tensor in load_file(path).items()}
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][257, 0] = 100
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 60_000
    save_file(weights, path)
    model = models.Model.load(tmp_path, device=device)
    engine = small_engine(model, kv_dtype="float16")
    expected = list(engine.stream(engine.add(PROMPT[:5], max_tokens=3, salt="apart")))
    broken = engine.add([*PROMPT[:5], 257], max_tokens=3)
    finish(engine)
    assert (broken.finish_reason, engine.cache.stats().cached_pages, len(expected)) == ("error", 1, 3)
    assert list(engine.stream(engine.add(PROMPT[:5], max_tokens=3))) == expected


@pytest.mark.parametrize("fate", ["fails", "fails beside the next", "is cancelled before it samples"])
def test_pages_that_a_request_has_filled_with_nan_harm_no_other(model, fate):
    """Within one chunk, the NaN of a later token reaches the earlier ones as 0 * NaN."""
    replies = [alone(model, PROMPT, max_tokens=limit) for limit in (1, 4)]
    model.embedding[0][257].set(np.nan)
    for reply in replies:
        engine = small_engine(model, max_step_tokens=10)
        broken = engine.add([*PROMPT, 257, *[1] * 20 * (fate != "fails")], max_tokens=len(reply))
        engine.step()
        engine.cache.pages(1)[1][0].set(np.nan)  # so that the test does not depend on a kernel's tiles
        if fate == "is cancelled before it samples":
            engine.cancel(broken)
        sound = [engine.add(PROMPT, max_tokens=len(reply)) for _ in range(2)]
        finish(engine)
        assert [(request.tokens, request.finish_reason) for request in sound] == [(reply, "length")] * 2
        assert broken.finish_reason == ("error" if "fails" in fate else "cancelled")
        assert engine.cache.stats().used_pages == 0


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("closes", [True, False])
def test_closing_or_dropping_a_stream_cancels_its_request(host_model, taken, closes):
    engine = small_engine(host_model)
    request = engine.add(PROMPT, max_tokens=9)
    stream = engine.stream(request)
    tokens = [next(stream) for _ in range(taken)]
    if closes:
        stream.close()
    else:
        del stream
    assert (request.finish_reason, request.tokens, engine.has_work) == ("cancelled", tokens, False)
    assert engine.cache.stats().used_pages == 0


@pytest.mark.parametrize("where", ["on another thread", "within a step"])
def test_a_stream_that_is_dropped_at_a_bad_time_ends_at_the_next_step(host_model, monkeypatch, where):
    engine = small_engine(host_model)
    dropped, other = engine.add(PROMPT, max_tokens=9), engine.add(PROMPT, max_tokens=4)
    streams, sample = [engine.stream(dropped)], bc.sample
    if where == "within a step":
        monkeypatch.setattr(bc, "sample", lambda *a, **k: (streams.clear(), sample(*a, **k)))
        engine.step()
    else:
        thread = threading.Thread(target=streams.clear)
        thread.start()
        thread.join()
    assert dropped.finish_reason is None
    assert engine.step() == [other]
    assert dropped.finish_reason == "cancelled"
    assert list(engine.stream(other)) == alone(host_model, PROMPT, max_tokens=4)


@pytest.mark.parametrize("place", [(bc, "count_tokens"), (bc.AttentionPlan, "update"), (bc.Array, "numpy")])
def test_an_interrupted_step_loses_nothing(host_model, monkeypatch, place):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    engine = small_engine(host_model)
    options = {"max_tokens": 30, "sampling": Sampling(repetition_penalty=9)}
    request = engine.add(PROMPT, **options)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*place, interrupt)
        engine.step()
    assert list(engine.stream(request)) == alone(host_model, PROMPT, **options)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "message"),
    [
        ([], 1, "from 1 to 127 tokens"),
        ([1] * 128, 1, "context is 128"),
        ([258], 1, "ids from 0 to 257"),
        ("text", 1, "list of token ids"),
        ([[1], [1, 2]], 1, "list of token ids"),
        ([1], 0, "max_tokens"),
        ([1] * 60, 6, "never fit a cache of 64"),
    ],
)
def test_a_request_that_cannot_run_is_refused(host_model, prompt, max_tokens, message):
    engine = small_engine(host_model, cache_tokens=64)
    with pytest.raises(bc.InvalidInput, match=message):
        engine.add(prompt, max_tokens=max_tokens)
    assert not engine.has_work


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"top_p": 0}, {"top_k": 1.5}, {"min_p": np.nan}, {"seed": -1}]
)
def test_bad_sampling_is_refused(setting):
    with pytest.raises(bc.InvalidInput, match=next(iter(setting))):
        Sampling(**setting)


@pytest.mark.parametrize("option", [{"stop_tokens": ["</s>"]}, {"sampling": {"temperature": 1}}])
def test_an_option_of_the_wrong_type_is_refused(host_model, option):
    with pytest.raises(bc.InvalidInput, match=next(iter(option))):
        small_engine(host_model).add(PROMPT, max_tokens=1, **option)


def test_a_batch_whose_logits_cannot_be_bound_is_refused(folder, floor):
    with pytest.raises(bc.Unsupported, match="at most 130055 can run"):
        Engine(models.Model.load(folder, device=floor), max_running=200_000)


def test_a_long_shared_prefix_is_read_once(tmp_path, device, monkeypatch):
    write_checkpoint(tmp_path, max_position_embeddings=512)
    engine = Engine(models.Model.load(tmp_path, device=device), cache_tokens=1024)
    prefix, levels, update = np.random.default_rng(0).integers(0, 256, 290).tolist(), [], bc.AttentionPlan.update

    def noting_levels(plan, *arguments):
        update(plan, *arguments)
        levels.append(plan.info.configuration["shared_prefixes"])

    engine.add(prefix, max_tokens=1)
    finish(engine)
    monkeypatch.setattr(bc.AttentionPlan, "update", noting_levels)
    requests = [engine.add(prefix + [i] * (i + 1), max_tokens=5) for i in range(6)]
    finish(engine)
    assert levels and set(levels) == {1}
    for request in requests[::5]:
        assert_greedy(models.Model.load(tmp_path, device="cpu"), request)


def test_a_steady_stream_of_requests_holds_no_more_memory(folder, gpu):
    """Ops remember their launches for each size of step, so the first steps, which meet new sizes, do not count."""
    *_, first, last = soak.readings(models.Model.load(folder, device=gpu), steps=600, every=150)
    assert last.device_bytes <= first.device_bytes
    assert last.python_objects < first.python_objects + 500


def test_a_decode_step_launches_nothing_but_its_graph(folder, cuda, monkeypatch):
    engine = small_engine(models.Model.load(folder, device=cuda))
    for seed in range(3):  # Equal prompts would start, and so end, at different steps.
        sampling = Sampling(temperature=1, repetition_penalty=1.1, seed=seed)
        engine.add([seed, *PROMPT], max_tokens=9, sampling=sampling)
    engine.step()
    engine.step()
    monkeypatch.setattr(cuda, "submit", lambda *arguments: pytest.fail("a kernel was launched on its own"))
    assert [len(engine.step()) for _ in range(7)] == [3] * 7


def test_a_decode_step_is_one_submit(folder, wgpu):
    engine = small_engine(models.Model.load(folder, device=wgpu))
    for seed in range(3):
        engine.add(PROMPT, max_tokens=9, sampling=Sampling(temperature=1, repetition_penalty=1.1, seed=seed))
    engine.step()
    before = wgpu.submits
    for _ in range(8):
        assert len(engine.step()) == 3
    assert wgpu.submits - before == 8


@pytest.mark.parametrize("example", sorted((Path(__file__).parents[1] / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example(example, folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), str(folder)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
