"""Text to token ids and back, with the checkpoint's chat template."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baracuda.errors import InvalidInput

from .checkpoint import Checkpoint, models_extra


class Tokenizer:
    """The `tokenizer.json` of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizers = models_extra("tokenizers")
        try:
            self._codec = self._tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing more specific
            raise InvalidInput(f"model: cannot read tokenizer.json of {checkpoint.name}: {error}") from error
        # Some checkpoints keep their training settings, which would cut or pad a prompt unannounced.
        self._codec.no_truncation()
        self._codec.no_padding()

    def encode(self, text: str) -> list[int]:
        """The ids of plain text, for the model to continue."""
        return self._ids(text, add_special_tokens=True)

    def encode_chat(self, message: str) -> list[int]:
        """The ids of a conversation in which the user has said `message` and the model is about to reply."""
        try:
            text = self._chat_template.render(messages=[{"role": "user", "content": message}])
        except jinja2.TemplateError as error:
            raise InvalidInput(f"model: the chat template of {self._checkpoint.name} failed: {error}") from error
        return self._ids(text, add_special_tokens=False)

    def stream(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, in pieces of whole characters.

        The prompt matters because some tokenizers drop the space that begins a text.
        """
        decoder = self._tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in prompt:
            decoder.step(self._codec, token)
        return filter(None, (decoder.step(self._codec, token) for token in tokens))

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            return list(self._codec.encode(text, add_special_tokens=add_special_tokens).ids)
        except TypeError as error:
            raise InvalidInput(f"prompt: expected Unicode text, got {text!r:.200}") from error

    @cached_property
    def _chat_template(self) -> jinja2.Template:
        settings = self._checkpoint.settings("tokenizer_config.json")
        file = self._checkpoint.folder / "chat_template.jinja"
        source = file.read_text(encoding="utf-8") if file.is_file() else settings.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            raise InvalidInput(f"model: {self._checkpoint.name} has no chat template; give it plain text (--raw)")
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token
        }
        # The template comes with the download, so it runs in jinja's sandbox.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        helpers = {"raise_exception": _raise_template_error, "strftime_now": datetime.now().strftime}
        return sandbox.from_string(source, globals={**special_tokens, **helpers, "add_generation_prompt": True})


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
