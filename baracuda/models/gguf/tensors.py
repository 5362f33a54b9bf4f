"""A GGUF file's tensors, with transformers' names and order of rows."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import baracuda as bc
from baracuda import dtypes

from ..config import ModelConfig
from ..tensors import Shape, Tensor, Tensors, check_shape, map_array, stack
from .config import ROPE_FACTORS
from .file import FLOAT_TYPES, GGUFFile
from .header import check_length

_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.*.gate_proj",
    "ffn_up_exps": "mlp.experts.*.up_proj",
    "ffn_down_exps": "mlp.experts.*.down_proj",
    "post_attention_norm": "post_attention_layernorm",
}
_OWN_LAYER_MODULES = {
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
    "gpt-oss": {"ffn_gate_inp": "mlp.router", "attn_sinks": "self_attn.sinks"},
}


class GGUFTensors(Tensors):
    def __init__(self, file: GGUFFile, config: ModelConfig) -> None:
        self.name, self._file, self._head_dim = file.name, file, config.head_dim
        self.is_quantized = any(entry.type not in FLOAT_TYPES for entry in file.entries.values())
        self._family = file.metadata["general.architecture"]
        modules = _LAYER_MODULES | _OWN_LAYER_MODULES.get(self._family, {})
        self._keys = {_transformers_name(key, modules): key for key in file.entries if key != ROPE_FACTORS}
        self._paths: dict[str, Path] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def _unused(self, used: Iterable[str]) -> list[str]:
        return list(self._file.entries.keys() - {ROPE_FACTORS, *(self._keys[name] for name in used)})

    def _find(self, name: str, shape: Shape) -> Tensor:
        key = self._keys[name]
        entry = self._file.entries[key]
        check_shape(key, shape, entry.shape)
        if len(shape) != 3:
            return self._tensor(key, shape, entry.offset, entry.nbytes)
        nbytes = entry.nbytes // shape[0]
        return stack([self._tensor(key, shape[1:], entry.offset + i * nbytes, nbytes) for i in range(shape[0])])

    def _tensor(self, key: str, shape: Shape, offset: int, nbytes: int) -> Tensor:
        """An entry, or one expert's share of it."""
        entry = self._file.entries[key]
        if entry.type in FLOAT_TYPES:
            dtype, stored, bits = dtypes.resolve(FLOAT_TYPES[entry.type]), shape, None
        elif len(shape) == 2:
            dtype, stored, bits = dtypes.U8, (shape[0], nbytes // shape[0]), 8 * nbytes / math.prod(shape)
        else:
            raise bc.Unsupported(f"model: expected the vector {key} to be of floats, got {entry.type}")
        # llama.cpp rotates a Llama's neighbouring lanes, so its converter interleaves the halves of each head.
        is_interleaved = self._family == "llama" and re.search(r"\.attn_[qk]\.", key)
        order = np.arange(shape[0]).reshape(-1, self._head_dim // 2, 2).mT.ravel() if is_interleaved else None

        def read(rows: slice) -> NDArray[Any] | bc.Weight:
            array = map_array(self._path(entry.file_name), offset, dtype, stored)
            array = array[rows if order is None else order[rows]]
            if self._family == "gemma3" and key.endswith("norm.weight"):  # The converter has added Gemma's offset.
                return array.astype(np.float32) - np.float32(1)
            return array if bits is None else bc.Weight.from_gguf(array, entry.type, "cpu")

        return Tensor(shape, read, bits)

    def download(self) -> None:
        for entry in self._file.entries.values():
            self._path(entry.file_name)

    def _path(self, file_name: str) -> Path:
        if file_name not in self._paths:
            path, entries = self._file.files.fetch(file_name), self._file.entries.values()
            check_length(self._file.files, path, [entry for entry in entries if entry.file_name == file_name])
            self._paths[file_name] = path
        return self._paths[file_name]


def _transformers_name(key: str, layer_modules: dict[str, str]) -> str:
    """A name that has no counterpart is kept."""
    module, _, kind = key.rpartition(".")
    if module in _MODULES:
        return f"{_MODULES[module]}.{kind}"
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in layer_modules:
        return f"model.layers.{match[1]}.{layer_modules[match[2]]}.{kind}".replace(".sinks.weight", ".sinks")
    return key
