"""Whatever in a checkpoint changes the model's meaning is honoured as transformers honours it, or refused by name."""

import json

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import httpx
from prerequisites import require_module
from safetensors.numpy import load_file, save
from tiny_models import CONFIG, write_checkpoint, write_files

import baracuda as bc
from baracuda import models

IDS = np.random.default_rng(0).integers(0, CONFIG["vocab_size"], 24)
EMBEDDING, HEAD, DOWN = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.down_proj.weight"
INDEX = "model.safetensors.index.json"
MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 5, "head_dim": 16}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "sliding_window": 5}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "sliding_window": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
HARMLESS = [
    *(
        f"model.layers.0.self_attn.{name}"
        for name in ("rotary_emb.cos_cached", "masked_bias", "_extra_state", "k_scale")
    ),
    *("model.rotary_emb.original_inv_freq", "rope.freqs", "v_head.summary.bias", "score.weight", "mtp.0.weight"),
]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"


def assert_logits_equal_transformers(folder):
    torch, transformers = require_module("torch"), require_module("transformers")
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        expected = peer(torch.tensor(IDS)[None]).logits[0].numpy()
    np.testing.assert_allclose(models.logits(models.Model.load(folder, device="cpu"), IDS), expected, atol=1e-4)


def change_tensors(folder, changes):
    tensors = {name: np.copy(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    kept = {name: tensor for name, tensor in (tensors | changes(tensors)).items() if tensor is not None}
    return write_files(folder, {"model.safetensors": save(kept)})


@pytest.mark.parametrize(
    "change",
    [
        MISTRAL | MIXED,
        MISTRAL | MIXED | {"architectures": ["MinistralForCausalLM"], "model_type": "ministral"},
        MISTRAL | {"layer_types": None},
        MISTRAL | {"sliding_window": None, "attention_bias": True},
        MISTRAL | {"architectures": ["LlamaForCausalLM"]},
        QWEN2 | MIXED | {"use_sliding_window": True},
        QWEN2 | {"max_window_layers": 0},
        QWEN3 | {"use_sliding_window": True, "max_window_layers": 0, "attention_bias": True},
        {"architectures": None, "sliding_window": 5, "hidden_act": "swish", "rms_norm_eps": 0.1},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"factor": None, "truncate": False, "beta_fast": 4, "beta_slow": 0.5}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"attention_factor": 0.8}},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "original_max_position_embeddings": 16},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 9.0}, "rope_theta": 50.0},
    ],
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, change):
    assert_logits_equal_transformers(write_checkpoint(tmp_path, **change))


