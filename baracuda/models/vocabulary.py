"""A checkpoint's tokens; here from `tokenizer.json`, with what transformers adds to it from the files beside it."""

import json
from functools import cached_property
from typing import Any

from baracuda.errors import InvalidInput

from .files import ModelFiles, models_extra

_CONFIG = "tokenizer_config.json"
# The special tokens that transformers' tokenizer classes assume where no file names them.
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Vocabulary:
    """`backend` is a `tokenizers.Tokenizer`. `special_tokens` maps names such as `bos_token` to their text."""

    def __init__(self, backend: Any, special_tokens: dict[str, str]) -> None:
        self.backend, self.special_tokens = backend, special_tokens

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(id_ for id_, token in self.backend.get_added_tokens_decoder().items() if token.special)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            return self._encode(text, add_special_tokens)
        except Exception as error:  # tokenizers raises nothing more specific
            raise InvalidInput(f"prompt: expected Unicode text that the tokenizer covers, got {text!r:.200}") from error

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)


class JsonVocabulary(Vocabulary):
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._tokenizers = models_extra("tokenizers")
        if not files.has("tokenizer.json"):
            raise InvalidInput(
                f"model: expected a tokenizer.json in {files.name}; transformers' save_pretrained writes one"
            )
        with files.reading("tokenizer.json"):
            self.backend = self._tokenizers.Tokenizer.from_buffer((files.folder / "tokenizer.json").read_bytes())
        # Some checkpoints keep their training settings, which would cut, pad or split a prompt unannounced.
        self.backend.no_truncation()
        self.backend.no_padding()
        if getattr(self.backend.model, "dropout", None):
            self.backend.model.dropout = None

        config, token_map, added = files.json(_CONFIG), {}, {}
        # The two older files count only where the config has no list of added tokens.
        if "added_tokens_decoder" not in config:
            token_map, added = files.json("special_tokens_map.json"), files.json("added_tokens.json")
        tokenizer_class = self._tokenizer_class(config)
        defaults = {
            name: token
            for name, token in _CLASS_DEFAULTS.get(tokenizer_class, {}).items()
            if self.backend.token_to_id(token) is not None
        }
        with files.reading(f"the special tokens in {_CONFIG} or special_tokens_map.json"):
            if tokenizer_class == "LlamaTokenizer" and getattr(self.backend.model, "byte_fallback", False):
                self._set_prefix_space(config)
            if tokenizer_class == "GPT2Tokenizer":
                self._use_gpt2_splitting(config)
            named, unnamed = _special_tokens(config, token_map)
            self.special_tokens = self._add_tokens(defaults | named, unnamed, added, config)
            self.backend.encode_special_tokens = bool(config.get("split_special_tokens"))

    def _tokenizer_class(self, config: dict[str, Any]) -> str:
        """The class that AutoTokenizer picks. For some model types it overrules the checkpoint."""
        model = self._files.json("config.json")
        named = str(config.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
        if model.get("model_type") in ("mistral", "ministral"):
            return ""
        if model.get("model_type") == "qwen2" or (model.get("model_type") == "qwen3" and not named):
            return "Qwen2Tokenizer"
        return named

    def _set_prefix_space(self, config: dict[str, Any]) -> None:
        """SentencePiece's space goes before the text, and with `legacy` also after each special token."""
        scheme = "never"
        if config.get("add_prefix_space") in (None, True):
            scheme = "always" if config.get("legacy") else "first"
        self.backend.normalizer = None
        self.backend.pre_tokenizer = self._tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
        self.backend.decoder = sentencepiece_decoder(strips_space=scheme != "never")

    def _use_gpt2_splitting(self, config: dict[str, Any]) -> None:
        """transformers splits by GPT-2's pattern alone. A file that has a pattern of its own keeps it here."""
        pre_tokenizers, current = self._tokenizers.pre_tokenizers, self.backend.pre_tokenizer
        steps = json.loads(current.__getstate__()) if current is not None else {}
        if any(step.get("type") == "ByteLevel" and step["use_regex"] for step in steps.get("pretokenizers", [steps])):
            self.backend.normalizer = None
            self.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))

    def _add_tokens(
        self, named: dict[str, Any], unnamed: list[Any], added_ids: dict[str, int], config: dict[str, Any]
    ) -> dict[str, str]:
        """Make each token that the files name a single id. Returns the special ones that have a name."""
        named = {name: self._token(token, special=True) for name, token in named.items() if _is_token(token)}
        unnamed = [self._token(token, special=True) for token in unnamed]
        special = {token.content: token for token in [*named.values(), *unnamed]}

        by_id = {id_: self._token(text, special=text in special) for text, id_ in added_ids.items()}
        by_id |= self.backend.get_added_tokens_decoder()
        by_id |= {int(id_): self._token(token) for id_, token in (config.get("added_tokens_decoder") or {}).items()}
        tokens = {by_id[id_].content: by_id[id_] for id_ in sorted(by_id)}
        for token in named.values():
            tokens.setdefault(token.content, token).special = True
        for token in unnamed:
            tokens.setdefault(token.content, token)
        self.backend.add_tokens(list(tokens.values()))
        return {name: token.content for name, token in named.items()}

    def _token(self, token: str | dict[str, Any], **flags: bool) -> Any:
        if isinstance(token, str):
            return self._tokenizers.AddedToken(token, **flags)
        stored = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        return self._tokenizers.AddedToken(token["content"], **stored | flags)


def sentencepiece_decoder(strips_space: bool) -> Any:
    decoders = models_extra("tokenizers").decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips_space else steps)


def _special_tokens(*files: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The special tokens that have a name, where the last file decides, and the others."""
    named: dict[str, Any] = {}
    unnamed: list[Any] = []
    for settings in files:
        named |= {name: token for name, token in settings.items() if name.endswith("_token")}
        named |= settings.get("model_specific_special_tokens") or {}
        # The list's older key counts only where nothing has come before it.
        extra = settings.get("extra_special_tokens", None if unnamed else settings.get("additional_special_tokens"))
        if isinstance(extra, dict):
            named |= extra
        else:
            unnamed += extra or []
    return named, unnamed


def _is_token(value: Any) -> bool:
    """Switches such as `add_bos_token` have a token's kind of name."""
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)
