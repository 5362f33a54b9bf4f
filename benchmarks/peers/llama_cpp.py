"""llama.cpp on Vulkan: its attention kernel through ggml's C API, and a decode step through `llama-bench`.

Unlike wgpu, it can use the GPU's matrix units. It reads unpaged f16 keys and values, and f32 queries.
"""

import ctypes
import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..attention_problem import Inputs, Problem
from ..data import input_sets
from ..processes import helper_process
from ..timing import queued_us
from ..workload import Measure

WITH_MATRIX_UNITS = "llama.cpp matrix units"
_NO_MATRIX_UNITS = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
_NODES = 16  # Ops in one graph, which spreads the cost of a submit as a batch does for baracuda.
_GGML_TYPES = {"float32": 0, "float16": 1}
_GGML_PREC_F32 = 10


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "ggml_init": (_POINTER, _InitParams),
    "ggml_free": (None, _POINTER),
    "ggml_new_tensor_4d": (_POINTER, _POINTER, _INT, *[ctypes.c_int64] * 4),
    "ggml_new_graph": (_POINTER, _POINTER),
    "ggml_flash_attn_ext": (_POINTER, *[_POINTER] * 5, *[ctypes.c_float] * 3),
    "ggml_flash_attn_ext_set_prec": (None, _POINTER, _INT),
    "ggml_build_forward_expand": (None, _POINTER, _POINTER),
    "ggml_backend_vk_get_device_count": (_INT,),
    "ggml_backend_vk_init": (_POINTER, _SIZE),
    "ggml_backend_supports_op": (ctypes.c_bool, _POINTER, _POINTER),
    "ggml_backend_alloc_ctx_tensors": (_POINTER, _POINTER, _POINTER),
    "ggml_backend_buffer_free": (None, _POINTER),
    "ggml_backend_tensor_set": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "ggml_backend_tensor_get": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "ggml_backend_graph_compute": (_INT, _POINTER, _POINTER),
}


def variants(inputs: Inputs) -> dict[str, Measure]:
    """For equal-length sequences."""
    sets = input_sets(inputs.device, inputs.problem.kv_bytes)

    def time(matrix_units: bool) -> float:
        libraries = _llama_bench().parents[1] / "lib"
        return _process(matrix_units).submit(_attention_us, libraries, inputs.problem, sets).result()

    return {"llama.cpp": partial(time, False), WITH_MATRIX_UNITS: partial(time, True)}


def step_us(config: Mapping[str, Any], context: int) -> float:
    """One sequence, on random f16 weights. `llama-bench` shows no tokens, so nothing is checked."""
    program = _llama_bench()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        _write_model(config, model)
        options = ["-m", model, "-fa", 1, "-p", 0, "-n", 64, "-d", context, "-r", 3, "-o", "json"]
        run = subprocess.run([program, *map(str, options)], capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr[-300:])
    (result,) = json.loads(run.stdout)
    if not result["gpu_info"]:
        raise RuntimeError("llama.cpp found no GPU")
    return 1e6 / float(np.median(result["samples_ts"]))


def _llama_bench() -> Path:
    if not (program := shutil.which("llama-bench")):
        raise FileNotFoundError("llama-bench is not on PATH")
    return Path(program).resolve()


@cache
def _process(matrix_units: bool) -> ProcessPoolExecutor:
    """ggml reads these variables once, when it opens the device."""
    return helper_process({} if matrix_units else _NO_MATRIX_UNITS)


