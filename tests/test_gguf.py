"""A GGUF file gives the model that it was converted from, and the ids that llama.cpp gives."""

import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import httpx
from tiny_gguf import ALPHABET, gguf, write_gguf
from tiny_models import write_checkpoint, write_files

import baracuda as bc
from baracuda import cli, models
from baracuda.models.gguf import header
from benchmarks import gguf_agreement

IDS = np.random.default_rng(0).integers(0, 258, 12)
WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = {"attn_q": "Q4_0", "attn_k": "Q4_0", "attn_v": "Q8_0", "ffn_gate": "F16", "ffn_up": "Q5_1", "output": "MXFP4"}


def mixed(name):
    return MIXED.get(name.split(".")[-2], "Q5_0")


def logits(model):
    return models.logits(models.Model.load(model, device="cpu"), IDS)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, **WIDE)


@pytest.mark.parametrize(
    ("change", "metadata"),
    [
        ({"tie_word_embeddings": True, "rope_theta": 500.0}, {"llama.rope.freq_base": 500.0}),
        ({"attention_bias": True, "mlp_bias": True}, {}),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4}}, {"llama.rope.scaling.factor": 4.0}),
        ({}, {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
        (
            {"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32}},
            {
                f"llama.rope.scaling.{key}": x
                for key, x in [("type", "yarn"), ("factor", 4.0), ("original_context_length", 32)]
            },
        ),
        (QWEN2, {}),
        (QWEN3, {}),
    ],
)
@pytest.mark.parametrize("types", [lambda _: "BF16", mixed])
def test_a_file_gives_the_logits_of_its_values(tmp_path, change, metadata, types):
    path = write_gguf(write_checkpoint(tmp_path, **WIDE | change), metadata=metadata, types=types)
    np.testing.assert_allclose(logits(path), logits(tmp_path), atol=1e-4)


def test_matrices_stay_quantised_and_those_of_one_type_are_fused(folder):
    qkv = models.Model.load(write_gguf(folder, types=mixed), device="cpu").layers[0].mixer.qkv
    assert [(block.format, block.shape) for block in qkv.blocks] == [("Q4_0", (96, 64)), ("Q8_0", (32, 64))]


@pytest.mark.parametrize("quantize", [[], ["--quantize", "int8"]])
def test_a_gpu_replies_as_the_cpu_does_and_compiles_nothing_after_warm(tmp_path, gpu, capsys, quantize):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1, max_position_embeddings=4, intermediate_size=32)
    model = folder if quantize else write_gguf(folder, types=lambda _: "Q8_0")
    options, replies = ["--model", str(model), "--dtype", "float32", "--batch-size", "1", *quantize], []
    assert cli.main(["warm", "--device", gpu.name, *options]) == 0
    compiled, _ = len(gpu.programs), capsys.readouterr()
    for device in (gpu.name, "cpu"):
        assert cli.main(["generate", "--raw", "hi", "--device", device, *options]) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != ""
    assert len(gpu.programs) == compiled


def test_a_checkpoint_has_transformers_names_and_rows(folder):
    checkpoint, name = models.Checkpoint(write_gguf(folder, types=mixed)), "model.layers.1.self_attn.k_proj.weight"
    np.testing.assert_array_equal(checkpoint.tensor(name, (32, 64)), models.Checkpoint(folder).tensor(name, (32, 64)))
    assert checkpoint.settings("config.json")["num_key_value_heads"] == 2
    assert checkpoint.settings("tokenizer_config.json") == {}


def rope_factors(folder):
    scaled = np.array(models.Checkpoint(folder).config.rope_frequencies)
    return {"rope_freqs.weight": ((10000.0 ** -(np.arange(8) / 8) / scaled).astype("f4"), "F32")}


def test_llama3_s_rope_comes_from_a_tensor(tmp_path):
    folder = write_checkpoint(tmp_path, rope_scaling=LLAMA3, **WIDE)
    np.testing.assert_allclose(logits(write_gguf(folder, extra=rope_factors(folder))), logits(folder), atol=1e-4)


