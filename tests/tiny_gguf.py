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
ARCHITECTURES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss", "mixtral": "llama"}
ARCHITECTURES |= {"ministral3": "mistral3", "qwen3_5_text": "qwen35"}
ARCHITECTURES |= {"qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}


def converted_parts(family, config, key, tensor):
    """Views of a tensor, under the names that the converter gives them before it maps them."""
    if key.endswith(".sinks"):
        return {f"{key}.weight": tensor}
    if "qkvz" in key:  # These two are copies, so they must stay float32.
        key_heads, dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
        by_head = tensor.reshape(key_heads, -1, tensor.shape[1])
        *qkv, z = map(np.concatenate, np.split(by_head, [dim, 2 * dim, dim + by_head.shape[1] // 2], axis=1))
        return {key.replace("qkvz", "qkv"): np.concatenate(qkv), key.replace("qkvz", "z"): z}
    if ".experts." not in key:
        return {key.replace(".dt_bias", ".dt_proj.bias"): tensor}
    key = key.replace("_bias", ".bias") if key.endswith("_bias") else f"{key}.weight"
    if family == "gpt-oss" and tensor.ndim == 3:
        tensor = tensor.mT
    if "gate_up" not in key or family == "qwen35moe":
        return {key: tensor}
    halves = (tensor[:, ::2], tensor[:, 1::2]) if family == "gpt-oss" else np.split(tensor, 2, axis=1)
    return {key.replace("gate_up", name): half for name, half in zip(("gate", "up"), halves, strict=True)}


def tiled(config, key, tensor):
    """Qwen3.5's value heads, from grouped by key head to each key head's first, then each one's second."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if "linear_attn" not in key or ".norm." in key:
        return tensor
    rows = tensor.T if "out_proj" in key else tensor
    kept = 2 * key_heads * config["linear_key_head_dim"] if "qkv" in key or "conv" in key else 0
    by_head = np.split(rows[kept:], heads)
    rows = np.concatenate(
        [rows[:kept], *(by_head[h] for h in sorted(range(heads), key=lambda h: h % (heads // key_heads)))]
    )
    return rows.T if "out_proj" in key else rows


def write_gguf(folder, name="model.gguf", metadata=(), types=lambda _: "F32", extra=(), **writer_options):
    """`types` gives a matrix's type by its name. The folder's own weights become the values that the file holds."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    family, heads = ARCHITECTURES.get(config["model_type"], config["model_type"]), config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    values = {
        f"{family}.context_length": config["max_position_embeddings"],
        f"{family}.embedding_length": config["hidden_size"],
        f"{family}.feed_forward_length": config.get("intermediate_size"),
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
    (architecture,) = (key for key, own in gguf.MODEL_ARCH_NAMES.items() if own == family)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors, is_qwen35 = {key: tensor.copy() for key, tensor in tensors.items()}, family.startswith("qwen35")
    for key, tensor in (part for item in tensors.items() for part in converted_parts(family, config, *item).items()):
        stored_name = names.get_name(key, (".weight", ".bias"))
        is_matrix = tensor.ndim > 1 and 1 not in tensor.shape and "bias" not in key
        kind = gguf.GGMLQuantizationType[types(stored_name) if is_matrix else "F32"]
        places = np.arange(tensor.size).reshape(tensor.shape).squeeze()
        places = np.ascontiguousarray(tiled(config, key, places) if is_qwen35 else places)
        data = gguf.quantize(tensor.take(places), kind)
        tensor.put(places, gguf.dequantize(data, kind))
        if (
            family.startswith(("gemma", "qwen35", "qwen3next"))
            and key.endswith("norm.weight")
            and "linear_attn" not in key
        ):
            data = data + 1
        if key.endswith("A_log"):
            data = -np.exp(data)
        if family in ("llama", "mistral3", "smollm3") and ("q_proj" in key or "k_proj" in key):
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
