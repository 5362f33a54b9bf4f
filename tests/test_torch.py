from functools import partial

import numpy as np
import pytest
from torch_helpers import assert_close, captured, needs_cuda, reference, torch

import baracuda as bc
import baracuda.integrations.torch as ops

SHAPE = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 64}
PAGES = [[3, 1, 4], [0, 5, 2]]


def compiled(function, place, **options):
    """On the host, Inductor would spend its time in a C++ compiler; all that concerns an op comes before that."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager", **options)


def paged_inputs(place, queries=2):
    return torch.randn(queries, 4, 64, device=place), *torch.randn(2, 6, 8, 2, 64, device=place)


def test_dense_attention_compiles_once_for_all_lengths(place):
    sinks = torch.randn(4, device=place)
    options = {"causal": True, "window_left": 5, "sinks": sinks, "v_scale": 0.5, "return_lse": True}
    attend = compiled(lambda q, k, v: ops.attention(2 * q.transpose(1, 2), k, v, **options), place, dynamic=True)
    for turn, (queries, keys) in enumerate([(7, 19), (9, 33)]):
        q, k, v = torch.randn(3, 4, queries, 64, device=place), *torch.randn(2, 3, keys, 2, 64, device=place)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = attend(q, k.clone(), v.clone())
        assert_close(got, reference("attention", 2 * q.transpose(1, 2), k, v, **options))


def test_ragged_parts_merge_under_compile(place):
    q, k, v = torch.randn(5, 4, 64, device=place), *torch.randn(2, 12, 2, 64, device=place)

    def in_two_parts(q, k, v):
        first = ops.ragged_attention(q, k[:7], v[:7], [2, 3], [4, 3], return_lse=True)
        second = ops.ragged_attention(q, k[7:], v[7:], [2, 3], [0, 5], return_lse=True)
        return ops.merge_state(*first, *second)

    want = reference("ragged_attention", q, k, v, [2, 3], [4, 8], return_lse=True)
    assert_close(compiled(in_two_parts, place)(q, k, v), want)


def test_lengths_and_causal_flags_may_be_tensors(place):
    q, k_pages, v_pages = paged_inputs(place, queries=5)
    k, v, pages = k_pages.flatten(0, 1)[:23], v_pages.flatten(0, 1)[:23], torch.tensor(PAGES, device=place)

    def both(q_lens, kv_lens, causal):
        ragged = ops.ragged_attention(q, k, v, q_lens, kv_lens, causal=causal)
        return ragged, ops.paged_attention(q, k_pages, v_pages, pages, kv_lens, q_lens, causal=causal)

    attend = compiled(both, place)
    for turn, batch in enumerate([([2, 3], [20, 3], [True, False]), ([4, 1], [9, 14], [False, True])]):
        q_lens, kv_lens, causal = batch
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = attend(*(torch.tensor(x, device=place) for x in batch))
        ragged = reference("ragged_attention", q, k, v, q_lens, kv_lens, causal=causal)
        paged = reference(
            "paged_attention", q, k_pages, v_pages, bc.PageTable(PAGES, kv_lens, 8), q_lens, causal=causal
        )
        assert_close(got, (ragged, paged))
    assert_close(both(*batch[:1], torch.tensor(kv_lens, device=place), causal), (ragged, paged))


def test_a_compiled_step_attends_to_what_it_appended(place):
    q, k_pages, v_pages = paged_inputs(place)
    k, v = torch.randn(2, 2, 2, 64, device=place)
    pages, lengths, slots = (torch.tensor(x, device=place) for x in (PAGES, [20, 3], [35, 2]))

    def step(k_pages, v_pages):
        ops.append_kv(k, v, k_pages, v_pages, slots)
        return ops.paged_attention(q, k_pages, v_pages, pages, lengths)

    got = compiled(step, place)(k_pages := k_pages.clone(), v_pages := v_pages.clone())
    assert torch.equal(k_pages.flatten(0, 1)[slots], k) and torch.equal(v_pages.flatten(0, 1)[slots], v)
    assert_close(got, reference("paged_attention", q, k_pages, v_pages, bc.PageTable(PAGES, [20, 3], 8)))


def test_a_compiled_latent_step_with_fp8_queries(place):
    q, rows, stored = (torch.randn(*shape, 64, device=place) for shape in ((2, 4), (2, 1), (6, 8, 1)))
    q, stored = q.to(torch.float8_e4m3fn), stored.to(torch.float8_e4m3fn)
    pages, lengths, slots = (torch.tensor(x, device=place) for x in (PAGES, [20, 3], [35, 2]))
    table, q_scale = bc.PageTable(PAGES, [20, 3], 8), torch.tensor(0.25, device=place)
    plan = ops.AttentionPlan(table, **SHAPE | {"num_kv_heads": 1}, v_head_dim=48, dtype=q.dtype, out_dtype="float32")

    def step(stored):
        ops.append_kv(rows, None, stored, None, slots)
        attend = partial(ops.paged_attention, q, stored, stored[..., :48], pages, lengths, q_scale=0.25)
        return attend(), attend(out_dtype="float16"), plan.run(q, stored, stored[..., :48], q_scale=q_scale)

    results = compiled(step, place)(stored)
    assert torch.equal(stored.float().flatten(0, 1)[slots], rows.to(q.dtype).float())
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float16, torch.float32]
    assert_close(results, (reference("paged_attention", q, stored, stored[..., :48], table, q_scale=0.25),) * 3, 0.05)


@pytest.mark.parametrize("spelling", ["f16", np.float16, np.dtype("float16")], ids=["name", "type", "dtype"])
def test_out_dtype_takes_any_spelling(place, spelling):
    q, k, v = torch.randn(3, 7, 4, 64, device=place)
    attend = partial(ops.attention, out_dtype=spelling)
    for got in attend(q, k, v), compiled(lambda q: attend(q, k, v), place)(q):
        assert got.dtype == torch.float16
        assert_close(got, reference("attention", q, k, v), 0.01)


def test_a_compiled_append_writes_int8_scales(place):
    k, slots = torch.randn(1, 2, 64, device=place), torch.tensor([9], device=place)
    pages = [torch.zeros(2, 8, 2, 64, dtype=torch.int8, device=place) for _ in "kv"]
    scales = [torch.zeros(2, 8, 2, dtype=torch.bfloat16, device=place) for _ in "kv"]
    compiled(lambda: ops.append_kv(k, -k, *pages, slots, k_scale=scales[0], v_scale=scales[1]), place)()
    assert_close(pages[1][1, 1] * scales[1][1, 1, :, None].float(), -k[0], 0.02)


def test_a_compiled_plan_follows_updates(place):
    q, k, v = paged_inputs(place)
    options = {"score_mod": lambda score, head, q_pos, kv_pos: score + 0.1 * kv_pos, "return_lse": True}
    plan = ops.AttentionPlan(bc.PageTable(PAGES, [20, 3], 8), **SHAPE, dtype=q.dtype, **options)
    run = compiled(lambda q: plan.run(q + 1, k, v, k_scale=0.5), place)
    for turn, lengths in enumerate([[20, 3], [1, 24]]):
        plan.update(table := bc.PageTable(PAGES, lengths, 8))
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = run(q)
        assert_close(got, reference("paged_attention", q + 1, k, v, table, k_scale=0.5, **options))
    assert_close(plan.run(q + 1, k, v, k_scale=0.5), got, 0)


def test_compiled_sampling_draws_what_eager_sampling_does(place):
    logits, top_p = torch.randn(8, 300, device=place), torch.linspace(0.5, 1, 8, device=place)
    target = torch.randn(8, 3, 300, device=place).softmax(-1)
    draft, ids = target[:, 1:].sqrt().softmax(-1), target[:, :2].argmax(-1)

    def draws(library, step):
        tokens = library.sample(logits, temperature=0.7, top_k=20, top_p=top_p, seed=5, step=step)
        others = library.sample_probs(target[:, 0], min_p=0.1, seed=tokens, step=step)
        return tokens, others, *library.verify_chain(draft, ids, target, seed=5, step=step)

    run = compiled(lambda step: draws(ops, step), place)
    for step in range(3):
        assert_close(run(step), draws(bc, step), 0)


def test_options_for_each_row_or_head_may_be_lists(monkeypatch):
    monkeypatch.setenv("BARACUDA_DEVICE", "cpu")
    x = torch.randn(3, 2, 8)

    def results(library):
        tokens = library.sample(x[:, 0], temperature=[0, 1, 0.5], top_k=(0, 2, 3), seed=[1, 2, 3])
        return tokens, library.attention(x, x, x, sinks=[0.5, -1.0])

    assert_close(compiled(lambda: results(ops), "cpu")(), results(bc), 0)


def test_unseeded_draws_differ_and_follow_torchs_seed(place):
    logits = torch.zeros(8, 300, device=place)
    run = compiled(lambda: (ops.sample(logits), ops.sample(logits)), place)
    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    assert_close(run(), first, 0)
    assert not torch.equal(*first) and not torch.equal(first[0], second[0])


@pytest.mark.parametrize("compile_first", [False, True])
def test_inputs_may_require_grad_and_only_a_backward_pass_fails(compile_first, monkeypatch):
    monkeypatch.setenv("BARACUDA_DEVICE", "cpu")
    (x, k, v), layer, sinks = paged_inputs("cpu"), torch.nn.Linear(64, 64), torch.nn.Parameter(torch.randn(4))
    pages, lengths, slots = (torch.tensor(values) for values in (PAGES, [20, 3], [35, 2]))
    plan = ops.AttentionPlan(bc.PageTable(PAGES, [20, 3], 8), **SHAPE, dtype=x.dtype)

    def step(k, v):
        q = layer(x)
        ops.append_kv(q[:, :2], q[:, 2:], k, v, slots)
        dense = ops.attention(q, k[0], v[0], sinks=sinks, return_lse=True)
        ragged = ops.ragged_attention(q, k[1], v[1], [1, 1], [3, 5], return_lse=True)
        paged = ops.paged_attention(q, k, v, pages, lengths)
        out = ops.merge_state(*dense, *ragged)[0] + paged + plan.run(q, k, v, sinks=sinks)
        probs = out.softmax(-1)
        tokens = ops.sample(out[0], seed=1), ops.sample_probs(probs[0], seed=1)
        return out, *tokens, *ops.verify_chain(None, pages, probs, seed=1)

    with torch.no_grad():
        want = step(k.clone(), v.clone())
    got = (compiled(step, "cpu") if compile_first else step)(k.clone(), v.clone())
    assert_close(got, want, 0)
    with pytest.raises(bc.Unsupported, match="no backward pass"):
        got[0].sum().backward()


def test_the_ops_describe_their_results_truly(monkeypatch):
    monkeypatch.setenv("BARACUDA_DEVICE", "cpu")
    (q, k, v), logits, library = paged_inputs("cpu"), torch.randn(2, 3, 50), torch.ops.baracuda
    states = *ops.attention(q, k[0], v[0], return_lse=True), *ops.attention(q, k[1], v[1], return_lse=True)
    for op, arguments, options in [
        (library.attention, (q, k[0], v[0, ..., :32]), {"return_lse": True}),
        (library.paged_attention, (q, k, v, torch.tensor(PAGES), torch.tensor([20, 3]), None), {}),
        (library.merge_state, states, {}),
        (
            library.append_kv,
            (k[0, :1].clone(), v[0, :1].clone(), k.clone(), v.clone(), torch.tensor([3]), None, None),
            {},
        ),
        (library.sample, (logits[0],), {"seed_value": 1}),
        (library.verify_chain, (None, torch.ones(2, 2).int(), logits.softmax(-1)), {"seed_value": 1}),
    ]:
        torch.library.opcheck(op, arguments, options, test_utils=("test_schema", "test_faketensor"))


def test_mistakes_are_named(monkeypatch):
    monkeypatch.setenv("BARACUDA_DEVICE", "cpu")
    x = torch.randn(3, 2, 8)
    for options, message in [
        ({"casual": True}, "casual"),
        ({"sinks": "none"}, "sinks"),
        ({"soft_cap": -1}, "soft_cap"),
    ]:
        with pytest.raises(bc.InvalidInput, match=message):
            ops.attention(x, x, x, **options)
    with pytest.raises(RuntimeError, match="autograd"):
        ops.attention(x.clone().requires_grad_(), x, x).sum().backward()


@needs_cuda
@pytest.mark.parametrize("compile_first", [False, True])
def test_a_captured_step_follows_its_tensors_and_its_plan(cuda, compile_first):
    q, k, v = (x.half() for x in paged_inputs("cuda"))
    pages, lengths, step = (torch.tensor(x, device="cuda") for x in (PAGES, [20, 3], 0))
    plan = ops.AttentionPlan(bc.PageTable(PAGES, [20, 3], 8), **SHAPE, dtype=q.dtype, device=cuda, max_pages=6)

    def run():
        out = plan.run(q, k, v)
        tokens = ops.sample(out.flatten(1), top_p=0.9, seed=3, step=step)
        others = ops.paged_attention(q, k, v, pages, lengths), ops.attention(q, k[0], v[0], causal=True)
        return out, *others, tokens, ops.sample(q.new_zeros(8, 999))

    graph, (out, paged, dense, tokens, unseeded) = captured(compiled(run, "cuda") if compile_first else run)
    seen = set()
    for turn, now in enumerate([[20, 3], [1, 24], [9, 0]]):
        plan.update(table := bc.PageTable(PAGES, now, 8))
        q.normal_(), lengths.copy_(torch.tensor(now)), step.fill_(turn)
        graph.replay()
        assert_close((out, paged), (reference("paged_attention", q, k, v, table),) * 2, 3e-3)
        assert_close(dense, reference("attention", q, k[0], v[0], causal=True), 3e-3)
        assert torch.equal(tokens, bc.sample(out.flatten(1), top_p=0.9, seed=3, step=turn))
        seen.add(tuple(unseeded.tolist()))
    assert len(seen) == 3


@needs_cuda
def test_the_plain_functions_can_be_captured(cuda):
    q, k, v = (x.half() for x in paged_inputs("cuda"))
    table = bc.PageTable(PAGES, [20, 3], 8)
    graph, (out, tokens) = captured(lambda: (bc.paged_attention(q, k, v, table), bc.sample(q[0], top_k=5, seed=2)))
    q.normal_()
    graph.replay()
    assert_close(out, reference("paged_attention", q, k, v, table), 3e-3)
    np.testing.assert_array_equal(tokens.cpu(), reference("sample", q[0], top_k=5, seed=2))


@needs_cuda
def test_inductors_own_graphs_follow_a_plan_with_capacities(cuda):
    q, k, v = (x.half() for x in paged_inputs("cuda"))
    plan = ops.AttentionPlan(bc.PageTable(PAGES, [20, 3], 8), **SHAPE, dtype=q.dtype, device=cuda, max_pages=6)
    torch.compiler.reset()
    run = torch.compile(lambda q: plan.run(-q, k, v), fullgraph=True, mode="reduce-overhead")
    for length in (20, 5, 24, 1):
        plan.update(table := bc.PageTable(PAGES, [length, 3], 8))
        assert_close(run(q.normal_()), reference("paged_attention", -q, k, v, table), 3e-3)
