"""Caches with window, latent and state layers, and the scheduler's drafts and shared prompts."""

import random

import numpy as np
import pytest
from test_interrupts import Interrupter
from toy_hybrid import FULL, LATENT, LAYERS, SHORT_WINDOW, STATE, WINDOW, hashes, make_cache, reply, run

import baracuda as bc

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
KINDS = [range(5), [FULL], [WINDOW], [STATE], [FULL, WINDOW, LATENT], [LATENT, STATE]]


def verified(scheduler, requests, step):
    """Runs a step. Returns commit's tokens and counts."""
    histories = [requests[name].tokens[:start] for name, start in zip(step.request_ids, step.starts, strict=True)]
    in_place = step.num_drafts is None and len(step.tokens) > len(step)
    choices = run(scheduler.cache, step, histories, in_place) % 3
    tokens, counts = [], []
    for index, row in enumerate(step.sample_rows):
        count, drafts = 1, 0 if step.num_drafts is None else step.num_drafts[index]
        while count <= drafts and step.tokens[row + count] == choices[row + count - 1]:
            count += 1
        tokens += choices[row : row + count].tolist()
        counts.append(count)
    return tokens, counts


def advance(scheduler, requests):
    step = scheduler.schedule()
    assert 0 < len(step.tokens) <= scheduler.max_step_tokens
    scheduler.commit(step, *verified(scheduler, requests, step))
    return step


def serve(scheduler, *prompts, count=2):
    requests = [scheduler.add(name, prompt, max_new_tokens=count) for name, prompt in enumerate(prompts)]
    steps = []
    while scheduler.has_work:
        steps.append(advance(scheduler, requests))
    assert [request.output for request in requests] == [reply(prompt, count) for prompt in prompts]
    return [request.cached_tokens for request in requests], steps


def grow(cache, seq, history, tokens, in_place=False):
    run(cache, cache.reserve_step([seq], [len(tokens)], tokens), [history], in_place)
    cache.mark_written(seq)


def test_five_windows_to_each_full_layer_hold_under_a_quarter_at_32k():
    def after_32k_tokens(window):
        layers = [bc.KVLayer(1, 8, window=window)] * 5 + [bc.KVLayer(1, 8)]
        cache = bc.PagedKVCache.from_layers(layers, num_pages=2049, max_seqs=1, max_step_tokens=1024, device="cpu")
        scheduler = bc.ContinuousBatchScheduler(cache, max_step_tokens=1024)
        request, peak = scheduler.add("long", range(32768), max_new_tokens=2), 0
        while not request.output:
            step = scheduler.schedule()
            peak = max(peak, cache.stats().used_bytes)
            scheduler.commit(step, [0] * len(step.sample_ids))
        allocated = sum(pages.nbytes for layer in range(6) for pages in cache.pages(layer))
        assert (allocated, scheduler.counts().steps) == (cache.stats().total_bytes, 32)
        return np.array([cache.stats().used_bytes, peak, allocated])

    assert (4 * after_32k_tokens(1024) < after_32k_tokens(None)).all()


def test_window_attention_is_that_over_the_whole_sequence(device):
    layers = [bc.KVLayer(2, 64, window=20), bc.KVLayer(2, 64)]
    cache = bc.PagedKVCache.from_layers(layers, num_pages=8, window_pages=4, dtype="float32", device=device)
    q, k, v = np.random.default_rng(0).standard_normal((3, 100, 2, 64), np.float32)
    expected, seq = bc.reference.attention(q, k, v, causal=True, window_left=19), cache.allocate()
    for start in range(0, 100, 25):
        chunk = slice(start, start + 25)
        cache.write(0, cache.reserve(seq, 25), k[chunk], v[chunk])
        np.testing.assert_allclose(cache.attention(q[chunk], seq, 0, [25]), expected[chunk], atol=2e-5)
        cache.trim(seq)
    assert np.array_equal(cache.read(seq, 0)[0], k[80:])
    with pytest.raises(bc.InvalidInput, match="trimmed"):
        cache.attention(q[75:], seq, 0, [25])


