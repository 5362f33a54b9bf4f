"""The vLLM backend with no GPU."""

import subprocess
import sys
from itertools import chain

import pytest
from prerequisites import require_module
from vllm_process import LAYER_TESTS, ROOT, Engine, Process, backend_name, write_latent_model

from baracuda.cli.model_options import DEFAULT_MODEL


def smollm(transformers, folder):
    transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, num_hidden_layers=3).save_pretrained(folder)
    encode = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode
    story = (
        "The lighthouse keeper climbed the stairs each evening, lit the lamp, wound the clock and wrote in his log. "
    )
    return [
        [encode("Why is the sky blue?"), encode(f"{story * 2}One night")],
        [encode(f"{story * 2}In the morning he")],
    ]


def deepseek(transformers, folder):
    write_latent_model(folder, vocabulary=256, heads=4)
    story = [i * i % 251 for i in range(50)]
    return [[[9, 200, 31, 7, 120, 64], [*story, 5, 6]], [[*story, 1, 2, 3]]]


@pytest.mark.parametrize("write_model_and_give_prompts", [smollm, deepseek])
def test_vllm_generates_transformers_tokens(tmp_path, write_model_and_give_prompts):
    name = backend_name()
    torch, transformers = require_module("torch"), require_module("transformers")
    rounds = write_model_and_give_prompts(transformers, folder := tmp_path / "model")
    engine = Engine(
        tmp_path / "engine",
        [[{"prompt": prompt, "max_tokens": 4, "logprobs": 0} for prompt in prompts] for prompts in rounds],
        on_cpu=True,
        model=str(folder),
        attention_backend=name,
        dtype="float32",
        enforce_eager=True,
        block_size=8,
        max_model_len=64,
        max_num_seqs=2,
        max_num_batched_tokens=24,
        enable_prefix_caching=True,
        kv_cache_memory_bytes=4 << 20,
        gpu_memory_utilization=0.05,
        kernel_config={} if name == "CUSTOM" else {"enable_jit_warmup": False},
    )
    result = engine.result()

    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, reply in zip(chain(*rounds), chain(*result["rounds"]), strict=True):
        with torch.no_grad():
            logits = peer(torch.tensor([prompt + reply["tokens"][:-1]])).logits[0, len(prompt) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert reply["tokens"] == best.indices.tolist()
        assert [max(step.values()) for step in reply["logprobs"]] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert any(1 in lengths and max(lengths) > 1 for lengths in result["batches"]), "no batch was mixed"
    assert result["rounds"][1][0]["cached_tokens"] >= 40


def test_vllms_layers(tmp_path):
    backend_name()
    Process(tmp_path, *LAYER_TESTS, on_cpu=True).wait()


REGISTRY = """
import enum

PATHS = {}

class AttentionBackendEnum(enum.Enum):
    CUSTOM = None
    is_overridden = lambda self: self in PATHS
    get_path = lambda self: PATHS[self]

register_backend = PATHS.__setitem__
"""


def under_other_vllm(folder, script, registry=REGISTRY):
    """Runs a script beside a release that has nothing but a registry."""
    package = folder / "vllm" / "v1" / "attention" / "backends"
    package.mkdir(parents=True)
    (package / "registry.py").write_text(registry)
    (folder / "vllm" / "__init__.py").write_text("__version__ = '0.30.1'")
    script = (
        f"import sys; sys.path.insert(0, {str(folder)!r}); from baracuda.integrations.vllm import register\n{script}"
    )
    return subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)


def test_another_release_is_refused_only_once_we_are_chosen(tmp_path):
    script = "print(register(), {'torch', 'cupy', 'wgpu'} & {*sys.modules}); import baracuda.integrations.vllm.backend"
    ran = under_other_vllm(tmp_path, script)
    assert ran.stdout == "CUSTOM set()\n"
    assert ran.stderr.endswith("Unsupported: baracuda's attention backend: expected vLLM 0.26 or 0.35, got 0.30.1\n")


def test_a_release_with_no_registry_still_starts(tmp_path):
    ran = under_other_vllm(tmp_path, "print(register())", registry="")
    assert ran.stdout == "None\n"
    assert "got 0.30.1" in ran.stderr


def test_another_plugin_keeps_the_name_that_it_holds(tmp_path):
    script = "from vllm.v1.attention.backends.registry import PATHS; print(register(), *PATHS.values())"
    ran = under_other_vllm(tmp_path, script, f"{REGISTRY}\nPATHS[AttentionBackendEnum.CUSTOM] = 'theirs'")
    assert ran.stdout == "None theirs\n"