@pytest.mark.parametrize(
    ("changes", "tied"),
    [
        (lambda t: {HEAD: t[EMBEDDING][::-1].copy()}, False),
        (lambda t: {HEAD: t[EMBEDDING].copy()}, True),
        (lambda t: {HEAD: t[EMBEDDING], EMBEDDING: None}, True),
        (lambda t: {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")}, True),
        (lambda t: dict.fromkeys(HARMLESS, np.ones(8, "f4")) | {"model.position_ids": np.arange(8)}, True),
        (lambda t: {"model.layers.0.self_attn.o_proj.bias": np.zeros(32, "f4")}, True),
        (lambda t: {DOWN: t[DOWN].astype(ml_dtypes.bfloat16), EMBEDDING: t[EMBEDDING].astype("f8")}, True),
    ],
)
def test_tensors_mean_what_they_mean_to_transformers(tmp_path, changes, tied):
    assert_logits_equal_transformers(change_tensors(write_checkpoint(tmp_path, tie_word_embeddings=True), changes))
    model = models.Model.load(tmp_path, device="cpu")
    assert (model.head.blocks is model.embedding) == model.config.tied_embeddings == tied


@pytest.mark.parametrize("change", [{}, {"transformers_weights": "other.safetensors"}])
def test_the_weights_come_from_the_file_that_transformers_reads(tmp_path, change):
    tensors = load_file(write_checkpoint(tmp_path, **change) / "model.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "other.safetensors")}
    other = save({name: -tensor if name == DOWN else tensor for name, tensor in tensors.items()})
    assert_logits_equal_transformers(write_files(tmp_path, {"other.safetensors": other, INDEX: index}))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, bc.Unsupported, "GPT2LMHeadModel"),
        ({"model_type": "granite"}, bc.Unsupported, "granite"),
        ({"hidden_act": "gelu"}, bc.Unsupported, "hidden_act"),
        ({"is_causal": False}, bc.Unsupported, "is_causal"),
        ({"configuration_files": ["config.4.0.0.json"]}, bc.Unsupported, "configuration_files"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, bc.Unsupported, "per_layer_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, bc.Unsupported, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, bc.Unsupported, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, bc.Unsupported, "rope_parameters"),
        ({"quantization_config": {"bits": 4}}, bc.Unsupported, "quantization_config"),
        (MISTRAL | {"layer_types": ["chunked_attention"] * 2}, bc.Unsupported, "chunked_attention"),
        (MISTRAL | {"layer_types": ["full_attention"]}, bc.InvalidInput, "layer_types"),
        (MISTRAL | {"sliding_window": 0}, bc.InvalidInput, "sliding_window"),
        (QWEN2 | MIXED, bc.InvalidInput, "use_sliding_window"),
        ({"rope_scaling": {"rope_type": "llama3"}}, bc.InvalidInput, "factor"),
        ({"rope_theta": -1}, bc.InvalidInput, "rope_theta"),
        ({"tie_word_embeddings": "false"}, bc.InvalidInput, "tie_word_embeddings"),
        ({"num_key_value_heads": 3}, bc.InvalidInput, "num_key_value_heads"),
        ({"intermediate_size": 64}, bc.InvalidInput, "gate_proj.weight the shape"),
        ({"num_hidden_layers": 3}, bc.InvalidInput, "model.layers.2"),
        ({"num_hidden_layers": 1}, bc.Unsupported, "no use: model.layers.1"),
        ({"transformers_weights": "../model.safetensors"}, bc.InvalidInput, "in the model's folder"),
    ],
)
def test_unsupported_or_wrong_config_is_refused_by_name(tmp_path, change, error, message):
    write_files(write_checkpoint(tmp_path), {"config.json": CONFIG | change})
    with pytest.raises(error, match=message):
        models.Model.load(tmp_path, device="cpu")


def test_what_a_merge_or_another_json_writer_leaves_behind_is_harmless(tmp_path):
    expected = models.Checkpoint(write_checkpoint(tmp_path)).config
    write_files(tmp_path, {"adapter_config.json": {}, "config.json": CONFIG | {"max_position_embeddings": 128.0}})
    assert models.Checkpoint(tmp_path).config == expected


@pytest.mark.parametrize("value", ["2", -1, float("nan"), [1], {"a": 1}])
def test_a_value_of_the_wrong_kind_is_named(value):
    config = CONFIG | QWEN3 | {"use_sliding_window": True, "max_window_layers": 0}
    for key in [*config, "head_dim", "rms_norm_eps", "rope_theta", "layer_types"]:
        with pytest.raises(bc.Error, match=key):
            models.ModelConfig.from_dict(config | {key: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda t: {DOWN: t[DOWN].astype("i1"), f"{DOWN}_scale": np.ones(32, "f4")}, "down_proj.weight .* I8"),
        (lambda t: {DOWN: t[DOWN].astype(ml_dtypes.float8_e4m3fn)}, "down_proj.weight .* F8_E4M3"),
        (lambda t: {f"{DOWN}_scale": np.ones(32, "f4")}, "weight_scale"),
        (lambda t: {"lm_head.bias": np.ones(258, "f4")}, "lm_head.bias"),
    ],
)
def test_a_quantised_or_unused_tensor_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(bc.Unsupported, match=message):
        models.Model.load(change_tensors(write_checkpoint(tmp_path), changes), device="cpu")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": LFS_POINTER}, r"model\.safetensors .*git lfs pull"),
        ({"tokenizer.json": LFS_POINTER}, r"tokenizer\.json .*git lfs pull"),
        (
            {"model.safetensors": save({"a": np.ones(99)})[:-100]},
            r"cannot read model\.safetensors .* download it again",
        ),
        ({"model.safetensors": None, "pytorch_model.bin": b""}, "only safetensors"),
        ({"model.safetensors": None, INDEX: {"weight_map": {"a": "absent.safetensors"}}}, "absent.safetensors"),
        ({"model.safetensors": None, INDEX: {}}, "weight_map"),
        (
            {"model.safetensors": None, INDEX: {"weight_map": {"a": "1", "b": "2"}}}
            | dict.fromkeys("12", save({"a": np.ones(1)})),
            "a is both in 2",
        ),
        ({"adapter_config.json": {}, "adapter_model.safetensors": b""}, "merge the adapter"),
        ({"adapter_config.json": {}, "config.json": None}, "merge the adapter"),
        ({"config.json": "{"}, "config.json"),
        ({"generation_config.json": []}, "JSON object"),
        ({"generation_config.json": {"eos_token_id": "</s>"}}, "eos_token_id"),
        ({"tokenizer.json": None}, "tokenizer.json"),
        ({"tokenizer_config.json": {"added_tokens_decoder": [1]}}, "tokenizer_config.json"),
        ({"tokenizer_config.json": {"chat_template": [{"name": "default"}]}}, "chat_template"),
        ({"chat_template.jinja": b"\xe9"}, "chat_template.jinja"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, files, message):
    write_files(write_checkpoint(tmp_path), files)
    with pytest.raises(bc.Error, match=message):
        assert models.Checkpoint(tmp_path).stop_tokens == ()
        models.Tokenizer(tmp_path).encode_chat("hi")
        models.Model.load(tmp_path, device="cpu")


