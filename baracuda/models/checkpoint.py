"""A Hugging Face checkpoint: its config, its weights and its stop tokens."""

import os
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from baracuda.errors import InvalidInput, Unsupported

from .chat_template import ChatTemplates
from .config import ModelConfig
from .files import ModelFiles
from .vocabulary import Vocabulary
from .weights import Weights


class Checkpoint:
    """The files of one model. Weights are downloaded at the first `tensor`, so a refused model costs no download."""

    def __init__(self, model: "Checkpoint | str | os.PathLike[str]") -> None:
        files = model._files if isinstance(model, Checkpoint) else ModelFiles(model)
        self._files: ModelFiles = files
        self.name, self.folder = files.name, files.folder
        # A merge may leave the adapter's config behind. A hub model's weights are not here to show that.
        is_merged = files.is_local and files.has("config.json") and not any(files.folder.glob("adapter_model.*"))
        if files.has("adapter_config.json") and not is_merged:
            raise Unsupported(f"model: {self.name} has an adapter_config.json; merge the adapter into its base model")
        if not files.has("config.json"):
            raise InvalidInput(f"model: expected a config.json in {self.name}")
        self.config = ModelConfig.from_dict(files.json("config.json"))
        self._weights = Weights(files)

    def settings(self, file_name: str) -> dict[str, Any]:
        """One of the checkpoint's JSON files; empty if it has none of that name."""
        if not isinstance(file_name, str | os.PathLike):
            raise InvalidInput(f"model: expected a file's name, got {file_name!r:.200}")
        return self._files.json(file_name)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a reply: those that the configs name, then the tokenizer's ends of a text and of a turn."""
        configured = self._eos_ids("generation_config.json") or self._eos_ids("config.json")
        return tuple(dict.fromkeys([*configured, *self._tokenizer_stops]))

    def tensor(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Read the weight of this name, which must have this shape."""
        return self._weights.read(name, shape)

    def _eos_ids(self, file_name: str) -> list[int]:
        value = self.settings(file_name).get("eos_token_id")
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(id_) is int for id_ in ids):
            raise InvalidInput(f"model: expected eos_token_id in {file_name} to be an id or a list, got {value!r:.200}")
        return [id_ for id_ in ids if id_ >= 0]

    @cached_property
    def _tokenizer_stops(self) -> list[int]:
        if not self._files.has("tokenizer.json"):
            return []
        vocabulary = self._vocabulary
        named = [vocabulary.special_tokens.get(name) for name in ("eos_token", "eot_token")]
        ids = [vocabulary.backend.token_to_id(token) for token in named if token]
        # Many chat models end a turn with a special token that only their template knows.
        after_reply = self._chat_templates.after_reply()
        ids += [id_ for id_ in vocabulary.special_ids if after_reply.startswith(vocabulary.backend.id_to_token(id_))]
        return [id_ for id_ in ids if id_ is not None and id_ < self.config.vocab_size]

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._files)

    @cached_property
    def _chat_templates(self) -> ChatTemplates:
        return ChatTemplates(self._files, self._vocabulary.special_tokens)


def as_checkpoint(model: Checkpoint | str | os.PathLike[str]) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else Checkpoint(model)
