"""What shapes and ends a reply of `generate`: a system prompt, stop strings, a JSON schema and drafts."""

import json
import re
import sys

import jsonschema
import pytest
from tiny_gguf import write_gguf
from tiny_models import write_chat_checkpoint

from baracuda import models
from baracuda.cli import main
from baracuda.cli.json_schema import JsonGrammar

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", None, True]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=256, eos_token_id=257)


@pytest.fixture
def generate(capsys, folder):
    def run(*arguments):
        common = "generate", "--model", folder, "--device", "cpu", "--max-tokens", 24
        return main([str(argument) for argument in (*common, *arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def batch(generate, tmp_path):
    def run(prompts, *arguments):
        (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
        status, out, err = generate("--prompts", tmp_path / "p.jsonl", *arguments)
        return status, [json.loads(line) for line in out.split("\n")[:-1]], err

    return run


def test_a_system_prompt_goes_before_each_chat_that_has_none(generate, batch):
    user, own = {"role": "user", "content": "Hi"}, {"role": "system", "content": "B"}
    a, b = (generate(f"[system]{system}[user]Hi[assistant]", "--raw")[1] for system in "AB")
    assert generate("Hi", "--system", "A")[1] == a != b
    assert [row["text"] for row in batch(["Hi", [user], [own, user]], "--system", "A")[1]] == [a, a, b]


def test_a_reply_ends_before_its_first_stop_string(generate, batch):
    whole = generate("Hi")[1]
    for at in range(0, len(whole) - 2, 3):
        stop = whole[at : at + 3]
        flags, expected = ("--stop=never", f"--stop={stop}"), whole[: whole.index(stop)]
        status, out, err = generate("Hi", *flags)
        assert (status, out) == (0, expected) and "cut off" not in err
        assert batch(["Hi", "Ho"], *flags)[1][0] == {"prompt": "Hi", "text": expected, "finish_reason": "stop"}
    assert generate("Hi", f"--stop={whole[-2:]}never")[1] == whole


def test_a_stop_string_saves_the_rest_of_the_work(generate, batch):
    whole = generate("Hi")[1]
    stop = next(character for character in whole if character.isascii())
    streamed = generate("Hi", f"--stop={stop}")[2].split("; ")[1].split()[0]
    assert int(streamed) < 24 and f"; {streamed} new tokens" in batch(["Hi"], f"--stop={stop}")[2]


def test_a_reply_that_is_cut_off_says_why(generate, batch):
    assert "cut off at --max-tokens 24" in generate("Hi")[2]
    assert "cut off at the end of the model's context" in generate("x" * 250, "--raw")[2]
    _, rows, err = batch(["Hi", "x" * 300])
    assert [row["finish_reason"] for row in rows] == ["length", "error"] and "1 cut off" in err


@pytest.mark.parametrize("flags", [(), ("--temperature", 2, "--seed", 1, "--cache-tokens", 200)])
def test_replies_fit_the_schema(batch, tmp_path, flags):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    status, rows, _ = batch(list("abcdef"), "--json-schema", tmp_path / "schema.json", "--max-tokens", 120, *flags)
    assert status == 0 and len({row["text"] for row in rows}) > 1
    for row in rows:
        assert row["finish_reason"] == "stop"
        jsonschema.validate(json.loads(row["text"]), SCHEMA)


def test_a_gguf_sentencepiece_model_fits_the_schema(generate, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", '"', '▁"']
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256 + [1] * 4}
    folder = write_chat_checkpoint(tmp_path, vocab_size=len(tokens))
    path = write_gguf(folder, metadata={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    status, out, _ = generate("a", "--raw", "--model", path, "--json-schema", '{"const": {"a é": "a"}}')
    assert (status, out) == (0, '{"a é": "a"}')


def test_json_that_is_cut_off_is_a_failure(generate, batch):
    flags = "--json-schema", json.dumps(SCHEMA), "--max-tokens", 5
    assert generate("Hi", *flags)[:2] == (1, '{"nam')
    assert batch(["Hi"], *flags)[0] == 1


@pytest.mark.parametrize("text", ["a</s>b", "a<s>b"])
def test_a_schema_that_spells_a_special_token_is_a_failure(generate, text):
    status, _, err = generate("Hi", "--json-schema", json.dumps({"const": text}))
    assert status == 1 and "special tokens" in err


@pytest.mark.parametrize(("prompt", "flags"), [("a" * 256, ()), ("Hi", ("--cache-tokens", 16))])
def test_a_prompt_that_cannot_fit_is_refused_before_the_weights_are_loaded(generate, prompt, flags):
    status, _, err = generate(prompt, *flags)
    assert status == 2 and "prompt: " in err and "Loading" not in err


def test_masks_follow_tokens_that_are_taken_back_and_allow_nothing_after_a_wrong_one(folder):
    encode, grammar = models.Tokenizer(folder).encode, JsonGrammar({"enum": ["ab", "cd"]}, models.Checkpoint(folder))
    masks = grammar.masks()
    for text in ('"a', '"ab"', '"c', '"c', ""):
        assert masks(encode(text)).tolist() == grammar.masks()(encode(text)).tolist()
        assert masks(encode(text)).any()
    assert not masks(encode("x")).any() and masks.error


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "expected JSON"),
        ("no-such.json", "no-such.json"),
        ('{"type": "colour"}', "colour"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
    ],
)
def test_a_bad_schema_is_refused_before_the_weights_are_loaded(generate, schema, message):
    status, out, err = generate("Hi", "--json-schema", schema)
    assert (status, out) == (2, "") and message in err and "Loading" not in err


def test_the_missing_extra_is_named(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    status, _, err = generate("Hi", "--json-schema", "{}")
    assert status == 2 and "baracuda[json]" in err


@pytest.mark.parametrize(
    "flags",
    [("--stop", ""), ("--raw", "--system", "A"), ("--stop", "}", "--json-schema", "{}"), ("--draft-tokens", 33)],
)
def test_flags_that_make_no_sense_are_refused(generate, flags):
    with pytest.raises(SystemExit, match="2"):
        generate("Hi", *flags)


def test_drafts_leave_greedy_replies_as_they_are(generate, batch, folder):
    prompt = "".join(map(chr, range(32, 127)))  # A reply is bound to repeat one of these.
    whole = generate(prompt)[1]
    for draft, rate in (("ngram", r"\d+"), (folder, "100")):
        status, out, err = generate(prompt, "--draft", draft, "--draft-tokens", 3)
        assert (status, out) == (0, whole) and re.search(f"; {rate}% of drafts accepted", err)
    flags = [prompt, "Hi"], f"--stop={whole[12:15]}"
    status, rows, err = batch(*flags, "--draft", folder)
    assert (status, rows) == batch(*flags)[:2] and "drafts accepted" in err


def test_a_draft_with_another_vocabulary_is_refused_before_the_weights_are_loaded(generate, tmp_path):
    status, _, err = generate("Hi", "--draft", write_chat_checkpoint(tmp_path, vocab_size=300))
    assert status == 2 and "got 300" in err and "Loading" not in err