def test_a_split_file_is_found_from_any_part_and_must_be_whole(folder):
    write_gguf(folder, "m-Q8_0.gguf", split_max_tensors=8)
    first, second, third = sorted(folder.glob("*.gguf"))
    for name in (first, second, f"{folder}:q8_0"):
        np.testing.assert_allclose(logits(name), logits(folder), atol=1e-4)
    with pytest.raises(bc.InvalidInput, match="one of 3 parts"):
        models.Checkpoint(shutil.copy(first, folder / "renamed"))
    shutil.copy(second, third)
    with pytest.raises(bc.InvalidInput, match="do not belong together"):
        models.Checkpoint(first)
    third.unlink()
    with pytest.raises(bc.InvalidInput, match="00003-of-00003"):
        models.Checkpoint(first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"general.architecture": "gemma3n"}}, "gemma3n"),
        ({"metadata": {"general.type": "adapter"}}, "adapter"),
        ({"metadata": {"prism.hadamard.version": 1}}, "prism.hadamard"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 1.5}}, "attn_factor"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "dimension_count"),
        ({"metadata": {"tokenizer.ggml.pre": "new-bpe"}}, "new-bpe"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "pre-tokenizer"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "t5"),
        ({"extra": {"x.weight": (np.zeros((1, 18), "u1"), "IQ4_NL")}}, "IQ4_NL"),
        ({"extra": {"cls.weight": (np.zeros(4, "f4"), "F32")}}, "cls.weight"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, options, message):
    path = write_gguf(folder, **options)
    with pytest.raises(bc.Unsupported, match=message):
        models.Tokenizer(path)
        models.Model.load(path, device="cpu")


def test_ollama_s_gemma3_is_refused_since_its_keys_mean_something_else(tmp_path):
    folder = write_checkpoint(tmp_path, architectures=["Gemma3ForCausalLM"], model_type="gemma3_text", head_dim=16)
    with pytest.raises(bc.Unsupported, match=r"no gemma3\.rope\.global\.freq_base"):
        models.Checkpoint(write_gguf(folder, metadata={"gemma3.rope.global.freq_base": 1e6}))


def test_another_version_is_not_called_damage(folder):
    path = write_gguf(folder)
    path.write_bytes(b"GGUF\x01" + path.read_bytes()[5:])
    with pytest.raises(bc.Unsupported, match=r"got version 1$"):
        models.Checkpoint(path)


