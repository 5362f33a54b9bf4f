"""Tiny models with random weights, against transformers' eager attention."""

import pytest
from torch_helpers import assert_close, torch

import baracuda as bc

transformers = pytest.importorskip("transformers")

from baracuda.integrations.transformers import register  # noqa: E402

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def build(kind, place="cpu", loader=transformers.AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(kind, **(SIZES | MODELS.get(kind, {}) | changes))
    options = {"experts_implementation": "eager"} if kind == "gpt_oss" else {}
    return loader.from_config(config, attn_implementation="eager", **options).to(place).eval()


def both(model, device, run):
    """What `run` gives with baracuda, and with eager attention."""
    with torch.no_grad():
        want = run()
        model.set_attn_implementation(register(device=device))
        assert model.config._attn_implementation == "baracuda"
        return run(), want


def padded(place, side="left"):
    mask = (torch.arange(12, device=place) >= torch.tensor([[0], [4], [11]], device=place)).long()
    return torch.randint(1, 96, (3, 12), device=place), mask if side == "left" else mask.flip(1)


def generated_logits(model, ids, mask, **options):
    options |= {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=mask, disable_compile=True, **options).logits


@pytest.mark.parametrize("kind", MODELS)
def test_left_padded_generation_matches_eager(kind, device, place):
    model, (ids, mask) = build(kind, place), padded(place)
    assert_close(*both(model, device, lambda: generated_logits(model, ids, mask)), 2e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_caches_and_paddings(cache, padding, device, place):
    model, (ids, mask) = build("llama", place), padded(place, padding)
    mask = mask.fill_(1) if padding == "none" else mask
    assert_close(*both(model, device, lambda: generated_logits(model, ids, mask, cache_implementation=cache)), 2e-4)


def test_a_prompt_in_two_chunks_and_packed_prompts(device, place):
    model, (ids, _) = build("llama", place), padded(place)
    positions = torch.tensor([[*range(5), *range(7)]], device=place)

    def run():
        second = model(ids[:, 7:], past_key_values=model(ids[:, :7]).past_key_values)
        return second.logits, model(ids[:1], position_ids=positions, use_cache=False).logits

    assert_close(*both(model, device, run), 2e-4)


def test_a_mask_of_the_callers_own_may_change_between_calls(device, place):
    model, (ids, _) = build("llama", place), padded(place)
    visible = (torch.rand(2, 3, 1, 12, 12, device=place) < 0.5) | torch.eye(12, dtype=torch.bool, device=place)
    mask = torch.empty(3, 1, 12, 12, device=place)

    def run():
        return tuple(model(ids, attention_mask=mask.copy_(torch.where(x, 0, -torch.inf))).logits for x in visible)

    assert_close(*both(model, device, run), 2e-4)


@pytest.mark.parametrize("with_padding", [False, True])
def test_an_encoder_sees_both_ways(with_padding, device, place):
    model, (ids, mask) = build("bert", place, transformers.AutoModel), padded(place, "right")
    assert_close(*both(model, device, lambda: model(ids, mask if with_padding else None).last_hidden_state), 2e-4)


@pytest.mark.parametrize("with_padding", [False, True])
@pytest.mark.parametrize("kind", ["splinter", "pegasus_x", "nllb-moe"])
def test_models_whose_causal_flags_are_unchecked_match_eager(kind, with_padding):
    stacks = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stacks.items()}
    model = build(kind, loader=transformers.AutoModel, **sizes, init_std=0.2, block_size=4, num_experts=2)
    ids, mask = padded("cpu", "right")
    inputs = {"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {}
    assert_close(*both(model, "cpu", lambda: model(ids, mask if with_padding else None, **inputs)[0]), 2e-4)


@pytest.mark.parametrize("kind", ["gemma", "gemma2", "gemma3_text"])
def test_a_causal_flag_that_the_config_clears_does_not_replace_a_mask(kind):
    model, (ids, _) = build(kind, use_bidirectional_attention=True), padded("cpu")
    assert_close(*both(model, "cpu", lambda: model(ids).logits), 2e-4)


@pytest.mark.parametrize("kind", ["recurrent_gemma", "gpt_oss"])
def test_pad_tokens_match_eager_too_since_a_recurrent_layer_reads_them(kind):
    model, (ids, mask) = build(kind, block_types=["attention", "recurrent"], lru_width=64), padded("cpu")
    assert_close(*both(model, "cpu", lambda: model(ids, attention_mask=mask, use_cache=False).logits), 2e-4)


def test_a_decoder_that_makes_no_mask_of_its_own_needs_the_callers():
    config = transformers.MoshiConfig(**SIZES, ffn_dim=32)
    model, (ids, mask) = transformers.MoshiModel(config).eval(), padded("cpu")
    model.set_attn_implementation("eager")
    assert_close(*both(model, "cpu", lambda: model(ids, mask.fill_(1))[0]), 2e-4)
    with pytest.raises(bc.Unsupported, match="attention_mask"):
        model(ids)


@pytest.mark.parametrize("kind", ["gpt_neo", "gptj", "falcon"])
def test_a_model_with_a_table_of_attention_classes_is_refused_as_it_is_built(kind):
    with torch.device("meta"), pytest.raises(bc.Unsupported, match=kind):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind), attn_implementation=register())


def test_autocast(device, place):
    model, (ids, _) = build("llama", place, initializer_range=0.05), padded(place)
    with torch.autocast(place, torch.bfloat16):
        assert_close(*both(model, device, lambda: model(ids).logits), 0.03)


def test_cpu_tensors_go_through_wgpu_by_default(wgpu, monkeypatch):
    model, submits, submit = build("llama"), [], wgpu.submit
    monkeypatch.setattr(wgpu, "submit", lambda *arguments: (submits.append(arguments), submit(*arguments)))
    model.set_attn_implementation(register())
    model(padded("cpu")[0])
    assert len(submits) >= SIZES["num_hidden_layers"]


def test_what_cannot_be_served_is_refused():
    model, (ids, _) = build("llama", attention_dropout=0.1), padded("cpu")
    model.set_attn_implementation(register(device="cpu"))
    bloom = transformers.BloomConfig(vocab_size=96, hidden_size=16, n_layer=1, n_head=2)
    for reason, run in {
        "backward": lambda: model(ids, labels=ids).loss.backward(),
        "bias": lambda: model(ids, attention_mask=torch.rand(3, 1, 12, 12)),
        "each head": lambda: model(ids, attention_mask=torch.rand(3, 4, 12, 12) < 0.5),
        "output_attentions": lambda: model(ids, output_attentions=True),
        "dropout": lambda: model.train()(ids),
        "bloom": lambda: transformers.AutoModel.from_config(bloom, attn_implementation="baracuda")(ids),
    }.items():
        with pytest.raises(bc.Unsupported, match=reason):
            run()
