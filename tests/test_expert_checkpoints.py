"""Each way to store experts and hybrids gives the logits that transformers gets from the values it stands for."""

import json

import numpy as np
import pytest
from prerequisites import require_module
from safetensors.numpy import load_file, save_file
from test_families import DELTA, FAMILIES, IDS, SHAPE, SHARED_EXPERT, Saved, save_random
from test_quantized_checkpoints import FORMATS
from tiny_gguf import write_gguf

import baracuda as bc
from baracuda import models
from baracuda.models.cache_size import cache_footprint
from baracuda.models.placement import Placement

# Whole groups of 32 along every row.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"
rng = np.random.default_rng(0)


def write(folder, name, fused=False, **changes):
    prefix, options = FAMILIES[name]
    model_class = getattr(require_module("transformers"), f"{prefix}ForCausalLM")
    config = model_class.config_class(**json.loads(json.dumps(SHAPE | options | SIZES | changes)))
    peer = save_random(name, model_class, config, folder / "sharded").peer
    peer.save_pretrained(folder, save_original_format=not fused)
    return load_file(folder / "model.safetensors")


def rewrite(folder, tensors, **config):
    save_file({name: np.array(x, order="C") for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def expected(folder):
    loader = require_module("transformers").AutoModelForCausalLM
    return Saved("", folder, loader.from_pretrained(folder, attn_implementation="eager", dtype="float32")).expected(IDS)


def assert_logits(source, want, device="cpu", **options):
    model = models.Model.load(source, device=device, dtype="float32", **options)
    np.testing.assert_allclose(models.logits(model, IDS, chunk=13), want, atol=3e-4)
    return model


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "granite"])
def test_fused_experts_load(tmp_path, name):
    assert any(key.endswith("experts.gate_up_proj") for key in write(tmp_path, name, fused=True))
    assert_logits(tmp_path, expected(tmp_path))


@pytest.mark.parametrize(
    ("name", "format"),
    [("mixtral", "awq"), ("qwen3-moe", "gptq4"), ("qwen3-next", "gptq4"), ("deepseek", "fp8-block")],
)
def test_quantised_experts_and_rearranged_projections_keep_their_values(tmp_path, name, format):
    (config, store), stored = FORMATS[format], {}
    values = write(tmp_path, name, shared_expert_intermediate_size=64)
    for key, tensor in values.items():
        if ".layers." in key and tensor.ndim == 2 and not key.endswith("gate.weight"):
            parts, exact = store(tensor.shape)
            stored |= {key.removesuffix("weight") + part: x for part, x in parts.items()}
            values[key] = exact.astype("f4")
        else:
            stored[key] = tensor
    rewrite(tmp_path, values)
    want = expected(tmp_path)
    rewrite(tmp_path, stored, **config)
    assert isinstance(assert_logits(tmp_path, want).layers[1].mlp.gate_up, bc.Weight)


@pytest.mark.parametrize("format", ["fp8-block", "mlx4"])
def test_quantised_stacks_keep_their_values(tmp_path, format):
    (config, store), values = FORMATS[format], write(tmp_path, "qwen3-moe", fused=True)
    stored = {key: tensor for key, tensor in values.items() if tensor.ndim < 3}
    for key in values.keys() - stored.keys():
        parts, exact = zip(*(store(matrix.shape) for matrix in values[key]), strict=True)
        values[key] = np.array(exact, "f4")
        for part in parts[0].keys() - {"input_scale"}:
            stack = np.stack([own[part] for own in parts])
            if format != "mlx4":
                stored[key + part.removeprefix("weight")] = stack
                continue
            module, _, projection = key.partition(".experts.")
            names = projection.split("_")[:-1]
            for name, half in zip(names, np.split(stack, len(names), axis=1), strict=True):
                stored[f"{module}.switch_mlp.{name}_proj.{part}"] = half
    rewrite(tmp_path, values)
    want = expected(tmp_path)
    rewrite(tmp_path, stored, **config)
    assert isinstance(assert_logits(tmp_path, want).layers[1].mlp.down, bc.Weight)


