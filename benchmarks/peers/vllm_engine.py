"""vLLM with its default compilation and graphs, on Llama-3-8B's shape with dummy weights.

An engine takes over a minute to start, so each lives in a process of its own and serves all the rows of a run.
"""

import json
import os
import tempfile
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import serving
from ..processes import helper_process
from ..timing import wall_us
from ..workload import OURS, WrongResult

# An engine is named after the impl whose time it gives: OURS has our attention backend, and OWN has vLLM's.
OWN = "vllm"
# By format, the engines that have vLLM's backend and quantised layers. They serve small batches only.
QUANTIZED = {"int4": "vllm-int4", "fp8": "vllm-fp8"}
_INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4_WEIGHTS}},
}
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # Neither of these kernel libraries need be installed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    # These keep it off the network.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
_RANDOM = np.random.default_rng(0)
_engines: dict[str, tuple[ProcessPoolExecutor, Future[None]]] = {}


def keep_running(names: Collection[str]) -> None:
    """Start these engines side by side, and wait until the GPU is quiet. Any others but OWN make room."""
    for name in set(_engines) - {OWN, *names}:
        process, _ = _engines.pop(name)
        with suppress(BrokenExecutor):
            process.submit(os._exit, 0)  # Its orderly end takes seconds.
        process.shutdown()
    for name in set(names) - set(_engines):
        process = helper_process(_ENVIRONMENT)
        _engines[name] = process, process.submit(_start, name)
    wait([started for _, started in _engines.values()])


@cache
def time_us(name: str, job: Callable[[serving.Generate], float]) -> float:
    """Rows that share a job share its time."""
    process, started = _engines[name]
    started.result()
    return process.submit(job, partial(_generate, name)).result()


def step_us(generate: serving.Generate, seqs: int) -> float:
    """vLLM overlaps its steps, so one is timed as the difference between a long and a short reply."""
    prompts = [serving.STEP_CONTEXT] * seqs
    short, long = (min(generate(prompts, [reply] * seqs, 0.0) for _ in range(2)) for reply in (16, 80))
    return (long - short) / 64


def _start(name: str) -> None:
    try:
        _generate(name, [512] * 4, [8] * 4, 0.6)
    except Exception as error:  # Not all of vLLM's errors can be pickled.
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
        raise RuntimeError(f"vLLM did not start: {error!r}") from None


def _generate(name: str, prompts: Sequence[int], replies: Sequence[int], temperature: float) -> float:
    """Dummy weights give no tokens worth comparing, so only their number is checked."""
    llm = _llm(name)
    from vllm import SamplingParams

    requests = [{"prompt_token_ids": _RANDOM.integers(0, 10_000, length).tolist()} for length in prompts]
    options = [
        SamplingParams(temperature=temperature, max_tokens=n, ignore_eos=True, detokenize=False) for n in replies
    ]
    finished: list[Any] = []
    us = wall_us(lambda: finished.extend(llm.generate(requests, options, use_tqdm=False)))
    if [len(request.outputs[0].token_ids) for request in finished] != list(replies):
        raise WrongResult("a reply has another length than was asked for")
    return us


@cache
def _llm(name: str) -> Any:
    # The compile cache is keyed by the model's path, so this stays the same between runs.
    folder = Path(tempfile.gettempdir(), f"baracuda-benchmark-{name}")
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    from vllm import LLM

    backend = {}
    if name == OURS:
        from baracuda.integrations.vllm import register

        backend["attention_backend"] = register()
    folder.mkdir(exist_ok=True)
    config = serving.LLAMA_3_8B | {"dtype": "bfloat16"}
    config |= {"quantization_config": _INT4} if name == QUANTIZED["int4"] else {}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    seqs, cache_bytes = (16, 3 << 30) if name in QUANTIZED.values() else (serving.MAX_RUNNING, serving.CACHE_BYTES)
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        quantization="fp8" if name == QUANTIZED["fp8"] else None,
        max_num_seqs=seqs,
        kv_cache_memory_bytes=cache_bytes,
        gpu_memory_utilization=0.05,  # With the cache's size given, this is only how much must be free at the start.
        enable_prefix_caching=False,
        **backend,
    )
