"""Where each tensor lies in a checkpoint's safetensors, whole or sharded."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baracuda import dtypes
from baracuda.errors import InvalidInput

from ..files import DAMAGED, ModelFiles, models_extra, readable
from ..tensors import Shape, map_array

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMPY_TYPES = {
    **{"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": dtypes.BF16, "F8_E4M3": dtypes.E4M3},
    **{"I32": "<i4", "U32": "<u4", "I8": "i1", "U8": "u1"},
}


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    type: str
    shape: Shape
    view_of: tuple["Stored", Callable[[NDArray[Any]], NDArray[Any]]] | None = None

    def map(self) -> NDArray[Any]:
        if self.view_of is not None:
            whole, select = self.view_of
            return select(whole.map())
        return map_array(self.path, self.offset, _NUMPY_TYPES[self.type], self.shape)

    def view(self, select: Callable[[NDArray[Any]], NDArray[Any]]) -> "Stored":
        """The part or arrangement of it that `select` takes."""
        return replace(self, shape=select(np.broadcast_to(np.uint8(0), self.shape)).shape, view_of=(self, select))

    def is_zero(self) -> bool:
        return self.type in _NUMPY_TYPES and not self.map().any()


def find_tensors(files: ModelFiles) -> dict[str, Stored]:
    """This downloads the shards."""
    tensors: dict[str, Stored] = {}
    for file_name in _shard_names(files):
        path = files.fetch(file_name)
        if not path.exists():
            raise InvalidInput(f"model: expected {file_name} in {files.name}; download it, as {readable(files.name)}")
        with files.reading(file_name, DAMAGED):
            shard = _read_header(path)
        if repeated := tensors.keys() & shard.keys():
            raise InvalidInput(f"model: {min(repeated)} is both in {file_name} and in an earlier shard")
        tensors |= shard
    return tensors


def _read_header(path: Path) -> dict[str, Stored]:
    """The library checks the file. Its own reading has no FP8 for NumPy, and keeps every page that it has read."""
    with models_extra("safetensors").safe_open(path, framework="np") as shard, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries = {name: header[name] for name in list(shard.keys())}
        return {
            name: Stored(path, file.tell() + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
            for name, entry in entries.items()
        }


def _shard_names(files: ModelFiles) -> list[str]:
    """As in transformers: the file that the config names, else the single file, else those in the index."""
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
