"""Text to token ids and back, with the checkpoint's chat template."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from baracuda.errors import InvalidInput
from baracuda.layouts import checked_int32, integer_array, whole_number

from .chat_template import Message
from .checkpoint import Checkpoint, as_checkpoint

_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """The `tokenizer.json` of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint | str | os.PathLike[str]) -> None:
        checkpoint = as_checkpoint(checkpoint)
        self._vocabulary, self._chat_templates = checkpoint._vocabulary, checkpoint._chat_templates
        self._backend = self._vocabulary.backend

    def encode(self, text: str) -> list[int]:
        """The ids of plain text, for the model to continue."""
        if not isinstance(text, str):
            raise InvalidInput(f"prompt: expected Unicode text, got {text!r:.200}")
        return self._vocabulary.encode(text, add_special_tokens=True)

    def encode_chat(self, message: str | Sequence[Message], **template_arguments: Any) -> list[int]:
        """The ids of a conversation to which the model is about to reply: a user's message, or a list of messages.

        The messages and the arguments are those of transformers' `apply_chat_template`.
        """
        messages = [{"role": "user", "content": message}] if isinstance(message, str) else message
        text = self._chat_templates.render(messages, template_arguments)
        return self._vocabulary.encode(text, add_special_tokens=False)

    def decode(self, ids: Any, *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Bytes that form no character give U+FFFD."""
        return str(self._backend.decode(_id_list("decode", "ids", ids), skip_special_tokens=bool(skip_special_tokens)))

    def stream(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, each piece as soon as no later token can change it.

        The prompt matters because some tokenizers drop the space that begins a text.
        """
        if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
            raise InvalidInput(f"stream: expected tokens to be an iterable of ids, got {tokens!r:.200}")
        context = list(filter(self._has_text, _id_list("stream", "prompt", prompt)))
        return self._pieces(tokens, context)

    def _pieces(self, tokens: Iterable[int], context: list[int]) -> Iterator[str]:
        # tokenizers' DecodeStream raises when a later byte spoils a run of bytes, and drops an unfinished end.
        pending: list[int] = []
        for token in tokens:
            id_ = whole_number("stream", "each token", token)
            if not self._has_text(id_):
                continue
            pending.append(id_)
            # Byte fallback decodes a run of bytes as one: if any is invalid, each becomes U+FFFD.
            if _BYTE_TOKEN.fullmatch(self._backend.id_to_token(id_)):
                continue
            piece = self._added_text(context, pending)
            if piece and not piece.endswith(_REPLACEMENT):
                yield piece
                context, pending = pending, []
        if pending and (piece := self._added_text(context, pending)):
            yield piece

    def _added_text(self, context: list[int], ids: list[int]) -> str:
        before: str = self._backend.decode(context)
        after: str = self._backend.decode(context + ids)
        if after.startswith(before):
            return after[len(before) :]
        if before.endswith(_REPLACEMENT):  # The prompt stops inside a character, which the reply completes.
            return after[len(before.rstrip(_REPLACEMENT)) :]
        # The reply's first bytes are invalid, and would spoil the prompt's last ones.
        return str(self._backend.decode(ids))

    def _has_text(self, id_: int) -> bool:
        """A model's vocabulary is often padded with ids that its tokenizer lacks."""
        return id_ < 2**32 and id_ not in self._vocabulary.special_ids and self._backend.id_to_token(id_) is not None


def _id_list(op: str, name: str, ids: Any) -> list[int]:
    values = list(ids) if isinstance(ids, Iterator) else ids
    return list(checked_int32(op, name, integer_array(op, name, values)).tolist())
