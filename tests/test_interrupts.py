"""KeyboardInterrupt at each function entry of the cache's, the scheduler's and the engine's calls."""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from test_cache import filled, make_cache, rows
from test_scheduler import expected_output, forward
from tiny_models import finish, write_checkpoint

import baracuda as bc
from baracuda import models


class Interrupter:
    """Raises at each call site in turn, on its first and on its second use within one call."""

    def __init__(self, files=("",), events=("call", "c_call")):
        self.files, self.events, self.tried = files, events, set()

    def attempt(self, call):
        """(True, the result), or (False, None) if it was interrupted."""
        uses = Counter()

        def profile(frame, event, _):
            caller = frame.f_back if event == "call" else frame
            if event not in self.events or caller.f_code.co_filename == __file__:
                return
            site = frame.f_code, caller.f_code, caller.f_lasti
            uses[site] += 1
            point = site, min(uses[site], 2)
            if point not in self.tried and any(part in caller.f_code.co_filename for part in self.files):
                self.tried.add(point)
                raise KeyboardInterrupt

        sys.setprofile(profile)
        try:
            return True, call()
        except KeyboardInterrupt:
            return False, None
        finally:
            sys.setprofile(None)

    def insist(self, call):
        while not (outcome := self.attempt(call))[0]:
            pass
        return outcome[1]


# An interrupt in a generator that is being dropped cannot propagate.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def busy_cache():
    """Sequences 2 and 3 share pages, above a hole and two pages of the prefix cache."""
    manager = bc.BlockManager(cache := make_cache(num_pages=10), policy="best_fit")
    idle, hole, parent = filled(cache, 8, 1), filled(cache, 1), filled(cache, 10, 2)
    manager.set_priority(cache.fork(parent), 0)
    manager.set_priority(parent, 1)
    cache.publish(idle, range(8))
    cache.free(idle)
    cache.free(hole)
    return manager


def contents(cache):
    """What a user can see. It ends by checking that every page comes back."""
    seen = [(cache.page_ids(seq), cache.length(seq)) for seq in cache.sequences()], cache.free_pages
    data = [np.array(cache.read(seq, 1))[:, :10].tobytes() for seq in cache.sequences()]
    for seq in cache.sequences():
        cache.free(seq)
    prefix = cache.read(seq := cache.allocate(tokens=range(9)), 1)[0]
    assert np.array_equal(prefix, rows(2, 8, seed=1)[1, : len(prefix)])
    cache.free(seq)
    assert sorted(cache.reserve(cache.allocate(), 40).tolist()) == list(range(40))
    return seen, data


CALLS = {
    "allocate": lambda manager: manager.cache.allocate(tokens=range(9)),
    "reserve": lambda manager: manager.extend([2, 3], [7, 3]),
    "append": lambda manager: manager.cache.append(3, np.ones((2, 4, 2, 8)), np.ones((2, 4, 2, 8))),
    "append to a layer": lambda manager: manager.cache.append(3, np.ones((4, 2, 8)), np.ones((4, 2, 8)), layer=1),
    "fork": lambda manager: manager.cache.fork(2),
    "truncate": lambda manager: manager.cache.truncate(2, 3),
    "keep": lambda manager: manager.cache.keep(3, 1, [1, 2, 4, 5, 6]),
    "publish": lambda manager: manager.cache.publish(2, range(5, 15)),
    "defragment": lambda manager: manager.cache.defragment(),
    "free": lambda manager: manager.free(2),
    "clear": lambda manager: manager.cache.clear(),
    "admit": lambda manager: manager.allocate(0),
    "evict": lambda manager: manager.evict(40),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_the_cache_happens_whole_or_not_at_all(name, monkeypatch):
    monkeypatch.setattr("baracuda.paged_kv.storage._STAGING_BYTES", 1)
    interrupter, call = Interrupter(("paged_kv", "ops/kv/host")), CALLS[name]
    call(manager := busy_cache())
    allowed = [contents(busy_cache().cache), contents(manager.cache)]
    finished = False
    while not finished:
        manager = busy_cache()
        finished, _ = interrupter.attempt(lambda: call(manager))  # noqa: B023
        assert contents(manager.cache) in (allowed if name in ("keep", "defragment") else [allowed[finished]])
    assert len(interrupter.tried) > 10


def test_an_interrupt_of_the_undo_is_made_up_for(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = busy_cache().cache
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("baracuda.paged_kv.ledger.snapshot_table", interrupt)
        patch.setattr("baracuda.paged_kv.allocator.PageAllocator.rebuild", interrupt)
        cache.reserve([2, 3], [7, 3])
    assert contents(cache) == contents(busy_cache().cache)


def serve(insist):
    scheduler = bc.ContinuousBatchScheduler(make_cache(num_layers=1, num_kv_heads=1, num_pages=6), max_step_tokens=9)
    prompts = [[1, 2, 3, 4, name] for name in range(6)]
    add = scheduler.add
    requests = [insist(lambda i=i: add(i, prompts[i], max_new_tokens=9, priority=i % 2)) for i in range(4)]
    for turn in range(200):
        if turn in (5, 6):
            requests.append(insist(lambda i=turn - 1: add(i, prompts[i], max_new_tokens=9, priority=3)))
        if turn == 7:
            insist(lambda: scheduler.cancel(4))
        step = insist(scheduler.schedule)
        if turn == 3:
            insist(lambda step=step: scheduler.rollback(step))
            continue
        tokens = forward(scheduler, step)
        if turn % 2:
            insist(lambda step=step: scheduler.commit(step))
            for name, token in zip(step.sample_ids, tokens, strict=True):
                if not insist(lambda name=name, token=token: scheduler.extend(name, token)):
                    insist(lambda name=name, token=token: scheduler.amend([name], [token]))
        else:
            insist(lambda step=step, tokens=tokens: scheduler.commit(step, tokens))
        if not scheduler.has_work:
            break
    assert all(r.output == expected_output(prompts[r.id], 9) for r in requests if r.id != 4)
    assert scheduler.cache.stats().used_pages == 0
    return scheduler.counts()


def test_each_call_on_the_scheduler_can_be_made_again():
    interrupter, undisturbed = Interrupter(), serve(lambda call: call())
    assert undisturbed.preemptions and undisturbed.cached_tokens
    counts = serve(interrupter.insist)
    assert replace(counts, cached_tokens=0) == replace(undisturbed, cached_tokens=0)
    assert len(interrupter.tried) > 400


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), num_hidden_layers=1)