def test_a_cut_file_is_named(folder):
    path = write_gguf(folder, types=mixed)
    whole = path.read_bytes()
    for size in (0, 3, 20, 400, 2000, 5000, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        with pytest.raises(bc.InvalidInput, match=r"cannot read model\.gguf .* download it again"):
            models.Checkpoint(path)
    with pytest.raises(bc.InvalidInput, match="no file"):
        models.Checkpoint(folder / "absent.gguf")


def test_a_damaged_header_gives_our_own_error(folder):
    path = write_gguf(folder)
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(0, gguf.GGUFReader(path).data_offset, 100):
        path.write_bytes(whole[:place] + b"\x7f\x7f" + whole[place + 2 :])
        try:
            assert models.Checkpoint(path).stop_tokens is not None
            models.Model.load(path, device="cpu")
        except bc.Error:
            refused += 1
    assert refused > 60


def tokenizer(folder, tokens, types, **keys):
    keys = {"tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2, **keys}
    return models.Tokenizer(write_gguf(folder, metadata={f"tokenizer.ggml.{k}": value for k, value in keys.items()}))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "aB|Ġ|12|12|.|Ċ|x|y|z"),
        ("smollm", "aB|Ġ|1|2|1|2|.|Ċ|x|y|z"),
        ("qwen2", "aB|Ġ|1|2|1|2|.Ċ|x|y|z"),
        ("llama-bpe", "<s>|aB|Ġ|12|1|2|.Ċ|xyz"),
        ("tekken", "<s>|a|B|Ġ|1|2|1|2|.Ċ|xyz"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(folder, pre, expected):
    tokens = ["<unk>", "<s>", "</s>", *ALPHABET, "aB", "12", ".Ċ", "xyz"]
    codec = tokenizer(folder, tokens, [2, 3, 3] + [1] * 260, pre=pre, merges=["a B", "1 2", ". Ċ"])
    ids = codec.encode("aB 1212.\nxyz")
    assert "|".join(tokens[id_] for id_ in ids) == expected
    assert codec.decode(ids) == "aB 1212.\nxyz"


def test_sentencepiece_joins_by_score_and_then_from_the_left(folder):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "▁a": -3.0, "ab": -1.0, "ba": -1.0, "▁ab": -5.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [0.0] * 259 + list(pieces.values())
    codec = tokenizer(folder, tokens, [2, 3, 3] + [6] * 256 + [1] * 7, model="llama", scores=scores)
    ids = codec.encode("aba bab</s>aé")
    assert "|".join(tokens[id_] for id_ in ids) == "<s>|▁ab|a|▁|ba|b|</s>|▁a|<0xC3>|<0xA9>"
    assert "".join(codec.stream(ids)) == codec.decode(ids) == "aba bab aé"


@pytest.mark.parametrize(("pre", "joins"), [("qwen2", 0), ("qwen35", 1), ("tekken", 1), ("pixtral", 1), ("gpt-4o", 1)])
def test_a_combining_mark_stays_with_its_letter_where_the_model_was_trained_so(folder, pre, joins):
    tokens = ["<unk>", "<s>", "</s>", *ALPHABET, "eÌ"]  # Ì is the first byte of a combining accent.
    codec = tokenizer(folder, tokens, [2, 3, 3] + [1] * 257, pre=pre, merges=["e Ì"])
    assert codec.encode("e\N{COMBINING ACUTE ACCENT}").count(259) == joins


@pytest.mark.parametrize(("name", "expected"), [("Phi3", [1, 2, 3, 5]), ("Llama", [1, 2, 3, 4, 5])])
def test_phi3_s_added_tokens_take_in_the_space_after_them(folder, name, expected):
    keys = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "▁", "\n", "a"], "token_type": [2, 3, 3, 1, 1, 1]}
    keys |= {"bos_token_id": 1, "eos_token_id": 0}
    path = write_gguf(folder, metadata={"general.name": name} | {f"tokenizer.ggml.{k}": x for k, x in keys.items()})
    assert models.Tokenizer(path).encode("</s>\na") == expected
    assert models.Checkpoint(path).stop_tokens == (0, 2)


def test_gpt_oss_keeps_contractions_with_their_words_and_goes_on_after_its_reasoning(folder):
    tokens = ["<|end|>", "<|return|>", "<|call|>", "t'", "12", "34", *ALPHABET]
    codec = tokenizer(folder, tokens, [3] * 3 + [1] * 259, pre="gpt-4o", merges=["t '", "3 4", "1 2"])
    assert "|".join(tokens[id_] for id_ in codec.encode("It's 1234")) == "I|t'|s|Ġ|12|3|4"
    stops = models.Checkpoint(folder / "model.gguf").stop_tokens
    assert 0 not in stops and {1, 2} <= set(stops)


def test_templates_and_stop_tokens_are_the_file_s_own(folder):
    tokens = ["<|endoftext|>", "<think>", "[PAD]", "END", *ALPHABET[4:-1], "ĠĠ", "<s>", "</s>"]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 4, 5, 3] + [1] * 252 + [3, 3],
        "tokenizer.chat_template": "{% for m in messages %}{{ bos_token }}{{ m.content }}END{% endfor %}",
        "tokenizer.chat_template.tool_use": "<think>",
    }
    checkpoint = models.Checkpoint(write_gguf(write_files(folder, {"chat_template.jinja": "x"}), metadata=metadata))
    codec = models.Tokenizer(checkpoint)
    assert checkpoint.stop_tokens == (257, 0, 3)
    assert codec.encode_chat("<think>") == [256, 1, 3]
    assert codec.encode_chat("a", tools=[{}]) == [1]
    assert codec.decode([0, 1, 2, 3]) == "<think>"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository's folder, and the names of the files that were downloaded from it."""
    remote, cache, downloads = write_checkpoint(tmp_path / "remote", rope_scaling=LLAMA3, **WIDE), tmp_path / "c0", []

    def send_part(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        name = request.url.path.removeprefix("/owner/repo/resolve/c0/")
        return httpx.Response(206, content=(remote / name).read_bytes()[first : last + 1])

    def hf_hub_download(_, name, revision):
        cache.mkdir(exist_ok=True)
        downloads.append(name)
        return shutil.copy(remote / name, cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: cache)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [path.name for path in remote.iterdir()])
    monkeypatch.setattr(huggingface_hub, "get_session", lambda: httpx.Client(transport=httpx.MockTransport(send_part)))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(header, "_HEADER_SIZES", (1000, 20000))
    return remote, downloads


