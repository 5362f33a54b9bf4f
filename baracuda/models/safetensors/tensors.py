"""A checkpoint's safetensors as the tensors of a model."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from operator import itemgetter

import numpy as np

from baracuda.errors import InvalidInput, Unsupported

from ..files import ModelFiles
from ..tensors import EACH_EXPERT, Shape, Tensor, Tensors, check_shape, stack, take_rows
from .layouts import Module
from .names import usual_name
from .schemes import read_layout
from .shards import FLOAT_TYPES, Stored, find_tensors

# Tensors that have no part in the logits. transformers skips them too.
_HARMLESS = re.compile(
    r"""
    (^|\.) (rotary_emb\.\w+ | rope\.freqs | position_ids | masked_bias) $  # buffers that follow from the config
    | \. _extra_state $                                                  # a training library's state
    | self_attn\. (k|v|kv)_scale $                                       # calibration for a quantised KV cache
    | ^ (v_head | score | mtp)\.                                         # heads for other tasks
    | ^ (model\.)? (vision_tower | visual | multi_modal_projector)\.      # the rest of a multimodal model
    """,
    re.VERBOSE,
)
# Calibration for rounding the activations, which are not rounded here; and the shape that the config gives anyway.
_HARMLESS_IF_QUANTIZED = re.compile(r"\.((input|output|activation|q|k|v|prob)_(scale|zero_point)|weight_shape)$")
# The norms that Qwen's hybrids store less 1, and to which MLX has added it.
_OFFSET_NORMS = re.compile(r"(layernorm|\.[qk]_norm|^model\.norm)\.weight$")


class SafeTensors(Tensors):
    def __init__(self, files: ModelFiles) -> None:
        self.name, self._files = files.name, files
        self._layout = read_layout(files)
        self.is_quantized = self._layout is not None
        self._parts: dict[str, set[str]] = {}  # the stored tensors behind each one that was found
        config = files.json("config.json")
        self._is_gpt_oss = config.get("model_type") == "gpt_oss"
        # DeepSeek numbers its layers for multi-token prediction after the others.
        self._mtp_start = config.get("num_hidden_layers") if config.get("model_type") == "deepseek_v3" else None

    def __contains__(self, name: str) -> bool:
        name = usual_name(name)
        if EACH_EXPERT in name:
            return self._has(name.replace(EACH_EXPERT, "0")) or self._stored_stack(name) is not None
        return self._has(name)

    def download(self) -> None:
        _ = self._stored

    def _has(self, name: str) -> bool:
        module = name.removesuffix("weight")
        packed = (f"{name}_packed", f"{module}qweight", f"{module}blocks")
        return any(key in self._stored for key in (name, *packed))

    def _find(self, name: str, shape: Shape) -> Tensor:
        used = self._parts[name] = set()
        name = usual_name(name)
        if EACH_EXPERT not in name:
            return self._read(self._stored, name, shape, used)
        if (stacked := self._stored_stack(name)) is not None:
            return stack(self._unstack(stacked, name, shape, used))
        names = [name.replace(EACH_EXPERT, str(expert)) for expert in range(shape[0])]
        if missing := [own for own in names if not self._has(own)]:
            raise InvalidInput(f"model: expected a tensor named {missing[0]} in {self.name}")
        return stack([self._read(self._stored, own, shape[1:], used) for own in names])

    def _read(self, tensors: Mapping[str, Stored], name: str, shape: Shape, used: set[str]) -> Tensor:
        if self._layout is not None and len(shape) == 2:
            module = Module(tensors, name.removesuffix(".weight"), shape)
            if (tensor := self._layout(module)) is not None:
                used |= module.used
                return tensor
        stored = tensors.get(name)
        if stored is None or stored.type not in FLOAT_TYPES:
            raise Unsupported(
                f"model: expected {name} to be one of {', '.join(FLOAT_TYPES)}, "
                f"got {stored.type if stored else 'a packed one'}, which no quantization_config in config.json explains"
            )
        if self._mlx_convolutions:
            stored = self._undo_mlx(name, stored)
        check_shape(name, shape, stored.shape)
        used.add(name)
        return Tensor(shape, lambda rows: stored.map()[rows])

    def _undo_mlx(self, name: str, stored: Stored) -> Stored:
        if name in self._mlx_convolutions:
            return stored.view(lambda array: array.mT)
        if ".linear_attn." in self._mlx_convolutions[0] and _OFFSET_NORMS.search(name):
            return stored.view(lambda array: array.astype(np.float32) - 1)
        return stored

    def _stored_stack(self, name: str) -> str | None:
        """The tensor that holds this one for all experts, alone or with gate and up fused."""
        alone = name.replace(f".{EACH_EXPERT}.", ".")
        return next(filter(self._has, (alone, re.sub(r"\.(gate|up)_proj\.", ".gate_up_proj.", alone))), None)

    def _unstack(self, stacked: str, name: str, shape: Shape, used: set[str]) -> list[Tensor]:
        """Each expert's tensor. gpt-oss alternates the rows of gate and up, and stores floats transposed."""
        (experts, n, *row), module = shape, stacked.rpartition(".")[0]
        parts = {key: self._stored[key] for key in self._modules[module] if not _HARMLESS_IF_QUANTIZED.search(key)}
        for key, part in parts.items():
            if part.shape[:1] != (experts,) or (self._is_gpt_oss and len(part.shape) < 2):
                raise InvalidInput(f"model: the config gives {key} {experts} experts, but its shape is {part.shape}")
        is_fused, half = module.endswith(".gate_up_proj"), int(".up_proj." in name)
        # MLX has undone both, and it keeps gate and up apart.
        is_transposed = self._is_gpt_oss and f"{module.rpartition('.')[0]}.gate_up_proj" in self._modules
        if is_transposed and row and stacked in parts:
            parts[stacked] = parts[stacked].view(lambda array: array.swapaxes(-1, -2))
        if self._is_gpt_oss and is_fused:
            parts = {key: part.view(itemgetter((slice(None), slice(half, None, 2)))) for key, part in parts.items()}

        def read(expert: int) -> Tensor:
            own = {key: part.view(itemgetter((expert, ...))) for key, part in parts.items()}
            if self._is_gpt_oss or not is_fused:
                return self._read(own, stacked, shape[1:], used)
            return take_rows(self._read(own, stacked, (2 * n, *row), used), [slice(half * n, half * n + n)])

        return [read(expert) for expert in range(experts)]

    def _unused(self, used: Iterable[str]) -> list[str]:
        read = {part for name in used for part in self._parts[name]}
        return [name for name in self._stored.keys() - read if not self._is_harmless(name)]

    def _is_harmless(self, name: str) -> bool:
        if _HARMLESS.search(name) or (self.is_quantized and _HARMLESS_IF_QUANTIZED.search(name)):
            return True
        if (
            self._mtp_start
            and (layer := re.match(r"model\.layers\.(\d+)\.", name))
            and int(layer[1]) >= self._mtp_start
        ):
            return True
        return name.endswith((".bias", ".weight_zero_point")) and self._stored[name].is_zero()

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        found = find_tensors(self._files)
        renamed = {usual_name(name): stored for name, stored in found.items()}
        if len(renamed) != len(found):
            twice = min(name for name, stored in found.items() if renamed[usual_name(name)] is not stored)
            raise InvalidInput(f"model: {self.name} holds {twice} under another name as well")
        return renamed

    @cached_property
    def _mlx_convolutions(self) -> list[str]:
        """MLX stores them as [channels, width, 1], which is also how it tells a hybrid that it has converted."""
        shapes = {name: stored.shape for name, stored in self._stored.items() if name.endswith(".conv1d.weight")}
        return [name for name, shape in shapes.items() if shape[2:] == (1,) and shape[1] > 1]

    @cached_property
    def _modules(self) -> dict[str, list[str]]:
        modules: dict[str, list[str]] = {}
        for name in self._stored:
            modules.setdefault(name.rpartition(".")[0], []).append(name)
        return modules