@cache
def _open(libraries: Path) -> tuple[ctypes.CDLL, int]:
    ggml = ctypes.CDLL(str(libraries / "libggml-vulkan.so.0"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(ggml, name)
        function.restype, function.argtypes = result, arguments
    if not ggml.ggml_backend_vk_get_device_count():
        raise RuntimeError("ggml found no Vulkan GPU")
    return ggml, ggml.ggml_backend_vk_init(0)


def _attention_us(libraries: Path, problem: Problem, sets: int) -> float:
    ggml, backend = _open(libraries)
    inputs = Inputs(replace(problem, device="cpu"))
    q, k, v, mask = _operands(inputs)
    context, uploads = ggml.ggml_init(_InitParams(1 << 24, None, True)), {}

    def tensor(array: NDArray[Any]) -> Any:
        handle = ggml.ggml_new_tensor_4d(context, _GGML_TYPES[array.dtype.name], *reversed(array.shape))
        uploads[handle] = array
        return handle

    queries, bias, graph = tensor(q), None if mask is None else tensor(mask), ggml.ggml_new_graph(context)
    caches = [(tensor(k), tensor(v)) for _ in range(sets)]
    for node in range(_NODES):
        result = ggml.ggml_flash_attn_ext(context, queries, *caches[node % sets], bias, problem.head_dim**-0.5, 0, 0)
        ggml.ggml_flash_attn_ext_set_prec(result, _GGML_PREC_F32)  # As llama.cpp's models ask for.
        ggml.ggml_build_forward_expand(graph, result)
    if not ggml.ggml_backend_supports_op(backend, result):
        raise RuntimeError("ggml has no attention kernel for this shape on this device")
    if not (memory := ggml.ggml_backend_alloc_ctx_tensors(context, backend)):
        raise MemoryError("ggml could not allocate the tensors")

    def rounds(count: int) -> None:
        for _ in range(count):
            if status := ggml.ggml_backend_graph_compute(backend, graph):
                raise RuntimeError(f"ggml's graph ended with status {status}")

    try:
        for handle, array in uploads.items():
            ggml.ggml_backend_tensor_set(handle, array.ctypes.data, 0, array.nbytes)
        rounds(1)
        out = np.empty(inputs.q.shape, np.float32)
        ggml.ggml_backend_tensor_get(result, out.ctypes.data, 0, out.nbytes)
        inputs.check(out, 0.02)
        return queued_us(rounds) / _NODES
    finally:
        ggml.ggml_backend_buffer_free(memory)
        ggml.ggml_free(context)


def _operands(inputs: Inputs) -> tuple[Any, ...]:
    """q, k and v as `[seqs, heads, tokens, head_dim]`, and the causal mask as a bias, if one is needed."""
    problem = inputs.problem
    seqs, q_len, kv_len = len(problem.q_lens), problem.q_lens[0], problem.kv_lens[0]
    q = inputs.q.numpy().reshape(seqs, q_len, *inputs.q.shape[1:]).astype(np.float32)
    k, v = (
        np.stack([pool[problem.locate(seq, np.arange(kv_len))] for seq in range(seqs)])
        for pool in (inputs.k.numpy(), inputs.v.numpy())
    )
    mask = np.triu(np.full((1, 1, q_len, kv_len), -np.inf, np.float16), kv_len - q_len + 1) if q_len > 1 else None
    return *(np.ascontiguousarray(x.swapaxes(1, 2)) for x in (q, k, v)), mask


def _write_model(config: Mapping[str, Any], path: Path) -> None:
    import gguf

    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = hidden // config["num_attention_heads"]
    keys = config["num_key_value_heads"] * head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_rope_dimension_count(head_dim)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    layer: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "ffn_down": (hidden, inner)}
    rows = {"attn_q": hidden, "attn_k": keys, "attn_v": keys, "attn_output": hidden, "ffn_gate": inner, "ffn_up": inner}
    layer |= {name: (count, hidden) for name, count in rows.items()}
    shapes = {f"blk.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    shapes |= {"token_embd": (vocabulary, hidden), "output": (vocabulary, hidden), "output_norm": (hidden,)}
    drawn = np.random.default_rng(0).normal(0, 0.01, 1_000_003).astype(np.float16)
    pool = np.resize(drawn, max(vocabulary, inner) * hidden)
    for name, shape in shapes.items():
        weight = pool[: np.prod(shape)].reshape(shape) if len(shape) == 2 else np.ones(shape, np.float32)
        writer.add_tensor(f"{name}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
