"""Each family against transformers, on a tiny random checkpoint that transformers wrote.

Rows keep the sizes of `SHAPE` where they can, so that a software adapter compiles each kernel once.
"""

import json
from typing import NamedTuple

import numpy as np
import pytest
from prerequisites import EXHAUSTIVE, require_module
from safetensors.numpy import load_file, save
from stand_in import H100, StandIn
from tiny_models import CONFIG, finish, write_checkpoint, write_files

import baracuda as bc
from baracuda import models
from baracuda.backends import Graph
from baracuda.models.families import MODEL_TYPES
from baracuda.models.forward import ForwardPass

SHAPE = {name: value for name, value in CONFIG.items() if name not in ("architectures", "model_type")}
SHAPE |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
IDS = np.random.default_rng(0).integers(0, CONFIG["vocab_size"], 40)
WINDOW = {"sliding_window": 7}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
STRETCHED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.5], "long_factor": [1.5, 2.0, 4.0, 8.0]}
GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 24}
GEMMA3 = GEMMA | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 30.0}}}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 48}
DEEPSEEK = {
    **{"num_key_value_heads": 2, "kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 16},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 48},
    **{"q_lora_rank": 32, "first_k_dense_replace": 1},
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
GRANITE = HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 16, "shared_intermediate_size": 48}
MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2}

