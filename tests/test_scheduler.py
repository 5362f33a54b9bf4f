import random

import numpy as np
import pytest

import baracuda as bc


def make_cache(num_pages, page_size=4):
    return bc.PagedKVCache(
        num_layers=1,
        num_kv_heads=1,
        head_dim=8,
        num_pages=num_pages,
        page_size=page_size,
        dtype="float32",
        device="cpu",
    )


def next_token(history):
    return int(sum((position + 1) * token for position, token in enumerate(history))) % 7


def expected_output(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def forward(scheduler, step):
    """A model whose next token depends on everything that it finds in the cache."""
    rows = np.broadcast_to(step.tokens.astype(np.float32)[:, None, None], (len(step.tokens), 1, 8))
    scheduler.cache.write(0, step.slots, rows, rows)
    seq_of = dict(zip(step.request_ids, step.seqs, strict=True))
    return [next_token(scheduler.cache.read(seq_of[name])[0][:, 0, 0]) for name in step.sample_ids]


def advance(scheduler):
    step = scheduler.schedule()
    assert 0 < len(step.tokens) <= scheduler.max_step_tokens
    scheduler.commit(step, forward(scheduler, step))
    return step


def drain(scheduler):
    for _ in range(2000):
        if not scheduler.has_work:
            return
        advance(scheduler)
    pytest.fail("the scheduler does not finish")


def test_a_request_that_never_fits_is_refused_and_the_next_runs():
    scheduler = bc.ContinuousBatchScheduler(make_cache(2))
    with pytest.raises(bc.InvalidInput, match="never fits"):
        scheduler.add("long", range(9))
    with pytest.raises(bc.InvalidInput, match="never fits"):
        scheduler.add("grows", range(8), max_new_tokens=2)
    request = scheduler.add("short", [1, 2])
    drain(scheduler)
    assert request.output == expected_output([1, 2], 7)  # with no limit of its own it fills the pool


def test_two_requests_that_each_need_the_whole_pool_both_finish():
    cache = make_cache(4)
    scheduler = bc.ContinuousBatchScheduler(cache)
    prompts = [list(range(8)), list(range(8, 16))]
    requests = [scheduler.add(name, prompt, max_new_tokens=8) for name, prompt in enumerate(prompts)]
    drain(scheduler)
    assert [request.output for request in requests] == [expected_output(prompt, 8) for prompt in prompts]
    assert cache.stats().free_pages == 4
    counts = scheduler.counts()
    assert (counts.completed, counts.preemptions, counts.waiting, counts.running) == (2, 1, 0, 0)


def test_prefill_is_chunked_around_the_decodes():
    scheduler = bc.ContinuousBatchScheduler(make_cache(16), max_step_tokens=5)
    scheduler.add("decode", [3], max_new_tokens=9)
    advance(scheduler)
    scheduler.add("prefill", range(10, 16), priority=1)
    step = advance(scheduler)
    assert (step.request_ids, step.sample_ids) == (["prefill", "decode"], ["decode"])
    assert step.tokens.tolist() == [10, 11, 12, 13, 3]
    assert step.positions.tolist() == [0, 1, 2, 3, 1]
    assert (step.table.lengths.tolist(), step.sample_rows.tolist()) == ([4, 2], [4])
    step = advance(scheduler)
    assert (step.starts.tolist(), step.q_lens.tolist(), step.sample_rows.tolist()) == ([4, 2], [2, 1], [1, 2])


@pytest.mark.parametrize(
    ("length", "salts", "caching", "reused"),
    [(9, "ABA", True, [0, 0, 8]), (8, [None, None], True, [0, 4]), (9, "AA", False, [0, 0])],
)
def test_prefix_hits(length, salts, caching, reused):
    scheduler = bc.ContinuousBatchScheduler(make_cache(8), prefix_caching=caching)
    for salt, expected in zip(salts, reused, strict=True):
        request = scheduler.add("r", range(length), max_new_tokens=2, salt=salt)
        drain(scheduler)
        assert (request.cached_tokens, request.output) == (expected, expected_output(range(length), 2))


def test_a_higher_priority_preempts_and_an_equal_one_waits():
    scheduler = bc.ContinuousBatchScheduler(make_cache(3))
    low = scheduler.add("low", range(8), max_new_tokens=4)
    advance(scheduler)
    scheduler.add("equal", range(1, 9), max_new_tokens=1)
    assert advance(scheduler).request_ids == ["low"]
    scheduler.add("high", range(2, 10), max_new_tokens=1, priority=1)
    step = advance(scheduler)
    assert (step.request_ids, step.preempted, low.state) == (["high"], ["low"], "waiting")
    drain(scheduler)
    assert low.output == expected_output(range(8), 4)


def test_a_stream_of_higher_priorities_does_not_starve_a_lower_one():
    scheduler = bc.ContinuousBatchScheduler(make_cache(2), aging_steps=10)
    low = scheduler.add("low", range(6), max_new_tokens=3)
    for name in range(16):
        scheduler.add(name, range(1, 7), max_new_tokens=1, priority=1)
        advance(scheduler)
    assert low.state == "completed"


def test_pages_held_by_others_mean_not_now():
    cache = make_cache(2)
    other = cache.allocate()
    cache.reserve(other, 5)
    scheduler = bc.ContinuousBatchScheduler(cache)
    scheduler.add("r", [1], max_new_tokens=1)
    assert not scheduler.schedule()
    cache.free(other)
    assert advance(scheduler).request_ids == ["r"]


def test_reserved_pages_hold_back_all_but_the_first_request():
    scheduler = bc.ContinuousBatchScheduler(bc.BlockManager(make_cache(4), reserved_pages=3))
    scheduler.add("first", range(5), max_new_tokens=2)
    scheduler.add("second", [1], max_new_tokens=1)
    assert [advance(scheduler).request_ids for _ in range(3)] == [["first"], ["first"], ["second"]]


def test_a_request_preempted_before_its_token_arrives_does_not_sample_twice():
    scheduler = bc.ContinuousBatchScheduler(make_cache(2))
    slow = scheduler.add("slow", range(5), max_new_tokens=2)
    step = scheduler.schedule()
    (token,) = forward(scheduler, step)
    scheduler.commit(step)
    scheduler.add("urgent", range(1, 6), max_new_tokens=1, priority=1)
    assert advance(scheduler).preempted == ["slow"]
    assert not scheduler.schedule()
    assert not scheduler.extend("slow", token)
    drain(scheduler)
    assert slow.output == expected_output(range(5), 2)


def test_misuse_is_refused_and_changes_nothing():
    scheduler = bc.ContinuousBatchScheduler(make_cache(4))
    request = scheduler.add("r", [1, 2], max_new_tokens=2)
    step = scheduler.schedule()
    for call, message in [
        (lambda: scheduler.add("r", [1]), "not in use"),
        (lambda: scheduler.add("s", []), "at least one token"),
        (lambda: scheduler.add("s", [1.5]), "integers"),
        (lambda: scheduler.add("s", [1], priority=float("nan")), "finite"),
        (scheduler.schedule, "still open"),
        (lambda: scheduler.commit(step, [1, 2]), "each of 1"),
        (lambda: scheduler.commit(step, [-1]), "token ids"),
        (lambda: scheduler.extend("r", [1, 2, 3]), "at most 2"),
        (lambda: scheduler.cancel("s"), "waiting or running"),
    ]:
        with pytest.raises(bc.InvalidInput, match=message):
            call()
    scheduler.commit(step, forward(scheduler, step))
    with pytest.raises(bc.InvalidInput, match="open step"):
        scheduler.commit(step)
    drain(scheduler)
    assert request.output == expected_output([1, 2], 2)


@pytest.mark.parametrize("seed", range(25))
def test_random_traffic_gives_each_request_its_own_answer(seed):
    rng = random.Random(seed)
    cache = make_cache(rng.randint(12, 16), page_size=rng.choice([2, 3, 4]))
    manager = bc.BlockManager(cache, policy=rng.choice(["greedy", "first_fit", "best_fit"]), reserved_pages=seed % 3)
    scheduler = bc.ContinuousBatchScheduler(
        manager, max_step_tokens=rng.choice([1, 5, 64]), max_running=rng.choice([2, 8]), aging_steps=20
    )
    wanted = {}
    for name in range(25):
        prompt, count = [1] * rng.randint(0, 9) + rng.choices(range(3), k=rng.randint(1, 5)), rng.randint(1, 10)
        request = scheduler.add(name, prompt, max_new_tokens=count, priority=rng.randint(0, 2))
        wanted[request] = expected_output(prompt, count)
        step = scheduler.schedule()
        event = rng.random()
        if event < 0.1:
            scheduler.rollback(step)
            continue
        tokens = forward(scheduler, step)
        if event < 0.2:
            scheduler.cancel(rng.choice([name, *step.request_ids]))
        elif event < 0.4:
            cache.defragment()
        elif event < 0.45:
            cache.clear()
        elif event < 0.5:
            cache.truncate(step.seqs[0], 0)
        scheduler.commit(step, tokens)
    drain(scheduler)
    assert all(request.output == output for request, output in wanted.items() if request.state != "cancelled")
    assert scheduler.counts().completed + scheduler.counts().cancelled == 25
    assert cache.stats().used_pages == 0


def test_amend_leaves_the_other_requests_of_the_open_step_alone():
    scheduler = bc.ContinuousBatchScheduler(make_cache(8))
    a, b = scheduler.add("a", [1, 2]), scheduler.add("b", [3])
    scheduler.commit(scheduler.schedule(), [4, 5])
    step = scheduler.schedule()
    scheduler.extend("b", [6, 7])
    scheduler.amend(["a"], [9])
    scheduler.amend(["b"], [8])
    assert step.tokens.tolist() == [9, 5]
    scheduler.commit(step, [1, 1])  # b's token was sampled for the place that 6 has taken
    assert (a.output, b.output) == ([9, 1], [5, 6, 8])


def test_invalidate_restarts_only_a_request_that_reused_pages():
    scheduler = bc.ContinuousBatchScheduler(make_cache(8))
    scheduler.add("first", range(9), max_new_tokens=1)
    advance(scheduler)
    request = scheduler.add("second", range(9), max_new_tokens=1)
    for reused in 8, 0:
        scheduler.commit(scheduler.schedule(), [0])
        assert (request.cached_tokens, request.state) == (reused, "completed")
        assert scheduler.invalidate(request) == bool(reused)
        assert scheduler.cache.stats().cached_pages == 0
    assert (scheduler.counts().completed, scheduler.has_work) == (2, False)


def test_amend_replaces_a_stand_in_until_it_is_computed():
    scheduler = bc.ContinuousBatchScheduler(make_cache(8))
    request = scheduler.add("a", [1, 2, 3])
    with pytest.raises(bc.InvalidInput, match="'a' has none"):
        scheduler.amend(["a"], [5])
    scheduler.commit(scheduler.schedule(), [0])
    step = scheduler.schedule()
    scheduler.amend(["a"], [5])
    assert (step.tokens.tolist(), request.output) == ([5], [5])
    scheduler.commit(step)
    with pytest.raises(bc.InvalidInput, match="'a' has none"):
        scheduler.amend(["a"], [6])
    assert scheduler.cache.length(scheduler.cache.allocate(tokens=[1, 2, 3, 5, 9])) == 4
