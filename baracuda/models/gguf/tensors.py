"""A GGUF file's tensors, with transformers' names and order of rows."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import baracuda as bc
from baracuda import dtypes
from baracuda.quantized import sources

from ..config import ModelConfig
from ..layers.weights import Placeholders
from ..tensors import EACH_EXPERT, Shape, Tensor, Tensors, check_shape, map_array, stack
from .architectures import ARCHITECTURES
from .conversion import Conversion
from .file import FLOAT_TYPES, GGUFFile
from .header import Entry, check_length
from .hyperparameters import Hyperparameters
from .names import LAYER, transformers_names


class GGUFTensors(Tensors):
    def __init__(self, file: GGUFFile, config: ModelConfig) -> None:
        self.name, self._file, self._config = file.name, file, config
        self.is_quantized = any(entry.type not in FLOAT_TYPES for entry in file.entries.values())
        self._own = Hyperparameters(file)
        self._conversion = Conversion(ARCHITECTURES[self._own.name], config)
        self._paths: dict[str, Path] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def _unused(self, used: Iterable[str]) -> list[str]:
        """The config has RoPE's factors, and the layers for multi-token prediction have no part in the logits."""
        skipped = range(self._config.num_layers, self._own.positive("block_count", int))
        factors = (
            ["rope_factors_long.weight", "rope_factors_short.weight"] if self._config.rope.long_frequencies else []
        )
        others = self._file.entries.keys() - {"rope_freqs.weight", *factors, *(self._keys[name] for name in used)}
        return [key for key in others if not ((match := LAYER.fullmatch(key)) and int(match[1]) in skipped)]

    def _find(self, name: str, shape: Shape) -> Tensor:
        key, axis = self._keys[name], int(EACH_EXPERT in name)
        entry, fused = self._file.entries[key], transformers_names(key, self._layer_shapes)
        if len(fused) > 1:
            check_shape(name, shape, self._layer_shapes[name])
        heights = [self._layer_shapes[own][axis] for own in fused] if len(fused) > 1 else list(shape[axis : axis + 1])
        whole = (*shape[:axis], sum(heights), *shape[axis + 1 :])
        # The converter drops axes of one from floats.
        if entry.type not in FLOAT_TYPES or entry.shape != tuple(extent for extent in whole if extent != 1):
            check_shape(key, whole, entry.shape)
        if entry.type not in FLOAT_TYPES and len(shape) - axis != 2:
            raise bc.Unsupported(f"model: expected {key} to be of floats, as it is no matrix, got {entry.type}")
        rows = self._conversion.rows(key, name, sum(heights[: fused.index(name)]), shape[axis])
        if axis:
            return stack([self._tensor(name, entry, whole, rows, expert) for expert in range(shape[0])])
        return self._tensor(name, entry, (1, *whole), rows, 0)

    def _tensor(self, name: str, entry: Entry, shape: Shape, places: NDArray[Any], expert: int) -> Tensor:
        """The rows at `places` of one expert, for an entry whose `shape` starts with its experts."""
        columns = self._conversion.columns(name, shape[-1])
        if entry.type in FLOAT_TYPES:
            dtype, stored, bits = dtypes.resolve(FLOAT_TYPES[entry.type]), shape, None
        else:
            dtype, bits = dtypes.U8, 8 * entry.nbytes / math.prod(shape)
            stored = (*shape[:-1], entry.nbytes // math.prod(shape[:-1]))

        def read(rows: slice) -> NDArray[Any] | bc.Weight:
            array = map_array(self._path(entry.file_name), entry.offset, dtype, stored)[expert, places[rows]]
            if bits is None:
                return self._conversion.values(name, array if columns is None else array[:, columns])
            # A block may span several heads, so its columns stay where they are and the product moves x's.
            order = None if columns is None else np.argsort(columns).astype(np.int32)
            return bc.Weight._pack(sources.gguf(array, entry.type)._replace(order=order), "cpu")

        return Tensor((len(places), *shape[2:]), read, bits)

    @cached_property
    def _layer_shapes(self) -> dict[str, Shape]:
        self._config.family.layers(self._config, placeholders := Placeholders())
        return placeholders.shapes

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {name: key for key in self._file.entries for name in transformers_names(key, self._layer_shapes)}

    def download(self) -> None:
        for entry in self._file.entries.values():
            self._path(entry.file_name)

    def _path(self, file_name: str) -> Path:
        if file_name not in self._paths:
            path, entries = self._file.files.fetch(file_name), self._file.entries.values()
            check_length(self._file.files, path, [entry for entry in entries if entry.file_name == file_name])
            self._paths[file_name] = path
        return self._paths[file_name]
