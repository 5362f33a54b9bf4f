"""Tiny checkpoints as GGUF, converted as llama.cpp's converter does it."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

gguf = pytest.importorskip("gguf")

ALPHABET = sorted(ByteLevel.alphabet())
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": [*ALPHABET[:-1], "ĠĠ", "<s>", "</s>"],
    "tokenizer.ggml.merges": ["Ġ Ġ"],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
    "tokenizer.ggml.bos_token_id": 256,
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}",
}
ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss"}


def converted_parts(family, key, tensor):
    """Views of a tensor, under the names that the converter gives them before it maps them."""
    if key.endswith(".sinks"):
        return {f"{key}.weight": tensor}
    if ".experts." not in key:
        return {key: tensor}
    key = key.replace("_bias", ".bias") if key.endswith("_bias") else f"{key}.weight"
    if family == "gpt-oss" and tensor.ndim == 3:
        tensor = tensor.mT
    if "gate_up" not in key:
        return {key: tensor}
    halves = (tensor[:, ::2], tensor[:, 1::2]) if family == "gpt-oss" else np.split(tensor, 2, axis=1)
    return {key.replace("gate_up", name): half for name, half in zip(("gate", "up"), halves, strict=True)}


def write_gguf(folder, name="model.gguf", metadata=(), types=lambda _: "F32", extra=(), **writer_options):
    """`types` gives a matrix's type by its name. The folder's own weights become the values that the file holds."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    family, heads = ARCHITECTURES.get(config["model_type"], config["model_type"]), config["num_attention_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    values = {
        f"{family}.context_length": config["max_position_embeddings"],
        f"{family}.embedding_length": config["hidden_size"],
        f"{family}.feed_forward_length": config["intermediate_size"],
        f"{family}.block_count": config["num_hidden_layers"],
        f"{family}.attention.head_count": heads,
        f"{family}.attention.head_count_kv": config["num_key_value_heads"],
        f"{family}.attention.key_length": head_dim,
        f"{family}.attention.layer_norm_rms_epsilon": 1e-6,
        **BYTE_LEVEL,
        **dict(metadata),
    }
    writer = gguf.GGUFWriter(folder / name, values.pop("general.architecture", family), **writer_options)
    for key, value in values.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper().replace("-", "_")], config["num_hidden_layers"])
    tensors = {key: tensor.copy() for key, tensor in tensors.items()}
    for key, tensor in (part for item in tensors.items() for part in converted_parts(family, *item).items()):
        stored_name = names.get_name(key, (".weight", ".bias"))
        kind = gguf.GGMLQuantizationType[types(stored_name) if tensor.ndim > 1 and "bias" not in key else "F32"]
        data = gguf.quantize(np.ascontiguousarray(tensor), kind)
        tensor[...] = gguf.dequantize(data, kind)
        if family == "gemma3" and key.endswith("norm.weight"):
            data = data + 1
        if family == "llama" and ("q_proj" in key or "k_proj" in key):
            data = data.reshape(-1, 2, head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(stored_name, np.array(data), raw_dtype=kind)
    for stored_name, (data, kind) in dict(extra).items():
        writer.add_tensor(stored_name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(tensors, folder / "rounded.safetensors")
    (folder / "rounded.safetensors").replace(folder / "model.safetensors")
    return folder / name
