import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
import real_slice
from tiny_models import CONFIG, finish, write_checkpoint

import baracuda as bc
from baracuda import models
from baracuda.cli.model_options import DEFAULT_MODEL

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
IDS = np.random.default_rng(0).integers(0, CONFIG["vocab_size"], 40)


def test_rope_options_are_read_from_either_place():
    older = {name: value for name, value in LLAMA3_ROPE.items() if name != "rope_theta"}
    read = models.ModelConfig.from_dict
    assert read(CONFIG | {"rope_theta": 100.0, "rope_scaling": older}) == read(
        CONFIG | {"rope_parameters": LLAMA3_ROPE}
    )


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "tolerance"),
    [("bf16", "int8", 0.05), ("f16", "fp8", 0.2), ("f32", "f16", 0.01)],
)
def test_narrow_types_stay_near_float32(tmp_path, device, dtype, kv_dtype, tolerance):
    exact = models.logits(models.Model.load(write_checkpoint(tmp_path), device="cpu"), IDS)
    got = models.logits(models.Model.load(tmp_path, device=device, dtype=dtype), IDS, kv_dtype=kv_dtype)
    assert 1e-4 < np.linalg.norm(got - exact) / np.linalg.norm(exact) < tolerance


def test_weights_beyond_the_binding_limit_are_split(tmp_path, floor, monkeypatch):
    write_checkpoint(tmp_path, intermediate_size=104, mlp_bias=True)
    exact = models.logits(models.Model.load(tmp_path, device="cpu"), IDS)
    with monkeypatch.context() as patch:
        patch.setattr(floor, "limits", dataclasses.replace(floor.limits, binding_bytes=128 * 32 * 4))
        model = models.Model.load(tmp_path, device=floor)
    assert (len(model.embedding), len(model.head.blocks), len(model.layers[0].mlp.gate_up.blocks)) == (3, 3, 2)
    np.testing.assert_allclose(models.logits(model, IDS), exact, atol=1e-4)


@pytest.fixture(scope="module")
def checkpoint():
    try:
        real = models.Checkpoint(DEFAULT_MODEL)
        real.tensor("model.norm.weight", (real.config.hidden_size,))
    except bc.InvalidInput as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    return real


@pytest.fixture(scope="module")
def slice_folder(request, tmp_path_factory):
    if given := os.environ.get("BARACUDA_TEST_SLICE"):
        return Path(given)
    pytest.importorskip("transformers")
    request.getfixturevalue("checkpoint")
    return real_slice.cut(tmp_path_factory.mktemp("slice"))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_real_weights_give_transformers_logits(slice_folder, device, dtype, tolerance):
    if device.limits.software:
        pytest.skip("slow on a software adapter, where the whole model is tested instead")
    model, expected = (
        models.Model.load(slice_folder, device=device, dtype=dtype),
        np.load(slice_folder / "expected.npz"),
    )
    # The last token is a chunk of its own, which takes the decode kernels.
    got = models.logits(model, expected["ids"], chunk=real_slice.TOKENS - 1)
    errors = np.linalg.norm(got - expected["logits"], axis=1) / np.linalg.norm(expected["logits"], axis=1)
    assert errors.max() < tolerance


def test_the_real_model_says_what_it_says_in_transformers(checkpoint, device):
    engine = models.Engine(models.Model.load(checkpoint, device=device, dtype="float32"), cache_tokens=128)
    request = engine.add(models.Tokenizer(checkpoint).encode_chat("Why is the sky blue?"), max_tokens=32)
    finish(engine)
    # transformers 5.17, float32, greedy: "The sky is blue because of a process called Rayleigh scattering. ..."
    assert request.tokens == [
        504, 6376, 314, 4461, 975, 282, 253, 980, 1217, 13739, 43464, 24484, 30, 669, 314, 260,
        24484, 282, 1420, 411, 5383, 5469, 281, 260, 5264, 28, 4170, 9004, 284, 4983, 6756, 30,
    ]  # fmt: skip


def test_the_real_tokenizer_gives_transformers_ids(checkpoint):
    peer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(checkpoint.folder)
    tokenizer = models.Tokenizer(checkpoint)
    turns = {"system": "Be brief.", "user": "In 中文:\n\n12 +  30\n", "assistant": "四十二 🙂"}
    chat = [{"role": role, "content": content} for role, content in turns.items()]
    ids = tokenizer.encode_chat(chat)
    assert ids == peer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert "".join(tokenizer.stream(ids)) == tokenizer.decode(ids) == peer.decode(ids, skip_special_tokens=True)
    assert checkpoint.stop_tokens == (peer.eos_token_id,)
