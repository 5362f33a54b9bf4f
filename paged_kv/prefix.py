"""The prefix cache's index: which page holds these tokens, after that history, under this salt."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from baracuda.errors import InvalidInput
from baracuda.layouts import Int32s, checked_int32, integer_array

Salt = str | bytes | int | None


def token_array(op: str, tokens: Any) -> array[int]:
    return array("i", checked_int32(op, "token ids", integer_array(op, "token ids", tokens)).tobytes())


class TokenChain:
    """A sequence's token ids, which may grow, and the index key of each full page of them.

    A key is the SHA-256 of the previous key (of the salt, for the first page) followed by the page's tokens in
    full, so that finding it in a dictionary also confirms the hit.
    """

    __slots__ = ("_keys", "_page_size", "_salt", "tokens")

    def __init__(self, op: str, tokens: Any, salt: Salt, page_size: int) -> None:
        if not isinstance(salt, Salt):
            raise InvalidInput(f"{op}: expected salt to be a str, bytes, an int or None, got {salt!r}")
        self.tokens = token_array(op, tokens)
        self._page_size = page_size
        self._salt = b"salt" + repr(salt).encode()
        self._keys: list[bytes] = []

    def key(self, index: int) -> bytes:
        while len(self._keys) <= index:
            start = len(self._keys) * self._page_size
            parent = sha256(self._keys[-1] if self._keys else self._salt).digest()
            self._keys.append(parent + self.tokens[start : start + self._page_size].tobytes())
        return self._keys[index]

    def replace_from(self, position: int, tokens: Iterable[int]) -> None:
        del self._keys[position // self._page_size :]
        self.tokens[position:] = array("i", tokens)

    def reusable_pages(self) -> int:
        """The last token is always left to compute: its logits are what the caller is after."""
        return max(len(self.tokens) - 1, 0) // self._page_size


class PrefixIndex:
    def __init__(self) -> None:
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # unreferenced pages, least recently used first

    def match(self, chain: TokenChain) -> list[int]:
        """The pages of the longest indexed prefix."""
        pages = []
        for index in range(chain.reusable_pages()):
            page = self._page_of.get(chain.key(index))
            if page is None:
                break
            pages.append(page)
        return pages

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def page(self, key: bytes) -> int:
        return self._page_of[key]

    def accepts(self, key: bytes, page: int) -> bool:
        return key not in self._page_of and page not in self._key_of

    def add(self, key: bytes, page: int) -> None:
        self._key_of[page] = key
        self._page_of[key] = page

    def forget(self, page: int) -> None:
        if page in self._key_of:
            self._page_of.pop(self._key_of.pop(page), None)
            self.idle.pop(page, None)

    def retire(self, page: int) -> bool:
        """Takes a page that has lost its last reference, if it is indexed."""
        if page not in self._key_of:
            return False
        self.idle[page] = None
        return True

    def wake(self, page: int) -> None:
        del self.idle[page]

    def reclaim(self) -> int:
        page, _ = self.idle.popitem(last=False)
        self.forget(page)
        return page

    def exchanged(self, these: Int32s, those: Int32s) -> PrefixIndex:
        """A copy in which each of `these` pages has traded places with its partner in `those`."""
        new = PrefixIndex()
        if self._key_of:
            partner = dict(zip(these.tolist() + those.tolist(), those.tolist() + these.tolist(), strict=True))
            new._key_of, new._page_of = self._key_of.copy(), self._page_of.copy()
            moved = {partner[page]: new._key_of.pop(page) for page in partner if page in self._key_of}
            new._key_of.update(moved)
            new._page_of.update((key, page) for page, key in moved.items())
            new.idle = OrderedDict.fromkeys(map(partner.get, self.idle, self.idle))
        return new

    def rebuild(self, refs: array[int]) -> None:
        """Starts afresh from each page's key. Pages that were idle keep their order."""
        self._page_of = {key: page for page, key in self._key_of.items()}
        indexed = (page for page in (*self.idle, *self._key_of) if page in self._key_of)
        self.idle = OrderedDict.fromkeys(page for page in indexed if not refs[page])
