"""Runs the programs of in_vllm/ under real vLLM, each in a process of its own, since vLLM patches torch.

vLLM is taken from the folder in BARACUDA_TEST_VLLM, or else from this environment.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from prerequisites import missing

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "in_vllm"
LAYER_TESTS = ("-m", "pytest", "-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", PROGRAMS / "layers.py")
FOLDERS = [
    str(Path(folder).resolve()) for folder in os.environ.get("BARACUDA_TEST_VLLM", "").split(os.pathsep) if folder
]

# vLLM stays on this machine, and in one process.
LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
NO_GPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def backend_name():
    """What a user of the installed vLLM gives as the backend."""
    for found in importlib.metadata.distributions(name="vllm", path=[*FOLDERS, *sys.path]):
        return "CUSTOM" if found.version.startswith("0.26.") else "BARACUDA"
    missing("vLLM is not installed")


def write_entry_points(folder, on_cpu):
    """The test's platform, and the project's own entry points, for a checkout that pip has not installed."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
    if on_cpu:
        groups["vllm.platform_plugins"] = {"interpreted_cpu": "cpu_platform:plugin"}
    info = folder / "baracuda_tests-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: baracuda-tests\nVersion: 0\n")
    sections = (f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()) for group, points in groups.items())
    (info / "entry_points.txt").write_text("".join(sections))


class Process:
    """Python with these arguments. It starts at once, and keeps its files in `folder`."""

    def __init__(self, folder, *arguments, on_cpu):
        write_entry_points(folder, on_cpu)
        path = [folder, PROGRAMS, ROOT, *FOLDERS, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        environment = os.environ | LOCAL | (NO_GPU if on_cpu else {})
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).resolve()) for entry in path)
        environment |= {"BARACUDA_CACHE": str(folder / "kernels"), "VLLM_CACHE_ROOT": str(folder / "vllm-cache")}
        self.log = folder / "log.txt"
        with self.log.open("w") as log:
            command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
            self.child = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)

    def wait(self, seconds=900):
        try:
            self.child.wait(seconds)
        except subprocess.TimeoutExpired:
            # faulthandler then writes where it hung.
            self.child.send_signal(6)
            self.child.wait()
        if self.child.returncode:
            tail = "\n".join(line[:300] for line in self.log.read_text(errors="replace").splitlines()[-60:])
            raise AssertionError(f"exit status {self.child.returncode}; {self.log} ends with\n{tail}")


class Engine(Process):
    """`vllm.LLM(**arguments)`, given each round of requests in turn."""

    def __init__(self, folder, rounds, *, on_cpu, **arguments):
        folder.mkdir(exist_ok=True)
        job, self._result = folder / "job.json", folder / "result.json"
        job.write_text(json.dumps({"arguments": arguments, "rounds": rounds}))
        super().__init__(folder, PROGRAMS / "engine.py", job, self._result, on_cpu=on_cpu)

    def result(self, seconds=900):
        self.wait(seconds)
        return json.loads(self._result.read_text())


def write_latent_model(folder, vocabulary, heads):
    """DeepSeek's attention with dense layers, and random weights that let a few keys decide the logits."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "first_k_dense_replace": 2}
    latent = {
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    config = transformers.DeepseekV3Config(
        **sizes,
        **latent,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        vocab_size=vocabulary,
        max_position_embeddings=2048,
        initializer_range=256**-0.5,
    )
    model = transformers.DeepseekV3ForCausalLM(config)
    for layer in model.model.layers:
        layer.self_attn.q_b_proj.weight.data *= 2.5
        layer.self_attn.o_proj.weight.data *= (2 / heads) ** 0.5
    model.bfloat16().save_pretrained(folder)
