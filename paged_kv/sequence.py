"""What a ledger knows of one sequence."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from baracuda.layouts import Int32s

from .prefix import Salt


@dataclass(slots=True, eq=False)
class SequenceState:
    """A sequence holds exactly the pages that its length reaches."""

    pages: array[int]
    length: int = 0
    salt: Salt = None
    published: int = 0  # leading pages already offered to the prefix index
    unwritten: set[int] = field(default_factory=set)  # starts of the reservations that some layer still lacks
    layer_lengths: tuple[int, ...] | None = None  # only while appends of single layers have left the layers uneven

    def written(self) -> int:
        return min([self.length, *self.unwritten, *(self.layer_lengths or ())])

    def length_in(self, layer: int) -> int:
        return self.length if self.layer_lengths is None else self.layer_lengths[layer]

    def set_layer_lengths(self, lengths: Iterable[int]) -> None:
        clipped = tuple(min(length, self.length) for length in lengths)
        self.layer_lengths = clipped if min(clipped) < self.length else None

    def copy(self) -> SequenceState:
        pages, unwritten = self.pages[:], set(self.unwritten)
        return SequenceState(pages, self.length, self.salt, self.published, unwritten, self.layer_lengths)


def joined_pages(states: Iterable[SequenceState]) -> Int32s:
    return np.frombuffer(b"".join([state.pages for state in states]), np.int32)
