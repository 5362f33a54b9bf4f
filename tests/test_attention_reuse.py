"""The attention functions keep their plans between calls. Nothing of one call may show in another."""

import numpy as np
import pytest
from test_attention_plan import BATCHES, K, Q, V, assert_attends, table_of
from test_cache_attention import fill, make_cache, queries

import baracuda as bc
from baracuda.ops.attention import api


@pytest.fixture
def plannings(monkeypatch):
    calls, make_batch = [], api.make_batch
    monkeypatch.setattr(api, "make_batch", lambda *given, **named: calls.append(1) or make_batch(*given, **named))
    return calls


def test_a_step_is_planned_once_for_all_layers(device, plannings):
    cache = make_cache(device)
    seqs, q = [fill(cache, 5), fill(cache, 8)], queries(2)
    for step in range(1, 3):
        slots = cache.reserve(seqs, [1, 1])
        for layer in range(2):
            cache.write(layer, slots, q[:, layer : layer + 2], q[:, 2:])
            expected = bc.reference.attention(q[1:], *cache.read(seqs[1], layer))
            np.testing.assert_allclose(cache.attention(q, seqs, layer)[1:], expected, atol=3e-3)
        assert len(plannings) == step


def test_options_and_batches_are_not_carried_over(device):
    q, k, v = map(device.array, (Q, K, V))
    variants = [{}, {"sinks": [1.0, 2, 3, 9]}, {"k_scale": 0.5}, {"scale": 0.01}, {"window_left": 3}, {"causal": True}]
    for lens in (BATCHES[2], BATCHES[0]):
        table, q_lens = table_of(lens)
        for options in (*variants, {}):
            out = bc.paged_attention(q[: sum(q_lens)], k, v, table, q_lens, **options)
            assert_attends(out, table, q_lens, **options)


@pytest.mark.parametrize("kind", [list, np.array])
def test_lengths_changed_in_place_are_seen(device, kind):
    table, q_lens = table_of([(1, 30), (3, 50)])[0], kind([1, 3])
    for q_lens[:] in ([1, 3], [3, 1]):
        out = bc.paged_attention(Q[:4], K, V, table, q_lens, device=device)
        assert_attends(out, table, q_lens)


def test_a_table_that_was_planned_for_still_goes_stale(device):
    cache = make_cache(device)
    seq = fill(cache, 6)
    arguments = queries(1), *cache.pages(), cache.page_table([seq])
    bc.paged_attention(*arguments)
    cache.truncate(seq, 2)
    with pytest.raises(bc.InvalidInput, match="stale"):
        bc.paged_attention(*arguments)


def test_later_calls_leave_a_captured_one_alone(gpu):
    qkv, batch = list(map(gpu.array, (Q, K, V))), table_of([(99, 300), (1, 1500)])
    bc.paged_attention(*qkv, *batch)
    graph = gpu.capture(lambda: bc.paged_attention(*qkv, *batch))
    other = table_of([(50, 100)] * 2)
    eager = bc.paged_attention(*qkv, *other)
    graph.replay()
    assert_attends(graph.result, *batch)
    assert_attends(eager, *other)


def test_a_cpu_array_of_lengths_changed_in_place_is_seen(device):
    table, q_lens = table_of([(1, 30), (3, 50)])[0], bc.device("cpu").zeros(2, "int32")
    for lengths in ([1, 3], [3, 1]):
        q_lens.set(lengths)
        assert_attends(bc.paged_attention(Q[:4], K, V, table, q_lens, device=device), table, lengths)


def test_arrays_that_the_cpu_reads_while_it_plans_are_read_again():
    cpu, arrays = bc.device("cpu"), (Q[:4], K[:2].reshape(32, 2, 32), V[:2].reshape(32, 2, 32))
    kv_lens, positions = cpu.zeros(2, "int32"), cpu.zeros(2, "int32")
    for options in ({"kv_positions": np.arange(32)}, {"q_positions": [positions, positions]}):
        for lengths in ([10, 22], [22, 10]):
            kv_lens.set(lengths), positions.set(lengths)
            out = bc.ragged_attention(*arrays, [2, 2], kv_lens, window_left=5, device=cpu, **options)
            exact = bc.reference.ragged_attention(*arrays, [2, 2], lengths, window_left=5, **options)
            np.testing.assert_allclose(out, exact, atol=3e-3)


def test_a_window_in_a_cuda_array_is_read_again(cuda):
    torch = pytest.importorskip("torch")
    batch, window = table_of([(4, 50)]), torch.zeros((), dtype=torch.int32, device="cuda")
    for width in (3, 20):
        out = bc.paged_attention(Q[:4], K, V, *batch, window_left=window.fill_(width), device=cuda)
        assert_attends(out, *batch, window_left=width)


def test_scales_for_each_token_get_a_plan_of_their_own(plannings):
    batch = table_of([(4, 50)])
    for k_scale in (0.5, 0.25, np.full(K.shape[:-1], 0.75, np.float32)):
        out = bc.paged_attention(Q[:4], K, V, *batch, k_scale=k_scale, device="cpu")
        assert_attends(out, *batch, k_scale=k_scale)
    assert len(plannings) == 2