def generate(model, insist):
    """Requests that end in every way, through a pool that is too small for them."""
    engine = models.Engine(model, cache_tokens=24, page_size=4, max_running=4, max_step_tokens=12)
    sampling = models.Sampling(temperature=1, repetition_penalty=2, seed=1)
    prompts = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 3, 4, 257], [7], [8]]
    requests = [
        insist(lambda p=p: engine.add(p, max_tokens=6, sampling=sampling, stop_tokens=range(256) if p == [8] else ()))
        for p in prompts
    ]
    insist(lambda: engine.cancel(requests[3]))
    reports = Counter()
    for _ in range(50):
        reports.update(map(requests.index, insist(engine.step)))
    assert not engine.has_work
    assert engine.cache.stats().used_pages == 0
    last = engine.add([9], max_tokens=3)
    streamed = insist(lambda: list(engine.stream(last)))
    return [(request.tokens, request.finish_reason) for request in requests], reports, streamed


def test_an_engine_loses_nothing(folder, device):
    model = models.Model.load(folder, device=device)
    model.embedding[0][257].set(np.nan)
    expected = generate(model, lambda call: call())
    assert [reason for _, reason in expected[0]] == ["length", "length", "error", "cancelled", "stop"]
    on_cpu = device.backend == "cpu"
    interrupter = Interrupter(("paged_kv", "models/") if on_cpu else ("models/engine", "models/runner"), ("call",))
    assert generate(model, interrupter.insist) == expected
    assert len(interrupter.tried) > 40


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "mistral", "sliding_window": 5},
        {"model_type": "qwen3_5_text", "head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 1}
        | {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ],
    ids=["windows", "states"],
)
def test_an_engine_loses_no_window_or_state(tmp_path, options):
    model = models.Model.load(write_checkpoint(tmp_path, architectures=None, **options), device="cpu")
    model.embedding[0][257].set(np.nan)
    interrupter = Interrupter(("paged_kv/window", "paged_kv/states", "models/layers", "models/runner"), ("call",))
    assert generate(model, interrupter.insist) == generate(model, lambda call: call())
    assert len(interrupter.tried) > 40


def test_a_signal_handler_may_cancel_in_the_middle_of_a_step(folder):
    model = models.Model.load(folder, device="cpu")

    def others_after_a_cancel_at(point):
        engine, seen = models.Engine(model, cache_tokens=32, page_size=4), []
        victim, *others = (engine.add([1, 2, 3, first], max_tokens=3) for first in range(3))

        def handler(frame, event, _):
            if event == "call" and "paged_kv" in frame.f_code.co_filename and frame.f_code not in seen:
                seen.append(frame.f_code)
                if len(seen) == point:
                    engine.cancel(victim)

        sys.setprofile(handler)
        try:
            engine.step()
        finally:
            sys.setprofile(None)
        finish(engine)
        assert (victim.finish_reason, engine.cache.stats().used_pages) == ("cancelled" if point else "length", 0)
        return [request.tokens for request in others], len(seen)

    expected, points = others_after_a_cancel_at(0)
    assert all(others_after_a_cancel_at(point)[0] == expected for point in range(1, points, 3))
