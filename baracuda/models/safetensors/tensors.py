"""A checkpoint's safetensors as the tensors of a model."""

import re
from collections.abc import Iterable
from functools import cached_property

from baracuda.errors import Unsupported

from ..files import ModelFiles
from ..tensors import Shape, Tensor, Tensors, check_shape
from .layouts import Module
from .schemes import read_layout
from .shards import FLOAT_TYPES, Stored, find_tensors

# Tensors that have no part in the logits. transformers skips them too.
_HARMLESS = re.compile(
    r"""
    (^|\.) (rotary_emb\.\w+ | rope\.freqs | position_ids | masked_bias) $  # buffers that follow from the config
    | \. _extra_state $                                                  # a training library's state
    | self_attn\. (k|v|kv)_scale $                                       # calibration for a quantised KV cache
    | ^ (v_head | score | mtp)\.                                         # heads for other tasks
    """,
    re.VERBOSE,
)
# Calibration for rounding the activations, which are not rounded here; and the shape that the config gives anyway.
_HARMLESS_IF_QUANTIZED = re.compile(r"\.((input|output|activation|q|k|v|prob)_(scale|zero_point)|weight_shape)$")


class SafeTensors(Tensors):
    def __init__(self, files: ModelFiles) -> None:
        self.name, self._files = files.name, files
        self._layout = read_layout(files)
        self.is_quantized = self._layout is not None
        self._parts: dict[str, set[str]] = {}  # the stored tensors of each quantised one that was found

    def __contains__(self, name: str) -> bool:
        packed = (f"{name}_packed", name.removesuffix("weight") + "qweight") if self.is_quantized else ()
        return any(key in self._stored for key in (name, *packed))

    def download(self) -> None:
        _ = self._stored

    def _find(self, name: str, shape: Shape) -> Tensor:
        if self._layout is not None and len(shape) == 2:
            module = Module(self._stored, name.removesuffix(".weight"), shape)
            if (tensor := self._layout(module)) is not None:
                self._parts[name] = module.used
                return tensor
        stored = self._stored.get(name)
        if stored is None or stored.type not in FLOAT_TYPES:
            raise Unsupported(
                f"model: expected {name} to be one of {', '.join(FLOAT_TYPES)}, "
                f"got {stored.type if stored else 'a packed one'}, which no quantization_config in config.json explains"
            )
        check_shape(name, shape, stored.shape)
        return Tensor(shape, lambda rows: stored.map()[rows])

    def _unused(self, used: Iterable[str]) -> list[str]:
        read = {part for name in used for part in self._parts.get(name, {name})}
        return [name for name in self._stored.keys() - read if not self._is_harmless(name)]

    def _is_harmless(self, name: str) -> bool:
        if _HARMLESS.search(name) or (self.is_quantized and _HARMLESS_IF_QUANTIZED.search(name)):
            return True
        return name.endswith((".bias", ".weight_zero_point")) and self._stored[name].is_zero()

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        return find_tensors(self._files)