def test_forks_and_moves_carry_every_kind(device):
    cache = make_cache(device=device, state_rows=6)
    idle, hole, parent = (cache.allocate() for _ in range(3))
    grow(cache, idle, [], [2] * 3)
    grow(cache, hole, [], [1] * 4)
    grow(cache, parent, [], range(10))
    cache.trim(parent)
    child = cache.fork(parent)
    grow(cache, child, range(10), [7], in_place=True)
    cache.publish(idle, [2] * 3)
    cache.free(idle)
    cache.free(hole)
    assert cache.defragment().pages_moved > 3 and cache.fragmentation() == 0
    grow(cache, parent, range(10), [8])
    grow(cache, child, [*range(10), 7], [9])
    grow(cache, cache.allocate(tokens=[2] * 4), [2] * 3, [2])


def test_a_prefix_is_reused_only_as_far_as_its_window_is_there():
    cache = make_cache([FULL, WINDOW], num_pages=32, window_pages=8)
    scheduler = bc.ContinuousBatchScheduler(cache)
    serve(scheduler, range(31))
    assert serve(scheduler, range(31))[0] == [30]
    assert serve(scheduler, [*range(27), 0])[0] == [27]
    assert serve(scheduler, [*range(6), 0])[0] == [0]  # the full layer still has these pages


def test_a_prefix_is_reused_only_up_to_a_state_that_was_kept():
    scheduler = bc.ContinuousBatchScheduler(make_cache([FULL, STATE], num_pages=32, max_seqs=1))
    prompt = list(range(13))
    serve(scheduler, prompt, count=40)
    assert serve(scheduler, prompt + reply(prompt, 40))[0] == [51]  # a chat's next turn
    assert serve(scheduler, prompt)[0] == [12]
    # The first prompt to branch off finds no state there, and leaves one.
    assert [serve(scheduler, [*range(7), *[name] * 4])[0] for name in (0, 1)] == [[0], [6]]


@pytest.mark.parametrize("kinds", KINDS)
def test_prompts_that_arrive_together_are_computed_once(kinds):
    scheduler = bc.ContinuousBatchScheduler(make_cache(kinds, num_pages=64))
    cached, steps = serve(scheduler, *[range(13)] * 3, *[range(1, 14)] * 2, [*range(9), 0, 0])
    assert cached == [0, 12, 12, 0, 12, 9]
    assert steps[0].request_ids == [0, 3]
    assert sum(len(step.tokens) for step in steps) == 2 * 13 + 3 * 1 + 2 + 6


