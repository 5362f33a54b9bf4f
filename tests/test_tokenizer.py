"""Prompts have the ids that transformers gives, and streamed pieces join to the text that tokenizers gives."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from prerequisites import require_module
from tiny_models import CONFIG, write_checkpoint, write_files
from tokenizers import decoders, normalizers

import baracuda as bc
from baracuda import models

CHAT = [
    {"role": "system", "content": "Be <brief> & 'é'."},
    {"role": "user", "content": "a <end> a<s>a <pad>"},
    {"role": "assistant", "content": " a reply "},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "a < b & 'c'", "parameters": {}}}]
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}{{ '>' if add_generation_prompt }}"
TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}|{{ add_bos_token }}|" + TURNS
CONFIG_FILE, MAP_FILE = "tokenizer_config.json", "special_tokens_map.json"


def write_sentencepiece(folder):
    """A tokenizer of Llama 2's kind, with byte fallback. Byte b has the id b + 3."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "\ufffd"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return write_files(folder, {"tokenizer.json": backend.to_str(), "config.json": CONFIG})


def assert_ids_equal_transformers(folder, chat=CHAT, **arguments):
    peer, tokenizer = require_module("transformers").AutoTokenizer.from_pretrained(folder), models.Tokenizer(folder)
    defaults = {"add_generation_prompt": "continue_final_message" not in arguments, "return_dict": False}
    ids = tokenizer.encode_chat(chat, **arguments)
    assert ids == peer.apply_chat_template(chat, **defaults | arguments)
    assert tokenizer.encode(CHAT[1]["content"]) == peer.encode(CHAT[1]["content"])
    assert tokenizer.decode(ids, skip_special_tokens=False) == peer.decode(ids)
    assert "".join(tokenizer.stream(ids)) == tokenizer.decode(ids) == peer.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("byte_level"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.mark.parametrize(
    ("template", "arguments"),
    [
        (TURNS, {}),
        (TURNS, {"add_generation_prompt": False, "tokenize": True}),
        (TURNS, {"continue_final_message": True}),
        (TURNS.replace("m.content", "m.content | trim"), {"continue_final_message": True}),
        ("{% if tools is not none %}T{% endif %}{{ documents is none }}{{ tools is defined }}{{ other }}", {}),
        (
            "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ 'é' | tojson(true) }}",
            {"tools": TOOLS},
        ),
        ("{{ documents | tojson(separators=(',', ':')) }}", {"documents": [{"title": "b", "text": "a"}]}),
        ("{% set x = 1 %}\n  {% generation %}\n{% set x = 2 %}{{ x }}\n{%- endgeneration %}{{ x }}\n", {}),
        ("{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m }}{% break %}{% endfor %}", {}),
        ("{{ strftime_now('%Y') }}{{ enable_thinking }}{{ bos_token }}", {"enable_thinking": False, "bos_token": "B"}),
    ],
)
def test_a_template_renders_as_in_transformers(byte_level, template, arguments):
    assert_ids_equal_transformers(byte_level, chat_template=template, **arguments)


def test_messages_may_hold_parts_and_tool_calls(byte_level):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}, {"type": "image"}]
    chat = [{"role": "assistant", "tool_calls": TOOLS}, {"role": "assistant", "content": parts}]
    template = "{% for m in messages %}{{ m.tool_calls }}{% for p in m.content %}{{ p.text }}.{% endfor %}{% endfor %}"
    assert_ids_equal_transformers(byte_level, chat, chat_template=template, continue_final_message=True)


NAMED = [{"name": name, "template": name + TURNS} for name in ("rag", "default", "tool_use")]
TEMPLATE_FILES = {"chat_template.jinja": "é\r\n" + TURNS, "additional_chat_templates/tool_use.jinja": "T" + TURNS}


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({CONFIG_FILE: {"chat_template": NAMED}}, {}),
        ({CONFIG_FILE: {"chat_template": NAMED}}, {"tools": TOOLS}),
        ({CONFIG_FILE: {"chat_template": NAMED}}, {"chat_template": "rag"}),
        (TEMPLATE_FILES, {}),
        (TEMPLATE_FILES, {"tools": []}),
        ({"chat_template.json": {"chat_template": TURNS}}, {}),
    ],
)
def test_the_template_is_the_one_that_transformers_picks(tmp_path, files, arguments):
    assert_ids_equal_transformers(write_files(write_checkpoint(tmp_path), files), **arguments)


def test_a_processor_s_template_is_the_last_resort(tmp_path):
    files = {CONFIG_FILE: None, "chat_template.json": {"chat_template": TURNS}}
    tokenizer = models.Tokenizer(write_files(write_checkpoint(tmp_path), files))
    assert tokenizer.decode(tokenizer.encode_chat("hi")) == "user:hi|>"


END = {"content": "<end>", "lstrip": True, "rstrip": True, "normalized": False}
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}


