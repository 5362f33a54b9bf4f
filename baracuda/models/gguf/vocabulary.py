"""A GGUF file's tokenizer, which gives the ids that llama.cpp gives."""

import heapq
import re
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

from baracuda.errors import InvalidInput, Unsupported

from ..files import DAMAGED, models_extra
from ..vocabulary import Vocabulary, sentencepiece_decoder
from .file import GGUFFile

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPECIAL = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding"}
# A file names one end of a text, where the model may have several. llama.cpp knows the others by their text.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>")
# In some vocabularies these are ordinary text.
_ENDS_IF_CONTROL = ("</s>", "<eos>")
# gpt-oss ends its reasoning with <|end|>, and its reply with one of these.
_HARMONY_ENDS = ("<|return|>", "<|call|>")

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_WORDS = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


class _PreTokenizer(NamedTuple):
    """Each pattern splits the pieces of the one before. With `whole_words`, a piece that is a token needs no merges."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


_LLAMA3 = _PreTokenizer((_WORDS + r"|\p{N}{1,3}|" + _OTHERS,), whole_words=True, adds_bos=True)
_TEKKEN = _LLAMA3._replace(patterns=(_CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,))
_PRE_TOKENIZERS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _PreTokenizer(_LLAMA3.patterns)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_WORDS + r"|\p{N}|" + _OTHERS,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer((r"\p{N}", _GPT2))),
    "gpt-2": _PreTokenizer((_GPT2,)),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "qwen35": _PreTokenizer(
        (_CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES,)
    ),
    "gpt-4o": _PreTokenizer(
        (rf"{_CASED_WORDS}(?:{_CONTRACTION})?" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,)
    ),
}


def chat_templates(file: GGUFFile) -> dict[str, str]:
    keys = [key for key in file.metadata if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]
    return {key[len(_TEMPLATE) + 1 :] or "default": file.value(key, str) for key in keys}


def has_vocabulary(file: GGUFFile) -> bool:
    return file.value(_KEY + "model", str, "none") not in ("none", "no_vocab")


def read_vocabulary(file: GGUFFile) -> "GGUFVocabulary":
    kinds = {"gpt2": _ByteLevel, "llama": _SentencePiece}
    if (model := file.value(_KEY + "model", str, "none")) not in kinds:
        raise Unsupported(f"model: expected {_KEY}model to be gpt2 or llama in {file.name}, got {model!r:.80}")
    return kinds[model](file)


class GGUFVocabulary(Vocabulary):
    """What the two kinds of tokenizer share. Unused tokens only pad the vocabulary, so they have no text."""

    def __init__(self, file: GGUFFile, default_ids: dict[str, int], adds_bos: bool) -> None:
        tokenizers = models_extra("tokenizers")
        self._tokens = file.values(_KEY + "tokens", str)
        types = self._for_each_token(file, "token_type", _NORMAL)
        self._ids = {token: id_ for id_, token in enumerate(self._tokens) if types[id_] != _UNUSED}
        named = {
            name: file.value(f"{_KEY}{key}_token_id", int, default_ids.get(name)) for name, key in _SPECIAL.items()
        }
        named = {name: id_ for name, id_ in named.items() if id_ is not None and 0 <= id_ < len(types)}
        ends = [named.get(name) for name in ("eos", "eot", "eom")] + [self._ids.get(token) for token in _ENDS]
        ends += [id_ for id_ in map(self._ids.get, _ENDS_IF_CONTROL) if id_ is not None and types[id_] == _CONTROL]
        if all(token in self._ids for token in _HARMONY_ENDS):
            ends = [id_ for id_ in ends if id_ != self._ids.get("<|end|>")] + [self._ids[t] for t in _HARMONY_ENDS]
        self.end_ids = [id_ for id_ in ends if id_ is not None]
        self._first, self._last = (
            [named[name]] if name in named and file.value(f"{_KEY}add_{name}_token", bool, default) else []
            for name, default in (("bos", adds_bos), ("eos", False))
        )
        # These are found in the text before it is split. Each says whether decoding may skip it.
        self._added = {
            token: types[id_] != _USER_DEFINED or id_ in self.end_ids
            for token, id_ in self._ids.items()
            if token and (types[id_] in (_UNKNOWN, _CONTROL, _USER_DEFINED) or id_ in self.end_ids)
        }
        backend = self._backend(file, tokenizers)
        backend.add_tokens([tokenizers.AddedToken(t, special=s, normalized=False) for t, s in self._added.items()])
        super().__init__(backend, {f"{name}_token": self._tokens[id_] for name, id_ in named.items()})

    def _backend(self, file: GGUFFile, tokenizers: Any) -> Any:
        raise NotImplementedError

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = self._text_ids(text)
        return [*self._first, *ids, *self._last] if add_special_tokens else ids

    def _text_ids(self, text: str) -> list[int]:
        return super()._encode(text, add_special_tokens=False)

    def _for_each_token(self, file: GGUFFile, key: str, default: float) -> list[Any]:
        values = file.values(_KEY + key, type(default), [default] * len(self._tokens))
        if len(values) != len(self._tokens):
            raise InvalidInput(f"model: expected one of {_KEY}{key} for each token in {file.name}; {DAMAGED}")
        return values


class _ByteLevel(GGUFVocabulary):
    def __init__(self, file: GGUFFile) -> None:
        if (name := file.value(_KEY + "pre", str, None)) not in _PRE_TOKENIZERS:
            raise Unsupported(
                f"model: expected a pre-tokenizer ({_KEY}pre) among {', '.join(_PRE_TOKENIZERS)} in {file.name}, "
                f"got {name!r:.80}"
            )
        self._pre_tokenizer = _PRE_TOKENIZERS[name]
        super().__init__(file, {}, self._pre_tokenizer.adds_bos)

    def _backend(self, file: GGUFFile, tokenizers: Any) -> Any:
        merges, steps = (
            [merge.partition(" ")[::2] for merge in file.values(_KEY + "merges", str)],
            tokenizers.pre_tokenizers,
        )
        if broken := [pair for pair in merges if not self._ids.keys() >= {*pair, "".join(pair)}]:
            raise InvalidInput(f"model: {file.name} merges {broken[0]}, which its tokens lack; {DAMAGED}")
        model = tokenizers.models.BPE(self._ids, merges, ignore_merges=self._pre_tokenizer.whole_words)
        splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in self._pre_tokenizer.patterns]
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
        backend.decoder = tokenizers.decoders.ByteLevel()
        return backend


class _SentencePiece(GGUFVocabulary):
    """The backend only decodes: its merges have a fixed order, where pairs of equal score must join from the left."""

    def __init__(self, file: GGUFFile) -> None:
        self._space = "▁" if file.value(_KEY + "add_space_prefix", bool, True) else ""
        super().__init__(file, {"unk": 0, "bos": 1, "eos": 2}, adds_bos=True)
        self._scores = self._for_each_token(file, "scores", 0.0)
        # No key says that Phi-3's added tokens take in the white space after them, so llama.cpp goes by the name.
        is_phi3 = re.search("phi-?3", file.value("general.name", str, ""), re.IGNORECASE)
        self._stripping = self._added.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()
        longest_first = sorted(self._added, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _backend(self, file: GGUFFile, tokenizers: Any) -> Any:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(self._ids, []))
        backend.decoder = sentencepiece_decoder(strips_space=bool(self._space))
        return backend

    def _text_ids(self, text: str) -> list[int]:
        ids, fragments = [], self._added_pattern.split(text)
        for index, fragment in enumerate(fragments):
            if index % 2:
                ids.append(self._ids[fragment])
                if fragment in self._stripping:
                    fragments[index + 1] = fragments[index + 1].lstrip(string.whitespace)
            elif fragment:
                for piece in self._pieces(self._space + fragment.replace(" ", "▁")):
                    tokens = [piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
                    ids += [self._ids[token] for token in tokens]
        return ids

    def _pieces(self, text: str) -> Iterator[str]:
        """From single characters, keep joining the two neighbours that make the token of the highest score."""
        end_of = {start: start + 1 for start in range(len(text))}
        start_of = {end: start for start, end in end_of.items()}
        pairs: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if middle in start_of and middle in end_of:
                start, end = start_of[middle], end_of[middle]
                if (id_ := self._ids.get(text[start:end])) is not None:
                    heapq.heappush(pairs, (-self._scores[id_], start, middle, end))

        for middle in range(1, len(text)):
            offer(middle)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if end_of.get(start) == middle and end_of.get(middle) == end:
                del end_of[middle], start_of[middle]
                end_of[start], start_of[end] = end, start
                offer(start)
                offer(end)
        return (text[start:end] for start, end in end_of.items())