def test_gpt_oss_loads_from_mxfp4(tmp_path, device):
    torch, decode = (
        require_module("torch"),
        require_module("transformers.integrations.mxfp4").convert_moe_packed_tensors,
    )
    values = write(tmp_path, "gpt-oss")
    stored = {key: tensor for key, tensor in values.items() if tensor.ndim < 3}
    for key in values.keys() - stored.keys():
        experts, k, n = values[key].shape
        blocks = stored[f"{key}_blocks"] = rng.integers(0, 256, (experts, n, k // 32, 16), "u1")
        # Large enough that the gate is often clamped.
        scales = stored[f"{key}_scales"] = rng.integers(123, 126, blocks.shape[:-1], "u1") - 3 * ("down" in key)
        values[key] = decode(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32).numpy()
    rewrite(tmp_path, values)
    want = expected(tmp_path)
    rewrite(tmp_path, stored, quantization_config={"quant_method": "mxfp4"})
    assert assert_logits(tmp_path, want, device).layers[0].mlp.gate_up.format == "MXFP4"


def test_quantize_rounds_experts_but_not_their_router_or_biases(tmp_path):
    values = write(tmp_path, "gpt-oss")
    for key, tensor in values.items():
        if tensor.ndim == 3:
            values[key] = bc.Weight.quantize(tensor.mT, "int8", "cpu").numpy().mT
        elif key.endswith("_proj.weight"):
            values[key] = bc.Weight.quantize(tensor, "int8", "cpu").numpy()
    model = models.Model.load(tmp_path, device="cpu", quantize="int8")
    got = models.logits(model, IDS)
    rewrite(tmp_path, values)
    assert model.layers[0].mlp.down.format == "int8"
    np.testing.assert_allclose(got, expected(tmp_path), atol=3e-4)


@pytest.mark.parametrize(("prefix", "text"), [("Qwen3_5", DELTA), ("Qwen3_5Moe", DELTA | SHARED_EXPERT)])
def test_the_text_model_of_qwen35_loads(tmp_path, prefix, text):
    model_class = getattr(require_module("transformers"), f"{prefix}ForConditionalGeneration")
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}
    config = model_class.config_class(text_config=SHAPE | text | {"rope_parameters": rope}, vision_config=vision)
    assert_logits(tmp_path, save_random(prefix, model_class, config, tmp_path).expected(IDS))


@pytest.mark.parametrize(
    ("name", "extra"), [("deepseek", "model.layers.2.enorm.weight"), ("qwen3-next", "mtp.fc.weight")]
)
def test_layers_for_multi_token_prediction_are_skipped(tmp_path, name, extra):
    values, want = write(tmp_path, name), expected(tmp_path)
    rewrite(tmp_path, values | {extra: np.ones(4, "f4")})
    assert_logits(tmp_path, want)


@pytest.mark.parametrize(
    ("fused", "change", "message"),
    [
        (False, lambda x: x.pop("model.layers.1.mlp.experts.2.up_proj.weight"), r"experts\.2\.up_proj"),
        (False, lambda x: x.update({"model.layers.1.mlp.experts.4.up_proj.weight": np.ones(1)}), r"no use.*experts\.4"),
        (True, lambda x: x.update({GATE_UP: x[GATE_UP][:3]}), "4 experts"),
        (True, lambda x: x.update({GATE_UP: x[GATE_UP].mT}), "shape"),
        (True, lambda x: x.update({f"{GATE_UP}.weight": x[GATE_UP]}), "another name"),
    ],
)
def test_experts_that_do_not_fit_the_config_are_refused(tmp_path, fused, change, message):
    change(values := write(tmp_path, "qwen3-moe", fused))
    rewrite(tmp_path, values)
    with pytest.raises(bc.Error, match=message):
        models.Model.load(tmp_path, device="cpu")


def test_mlx_s_hybrids_load_with_each_module_in_a_format_of_its_own(tmp_path):
    values, stored = write(tmp_path, "qwen3.5"), {}
    for name, tensor in list(values.items()):
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            parts, decoded = FORMATS["mlx3" if "q_proj" in name else "mlx6"][1](tensor.shape)
            stored |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
            values[name] = decoded.astype("f4")
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            stored[name] = tensor + 1
        else:
            stored[name] = tensor.mT if "conv1d" in name else tensor
    rewrite(tmp_path, values)
    want = expected(tmp_path)
    rewrite(tmp_path, stored, **FORMATS["mlx3"][0])
    blocks = assert_logits(tmp_path, want).layers[1].mixer.qkv.blocks
    assert [getattr(block, "format", None) for block in blocks] == ["int3", None, "int6", "int3"]


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek", "qwen3.5"])
def test_the_cache_s_size_is_told_exactly_before_loading(tmp_path, name):
    write(tmp_path, name)
    checkpoint, options = models.Checkpoint(tmp_path), {"kv_dtype": "int8", "max_running": 3, "draft_tokens": 2}
    told = cache_footprint(checkpoint.config, Placement.of(checkpoint, "cpu", None, None), 1000, **options)
    engine = models.Engine(models.Model.load(checkpoint, device="cpu"), cache_tokens=1000, draft="ngram", **options)
    assert told.total_bytes == engine.cache.stats().total_bytes


def test_experts_in_a_mix_of_formats_are_refused(tmp_path):
    (config, store), values = FORMATS["awq"], write(tmp_path, "qwen3-moe")
    module = "model.layers.1.mlp.experts.2.up_proj."
    parts = store(values.pop(module + "weight").shape)[0]
    rewrite(tmp_path, values | {module + part: x for part, x in parts.items()}, **config)
    with pytest.raises(bc.Unsupported, match="stored alike"):
        models.Model.load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3-moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek", {"n_group": 3}, "n_group"),
        ("deepseek", {"topk_group": 5}, "topk_group"),
        ("qwen3-next", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("granite", {"mamba_d_head": 8}, "mamba_d_head"),
        ("granite", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("granite", {"layer_types": ["mamba", "conv"]}, "conv"),
    ],
)
def test_options_are_refused_by_name(name, change, message):
    prefix, options = FAMILIES[name]
    with pytest.raises(bc.Error, match=message):
        models.ModelConfig.from_dict(SHAPE | options | change | {"architectures": [f"{prefix}ForCausalLM"]})


GGUF_EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
GGUF_STRETCHED = {"rope.freq_base": 100.0, "attention.sliding_window": 7}
GGUF_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 16}
GGUF_GEMMA = {"rope.scaling.factor": 2.0, "rope.freq_base_swa": 30.0, "attention.sliding_window_pattern": 2}
GGUF_GEMMA2 = {"attention.sliding_window": 7, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
GGUF_MISTRAL3 = GGUF_YARN | {"rope.freq_base": 100.0, "attention.temperature_scale": 0.3}
GGUF_PHI4 = {"rope.dimension_count": 16, "rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 1.2}
GGUF_DELTA = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
GGUF_DELTA |= {"ssm.inner_size": 96, "rope.dimension_count": 4}
GGUF_PREDICTING = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
GGUF_SHARED = GGUF_EXPERTS | {"expert_shared_feed_forward_length": 64, "full_attention_interval": 2}
TILED = {"linear_num_value_heads": 6, "linear_value_head_dim": 16}
PHI4_FACTORS = {f"{kind}_factor": list(np.linspace(1, most, 8)) for kind, most in (("short", 2), ("long", 9))}
PHI4 = {"rope_type": "longrope", "partial_rotary_factor": 0.5, "attention_factor": 1.2, **PHI4_FACTORS}
GGUF_TENSORS = {
    "phi4": {f"rope_factors_{key[:-7]}.weight": (np.array(x, "f4"), "F32") for key, x in PHI4_FACTORS.items()},
    "qwen3.5": {"blk.2.nextn.enorm.weight": (np.ones(64, "f4"), "F32")},
}


@pytest.mark.parametrize(
    ("name", "architecture", "change", "metadata", "format"),
    [
        ("qwen3-moe", "qwen3moe", {"mlp_only_layers": [], "norm_topk_prob": True}, GGUF_EXPERTS, "Q4_0"),
        ("qwen3-moe", "qwen3moe", {"mlp_only_layers": [], "norm_topk_prob": True}, GGUF_EXPERTS, "BF16"),
        ("gemma3", "gemma3", {"query_pre_attn_scalar": 16}, GGUF_STRETCHED | GGUF_GEMMA, "Q8_0"),
        ("gpt-oss", "gpt-oss", {}, GGUF_EXPERTS | GGUF_STRETCHED | GGUF_YARN, "MXFP4"),
        ("gemma2", "gemma2", {"query_pre_attn_scalar": 16}, GGUF_GEMMA2, "Q8_0"),
        ("ministral3", "mistral3", {}, GGUF_MISTRAL3, "Q8_0"),
        ("mixtral", "llama", {"sliding_window": None}, GGUF_EXPERTS | {"rope.freq_base": 1e6}, "Q4_0"),
        (
            "smollm3",
            "smollm3",
            {"use_sliding_window": False},
            {"attention.rope_pattern": [True, False], "rope.freq_base": 2e6},
            "Q8_0",
        ),
        ("phi3", "phi3", {}, {"attention.sliding_window": 7}, "Q4_0"),
        ("phi4", "phi3", {"rope_parameters": PHI4}, GGUF_PHI4, "F32"),
        ("qwen3.5", "qwen35", TILED, GGUF_DELTA | GGUF_PREDICTING, "Q4_0"),
        ("qwen3.5-moe", "qwen35moe", TILED | {"shared_expert_intermediate_size": 64}, GGUF_DELTA | GGUF_SHARED, "F16"),
        ("qwen3-next", "qwen3next", TILED | {"shared_expert_intermediate_size": 64}, GGUF_DELTA | GGUF_SHARED, "F32"),
    ],
)
def test_gguf_gives_the_logits_of_its_values(tmp_path, name, architecture, change, metadata, format):
    write(tmp_path, name, fused=True, rms_norm_eps=1e-6, **change)
    metadata = {f"{architecture}.{key}": value for key, value in metadata.items()}
    extra = GGUF_TENSORS.get(name, ())
    path = write_gguf(
        tmp_path, metadata=metadata, types=lambda key: "F32" if "gate_inp" in key else format, extra=extra
    )
    assert_logits(path, expected(tmp_path))
