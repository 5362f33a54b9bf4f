import io
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from tiny_models import write_checkpoint, write_files

from baracuda import conformance, models
from baracuda.cli import check, main

PROMPTS = ["Hello", " Привет, 世界 ", "one\u2028line"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())


@pytest.fixture
def generate(run, folder):
    return lambda *arguments: run("generate", "--model", folder, "--device", "cpu", "--max-tokens", 16, *arguments)


@pytest.fixture
def batch(generate, tmp_path):
    def answer(content, *arguments, name="prompts.txt"):
        (tmp_path / name).write_bytes(content)
        status, out, err = generate("--prompts", tmp_path / name, *arguments)
        return status, [json.loads(line) for line in out.split("\n")[:-1]], err

    return answer


@pytest.fixture
def stdin(monkeypatch):
    """As on Windows, where a pipe's default encoding is not UTF-8."""
    return lambda content: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "cp1252"))


def in_a_new_process(*arguments):
    command = [sys.executable, "-m", "baracuda", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_generate_prints_the_continuation_only(generate, folder, device):
    tokenizer = models.Tokenizer(models.Checkpoint(folder))
    engine = models.Engine(models.Model.load(folder, device="cpu"), cache_tokens=64)
    reply = "".join(tokenizer.stream(engine.stream(engine.add(tokenizer.encode("<s>Hello>"), max_tokens=16))))
    status, out, err = generate("Hello", "--device", device.name)
    assert (status, out) == (0, reply)
    assert "16 new tokens" in err
    assert generate("<s>Hello>", "--raw")[1] == out


@pytest.mark.parametrize(
    "flags", [("--temperature", 3), ("--top-k", 2), ("--top-p", 0.3), ("--min-p", 0.5), ("--repetition-penalty", 9)]
)
def test_each_sampling_flag_changes_the_reply(generate, flags):
    seeded = "Hello", "--seed", 1, "--max-tokens", 30
    assert generate(*seeded, *flags)[1] == generate(*seeded, *flags)[1] != generate(*seeded)[1]


def test_a_reply_stops_at_a_token_that_only_the_tokenizer_names(generate, folder, tmp_path):
    engine = models.Engine(models.Model.load(folder, device="cpu"), cache_tokens=64)
    reply = list(engine.stream(engine.add(models.Tokenizer(folder).encode("Hello"), max_tokens=4)))
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    end = next(token for token, id_ in vocabulary.items() if id_ == reply[3])
    files = {"generation_config.json": {"eos_token_id": None}, "tokenizer_config.json": {"eos_token": end}}
    err = generate("Hello", "--raw", "--model", write_files(write_checkpoint(tmp_path), files))[2]
    assert f"; {reply.index(reply[3])} new tokens" in err


def test_kv_dtype_reaches_the_cache(generate):
    long = "Hello", "--max-tokens", 100
    assert generate(*long, "--kv-dtype", "float8_e5m2")[1] != generate(*long)[1]


@pytest.mark.parametrize(
    ("start", "between", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n\n \t\n", ""), ("", "\r", "")]
)
def test_a_prompts_file_gives_each_prompt_its_own_reply(generate, batch, start, between, end):
    expected = [{"prompt": prompt, "text": generate(prompt)[1], "finish_reason": "length"} for prompt in PROMPTS]
    assert batch((start + between.join(PROMPTS) + end).encode())[:2] == (0, expected)


def test_a_dash_reads_standard_input(generate, batch, stdin):
    stdin("\ufeffé one\r\ntwo\r\n".encode())
    assert generate("-")[:2] == generate("é one\ntwo")[:2] != generate("é one\ntwo\n")[:2]
    stdin("é one\ntwo".encode())
    assert [json.loads(row) for row in generate("--prompts", "-")[1].split("\n")[:-1]] == batch("é one\ntwo".encode())[
        1
    ]
    stdin(b'{"prompt": "two"}')
    assert json.loads(generate("--prompts", "-", "--format", "jsonl")[1]) == batch(b"two")[1][0]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"\n", ["-"], "expected a prompt"),
        (b"caf\xe9", ["-"], "standard input, line 1: expected UTF-8"),
        (b'{"prompt": "hi"}', ["--prompts", "-"], "--format jsonl"),
    ],
)
def test_unreadable_standard_input_is_refused(generate, stdin, content, arguments, message):
    stdin(content)
    status, out, err = generate(*arguments)
    assert (status, out) == (2, "") and message in err


def test_json_lines_hold_prompts_or_chats(generate, batch):
    text, chat = "two\nlines é", [{"role": "user", "content": "two\nlines é"}]
    content = "\r\n\r\n".join(map(json.dumps, [{"id": 7, "prompt": text}, text, {"messages": chat}])).encode()
    expected = [
        {"prompt": prompt, "text": generate(text)[1], "finish_reason": "length"} for prompt in (text, text, chat)
    ]
    assert batch(content, name="p.JSONL")[:2] == batch(content, "--format", "jsonl")[:2] == (0, expected)
    assert batch(b'"a"', "--format", "text", name="p.jsonl")[1][0]["prompt"] == '"a"'
    assert "line 5: expected text with --raw" in batch(content, "--raw", name="p.jsonl")[2]