@pytest.mark.parametrize(
    "files",
    [
        {MAP_FILE: {"bos_token": "<s>", "eos_token": END}},
        {MAP_FILE: {"bos_token": "</s>"}, CONFIG_FILE: {"bos_token": "<s>", "add_bos_token": False}},
        {MAP_FILE: {"bos_token": "<s>"}, CONFIG_FILE: {"added_tokens_decoder": {"263": END}}},
        {MAP_FILE: {"additional_special_tokens": ["<end>"]}},
        {CONFIG_FILE: {"additional_special_tokens": ["<end>"], "pad_token": "<pad>", "eos_token": None}},
        {CONFIG_FILE: {"extra_special_tokens": {"image_token": "<end>"}}},
        {CONFIG_FILE: {"image_token": "<end>", "bos_token": {"__type": "AddedToken", "content": "<s>"}}},
        {CONFIG_FILE: {"added_tokens_decoder": {"1": END | {"content": "<s>", "special": True}}}},
        {CONFIG_FILE: {"eos_token": "<end>"}, "added_tokens.json": {"<end>": 264, "<pad>": 263}},
        *(
            {CONFIG_FILE: {key: ["<end>"]}, MAP_FILE: {key: ["<pad>"]}}
            for key in ("additional_special_tokens", "extra_special_tokens")
        ),
        {CONFIG_FILE: {"additional_special_tokens": ["<end>"], "extra_special_tokens": {"image_token": "<pad>"}}},
        {CONFIG_FILE: {"model_specific_special_tokens": {"image_token": "<end>"}, "per_token": {"a": 1}}},
        {CONFIG_FILE: {"split_special_tokens": True}},
        {CONFIG_FILE: LLAMA},
        {CONFIG_FILE: LLAMA | {"legacy": True, "bos_token": None}},
        {CONFIG_FILE: LLAMA | {"add_prefix_space": False}},
        {CONFIG_FILE: LLAMA, "config.json": CONFIG | {"model_type": "mistral"}},
    ],
)
def test_special_tokens_come_from_the_files_that_transformers_reads(tmp_path, files):
    assert_ids_equal_transformers(write_files(write_sentencepiece(tmp_path), files), chat_template=TOKENS)


def test_a_file_s_training_dropout_is_off(tmp_path):
    text = (write_sentencepiece(tmp_path) / "tokenizer.json").read_text().replace('"dropout":null', '"dropout":1.0')
    assert tokenizers.Tokenizer.from_str(text).encode("a").ids == [1, 259, 260]
    assert models.Tokenizer(write_files(tmp_path, {"tokenizer.json": text})).encode("a") == [1, 261]


def test_a_string_is_a_user_s_message(byte_level):
    tokenizer = models.Tokenizer(models.Checkpoint(byte_level))
    assert tokenizer.encode_chat("hi") == tokenizer.encode_chat([{"role": "user", "content": "hi"}])
    assert tokenizer.encode_chat("hi") == tokenizer.encode("<s>hi>")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.encode(["hi"]), "Unicode text"),
        (lambda t: t.encode_chat(None), "a string or a list"),
        (lambda t: t.encode_chat([]), "a string or a list"),
        (lambda t: t.encode_chat(["hi"]), "a string or a list"),
        (lambda t: t.encode_chat(CHAT[0]), "a string or a list"),
        (lambda t: t.encode_chat([{"role": "user", "text": "hi"}]), "content in message 0"),
        (lambda t: t.encode_chat("hi", tools=[print]), "tools"),
        (lambda t: t.encode_chat("hi", tokenize=False), "tokenize"),
        (lambda t: t.encode_chat("hi", chat_template="rag"), "default"),
        (lambda t: t.encode_chat("hi", chat_template="{{ raise_exception('no users') }}"), "no users"),
        (lambda t: t.encode_chat("hi", chat_template="{{ 'a' + 1 }}"), "chat template .* failed"),
        (lambda t: t.encode_chat("hi", chat_template="{{ messages.pop() }}"), "unsafe"),
        (lambda t: t.encode_chat(CHAT, continue_final_message=True), "leaves out"),
        (lambda t: t.encode_chat("hi", continue_final_message=True, add_generation_prompt=True), "both"),
        (lambda t: t.decode("hi"), "integers"),
        (lambda t: t.decode([-1]), "-1"),
        (lambda t: t.stream(3), "iterable"),
        (lambda t: t.stream([1], "hi"), "prompt"),
        (lambda t: list(t.stream([1.5])), "1.5"),
    ],
)
def test_bad_input_is_refused(byte_level, call, message):
    with pytest.raises(bc.InvalidInput, match=message):
        call(models.Tokenizer(byte_level))


def test_streamed_text_comes_in_whole_characters(byte_level):
    tokenizer = models.Tokenizer(byte_level)
    ids = tokenizer.encode("é世!")
    assert list(tokenizer.stream(np.array(ids), tokenizer.encode_chat("hi"))) == ["é", "世", "!"]
    assert list(tokenizer.stream(ids[:3])) == ["é", "\ufffd"]
    assert list(tokenizer.stream(ids[3:], ids[:3])) == ["世", "!"]


def test_an_invalid_byte_is_streamed_as_a_replacement_character(sentencepiece):
    tokenizer, (a, newline, lead, space_a) = models.Tokenizer(sentencepiece), (260, 0x0A + 3, 0xF0 + 3, 261)
    assert list(tokenizer.stream([a, newline, lead, space_a])) == ["a", "\ufffd\ufffd a"]
    assert list(tokenizer.stream([lead, space_a], [a, newline])) == ["\ufffd a"]
    assert list(tokenizer.stream([space_a], [a, 2])) == [" a"]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_streamed_pieces_join_to_the_whole_text(request, kind):
    folder = request.getfixturevalue(kind)
    tokenizer, peer = models.Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    likely = [*tokenizer.encode("a a  é世🙂\n\ufffd<s></s>"), 999]
    runs = st.sampled_from([likely[start : start + n] for start in range(len(likely)) for n in (1, 2, 4)])

    @given(st.lists(runs, max_size=12), st.sampled_from(["", "a", "a ", "a</s>"]))
    def check(reply, prompt):
        ids, prompt_ids = [id_ for run in reply for id_ in run], tokenizer.encode(prompt)
        pieces = list(tokenizer.stream(iter(ids), prompt_ids))
        assert all(pieces) and peer.decode(prompt_ids) + "".join(pieces) == peer.decode(prompt_ids + ids)

    check()
