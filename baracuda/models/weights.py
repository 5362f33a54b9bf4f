"""A checkpoint's safetensors, whole or sharded."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any

from numpy.typing import NDArray

from baracuda.errors import InvalidInput, Unsupported

from .files import ModelFiles, models_extra

Shape = tuple[int, ...]

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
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


class Weights:
    """Nothing is downloaded or opened before the first use."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def read(self, name: str, shape: Shape) -> NDArray[Any]:
        self._check(name, shape)
        tensor: NDArray[Any] = self._shard_of[name].get_tensor(name)
        return tensor

    def check_all(self, shapes: Mapping[str, Shape]) -> None:
        """The checkpoint holds these tensors, as floats, and no others that matter."""
        for name, shape in shapes.items():
            self._check(name, shape)
        if unused := sorted(name for name in self._shard_of.keys() - shapes if not self._is_harmless(name)):
            names = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
            raise Unsupported(f"model: {self._files.name} has tensors that its config.json gives no use: {names}")

    def _is_harmless(self, name: str) -> bool:
        shard = self._shard_of[name]
        is_bias = name.endswith(".bias") and shard.get_slice(name).get_dtype() in _FLOAT_TYPES
        return bool(_HARMLESS.search(name)) or (is_bias and not shard.get_tensor(name).any())

    def _check(self, name: str, shape: Shape) -> None:
        if not isinstance(name, str) or name not in self:
            raise InvalidInput(f"model: expected a tensor named {name} in {self._files.name}")
        header = self._shard_of[name].get_slice(name)
        if header.get_dtype() not in _FLOAT_TYPES:
            raise Unsupported(
                f"model: expected {name} to be one of {', '.join(_FLOAT_TYPES)}, got {header.get_dtype()}; "
                "quantised weights are not read"
            )
        if (stored := tuple(header.get_shape())) != shape:
            raise InvalidInput(f"model: config.json gives {name} the shape {shape}, but it has {stored}")

    @cached_property
    def _shard_of(self) -> dict[str, Any]:
        safetensors = models_extra("safetensors")
        shard_of: dict[str, Any] = {}
        for file_name in self._shard_names():
            path = self._files.fetch(file_name)
            if not path.exists():
                raise InvalidInput(
                    f"model: expected {file_name} in {self._files.name}; download it, as only safetensors are read"
                )
            with self._files.reading(file_name, "it is cut short or damaged, so delete it and download it again"):
                shard = safetensors.safe_open(path, framework="np")
            if repeated := shard_of.keys() & shard.keys():
                raise InvalidInput(f"model: {min(repeated)} is both in {file_name} and in an earlier shard")
            shard_of.update(dict.fromkeys(shard.keys(), shard))
        return shard_of

    def _shard_names(self) -> list[str]:
        """As in transformers: the file that the config names, else the single file, else those in the index."""
        files = self._files
        if named := files.json("config.json").get("transformers_weights"):
            entry = _inside_folder("config.json", named)
        else:
            entry = _INDEX if files.has(_INDEX) and not files.offers(_SINGLE_FILE) else _SINGLE_FILE
        if not entry.endswith(".index.json"):
            return [entry]
        weight_map = files.json(entry).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InvalidInput(f"model: expected a weight_map in {entry} of {files.name}, got {weight_map!r:.80}")
        return sorted({_inside_folder(entry, file_name) for file_name in weight_map.values()})


def _inside_folder(source: str, file_name: Any) -> str:
    if not isinstance(file_name, str) or PurePath(file_name).anchor or ".." in PurePath(file_name).parts:
        raise InvalidInput(f"model: expected {source} to name files in the model's folder, got {file_name!r}")
    return file_name
