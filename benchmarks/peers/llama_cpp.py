"""llama.cpp on Vulkan: its attention kernel through ggml's C API, and whole models through `llama-bench`.

Unlike wgpu, it can use the GPU's matrix units. It reads unpaged f16 keys and values, and f32 queries.
"""

import ctypes
import json
import math
import os
import shutil
import subprocess
import tempfile
import zlib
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
# The f16 scales of a random block, by their offsets. Those of Q4_K make its values' mean zero.
_BLOCK_SCALES = {"Q4_K": {0: 4e-5, 2: 3e-4}, "Q6_K": {208: 1e-5}}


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
    """One sequence, on random f16 weights."""
    _llama_bench()  # Without it, do not write gigabytes.
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        _write_model(config, "F16", model)
        return file_step_us(model, context)


def file_step_us(model: Path, context: int) -> float:
    return 1e6 / _tokens_per_second(model, ["-p", 0, "-n", 64, "-d", context], matrix_units=True)


def first_token_us(model: Path, prompt: int, matrix_units: bool = True) -> float:
    return 1e6 * prompt / _tokens_per_second(model, ["-p", prompt, "-n", 0], matrix_units)


def random_model(config: Mapping[str, Any], format: str) -> Path:
    """A GGUF file that is written once, and stays in the temporary folder for later rows and runs."""
    path = Path(tempfile.gettempdir(), f"baracuda-benchmark-{zlib.crc32(repr(config).encode()):x}-{format}.gguf")
    if not path.exists():
        _write_model(config, format, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


def _tokens_per_second(model: Path, test: list[Any], matrix_units: bool) -> float:
    """`llama-bench` shows no tokens, so nothing is checked."""
    command = [_llama_bench(), "-m", model, "-fa", 1, *test, "-r", 3, "-o", "json"]
    environment = os.environ | ({} if matrix_units else _NO_MATRIX_UNITS)
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if run.returncode:
        raise RuntimeError(run.stderr[-300:])
    (result,) = json.loads(run.stdout)
    if not result["gpu_info"]:
        raise RuntimeError("llama.cpp found no GPU")
    return float(np.median(result["samples_ts"]))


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


def _write_model(config: Mapping[str, Any], format: str, path: Path) -> None:
    """F16, or Q4_K with a Q6_K head, which is nearly `llama-quantize`'s Q4_K_S."""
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
    head_format, rng = "Q6_K" if format == "Q4_K" else format, np.random.default_rng(0)
    pools = {kind: _random_blocks(kind, max(vocabulary, inner) * hidden) for kind in {format, head_format}}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        kind = gguf.GGMLQuantizationType[head_format if name == "output" else format]
        pool, count = pools[kind.name], math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
        blocks = pool[rng.integers(len(pool) - count + 1) :][:count]
        writer.add_tensor(f"{name}.weight", blocks.reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_blocks(format: str, values: int) -> NDArray[np.uint8]:
    """Bytes [blocks, block size] for at least this many values, of a deviation near 0.01. A few repeat."""
    import gguf

    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    rng = np.random.default_rng(0)
    if format == "F16":
        drawn = rng.normal(0, 0.01, (1_000_003, 1)).astype(np.float16).view(np.uint8)
    else:
        drawn = rng.integers(0, 256, (10_007, block_bytes), np.uint8)
        for at, scale in _BLOCK_SCALES[format].items():
            drawn[:, at : at + 2].view(np.float16)[:] = scale
    return np.tile(drawn, (values // block_values // len(drawn) + 1, 1))
