"""What a plan reserves, so that no update within its capacities moves a buffer or changes a launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....arithmetic import ceil_div, round_up
from ....errors import InvalidInput
from ....layouts import whole_number
from ..batch import Batch, DeviceBatch
from ..kernels.family import Family
from ..spec import MAX_LENGTH, Options, Spec
from ..work_list import ITEM_FIELDS, MERGE_WORDS, Extent, header_words, partial_bytes
from . import balance

# For masks, beyond twice what the first one took. An update whose masks need more raises.
_MASK_WORDS = 1 << 22
# No capacity counts ragged keys. This many are allowed for, or twice the first batch's.
_RAGGED_KEYS = 1 << 22
# For shared prefixes, in query tokens a sequence. An update that finds more attends without sharing.
_SHARED_TOKENS = 4
# For the splits that a software adapter's bound on a block forces. A batch that needs more would take minutes.
_FORCED_BYTES = 32 << 20
# The scheduling kernel's inputs and scratch take at most this many words for a family, a sequence or a query tile.
_SCHEDULING_WORDS = 32


class FamilyBounds(NamedTuple):
    """The most that any batch can give a family: query tiles, and the items and partial results of the split ones."""

    tiles: int
    pieces: int
    # The part of `pieces` that is for `max_span`.
    forced: int
    partials: int

    @property
    def items(self) -> int:
        return self.tiles + self.pieces


@dataclass(frozen=True)
class Capacity:
    seqs: int
    q_tokens: int
    # Page ids in the whole table.
    pages: int

    @classmethod
    def given(cls, op: str, batch: Batch | DeviceBatch, max_seqs: Any, max_q_tokens: Any, max_pages: Any) -> "Capacity":
        """One that is left out is as large as the first batch needs."""
        if batch.table is None and max_pages is not None:
            raise InvalidInput(f"{op}: expected no max_pages for keys that are not paged, got {max_pages}")
        seqs = batch.num_seqs if max_seqs is None else whole_number(op, "max_seqs", max_seqs)
        queries = max(batch.total_queries, seqs) if max_q_tokens is None else max_q_tokens
        listed = 0 if batch.pages is None else batch.pages.size
        pages = listed if max_pages is None else whole_number(op, "max_pages", max_pages)
        on_device = batch.table is not None and batch.table.on_device
        queries = whole_number(op, "max_q_tokens", queries)
        if max(seqs, queries, pages) > MAX_LENGTH:
            raise InvalidInput(f"{op}: expected capacities of at most {MAX_LENGTH}, got {max(seqs, queries, pages)}")
        return cls(seqs, queries, max(pages, listed) if on_device else pages)

    def check(self, op: str, batch: Batch | DeviceBatch) -> None:
        for name, limit, needed in (
            ("max_seqs", self.seqs, batch.num_seqs),
            ("max_q_tokens", self.q_tokens, batch.total_queries),
            ("max_pages", self.pages, 0 if batch.pages is None else batch.pages.size),
        ):
            if needed > limit:
                raise InvalidInput(f"{op}: expected a batch within the plan's {name}={limit}, got {needed}")

    def _keys(self, spec: Spec, batch: Batch | DeviceBatch) -> int:
        ragged = max(2 * int(batch.kv_lens.sum()) if isinstance(batch, Batch) else 0, _RAGGED_KEYS)
        return min(self.pages * spec.page_size if spec.page_size else ragged, MAX_LENGTH)

    def _shared_queries(self, options: Options) -> int:
        return min(_SHARED_TOKENS * self.seqs, 2 * self.q_tokens) if options.cascade else 0

    def bounds(
        self, spec: Spec, options: Options, families: Sequence[Family], batch: Batch | DeviceBatch
    ) -> list[FamilyBounds]:
        segments, queries = self.seqs * (2 if options.cascade else 1), self.q_tokens + self._shared_queries(options)
        keys, found, min_tokens = self._keys(spec, batch), [], 1
        for family in families:
            tiles, tiles_per_sequence = min(segments, queries // min_tokens), 1
            # Only the last family cuts a sequence into several tiles.
            if family is families[-1] and tiles:
                tiles, tiles_per_sequence = (
                    min(tiles + queries // family.tokens, queries),
                    ceil_div(queries, family.tokens),
                )
            tile_tokens = max(min(family.tokens, queries), 1)
            if not options.batch_invariant:
                pieces, ways = min(balance.max_pieces(family, tiles), balance.MAX_SPLITS * tiles), balance.MAX_SPLITS
            else:
                ways = 0 if family.matrix_bound else balance.INVARIANT_SPLITS
                span = min(balance.INVARIANT_KEYS, family.max_span * family.keys)
                pieces = ways * tiles
                if isinstance(batch, Batch):
                    pieces = min(pieces, 2 * (keys // span + 1) * tiles_per_sequence)
            forced = 2 * (keys // (family.keys * family.max_span)) * tiles_per_sequence if tiles else 0
            forced = min(forced, _FORCED_BYTES // (tile_tokens * partial_bytes(spec)))
            partials = min(pieces * tile_tokens, queries * ways) + forced * tile_tokens
            found.append(FamilyBounds(tiles, pieces + forced, forced, partials))
            min_tokens = family.tokens + 1
        return found

    def extent(
        self, spec: Spec, options: Options, families: Sequence[Family], first: Extent, batch: Batch | DeviceBatch
    ) -> Extent:
        """`first` is the extent of the first `batch`."""
        bounds, keys, shared = (
            self.bounds(spec, options, families, batch),
            self._keys(spec, batch),
            self._shared_queries(options),
        )
        words = header_words(len(families)) + self.pages + MERGE_WORDS * (2 * self.q_tokens + shared)
        words += _SCHEDULING_WORDS * (len(families) + 4 + self.seqs + sum(bound.tiles for bound in bounds))
        for family, bound in zip(families, bounds, strict=True):
            words += bound.items * len(ITEM_FIELDS)
            if spec.masked:
                pattern = (family.tokens + 1) * ceil_div(family.keys, 32)
                words += (
                    min(max(bound.tiles, self.seqs) * (keys // family.keys + 2) * (2 + pattern), _MASK_WORDS)
                    + 2 * first.words
                )
        if spec.positions:
            words += self.q_tokens + keys
        blocks = [
            max(bound.items * family.blocks_per_item, at_first)
            for family, bound, at_first in zip(families, bounds, first.blocks, strict=True)
        ]
        partials = 2 * shared + sum(bound.partials for bound in bounds)
        return Extent(tuple(blocks), self.q_tokens, max(partials, first.partials), max(words, first.words))


def rounded_up(needed: Extent) -> Extent:
    """For a plan with no capacities: a little slack, so that most updates leave its launches as they are."""

    def up(n: int) -> int:
        return round_up(n, 1 << max(n.bit_length() - 3, 0))

    return Extent(tuple(map(up, needed.blocks)), up(needed.merges), up(needed.partials), up(needed.words))
