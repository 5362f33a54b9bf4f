"""The benchmark harness, and small versions of its workloads. Nothing here asserts a speed."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import baracuda as bc
from baracuda.models import ModelConfig
from benchmarks import __main__ as cli
from benchmarks import report, runner, serving
from benchmarks.attention_problem import Inputs, Problem, batch
from benchmarks.data import Random
from benchmarks.results import Result, with_recorded
from benchmarks.workload import Case, Limit, Ratio, Workload, WrongResult, expect_close
from benchmarks.workloads import (
    WORKLOADS,
    attention,
    cache,
    chunked,
    engine,
    experts,
    families,
    host,
    quantized,
    recurrent,
    sampling,
)

SMALL = {"device": "cpu", "heads": 4, "kv_heads": 2, "head_dim": 16}
TINY_MODEL = serving.LLAMA_3_8B | {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}


def fixed_case(us):
    return Case(lambda: us, {"peer slow": lambda: 40.0, "peer missing": lambda: __import__("no_such_peer")})


def wrong_case():
    return Case(lambda: expect_close([1.0], [2.0], 0.01))


def test_failing_and_crashing_rows_cost_only_themselves(monkeypatch, tmp_path, capsys):
    builds = {"a": partial(fixed_case, 10.0), "wrong": wrong_case, "crash": partial(os._exit, 7)}
    builds["b"] = partial(fixed_case, 30.0)
    monkeypatch.setattr(cli, "WORKLOADS", [Workload(name, build, Ratio(2)) for name, build in builds.items()])
    assert cli.main(["--json", str(tmp_path / "times.json")]) == 1
    assert json.loads((tmp_path / "times.json").read_text()) == [
        {"workload": "a", "impl": "baracuda", "us": 10.0},
        {"workload": "a", "impl": "peer slow", "us": 40.0},
        {"workload": "b", "impl": "baracuda", "us": 30.0},
        {"workload": "b", "impl": "peer slow", "us": 40.0},
    ]
    printed = capsys.readouterr().out
    for text in ("unavailable: ModuleNotFoundError", "FAILED: WrongResult", "ended with code 7", "MISSED"):
        assert text in printed


def hanging_case():
    return Case(lambda: 1.0, {"peer": partial(time.sleep, 60)})


def test_a_peer_that_hangs_is_given_up_and_our_time_is_kept(monkeypatch):
    waits = iter([60, 0.1])  # The worker may take any time to start.
    receive = runner._receive
    monkeypatch.setattr(runner, "_receive", lambda receiver, _: receive(receiver, next(waits)))
    ((_, results),) = runner.run([Workload("row", hanging_case)], None, 0)
    assert results == [Result("baracuda", 1.0), Result("worker", error="no result within 0.1 s")]


@pytest.mark.parametrize(
    ("peers", "timed"),
    [(None, ["fa", "fa b", "fa3"]), ([], []), (["fa"], ["fa", "fa b"]), (["fa b", "fa3"], ["fa b", "fa3"])],
)
def test_peers_are_chosen_by_name_or_variant(peers, timed):
    prepared, timer = [], lambda: 1.0
    case = Case(timer, dict.fromkeys(["fa", "fa b", "fa3"], timer), {"copy": timer}, prepare=prepared.extend)
    results = runner.measure(Workload("row", lambda: case), peers)
    assert [result.impl for result in results] == prepared == ["baracuda", "copy", *timed]


@pytest.mark.parametrize(
    ("bar", "others", "baseline", "status"),
    [
        (Ratio(1.5, 3), {"a": 40, "b": 20}, "b", "met"),
        (Ratio(1.5, 3), {"a": 14}, "a", "MISSED"),
        (Ratio(1.5, 3), {"a": 40}, "b (recorded)", "goal met"),
        (Ratio(1.5, 3), {"a": 40, "b": None}, "b (recorded)", "goal met"),
        (Ratio(1.5, 3), {"a": 40, "b": 50}, "a", "goal met"),
        (Ratio(1.5, aside=("unpaged",)), {"a": 20, "unpaged": 1}, "a", "met"),
        (Ratio(0.7, against="copy"), {"a": 1, "copy": 8}, "copy", "met"),
        (Ratio(0.7, against="copy"), {}, "", "no baseline"),
        (Limit(10), {}, "", "met"),
        (Limit(9), {}, "", "MISSED"),
    ],
)
def test_the_baseline_is_the_fastest_peer_whether_run_or_recorded(bar, others, baseline, status):
    results = [Result("baracuda", 10.0), *(Result(impl, us) for impl, us in others.items())]
    earlier = [Result("baracuda", 1.0), Result("b", 30.0)]
    verdict = report.judge(Workload("row", wrong_case, bar), with_recorded(results, earlier))
    assert (verdict.baseline, verdict.status) == (baseline, status)


def test_selection_by_name_glob_and_group():
    def names(*patterns):
        return [workload.name for workload in cli.select(patterns)]

    assert names("cascade-128x(16k+256)", "moe-*", "moe-1tok") == ["cascade-128x(16k+256)", "moe-1tok", "moe-4096tok"]
    assert len(names("sample-*")) == 6
    assert names("sweep") == names("sweep-*")
    assert len(names("all")) == len(WORKLOADS)
    with pytest.raises(ValueError, match="no workload or group matches 'decode'"):
        names("decode")


def test_listing_imports_no_peer_and_no_gpu_library():
    code = "import sys, benchmarks.__main__ as cli; cli.main(['--list']); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True).split()
    assert "decode-64x4k" in printed
    assert not {"torch", "flashinfer", "vllm", "transformers", "cupy", "wgpu"} & set(printed)


def test_rows_of_repeating_data_equal_the_array():
    data = Random(bc.device("cpu"), (700, 30, 64), "bfloat16", seed=3)
    whole = data.array.numpy().astype(np.float64)
    np.testing.assert_array_equal(data.rows([0, 546, 699], [3, 3, 29]), whole[[0, 546, 699], [3, 3, 29]])
    np.testing.assert_array_equal(data.rows(546), whole[546])
    assert abs(whole.std() - 1) < 0.01


def test_work_counts():
    assert batch(64, 1, 4096).kv_bytes == 1 << 30
    assert batch(2, 4, 10, heads=1, head_dim=8).flops == 4 * 8 * 2 * (7 + 8 + 9 + 10)
    assert batch(1, 5, 5, heads=1, head_dim=8, window=2).flops == 4 * 8 * (1 + 2 + 3 + 3 + 3)


def test_a_step_moves_the_bytes_of_its_active_parameters():
    """They are 3.35 and 8.95 billion with the embedding, of which a step reads one row."""
    for raw, parameters in (families.QWEN3_30B_A3B, 3.35e9), (families.QWEN3_5_9B, 8.95e9):
        weights = 2 * (parameters - raw["vocab_size"] * raw["hidden_size"])
        assert families.step_bytes(ModelConfig.from_dict(raw), 0) == pytest.approx(weights, rel=0.01)


def test_checks_catch_wrong_results():
    inputs = Inputs(Problem((5, 1), (40, 70), **SMALL))
    table = bc.PageTable(inputs.problem.pages, (40, 70), 16)
    attend = partial(bc.reference.paged_attention, inputs.q.numpy(), inputs.k.numpy(), inputs.v.numpy(), table, (5, 1))
    inputs.check(attend(causal=True))
    for wrong in (attend(causal=False), attend(causal=True) * np.nan):
        with pytest.raises(WrongResult):
            inputs.check(wrong)

    problem = sampling.Problem(8, 50, deviation=1.0, vocabulary=1000, device="cpu")
    logits = problem.logits()
    ranked = np.argsort(-logits.numpy())
    problem.check(logits, ranked[:, 3])
    for wrong in (ranked[:, 0], ranked[:, 49], ranked[:, 50], np.full(8, -1)):
        with pytest.raises(WrongResult):
            problem.check(logits, wrong)


def test_an_engines_tokens_are_checked_against_the_model():
    timed = partial(engine.served_us, lambda generate: generate([9, 20, 5], [3, 8, 2], 0.6), cache_bytes=1 << 16)
    assert engine.checked_us(timed, TINY_MODEL, "cpu") > 0

    def spoilt(model):
        us, request = timed(model)
        request.tokens[4] ^= 1
        return us, request

    with pytest.raises(WrongResult, match="below the best"):
        engine.checked_us(spoilt, TINY_MODEL, "cpu")


SMALL_FAMILY = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 16}
SMALL_FAMILY |= {"num_experts": 16, "moe_intermediate_size": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
SMALL_CASES = {
    "mixed": partial(attention.case, Problem((20, 1, 1), (40, 70, 3), **SMALL), peers=False),
    "window": partial(attention.case, batch(1, 64, 64, page_size=None, window=9, **SMALL), peers=False),
    "blocks": partial(
        attention.case, batch(1, 384, 384, page_size=None, causal=False, block_density=0.3, **SMALL), peers=False
    ),
    "cascade": partial(attention.case, batch(3, 1, 84, shared_prefix=64, **SMALL), peers=False),
    "fp8": partial(attention.case, batch(2, 1, 40, kv_dtype="float8_e4m3fn", **SMALL), peers=False),
    "int8": partial(attention.case, batch(2, 1, 40, kv_dtype="int8", **SMALL), peers=False),
    "softcap": partial(attention.case, batch(2, 9, 40, soft_cap=0.5, **SMALL), peers=False),
    "cpu-step": partial(engine.cpu_step_case, TINY_MODEL, 20),
    "experts-step": partial(families.step_case, families.QWEN3_30B_A3B | SMALL_FAMILY, "cpu", 20),
    "hybrid-step": partial(families.step_case, families.QWEN3_5_9B | SMALL_FAMILY, "cpu", 20),
    "chunked": partial(chunked.total_case, batch(1, 200, 200, page_size=None, **SMALL), 100),
    "submit": partial(chunked.longest_submit_case, batch(1, 200, 200, page_size=None, **SMALL), 100),
    "host-run": partial(host.run_case, batch(2, 1, 40, **SMALL)),
    "host-plan": partial(host.plan_case, batch(2, 1, 40, **SMALL)),
    "first-call": partial(host.first_call_case, "cpu", 1),
    "sample": partial(sampling.case, sampling.Problem(8, 50, vocabulary=1000, device="cpu")),
    "defragment": partial(cache.defragment_case, "cpu", 3, layers=2, kv_heads=2, head_dim=8),
    "schedule": partial(cache.schedule_case, 10, seqs=4, prompt=32),
    "moe": partial(experts.moe_case, "cpu", 5, experts=4, top=2, k=32, n=24),
    "fp8-moe": partial(quantized.fp8_moe_case, "cpu", 5, count=4, top=2, k=256, n=128),
    "fp8-linear": partial(quantized.fp8_linear_case, "cpu", 5, n=24, k=32, repeats=2),
    "q4k-linear": partial(quantized.decoded_linear_case, "Q4_K", "cpu", 5, n=24, k=256, repeats=2),
    "int4-step": partial(quantized.rounded_step_case, "int4", 2, TINY_MODEL, 20, "cpu"),
    "q4k-step": partial(
        quantized.gguf_case,
        partial(engine.decode_us, seqs=1, context=20),
        TINY_MODEL | {"hidden_size": 256, "intermediate_size": 256},
        {},
        "cpu",
    ),
    "route": partial(experts.route_case, "cpu", 9, 16, 4),
    "argsort": partial(experts.argsort_case, "cpu", 3, 100),
    "gdn": partial(recurrent.gdn_case, "cpu", 1, 200, heads=2, dim=32),
    "scan": partial(recurrent.scan_case, "cpu", 2, 3, heads=2, dim=8, width=16),
    "conv": partial(recurrent.conv_case, "cpu", 2, 3, channels=32),
}


@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_workloads_pass_their_checks(name, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    results = list(runner.measure(Workload(name, SMALL_CASES[name]), peers=[]))
    assert [result.error for result in results if result.error] == []
    assert results[0].impl == "baracuda"
    assert results[0].us > 0