# The name of a model's class in transformers, less "ForCausalLM", and the options of its config.
FAMILIES = {
    "llama3": ("Llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}),
    "mistral": ("Mistral", WINDOW),
    "ministral": ("Ministral", MIXED | {"head_dim": 16}),
    "ministral3": ("Ministral3", {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "qwen2": ("Qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 16, "hidden_size": 48, "rope_parameters": YARN}),
    "gemma2": ("Gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("Gemma3", GEMMA3),
    "phi3": ("Phi3", WINDOW),
    "phi4": (
        "Phi3",
        {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, "original_max_position_embeddings": 32},
    ),
    "smollm3": ("SmolLM3", WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
    "mixtral": ("Mixtral", WINDOW | EXPERTS),
    "qwen3-moe": ("Qwen3Moe", QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    "gpt-oss": ("GptOss", WINDOW | EXPERTS | {"head_dim": 16, "rope_parameters": YARN | {"truncate": False}}),
    "deepseek": ("DeepseekV3", DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    "deepseek-plain": (
        "DeepseekV3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "qwen3-next": ("Qwen3Next", DELTA | SHARED_EXPERT),
    "qwen3.5": ("Qwen3_5", DELTA),
    "qwen3.5-moe": ("Qwen3_5Moe", DELTA | SHARED_EXPERT),
    "granite": ("GraniteMoeHybrid", GRANITE | EXPERTS | MULTIPLIERS | {"mamba_n_groups": 2}),
    "granite-dense": (
        "GraniteMoeHybrid",
        GRANITE
        | {
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "mamba_proj_bias": True,
            "time_step_limit": [0.5, 1.5],
        },
    ),
}
# On a software adapter the engine usually runs only these, which between them have each kind of layer.
SERVED_IN_SOFTWARE = {"gemma3", "deepseek", "qwen3-next", "granite"}


class Saved(NamedTuple):
    name: str
    folder: object
    peer: object

    def expected(self, ids):
        torch = require_module("torch")
        with torch.no_grad():
            return self.peer(torch.tensor(np.array(ids))[None], use_cache=False).logits[0].numpy()


def save_random(name, model_class, config, folder):
    torch = require_module("torch")
    torch.manual_seed(0)
    peer = model_class._from_config(config, attn_implementation="eager")
    with torch.no_grad():
        # The initial biases and norms are 0 and 1, which would hide a missing one.
        for key, tensor in (dict(peer.named_parameters()) | dict(peer.named_buffers())).items():
            if isinstance(tensor, torch.nn.Parameter) or key.endswith("bias"):
                tensor.add_(0.2 * torch.randn_like(tensor))
    peer.save_pretrained(folder, max_shard_size="40KB")
    return Saved(name, folder, peer.eval())


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    prefix, options = FAMILIES[request.param]
    model_class = getattr(require_module("transformers"), f"{prefix}ForCausalLM")
    config = model_class.config_class(**json.loads(json.dumps(SHAPE | options)))  # It writes to nested options.
    return save_random(request.param, model_class, config, tmp_path_factory.mktemp(request.param))


def test_each_family_has_a_row():
    transformers = require_module("transformers")
    tested = {getattr(transformers, f"{prefix}ForCausalLM").config_class.model_type for prefix, _ in FAMILIES.values()}
    assert {MODEL_TYPES[model_type] for model_type in tested} == set(MODEL_TYPES.values())


def test_logits_equal_transformers(saved, device):
    assert len(list(saved.folder.glob("*.safetensors"))) > 1
    # The last chunk is one token, which takes the decode kernels.
    got = models.logits(models.Model.load(saved.folder, device=device, dtype="float32"), IDS, chunk=13)
    np.testing.assert_allclose(got, saved.expected(IDS), atol=1e-4)


def test_replies_equal_transformers_when_chunked_shared_and_pre_empted(saved, device, monkeypatch):
    if device.limits.software and saved.name not in SERVED_IN_SOFTWARE and not EXHAUSTIVE:
        pytest.skip("slow on a software adapter")
    model, rng = models.Model.load(saved.folder, device=device, dtype="float32"), np.random.default_rng(1)
    engine = models.Engine(model, cache_tokens=64, page_size=4, max_running=4, max_step_tokens=13)
    prompts = [[*IDS[:shared], *rng.integers(0, 256, own)] for shared, own in [(20, 1), (20, 9), (0, 3), (20, 3)] * 2]
    requests = [engine.add(prompts[0], max_tokens=2)]
    finish(engine)
    requests += [engine.add(prompt, max_tokens=6 + 3 * i) for i, prompt in enumerate(prompts)]
    moved = 0
    while engine.has_work:
        engine.step()
        if engine.scheduler.counts().steps % 8 == 0:
            moved += engine.cache.defragment().pages_moved
    counts = engine.scheduler.counts()
    assert counts.preemptions > 0 and counts.cached_tokens > 0 and moved > 0
    for request in requests:
        assert len(request.tokens) == request.max_tokens
        logits = saved.expected(request.prompt + request.tokens[:-1])[len(request.prompt) - 1 :]
        assert (logits.max(axis=1) - logits[np.arange(len(logits)), request.tokens]).max() <= 1e-4

    if device.backend != "cpu":  # A decode step is one graph, so it goes on without the code that recorded it.
        tokens = engine.stream(engine.add(requests[3].prompt, max_tokens=requests[3].max_tokens))
        first = [next(tokens) for _ in range(3)]
        monkeypatch.delattr(ForwardPass, "run")
        assert [*first, *tokens] == requests[3].tokens


class CountsReplays(StandIn):
    replays = 0

    def capture(self, record):
        return Graph(lambda: setattr(self, "replays", self.replays + 1), record())


@pytest.mark.parametrize("seqs", [1, 3])
def test_a_decode_step_on_cuda_launches_one_graph_and_nothing_else(saved, seqs):
    device = CountsReplays(H100)
    engine = models.Engine(models.Model.load(saved.folder, device=device, dtype="bfloat16"), cache_tokens=256)
    requests = [engine.add(IDS[first:], max_tokens=20) for first in range(seqs)]
    while any(len(request.tokens) < 2 for request in requests):
        engine.step()
    device.launches, device.replays = [], 0
    for _ in range(12):  # past the end of a page
        assert len(engine.step()) == seqs
    assert (len(device.launches), device.replays) == (0, 12)


@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"), [("bfloat16", None, 0.1), ("float16", None, 0.02), ("float16", "int8", 0.1)]
)
def test_narrow_types_stay_near_transformers(saved, device, dtype, quantize, tolerance):
    if device.limits.software:
        pytest.skip("slow on a software adapter")
    model = models.Model.load(saved.folder, device=device, dtype=dtype, quantize=quantize)
    got, exact = models.logits(model, IDS, chunk=13), saved.expected(IDS)
    # The median, since a rounding may send a token to another expert.
    assert np.median(np.linalg.norm(got - exact, axis=1) / np.linalg.norm(exact, axis=1)) < tolerance


VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
    "patch_size": 16,
}


@pytest.mark.parametrize(
    ("prefix", "text"),
    [
        ("Gemma3", GEMMA3 | {"final_logit_softcapping": 2.0}),
        ("Mistral3", FAMILIES["ministral3"][1] | {"model_type": "ministral3"}),
        *(("Mistral3", FAMILIES["ministral"][1] | {"model_type": name}) for name in ("mistral", "ministral")),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint_loads(tmp_path, prefix, text):
    model_class = getattr(require_module("transformers"), f"{prefix}ForConditionalGeneration")
    config = model_class.config_class(text_config=json.loads(json.dumps(SHAPE | text)), vision_config=dict(VISION))
    saved = save_random(prefix, model_class, config, tmp_path)
    got = models.logits(models.Model.load(tmp_path, device="cpu"), IDS)
    np.testing.assert_allclose(got, saved.expected(IDS), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "gemma2", "head_dim": 16, "sliding_window": 5, "hidden_act": "gelu_pytorch_tanh"},
        {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 5, "num_hidden_layers": 6},
        {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_local_base_freq": 9.0, "rope_theta": 50.0}
        | {"head_dim": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "hidden_activation": "gelu"},
        {"model_type": "phi3", "partial_rotary_factor": 0.5, "original_max_position_embeddings": 64}
        | {"rope_scaling": {"type": "longrope", **{key: LONGROPE[key] for key in ("short_factor", "long_factor")}}},
        {"model_type": "smollm3", "num_hidden_layers": 4, "sliding_window": 5},
    ],
)
def test_older_and_shorter_configs_mean_what_they_mean_to_transformers(tmp_path, options):
    folder = write_checkpoint(tmp_path, architectures=None, pad_token_id=None, **options)
    loader = require_module("transformers").AutoModelForCausalLM
    saved = Saved("", folder, loader.from_pretrained(folder, attn_implementation="eager", dtype="float32"))
    got = models.logits(models.Model.load(folder, device="cpu"), IDS)
    np.testing.assert_allclose(got, saved.expected(IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 9.0}}, "rope_parameters"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "hidden_activation"),
        ({"model_type": "gemma2", "final_logit_softcapping": -1}, "final_logit_softcapping"),
        ({"model_type": "phi3", "rope_scaling": LONGROPE}, "short_factor"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "ministral3"}, "llama_4_scaling_beta"),
        ({"text_config": {"model_type": "gemma3n_text"}}, "gemma3n_text"),
        ({"text_config": "llama"}, "text_config"),
        ({"text_config": SHAPE | {"model_type": "mistral"}, "is_causal": False}, "is_causal"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
    ],
)
def test_a_family_s_own_options_are_refused_by_name(options, message):
    with pytest.raises(bc.Error, match=message):
        models.ModelConfig.from_dict(SHAPE | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_dim": 100}, "head_dim to be a multiple of 8"),
        ({"head_dim": 584}, "up to 576"),
        (DEEPSEEK | {"model_type": "deepseek_v3", "kv_lora_rank": 20, "qk_rope_head_dim": 4}, "kv_lora_rank"),
        (DEEPSEEK | {"model_type": "deepseek_v3", "n_group": 8}, "n_group"),
    ],
)
def test_sizes_that_no_kernel_takes_are_refused_before_the_weights_are_read(tmp_path, options, message):
    with pytest.raises(bc.Error, match=message):
        models.Model.load(write_files(tmp_path, {"config.json": CONFIG | options}), device="cpu")


def test_gpt_oss_has_yarn_unless_its_config_names_another_rope():
    config, read = SHAPE | EXPERTS | {"model_type": "gpt_oss"}, models.ModelConfig.from_dict
    assert read(config | {"rope_parameters": None}).rope == read(config).rope
    assert read(config).rope.scale == pytest.approx(1 + 0.1 * np.log(32))
    assert read(config | {"rope_parameters": {"rope_type": "default"}}).rope.scale == 1


def test_a_model_that_overflows_float16_names_the_type_to_use(tmp_path, device):
    tensors = load_file(write_checkpoint(tmp_path) / "model.safetensors")
    scales = {f"model.layers.0.mlp.{name}_proj.weight": 1000 for name in ("up", "down")}
    write_files(tmp_path, {"model.safetensors": save({name: scales.get(name, 1) * x for name, x in tensors.items()})})
    assert np.isfinite(models.logits(models.Model.load(tmp_path, device="cpu", dtype="bfloat16"), IDS)).all()
    model = models.Model.load(tmp_path, device=device, dtype="float16")
    with pytest.raises(bc.Unsupported, match=r"overflows float16.*dtype='bfloat16'"):
        models.logits(model, IDS[:13])
    engine = models.Engine(model, cache_tokens=64, max_running=1)
    request = engine.add(IDS[:13], max_tokens=2)
    with pytest.warns(RuntimeWarning, match=r"overflows float16.*dtype='bfloat16'"):
        finish(engine)
    assert request.finish_reason == "error"