def test_another_takes_over_from_a_cancelled_leader_and_salts_keep_prompts_apart():
    scheduler = bc.ContinuousBatchScheduler(make_cache([FULL], num_pages=32))
    requests = [scheduler.add(name, range(13), max_new_tokens=2, salt=name // 3) for name in range(4)]
    assert scheduler.schedule().request_ids == [0, 3]
    scheduler.cancel(0)
    step = scheduler.current_step()
    assert step.request_ids == [1, 3]
    scheduler.commit(step, *verified(scheduler, requests, step))
    assert advance(scheduler, requests).q_lens.tolist() == [1, 1, 1]
    assert scheduler.counts().cached_tokens == 12


@pytest.mark.parametrize("accepted", range(4))
def test_a_commit_keeps_the_accepted_drafts(accepted):
    cache = make_cache(draft_tokens=3)
    scheduler, wanted = bc.ContinuousBatchScheduler(cache), reply([1, 2], 9)
    requests = [scheduler.add(0, [1, 2], max_new_tokens=9)]
    advance(scheduler, requests)
    drafts = wanted[1 : 1 + accepted] + [7] * (3 - accepted)
    scheduler.propose(0, drafts)
    scheduler.rollback(scheduler.schedule())
    step = advance(scheduler, requests)
    assert (step.tokens.tolist(), step.sample_rows, step.num_drafts) == ([wanted[0], *drafts], [0], [3])
    assert (requests[0].output, cache.length(step.seqs[0])) == (wanted[: accepted + 2], accepted + 3)
    assert advance(scheduler, requests).num_drafts is None
    reused = cache.length(cache.allocate(tokens=[1, 2, wanted[0], *drafts, 0]))
    assert (reused == 6) == (accepted == 3)  # a rejected draft is never published


@pytest.mark.parametrize(
    ("sizes", "budget", "limit", "granted"),
    [
        ({}, 64, 9, [4, 4]),
        ({}, 7, 9, [4, 1]),
        ({}, 64, 4, [2, 2]),
        ({"num_pages": 4}, 64, 9, [4, 0]),
        ({"window_pages": 3}, 64, 9, [3, 0]),
        ({"state_rows": 9}, 64, 9, [4, 1]),
    ],
)
def test_drafts_are_cut_to_what_is_left(sizes, budget, limit, granted):
    scheduler = bc.ContinuousBatchScheduler(make_cache(draft_tokens=4, **sizes), max_step_tokens=budget)
    requests = [scheduler.add(name, [name, 2], max_new_tokens=limit) for name in range(2)]
    advance(scheduler, requests)
    for name in range(2):
        scheduler.propose(name, [0] * 4)
    step = advance(scheduler, requests)
    assert (step.num_drafts.tolist(), step.preempted) == (granted, [])


def test_drafts_give_way_to_amend_and_extend():
    scheduler = bc.ContinuousBatchScheduler(make_cache([FULL]))
    a, b = scheduler.add("a", [1]), scheduler.add("b", [2])
    scheduler.commit(scheduler.schedule(), [0, 0])
    scheduler.propose("a", [3, 4])
    scheduler.propose("b", [5])
    step = scheduler.schedule()
    scheduler.amend(["a"], [9])
    scheduler.extend("b", 8)
    assert step.tokens.tolist() == [9, 3, 4, 0, 5]
    for tokens, counts, message in [([1, 1], [2, 0], "counts"), ([1] * 4, [1, 3], "counts"), ([1], [1, 1], "2 tokens")]:
        with pytest.raises(bc.InvalidInput, match=message):
            scheduler.commit(step, tokens, counts)
    scheduler.commit(step, [3, 6, 5, 7], [2, 2])
    assert (a.output, b.output, scheduler.schedule().tokens.tolist()) == ([9, 3, 6], [0, 8], [6, 8])


def random_traffic(seed, num_requests, insist=lambda call: call()):
    rng, page_size = random.Random(seed), 2 + seed % 3
    sizes = {"window_pages": rng.choice([4, 6, 12]), "state_rows": rng.choice([2, 5, 12])}
    cache = make_cache(KINDS[seed % len(KINDS)], rng.randint(14, 30), page_size, **sizes)
    scheduler = bc.ContinuousBatchScheduler(
        cache, max_step_tokens=rng.choice([2, 7, 64]), prefix_caching=seed % 7 != 5, aging_steps=20
    )
    requests, wanted = [], []
    for turn in range(2000):
        for _ in range(min(rng.randint(0, 3), num_requests - len(requests))):
            prompt, count = [1] * rng.randint(0, 12) + rng.choices(range(3), k=rng.randint(1, 4)), rng.randint(1, 12)
            options = {"max_new_tokens": count, "priority": rng.randint(0, 2)}
            requests.append(insist(lambda p=prompt, o=options: scheduler.add(len(requests), p, **o)))
            wanted.append(reply(prompt, count))
        if len(requests) == num_requests and not scheduler.has_work:
            break
        for request in requests:
            if request.state == "running" and rng.random() < 0.6:
                drafts = [token + (rng.random() < 0.2) for token in reply(request.tokens, rng.randint(0, 4))]
                insist(lambda r=request, d=drafts: scheduler.propose(r.id, d))
        step = insist(scheduler.schedule)
        assert bool(step) == scheduler.has_work and len(step.tokens) <= scheduler.max_step_tokens
        if not step:
            continue
        results, event = verified(scheduler, requests, step), rng.random() + (turn > 60)
        if event < 0.03:
            cache.trim(step.seqs)
        if event < 0.1:
            insist(lambda s=step: scheduler.rollback(s))
            continue
        if event < 0.15:
            insist(lambda name=rng.choice(step.request_ids): scheduler.cancel(name))  # noqa: B008
        elif event < 0.35:
            insist(cache.defragment)
        elif event < 0.38:
            insist(cache.clear)
        insist(lambda s=step, r=results: scheduler.commit(s, *r))
    assert all(r.output == output for r, output in zip(requests, wanted, strict=True) if r.state != "cancelled")
    assert cache.stats().used_bytes == 0


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_with_drafts_gives_each_request_its_own_answer(seed):
    random_traffic(seed, 16)


def test_each_call_can_be_interrupted_and_made_again():
    interrupter = Interrupter(("paged_kv",))
    for seed in 0, 6:
        random_traffic(seed, 12, interrupter.insist)
    assert len(interrupter.tried) > 800


@pytest.mark.parametrize(
    ("sizes", "victims", "unit"), [({"window_pages": 4}, 3, "window pages"), ({"state_rows": 2}, 2, "state rows")]
)
def test_the_block_manager_counts_every_pool(sizes, victims, unit):
    manager = bc.BlockManager(make_cache([FULL, WINDOW, STATE], **sizes))
    seqs = [manager.allocate(6, priority=priority)[0] for priority in (0, 2)]
    manager.set_priority(fork := manager.cache.fork(seqs[0]), 1)
    assert manager.can_allocate(0) and not manager.can_allocate(1) and not manager.can_allocate(2**70)
    with pytest.raises(bc.OutOfPages, match=f"1 more free {unit}"):
        manager.evict(1, below_priority=1)  # the fork would still hold all that its parent has
    assert manager.evict(9) == [seqs[0], fork, seqs[1]][:victims]
    assert manager.can_allocate(9) and len(manager.allocate(9)[1]) == 9


def test_a_window_s_slots_serve_only_its_layers_and_go_stale():
    cache, rows = make_cache([FULL, WINDOW, SHORT_WINDOW]), np.ones((2, 1, 8), np.float32)
    part = cache.reserve(seq := cache.allocate(), 3).windows[6].slots[1:]
    cache.write(1, part, rows, rows)
    for layer in 0, 2:
        with pytest.raises(bc.InvalidInput, match="another pool"):
            cache.write(layer, part, rows, rows)
    cache.truncate(seq, 0)
    cache.reserve(other := cache.allocate(), 3)
    with pytest.raises(bc.InvalidInput, match="stale"):
        cache.write(1, part, 2 * rows, rows)
    assert cache.read(other, 1)[0][:, 0, 0].tolist() == [0, 1, 1]


def test_misuse_is_refused_and_changes_nothing():
    cache, rows = make_cache(window_pages=4, state_rows=2), np.zeros((2, 1, 8))
    grow(cache, seq := cache.allocate(), [], range(11))
    cache.trim(seq)
    slots = cache.reserve(seq, 1)
    before = cache.stats()
    for call, error, message in [
        (lambda: cache.truncate(seq, 10), bc.InvalidInput, "its window and its state"),
        (lambda: cache.reserve(seq, 1), bc.OutOfPages, "state rows"),
        (lambda: cache.reserve(seq, 9), bc.OutOfPages, "window pages"),
        (lambda: cache.reserve_step(seq, 2, [1]), bc.InvalidInput, "sum to the 1 tokens"),
        (lambda: cache.keep(seq, 0, [1]), bc.Unsupported, "truncate"),
        (lambda: cache.append(seq, rows, rows, layer=0), bc.Unsupported, "reserve and write"),
        (lambda: cache.write(WINDOW, slots[:1], rows[:1], rows[:1]), bc.InvalidInput, "whole"),
        (lambda: cache.pages(STATE), bc.InvalidInput, "is a StateLayer"),
        (lambda: cache.states(FULL), bc.InvalidInput, "expected a StateLayer"),
        (lambda: cache.page_table(seq, window=5), bc.InvalidInput, r"windows \[1, 6\]"),
        (lambda: cache.attention(rows[:1], seq, WINDOW, window_left=9), bc.InvalidInput, "window_left"),
        (lambda: make_cache().copy_states(slots.states), bc.InvalidInput, "this cache's"),
        (lambda: make_cache([]), bc.InvalidInput, "at least one layer"),
        (lambda: make_cache(window_pages=2), bc.InvalidInput, "window_pages to be an integer >= 3"),
        (lambda: make_cache(state_rows=1), bc.InvalidInput, "state_rows"),
        (lambda: make_cache(state_rows=2**50), bc.Unsupported, "more than can be allocated"),
    ]:
        with pytest.raises(error, match=message):
            call()
    for layer in None, bc.KVLayer(1, 8, window=0), bc.StateLayer((3,)), bc.StateLayer((((3,), "int32"),)):
        with pytest.raises(bc.InvalidInput, match="from_layers: expected"):
            bc.PagedKVCache.from_layers([*LAYERS, layer], num_pages=1, device="cpu")
    assert cache.stats() == before
    cache.truncate(seq, 11)
    with pytest.raises(bc.InvalidInput, match="stale"):
        cache.copy_states(slots.states)
    assert cache.read(seq, FULL)[0][:, 0, 0].tolist() == hashes(range(11))
