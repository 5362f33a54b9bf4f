"""A Hugging Face checkpoint: a local folder, or a hub model whose files are fetched as they are needed."""

import importlib
import json
import os
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from baracuda.errors import InvalidInput, Unsupported

from .config import ModelConfig

_SETTINGS = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", "*.index.json"]


def models_extra(name: str) -> ModuleType:
    """Import a library of the `models` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"model: {name} is not installed; install baracuda[models]") from error


class Checkpoint:
    """The files of one model. Weights are downloaded at the first `tensor`, so a refused model costs no download."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self._is_local = Path(self.name).is_dir()
        self.folder = Path(self.name) if self._is_local else self._fetch_settings()
        if not (self.folder / "config.json").is_file():
            raise InvalidInput(f"model: expected a config.json in {self.name}")
        self.config = ModelConfig.from_dict(self.settings("config.json"))

    def settings(self, file_name: str) -> dict[str, Any]:
        """One of the checkpoint's JSON files; empty if it has none of that name."""
        path = self.folder / file_name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise InvalidInput(f"model: expected a JSON object in {path}: {error}") from error

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a reply."""
        stops = {**self.settings("config.json"), **self.settings("generation_config.json")}.get("eos_token_id")
        return (stops,) if isinstance(stops, int) else tuple(stops or ())

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Read the weight of this name, which must have this shape."""
        if name not in self._shard_of:
            raise InvalidInput(f"model: expected a tensor named {name} in {self.name}")
        tensor: NDArray[Any] = self._shard_of[name].get_tensor(name)
        if tensor.shape != shape:
            raise InvalidInput(f"model: config.json gives {name} the shape {shape}, but it has {tensor.shape}")
        return tensor

    @cached_property
    def _shard_of(self) -> dict[str, Any]:
        safetensors = models_extra("safetensors")
        index = self.settings("model.safetensors.index.json")
        file_names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
        shard_of: dict[str, Any] = {}
        for file_name in file_names:
            try:
                shard = safetensors.safe_open(self._fetch_shard(file_name), framework="np")
            except (OSError, safetensors.SafetensorError) as error:
                raise InvalidInput(f"model: cannot read {file_name} of {self.name}: {error}") from error
            shard_of.update(dict.fromkeys(shard.keys(), shard))
        return shard_of

    def _fetch_settings(self) -> Path:
        try:
            return Path(models_extra("huggingface_hub").snapshot_download(self.name, allow_patterns=_SETTINGS))
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise InvalidInput(
                f"model: {self.name!r} is neither a folder nor a reachable hub model: {reason}"
            ) from error

    def _fetch_shard(self, file_name: str) -> Path:
        if self._is_local:
            return self.folder / file_name
        # A snapshot's folder is named after its commit, so the weights are those that the settings describe.
        return Path(models_extra("huggingface_hub").hf_hub_download(self.name, file_name, revision=self.folder.name))
