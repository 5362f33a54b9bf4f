"""A checkpoint: its config, its weights and its stop tokens, from a Hugging Face model's files or from GGUF."""

import os
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from baracuda.errors import InvalidInput, Unsupported

from .chat_template import ChatTemplates, template_sources
from .config import ModelConfig
from .files import ModelFiles
from .gguf.config import config_json, model_config
from .gguf.file import GGUFFile, open_gguf
from .gguf.tensors import GGUFTensors
from .gguf.vocabulary import GGUFVocabulary, chat_templates, has_vocabulary, read_vocabulary
from .safetensors.tensors import SafeTensors
from .tensors import Tensors
from .vocabulary import JsonVocabulary, Vocabulary


class Checkpoint:
    """The files of one model. Weights are downloaded at the first `tensor`, so a refused model costs no download."""

    def __init__(self, model: "Checkpoint | str | os.PathLike[str]") -> None:
        source = model._source if isinstance(model, Checkpoint) else _open(model)
        self._source: _FolderSource | _GGUFSource = source
        self.name, self.folder, self.config = source.name, source.files.folder, source.config
        self._tensors: Tensors = source.tensors

    def settings(self, file_name: str) -> dict[str, Any]:
        """One of the checkpoint's JSON files; empty if it has none of that name. GGUF has a `config.json` alone."""
        if not isinstance(file_name, str | os.PathLike):
            raise InvalidInput(f"model: expected a file's name, got {file_name!r:.200}")
        return self._source.settings(file_name)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a reply: those that the configs name, then the tokenizer's ends of a text and of a turn."""
        return tuple(dict.fromkeys([*self._source.end_ids(), *self._tokenizer_stops]))

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Read the weight of this name, which must have this shape. A quantised one is decoded to float32."""
        return self._tensors.get(name, shape).numpy()

    @cached_property
    def _tokenizer_stops(self) -> list[int]:
        if not self._source.has_vocabulary():
            return []
        vocabulary = self._vocabulary
        named = [vocabulary.special_tokens.get(name) for name in ("eos_token", "eot_token")]
        ids = [vocabulary.backend.token_to_id(token) for token in named if token]
        # Many chat models end a turn with a special token that only their template knows.
        after_reply = self._chat_templates.after_reply()
        ids += [id_ for id_ in vocabulary.special_ids if after_reply.startswith(vocabulary.backend.id_to_token(id_))]
        return [id_ for id_ in ids if id_ is not None and id_ < self.config.vocab_size]

    @property
    def _vocabulary(self) -> Vocabulary:
        return self._source.vocabulary

    @cached_property
    def _chat_templates(self) -> ChatTemplates:
        return ChatTemplates(self.name, self._source.templates, self._vocabulary.special_tokens)


class _FolderSource:
    def __init__(self, files: ModelFiles) -> None:
        self.name, self.files = files.name, files
        # A merge may leave the adapter's config behind. A hub model's weights are not here to show that.
        is_merged = files.is_local and files.has("config.json") and not any(files.folder.glob("adapter_model.*"))
        if files.has("adapter_config.json") and not is_merged:
            raise Unsupported(f"model: {self.name} has an adapter_config.json; merge the adapter into its base model")
        if not files.has("config.json"):
            raise InvalidInput(
                f"model: expected a config.json in {self.name}; for GGUF, name the file or its type, "
                f"as in {self.name}:Q4_K_M"
            )
        self.config = ModelConfig.from_dict(files.json("config.json"))
        self.tensors = SafeTensors(files)

    def settings(self, file_name: str) -> dict[str, Any]:
        return self.files.json(file_name)

    def end_ids(self) -> list[int]:
        return self._eos_ids("generation_config.json") or self._eos_ids("config.json")

    def has_vocabulary(self) -> bool:
        return self.files.has("tokenizer.json")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return JsonVocabulary(self.files)

    def templates(self) -> dict[str, str]:
        return template_sources(self.files)

    def _eos_ids(self, file_name: str) -> list[int]:
        settings = self.settings(file_name)
        value = settings.get("eos_token_id")
        if value is None and isinstance(text := settings.get("text_config"), dict):
            value = text.get("eos_token_id")
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(id_) is int for id_ in ids):
            raise InvalidInput(f"model: expected eos_token_id in {file_name} to be an id or a list, got {value!r:.200}")
        return [id_ for id_ in ids if id_ >= 0]


class _GGUFSource:
    """The files beside a GGUF file are not read: they may be another model's."""

    def __init__(self, file: GGUFFile) -> None:
        self.name, self.files, self._file = file.name, file.files, file
        self.config = model_config(file)
        self.tensors = GGUFTensors(file, self.config)

    def settings(self, file_name: str) -> dict[str, Any]:
        return config_json(self._file) if os.fspath(file_name) == "config.json" else {}

    def end_ids(self) -> list[int]:
        return self.vocabulary.end_ids if self.has_vocabulary() else []

    def has_vocabulary(self) -> bool:
        return has_vocabulary(self._file)

    @cached_property
    def vocabulary(self) -> GGUFVocabulary:
        return read_vocabulary(self._file)

    def templates(self) -> dict[str, str]:
        return chat_templates(self._file)


def _open(model: str | os.PathLike[str]) -> _FolderSource | _GGUFSource:
    name = os.fspath(model) if isinstance(model, os.PathLike) else model
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"model: expected a hub id, a folder or a GGUF file, got {model!r:.200}")
    file = open_gguf(name)
    return _FolderSource(ModelFiles(name)) if file is None else _GGUFSource(file)


def as_checkpoint(model: Checkpoint | str | os.PathLike[str]) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else Checkpoint(model)