@pytest.mark.parametrize(
    "line",
    [b"hi", b"[]", b'{"text": "a"}', b'{"prompt": 3}', b'{"prompt": "\\ud800"}', b'{"messages": [{"role": "user"}]}'],
)
def test_a_bad_json_line_is_refused_before_anything_runs(batch, line):
    status, rows, err = batch(b'{"prompt": "fine"}\n' + line, name="p.jsonl")
    assert (status, rows) == (2, []) and "p.jsonl, line 2: " in err and "Loading" not in err


def test_a_prompt_that_cannot_run_is_refused_by_line(batch):
    status, rows, err = batch(b"first\n\n" + b"x" * 200 + b"\n" + b"y" * 60 + b"\nlast", "--cache-tokens", 64)
    assert status == 1
    assert [rows[0], rows[3]] == batch(b"first\nlast")[1]
    assert rows[1]["error"].startswith("line 3:") and "context is 128" in rows[1]["error"]
    assert rows[2]["error"].startswith("line 4:") and "cache of 64" in rows[2]["error"]
    assert "2 of 4 prompts answered" in err


@pytest.mark.parametrize(("content", "message"), [(b"ok\ncaf\xe9", "line 2: expected UTF-8"), (b"\n \n", "no prompt")])
def test_an_unreadable_prompts_file_is_refused(batch, content, message):
    status, rows, err = batch(content)
    assert (status, rows) == (2, []) and message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hi", "--top-p", 2), "top_p"),
        (("hi", "--device", "tpu"), "'tpu'"),
        (("hi", "--model", "./no/such/folder"), "neither a folder"),
        (("--prompts", "no-such-file"), "no-such-file"),
        (("x" * 200,), "context is 128"),
        (("", "--raw"), "got 0"),
        (("caf\udce9",), "Unicode"),
    ],
)
def test_generate_refuses_with_a_message(generate, arguments, message):
    status, out, err = generate(*arguments)
    assert (status, out) == (2, "") and message in err


def test_the_version_is_the_package_s(capsys):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"baracuda {project['version']}\n"


def test_an_interrupt_exits_with_130(generate, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(models.Engine, "step", interrupt)
    assert generate("hi")[:2] == (130, "")


def test_a_closed_pipe_exits_quietly_with_141():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "baracuda", "check", "--list", "--only", "dense/cast*"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_devices_explains_a_missing_backend(run):
    status, out, _ = run("devices")
    assert status == 0
    assert all(any(line.startswith(name) for line in out.splitlines()) for name in ("cuda", "wgpu", "cpu"))


def test_check_runs_the_chosen_cases_in_workers(run, tmp_path):
    report = tmp_path / "report.json"
    status, out, _ = run("check", "--device", "cpu", "--only", "dense/cast*", "--jobs", 2, "--json", report)
    assert status == 0 and "3 of 3 cases passed" in out
    names = run("check", "--only", "dense/cast*", "--list")[1].split()
    assert [(row["name"], row["passed"]) for row in json.loads(report.read_text())] == [(n, True) for n in names]
    assert run("check", "--only", "typo/*")[0] == 2


def test_check_fails_on_a_miss_or_a_disagreement(run, wgpu, monkeypatch):
    def wrong_on_cpu(device):
        yield conformance.Comparison("sum", np.float32([1 + (device.name == "cpu")]), [1.0], [1.0])

    monkeypatch.setattr(check, "_cases", lambda: {"planted/a": conformance.Case("planted/a", wrong_on_cpu)})
    status, out, _ = run("check", "--device", "cpu")
    assert status == 1 and "MISS planted/a" in out
    assert run("check", "--device", "wgpu")[0] == 0
    assert run("check", "--device", "wgpu", "--against", "cpu")[0] == 1
    assert run("check", "--device", "cpu", "--against", "cpu")[0] == 0


def test_json_lines_are_never_taken_for_one_prompt(generate):
    status, out, err = generate("-", "--format", "jsonl")
    assert (status, out) == (2, "") and "--prompts -" in err


def test_source_prints_a_kernel(gpu):
    out = in_a_new_process("source", "dense/rope-bf16*", "--kernel", "dense_*", "--device", gpu.name)
    assert out.count("// ---- dense_rope") and ("__global__" if gpu.backend == "cuda" else "@compute") in out


def test_source_finds_a_product_kernel_by_its_second_name(run, gpu):
    status, out, _ = run("source", "moe/route-1x*", "--kernel", "moe_route", "--device", gpu.name)
    assert status == 0 and "// ---- gemm_sort_pairs" in out


def test_nothing_is_compiled_after_warm(run, batch, folder, gpu):
    assert run("warm", "--model", folder, "--device", gpu.name, "--batch-size", 4)[0] == 0
    compiled = len(gpu.programs)
    prompts = "\n".join("shared start, " * repeats + "end" for repeats in (0, 1, 3, 5, 7, 7))
    assert batch(prompts.encode(), "--device", gpu.name, "--batch-size", 4, "--top-k", 5)[0] == 0
    assert len(gpu.programs) == compiled