def test_a_hub_file_is_downloaded_only_for_its_weights_and_then_loads_offline(hub, monkeypatch):
    remote, downloads = hub
    write_gguf(
        write_files(remote, dict.fromkeys(("m-BF16.gguf", "mmproj-F16.gguf", "mtp-m-F16.gguf", "m-UD-F16.gguf"), b"")),
        "m.f16.gguf",
        split_max_tensors=12,
        extra=rope_factors(remote),
    )
    assert models.Tokenizer("owner/repo:F16").encode_chat("")[0] == 256
    assert downloads == []
    np.testing.assert_allclose(logits("owner/repo:F16"), logits(remote), atol=1e-4)
    assert sorted(downloads) == ["m.f16-00001-of-00002.gguf", "m.f16-00002-of-00002.gguf"]

    def offline(*_, **__):
        raise httpx.ConnectError("offline")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    monkeypatch.setattr(huggingface_hub, "get_session", offline)
    np.testing.assert_allclose(logits("owner/repo:F16"), logits(remote), atol=1e-4)


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (":IQ4_NL", "got IQ4_NL"),
        (":Q2_K", "has a-Q8_0, b-Q8_0, m-IQ4_NL"),
        (":Q8_0", "has a-Q8_0, b-Q8_0$"),
        ("", ":Q4_K_M"),
    ],
)
def test_a_hub_file_is_refused_before_its_download(hub, tag, message):
    remote, downloads = hub
    write_files(remote, {"a-Q8_0.gguf": b"", "b-Q8_0.gguf": b""})
    write_gguf(remote, "m-IQ4_NL.gguf", extra={"x.weight": (np.zeros((1, 18), "u1"), "IQ4_NL")})
    with pytest.raises(bc.Error, match=message):
        models.Model.load(f"owner/repo{tag}", device="cpu")
    assert downloads == []


def test_generate_reads_a_file_and_says_what_it_needs(folder, capsys):
    path, replies = write_gguf(folder, types=lambda _: "Q8_0"), []
    for model in (folder, path):
        options = ["--model", str(model), "--device", "cpu", "--max-tokens", "3", "--cache-tokens", "64"]
        assert cli.main(["generate", "hi", *options]) == 0
        replies.append(capsys.readouterr())
    assert replies[0].out == replies[1].out != ""
    # 94,464 values in blocks of 34 bytes for 32, and five norms; 2 layers of 2 KV heads of 16, for K and V.
    assert "101.6 kB for its weights and 32.8 kB for a cache of 64 tokens" in replies[1].err


@pytest.mark.parametrize("bos", [[], [256]])
def test_the_comparison_with_llama_cpp_scores_the_second_half_of_each_whole_stretch(folder, bos):
    path = write_gguf(folder, metadata={"tokenizer.ggml.add_bos_token": bool(bos)}, types=mixed)
    (text := folder / "text.txt").write_text("Why is the sky blue?")
    model, ids, surprises = models.Model.load(path, device="cpu"), models.Tokenizer(path).encode(text.read_text()), []
    for place in (5, 6, 7, 13, 14, 15):
        odds = np.exp(models.logits(model, bos + ids[place // 8 * 8 + len(bos) : place])[-1])
        surprises.append(-np.log(odds[ids[place]] / odds.sum()))
    options, exact = [str(path), "--text", str(text), "--context", "8", "--device", "cpu"], np.exp(np.mean(surprises))
    statuses = [gguf_agreement.main([*options, "--expect", str(exact * factor)]) for factor in (0.989, 0.991, 1.011)]
    assert statuses == [1, 0, 1]
