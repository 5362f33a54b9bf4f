"""ONNX Runtime's GroupQueryAttention on its WebGPU plugin, for equal-length causal sequences.

One graph holds a node for each input set, which spreads the cost of a run as a batch does for baracuda.
The op reads an unpaged cache, and also copies the queries' own keys and values into it.
"""

import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..attention_problem import Inputs
from ..data import input_sets
from ..timing import queued_us


def attention_us(inputs: Inputs, capture: bool) -> float:
    device = _webgpu_device()
    import onnxruntime as ort

    nodes = input_sets(inputs.device, inputs.problem.kv_bytes)
    feeds = _feeds(inputs, nodes)
    options = ort.SessionOptions()
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(
        [device], {"powerPreference": "high-performance", "enableGraphCapture": str(int(capture))}
    )
    session = ort.InferenceSession(_model(inputs, feeds, nodes), options)
    binding, on_gpu = session.io_binding(), {}

    def upload(name: str, array: NDArray[Any]) -> Any:
        on_gpu[name] = session.create_ortvalue_from_shape_and_type(list(array.shape), array.dtype.type, "webgpu")
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [on_gpu[name]])
        return on_gpu[name]

    def download(name: str, like: NDArray[Any]) -> NDArray[Any]:
        host = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(like))
        ort.copy_tensors([on_gpu[name]], [host])
        return np.array(host.numpy())

    def rounds(count: int) -> None:
        for _ in range(count):
            session.run_with_iobinding(binding)
        download("last", feeds["last"])

    for name, array in feeds.items():
        if name == "total" and not capture:  # Outside a captured graph the op reads this on the host.
            binding.bind_cpu_input(name, array)
        else:
            binding.bind_ortvalue_input(name, upload(name, array))
    for node in range(nodes):
        binding.bind_ortvalue_output(f"out{node}", upload(f"out{node}", np.zeros_like(feeds["q"])))
        for part in "kv":
            binding.bind_ortvalue_output(f"present_{part}{node}", on_gpu[f"past_{part}{node}"])
    rounds(3)
    inputs.check(download("out0", feeds["q"]).reshape(inputs.q.shape), 0.05)
    return queued_us(rounds) / nodes


@cache
def _webgpu_device() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Official builds upload it by default.
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise RuntimeError("ONNX Runtime lists no WebGPU device")


def _feeds(inputs: Inputs, nodes: int) -> dict[str, NDArray[Any]]:
    problem = inputs.problem
    seqs, q_len, kv_len = len(problem.q_lens), problem.q_lens[0], problem.kv_lens[0]
    feeds = {
        "q": inputs.q.numpy().reshape(seqs, q_len, -1),
        "last": np.full(seqs, kv_len - 1, np.int32),
        "total": np.array([kv_len], np.int32),
    }
    for part, pool in (("k", inputs.k.numpy()), ("v", inputs.v.numpy())):
        unpaged = np.stack([pool[problem.locate(seq, np.arange(kv_len))] for seq in range(seqs)])
        feeds[part] = np.ascontiguousarray(unpaged[:, -q_len:].reshape(seqs, q_len, -1))
        past = np.ascontiguousarray(unpaged.swapaxes(1, 2))
        feeds |= {f"past_{part}{node}": past for node in range(nodes)}
    return feeds


def _model(inputs: Inputs, feeds: dict[str, NDArray[Any]], nodes: int) -> bytes:
    from onnx import helper

    def described(name: str, like: NDArray[Any]) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)

    operators, results = [], []
    for node in range(nodes):
        outputs = {f"out{node}": feeds["q"], f"present_k{node}": feeds["past_k0"], f"present_v{node}": feeds["past_v0"]}
        results += [described(*output) for output in outputs.items()]
        operators.append(
            helper.make_node(
                "GroupQueryAttention",
                ["q", "k", "v", f"past_k{node}", f"past_v{node}", "last", "total"],
                list(outputs),
                domain="com.microsoft",
                num_heads=inputs.problem.heads,
                kv_num_heads=inputs.problem.kv_heads,
            )
        )
    graph = helper.make_graph(operators, "attention", [described(*feed) for feed in feeds.items()], results)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString())
