"""gpt-oss replies in messages whose headers name a channel. Plain decoding runs headers and thoughts into the text."""

from collections.abc import Iterable, Iterator

from ..models import Tokenizer

_MARKS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
_OPEN, _CLOSE = "<think>\n", "\n</think>\n\n"


def without_headers(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[int]:
    """The analysis channel goes between think tags, as with other models, whose tokens pass unchanged."""
    if (marks := _marks(tokenizer)) is None:
        yield from tokens
        return
    start, channel, message, end = marks
    header: list[int] | None = None
    closing = "\n\n"
    for token in tokens:
        if token in (start, channel):
            header = []
        elif token == message:
            thinks = tokenizer.decode(header or []).startswith("analysis")
            header, closing = None, _CLOSE if thinks else "\n\n"
            yield from tokenizer.encode(_OPEN) if thinks else ()
        elif token == end:
            yield from tokenizer.encode(closing)
        elif header is not None:
            header.append(token)
        else:
            yield token


def without_thoughts(tokenizer: Tokenizer, text: str) -> str:
    """What later turns see of a reply. Other models' templates take the thoughts out themselves."""
    return text.partition(_CLOSE)[2] if _marks(tokenizer) and text.startswith(_OPEN) else text


def _marks(tokenizer: Tokenizer) -> list[int] | None:
    ids = [tokenizer._backend.token_to_id(mark) for mark in _MARKS]
    return None if None in ids else ids
