"""Ten times the size takes at most 15 times the work, counted in lines of Python run and calls made."""

import sys

import numpy as np
import pytest
from test_scheduler import make_cache
from tiny_models import write_checkpoint

import baracuda as bc
from baracuda import models


def work(call):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def queued(n, pages=None, prefix=0):
    scheduler = bc.ContinuousBatchScheduler(make_cache(pages or n), max_step_tokens=10**6, max_running=n)
    for name in range(n):
        scheduler.add(name, [0] * prefix + [name] * 4)
    return scheduler


def running(n, **options):
    scheduler = queued(n, **options)
    scheduler.commit(step := scheduler.schedule(), [0] * len(step))
    return scheduler


def admit(n):
    return queued(n).schedule


def admit_on_a_shared_prefix(n):
    scheduler = running(n, pages=9 * n, prefix=16)
    scheduler.max_running *= 2
    for name in range(n, 2 * n):
        scheduler.add(name, [0] * 16 + [name], priority=1)
    return scheduler.schedule


def preempt_half(n):
    return running(n).schedule


def displace_all_with_as_many(n):
    scheduler = running(n, pages=2 * n)
    for name in range(n, 2 * n):
        scheduler.add(name, [name] * 8, priority=1)
    return scheduler.schedule


def displace_all_with_one_long_cached_prompt(n):
    scheduler = running(n, pages=3 * n)
    cache, prompt = scheduler.cache, [n] * (12 * n - 1)
    cache.reserve(seq := cache.allocate(), 4 * n)
    cache.mark_written(seq)
    cache.publish(seq, prompt)
    cache.free(seq)
    scheduler.add("long", prompt, priority=1)
    return scheduler.schedule


def cancel_all_waiting(n):
    scheduler = queued(n)
    return lambda: [scheduler.cancel(name) for name in reversed(range(n))]


def amend_and_complete_each(n):
    scheduler = running(n, pages=2 * n)
    scheduler.schedule()
    return lambda: [(scheduler.amend([name], [1]), scheduler.complete(name)) for name in range(n)]


def roll_back_and_commit(n):
    scheduler = queued(n)
    return lambda: (scheduler.rollback(scheduler.schedule()), scheduler.commit(scheduler.schedule()))


def requeue_after_clear(n):
    scheduler = running(n)
    return lambda: (scheduler.cache.clear(), scheduler.schedule())


def a_long_prompt_in_chunks(n):
    scheduler = bc.ContinuousBatchScheduler(make_cache(2 * n), max_step_tokens=8)
    scheduler.add("long", range(8 * n))
    return lambda: [scheduler.commit(scheduler.schedule()) for _ in range(n)]


def forks_write_and_are_evicted(n):
    manager = bc.BlockManager(cache := make_cache(n + 3))
    parent, _ = manager.allocate(9)

    def call():
        forks = [cache.fork(parent) for _ in range(n)]
        manager.extend(forks, 1)
        for seq in forks:
            manager.set_priority(seq, 0)
        manager.evict(4 * n)

    return call


def evict_one_for_each_arrival(n):
    manager = bc.BlockManager(make_cache(n))
    return lambda: [(manager.evict(4), manager.allocate(4, priority=turn % 3)) for turn in range(2 * n)]


def drop_drafts_that_a_graph_wrote(n):
    cache = make_cache(n)
    seq = cache.allocate()
    return lambda: [(cache.reserve(seq, 2), cache.truncate(seq, cache.length(seq) - 1)) for _ in range(3 * n)]


def with_holes(n, policy="greedy"):
    """Holes of three pages between sequences of one."""
    manager = bc.BlockManager(cache := make_cache(4 * n), policy=policy)
    seqs = [cache.allocate() for _ in range(2 * n)]
    cache.reserve(seqs, [12, 4] * n)
    for seq in seqs[::2]:
        cache.free(seq)
    return manager


def first_fit(n, policy="first_fit"):
    manager = with_holes(n, policy)
    seqs = [manager.cache.allocate() for _ in range(n)]
    return lambda: manager.extend(seqs, 8)


def best_fit(n):
    return first_fit(n, "best_fit")


def defragment(n):
    return with_holes(n).cache.defragment


def a_long_sequence(n):
    cache, k = make_cache(3 * n), np.zeros((1, 4 * n, 1, 8), np.float32)

    def call():
        cache.append(seq := cache.allocate(), k, k)
        cache.publish(seq, range(4 * n))
        cache.keep(cache.allocate(tokens=range(4 * n)), 0, range(1, 3 * n))
        cache.truncate(seq, 1)
        cache.stats()

    return call


@pytest.mark.parametrize(
    "case",
    [
        admit,
        admit_on_a_shared_prefix,
        preempt_half,
        displace_all_with_as_many,
        displace_all_with_one_long_cached_prompt,
        cancel_all_waiting,
        amend_and_complete_each,
        roll_back_and_commit,
        requeue_after_clear,
        a_long_prompt_in_chunks,
        forks_write_and_are_evicted,
        evict_one_for_each_arrival,
        drop_drafts_that_a_graph_wrote,
        first_fit,
        best_fit,
        defragment,
        a_long_sequence,
    ],
)
def test_growth(case):
    assert work(case(400)) <= 15 * work(case(40))


def test_cancelling_one_does_not_look_at_the_others(monkeypatch):
    monkeypatch.setattr(bc.Request, "__eq__", lambda a, b: a is b, raising=False)  # so that a scan in C counts
    small, large = queued(40), queued(400)
    assert work(lambda: large.cancel(399)) == work(lambda: small.cancel(39))


def test_an_engine_step_does_not_look_at_the_queue(tmp_path):
    model = models.Model.load(write_checkpoint(tmp_path), device="cpu")

    def with_waiting(n):
        engine = models.Engine(model, cache_tokens=64, max_running=2)
        requests = [engine.add([1, 2], max_tokens=4) for _ in range(n)]
        engine.step()
        return work(lambda: (engine.cancel(requests[0]), engine.cancel(requests[-1]), engine.step()))

    assert with_waiting(40) * 1.1 > with_waiting(400)