@pytest.mark.parametrize("load", [models.Checkpoint, models.Tokenizer, models.Model.load, models.ModelConfig.from_dict])
@pytest.mark.parametrize("model", [None, 3, b"name", "", __file__])
def test_what_is_no_model_is_refused(load, model):
    with pytest.raises(bc.InvalidInput, match="model: expected"):
        load(model)


TURNS = "{% for m in messages %}<s>{{ m.content }}END\n{% endfor %}"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (7,)),
        ({"generation_config.json": {"eos_token_id": None}}, (7,)),
        ({"generation_config.json": {"text_config": {"eos_token_id": 5}}}, (5,)),
        ({"generation_config.json": {"eos_token_id": 0}}, (0,)),
        ({"generation_config.json": {"eos_token_id": [8, 9]}, "tokenizer.json": None}, (8, 9)),
        ({"tokenizer_config.json": {"eos_token": "</s>"}}, (7, 257)),
        ({"tokenizer_config.json": {"eot_token": "</s>"}}, (7, 257)),
        ({"special_tokens_map.json": {"eos_token": {"content": "</s>"}}}, (7, 257)),
        ({"chat_template.jinja": TURNS.replace("END", " </s>")}, (7, 257)),
        ({"chat_template.jinja": TURNS}, (7,)),
    ],
)
def test_stop_tokens_come_from_the_configs_and_the_tokenizer(tmp_path, files, expected):
    assert models.Checkpoint(write_files(write_checkpoint(tmp_path, eos_token_id=7), files)).stop_tokens == expected


def http_error(kind, status):
    response = httpx.Response(status, request=httpx.Request("GET", "http://localhost/owner/name"))
    return kind(f"{status} Client Error.\n\nDetails.", response=response)


@pytest.mark.parametrize("failing", ["snapshot_download", "hf_hub_download"])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.GatedRepoError, 401), "owner/name is gated; ask for access .* HF_TOKEN"),
        (http_error(errors.RepositoryNotFoundError, 401), "spelling; if it is private"),
        (http_error(errors.HfHubHTTPError, 403), "access was denied"),
        (http_error(errors.RemoteEntryNotFoundError, 404), "only safetensors"),
        (httpx.RemoteProtocolError("peer closed connection"), "peer closed connection; .* try again"),
        (httpx.ReadTimeout(""), "ReadTimeout; .* try again"),
        (RuntimeError("CAS service error"), "CAS service error; .* try again"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_gives_the_cause_and_the_remedy(tmp_path, monkeypatch, failing, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: write_checkpoint(tmp_path))
    monkeypatch.setattr(huggingface_hub, failing, fail)
    with pytest.raises(bc.InvalidInput, match=message):
        models.Model.load("owner/name", device="cpu")


@pytest.mark.parametrize("stored", ["model.safetensors", "shard.safetensors"])
def test_a_hub_model_s_index_counts_only_without_a_single_file(tmp_path, monkeypatch, stored):
    weights = (write_checkpoint(tmp_path) / "model.safetensors").read_bytes()
    write_files(tmp_path, {"model.safetensors": None, INDEX: {"weight_map": {EMBEDDING: "shard.safetensors"}}})

    def hf_hub_download(_, file_name, revision):
        if file_name != stored:
            raise http_error(errors.RemoteEntryNotFoundError, 404)
        return write_files(tmp_path, {stored: weights}) / stored

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    assert models.Model.load("owner/name", device="cpu").config.num_layers == 2


def test_offline_a_cached_model_may_lack_only_its_optional_files(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    (repository / "snapshots").mkdir(parents=True)
    snapshot = write_checkpoint(repository / "snapshots" / commit)
    listed = [path.name for path in snapshot.iterdir()] + ["special_tokens_map.json"]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in listed}}
    write_files(repository, {"refs/main": commit, f"trees/{commit}.json": tree})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert models.Tokenizer("owner/name").encode_chat("hi")[0] == 256
    assert models.Model.load("owner/name", device="cpu").config.num_layers == 2
    write_files(snapshot, {"tokenizer_config.json": None})
    with pytest.raises(bc.InvalidInput, match="offline"):
        models.Checkpoint("owner/name")


def test_a_hub_model_s_small_files_are_fetched_without_its_weights(tmp_path, monkeypatch):
    remote = {
        "config.json": json.dumps(CONFIG),
        "tokenizer.json": (write_checkpoint(tmp_path / "whole") / "tokenizer.json").read_bytes(),
        "special_tokens_map.json": {"bos_token": "<s>"},
        "additional_chat_templates/short.jinja": "{{ bos_token }}",
        "model.safetensors": b"",
    }

    def snapshot_download(_, allow_patterns, tqdm_class):
        assert tqdm_class(total=1).disable
        names = huggingface_hub.utils.filter_repo_objects(remote, allow_patterns=allow_patterns)
        return write_files(tmp_path, {name: remote[name] for name in names})

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert models.Tokenizer("owner/name").encode_chat("hi", chat_template="short") == [256]
    assert not (tmp_path / "model.safetensors").exists()
