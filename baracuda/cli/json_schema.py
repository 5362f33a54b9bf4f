"""Token masks that hold a reply to a JSON schema, by llguidance."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..arithmetic import round_up
from ..dtypes import HostArray
from ..errors import InvalidInput, Unsupported
from ..models import Checkpoint

# Left free to write white space, a small model may write nothing else.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PROBE = '{"a": "b"}'


def read_schema(argument: str) -> dict[str, Any]:
    """The argument is the schema itself, or the name of its file."""
    try:
        schema = json.loads(argument if argument.lstrip().startswith("{") else Path(argument).read_bytes())
    except OSError as error:
        reason = f"got {argument!r:.200} ({error.strerror})"
        raise InvalidInput(f"--json-schema: expected a JSON object or the name of its file, {reason}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"--json-schema: expected JSON in {argument!r:.80} ({error})") from error
    if not isinstance(schema, dict):
        raise InvalidInput(f"--json-schema: expected a JSON object, got {schema!r:.80}")
    return schema


class JsonGrammar:
    """A schema, compiled for a checkpoint's tokens."""

    def __init__(self, schema: dict[str, Any], checkpoint: Checkpoint) -> None:
        try:
            from llguidance import LLMatcher, LLTokenizer
        except ImportError as error:
            raise Unsupported("--json-schema: llguidance is not installed; install baracuda[json]") from error
        if not checkpoint.stop_tokens:
            raise Unsupported(f"--json-schema: {checkpoint.name} has no stop token to end a reply with")
        backend, vocab_size = checkpoint._vocabulary.backend, checkpoint.config.vocab_size
        is_text = ~np.isin(np.arange(round_up(vocab_size, 32)), list(checkpoint._vocabulary.special_ids))
        self._text_mask = np.packbits(is_text, bitorder="little").view(np.int32)
        try:
            size = max(vocab_size, backend.get_vocab_size())
            tokenizer = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=list(checkpoint.stop_tokens))
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_ONE_LINE)
        except ValueError as error:
            raise InvalidInput(f"--json-schema: {error}") from error
        self._start = LLMatcher(tokenizer, grammar, log_level=0)
        if self._start.is_error():
            raise InvalidInput(f"--json-schema: {self._start.get_error().splitlines()[0]}")
        # llguidance encodes the text that a schema forces, but the backend of a GGUF SentencePiece only decodes.
        if backend.decode(backend.encode(_PROBE, add_special_tokens=False).ids) != _PROBE:
            source = json.dumps(json.loads(grammar)["grammars"][0]["json_schema"])
            unforced = f'%llguidance {{"no_forcing": true}}\nstart: %json {source}'
            self._start = LLMatcher(tokenizer, unforced, log_level=0)

    def masks(self) -> "JsonMasks":
        return JsonMasks(self._start.deep_copy(), self._text_mask)


class JsonMasks:
    """The `allowed` of one request."""

    def __init__(self, matcher: Any, text_mask: HostArray) -> None:
        self._matcher, self._text_mask = matcher, text_mask
        self._consumed: list[int] = []
        self.error = ""  # why the last mask allows nothing, if so

    def __call__(self, tokens: list[int]) -> HostArray:
        if tokens[: len(self._consumed)] != self._consumed:  # The engine has taken back a draft.
            self._matcher.reset()
            self._consumed = []
        self._matcher.consume_tokens(tokens[len(self._consumed) :])
        self._consumed = list(tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(self._text_mask)]
        self.error = str(self._matcher.get_error()).partition("\n")[0]
        if self.error:  # It then allows the stop token, which would pass half a reply off as a whole one.
            return np.zeros_like(mask)
        # Where the schema spells a special token, llguidance forces that, which ends the reply or leaves no text.
        if not self._matcher.is_accepting() and not (mask := mask & self._text_mask).any():
            self.error = "it spells one of the model's special tokens, which a reply cannot hold"
        return mask
