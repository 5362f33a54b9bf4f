"""`baracuda chat`, through a pipe and through a real terminal."""

import io
import json
import os
import re
import sys

import pytest
from tiny_models import write_chat_checkpoint, write_checkpoint, write_files

from baracuda import models
from baracuda.cli import main
from baracuda.cli.word_wrap import WordWrap


@pytest.fixture
def folder(tmp_path):
    return write_chat_checkpoint(tmp_path / "tiny", max_position_embeddings=100_000)


@pytest.fixture
def requests(monkeypatch):
    """Each request that an engine is given."""
    seen, add = [], models.Engine.add
    monkeypatch.setattr(models.Engine, "add", lambda *given, **named: seen.append(add(*given, **named)) or seen[-1])
    return seen


@pytest.fixture
def chat(capsys, monkeypatch, folder):
    def run(lines, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        common = "chat", "--model", folder, "--device", "cpu", "--max-tokens", 6
        return main([str(argument) for argument in (*common, *arguments)]), *capsys.readouterr()

    return run


def test_turns_build_on_each_other_and_reuse_the_cache(chat, requests, folder):
    status, out, err = chat(["One", "", "Two\\", "lines", "/undo", "//three", "/clear", "Four"], "--system", "Be brief")
    decode, start = models.Tokenizer(folder).decode, "[system]Be brief[user]"
    history = f"{start}One[assistant]{decode(requests[0].tokens)}[user]"
    asked = [f"{start}One", f"{history}Two\nlines", f"{history}/three", f"{start}Four"]
    assert [decode(request.prompt) for request in requests] == [f"{text}[assistant]" for text in asked]
    assert (status, out) == (0, "".join(f"{decode(request.tokens)}\n" for request in requests))
    first, second, *_ = map(int, re.findall(r"(\d+) from the cache", err))
    assert first == 0 and second >= len(requests[0].prompt) // 16 * 16 > 0
    assert "cut off at --max-tokens 6" in err


def test_commands_switch_thinking_and_the_system_prompt(chat, requests, folder):
    lines = ["A", "/clear", "/think off", "/system S", "B", "/clear", "/system", "/think no", "C", "/exit", "D"]
    status, _, err = chat(lines, "--think")
    expected = ["[user]A[assistant][think]", "[system]S[user]B[assistant]", "[user]C[assistant]"]
    assert [models.Tokenizer(folder).decode(request.prompt) for request in requests] == expected
    assert status == 1 and "expected /think on or /think off" in err


def test_paths_and_comments_are_messages(chat, requests, folder):
    messages = ["/usr/bin", "// why", "/* a */", "/"]
    status, _, err = chat([line for message in messages for line in (message, "/clear")] + ["/tmp is full"])
    assert [models.Tokenizer(folder).decode(r.prompt) for r in requests] == [f"[user]{m}[assistant]" for m in messages]
    assert status == 1 and "/tmp is not a command" in err


@pytest.mark.parametrize("size", [1, 3, 100])
def test_replies_are_wrapped_between_words_but_for_code(monkeypatch, size):
    monkeypatch.setenv("COLUMNS", "10")
    text, wrap = "one two three 日本語 four\n```\n  x = a + b + c\n```\n12345 6789 end", WordWrap()
    shown = "".join(wrap.feed(text[at : at + size]) for at in range(0, len(text), size)) + wrap.feed("", is_last=True)
    assert shown == "one two\nthree\n日本語\nfour\n```\n  x = a + b + c\n```\n12345 6789\nend"
    assert wrap.feed("語" * 13) == "語" * 13


def test_harmony_s_thoughts_are_set_apart_and_left_out_of_later_turns(chat, requests, tmp_path, monkeypatch):
    folder = write_chat_checkpoint(tmp_path / "harmony", vocab_size=262, eos_token_id=257)
    marks = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"additional_special_tokens": marks}
    tokenizer = models.Tokenizer(write_files(folder, {"tokenizer_config.json": config}))
    reply = tokenizer.encode("{1}analysis{2}Hm.{3}{0}assistant{1}final{2}Yes.</s>".format(*marks))
    add, forced = models.Engine.add, lambda tokens: [reply[len(tokens)]]
    monkeypatch.setattr(models.Engine, "add", lambda *given, **named: add(*given, **named, allowed=forced))
    out = chat(["A", "B"], "--model", folder, "--max-tokens", 50)[1]
    assert out == "<think>\nHm.\n</think>\n\nYes.\n" * 2
    assert tokenizer.decode(requests[1].prompt) == "[user]A[assistant]Yes.[user]B[assistant]"


def test_a_model_that_cannot_think_or_chat_says_so(chat, tmp_path):
    plain = write_checkpoint(tmp_path / "plain")
    assert "no switch for thinking" in chat([], "--model", plain, "--no-think")[2]
    status, _, err = chat([], "--model", write_files(plain, {"tokenizer_config.json": {}}))
    assert status == 2 and "no chat template" in err and "Loading" not in err


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, (), {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": True, "top_p": 7, "top_k": None}, ("--top-p", 0.5), {"temperature": 1, "top_p": 0.5}),
        ({"do_sample": True, "temperature": 0.6}, ("--temperature", 0), {}),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, (), {"repetition_penalty": 1.1}),
        ({}, ("--seed", 3), {"temperature": 1, "seed": 3}),
    ],
)
def test_sampling_is_the_checkpoint_s_under_the_flags(chat, requests, folder, config, flags, expected):
    write_files(folder, {"generation_config.json": config})
    chat(["Hi"], *flags)
    assert requests[0].sampling == models.Sampling(**expected)


def test_a_full_context_is_said_and_can_be_cleared(chat, requests):
    status, _, err = chat(["Hi", "More", "/clear", "Hi"], "--cache-tokens", 40, "--max-tokens", 99)
    assert status == 1 and "cut off: the context is full" in err and "with this message the chat has" in err
    first, again = requests
    assert len(first.prompt + first.tokens) == 40 and again.tokens == first.tokens


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")
def test_at_a_terminal_lines_are_edited_and_ctrl_c_ends_the_reply_only(folder):
    import pexpect

    arguments = ["-m", "baracuda", "chat", "--model", str(folder), "--device", "cpu", "--cache-tokens", "100000"]
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with pexpect.spawn(sys.executable, arguments, env=environment, timeout=120) as child:

        def type_and_expect(keys, answer):
            child.expect_exact(">>> ")
            child.send(keys)
            child.expect(answer)

        type_and_expect("unx\x7fdo\x01/\r", "nothing to undo")  # Backspace, and Ctrl-A for the line's start
        type_and_expect("\x1b[A\r", "nothing to undo")  # the up arrow
        # This model has no stop token, so only Ctrl-C ends its reply.
        for message in ("A message that is longer than a page", "And another"):
            type_and_expect(f"{message}\r", re.compile(f"{message}.{{60}}".encode(), re.S))
            child.sendintr()
            child.expect(r"\(interrupted\).*?(\d+) from the cache")
        assert int(child.match[1]) >= 48
        type_and_expect("\x04", pexpect.EOF)
    assert child.exitstatus == 0
