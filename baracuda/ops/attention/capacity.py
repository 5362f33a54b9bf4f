"""The room that a plan reserves, so that no update within its capacities moves a buffer or changes a launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import InvalidInput
from ...layouts import whole_number
from . import balance
from .batch import Batch
from .family import Family
from .spec import MAX_LENGTH, Options, Spec
from .work import HEADER_WORDS, ITEM_FIELDS, Extent, slot_bytes

# Room for masks, beyond twice what the first one took. An update whose masks need more raises.
_MASK_WORDS = 1 << 22
# No capacity counts ragged keys. There is room for this many, or for twice the first batch's.
_RAGGED_KEYS = 1 << 22
# Room for shared prefixes, in query tokens a sequence. An update that finds more attends without sharing.
_SHARED_TOKENS = 4
# Room for the splits that a software adapter's bound on a block forces. A batch that needs more would take minutes.
_FORCED_BYTES = 32 << 20


@dataclass(frozen=True)
class Capacity:
    seqs: int
    q_tokens: int
    # Page ids in the whole table.
    pages: int

    @classmethod
    def given(cls, op: str, batch: Batch, max_seqs: Any, max_q_tokens: Any, max_pages: Any) -> "Capacity | None":
        """One that is left out is as large as the first batch needs."""
        if max_seqs is None and max_q_tokens is None and max_pages is None:
            return None
        if batch.table is None and max_pages is not None:
            raise InvalidInput(f"{op}: expected no max_pages for keys that are not paged, got {max_pages}")
        seqs = len(batch.q_lens) if max_seqs is None else whole_number(op, "max_seqs", max_seqs)
        queries = max(batch.total_queries, seqs) if max_q_tokens is None else max_q_tokens
        listed = 0 if batch.pages is None else batch.pages.size
        pages = listed if max_pages is None else whole_number(op, "max_pages", max_pages)
        on_device = batch.table is not None and batch.table.on_device
        queries = whole_number(op, "max_q_tokens", queries)
        if max(seqs, queries, pages) > MAX_LENGTH:
            raise InvalidInput(f"{op}: expected capacities of at most {MAX_LENGTH}, got {max(seqs, queries, pages)}")
        return cls(seqs, queries, max(pages, listed) if on_device else pages)

    def check(self, op: str, batch: Batch) -> None:
        for name, most, needed in (
            ("max_seqs", self.seqs, len(batch.q_lens)),
            ("max_q_tokens", self.q_tokens, batch.total_queries),
            ("max_pages", self.pages, 0 if batch.pages is None else batch.pages.size),
        ):
            if needed > most:
                raise InvalidInput(f"{op}: expected a batch within the plan's {name}={most}, got {needed}")

    def extent(self, spec: Spec, options: Options, families: Sequence[Family], first: Extent, batch: Batch) -> Extent:
        """`first` is the extent of the first `batch`."""
        keys = int(batch.kv_lens.sum())
        keys = min(self.pages * spec.page_size if spec.page_size else max(2 * keys, _RAGGED_KEYS), MAX_LENGTH)
        shared = min(_SHARED_TOKENS * self.seqs, 2 * self.q_tokens) if options.cascade else 0
        segments, queries = self.seqs * (2 if options.cascade else 1), self.q_tokens + shared
        blocks, slots, fewest_tokens = [], 2 * shared, 1
        words = HEADER_WORDS + 64 + self.pages + self.seqs + 4 * (queries + self.q_tokens)
        for family in families:
            tiles = min(segments, queries // fewest_tokens)
            if family is families[-1]:
                tiles = min(tiles + queries // family.tokens, queries)
            # Only the last family cuts a sequence into several tiles.
            tiles_a_sequence = -(-queries // family.tokens) if family is families[-1] else 1
            tile_tokens = max(min(family.tokens, queries), 1)
            if not options.batch_invariant:
                pieces, ways = min(balance.most_pieces(family), balance.MAX_SPLITS * tiles), balance.MAX_SPLITS
            else:
                ways = 0 if family.matrix_bound else balance.INVARIANT_SPLITS
                span = min(balance.INVARIANT_KEYS, family.most_span * family.keys)
                pieces = ways * tiles
                if batch.device_lengths is None:
                    pieces = min(pieces, 2 * (keys // span + 1) * tiles_a_sequence)
            forced = 2 * (keys // (family.keys * family.most_span)) * tiles_a_sequence
            forced = min(forced, _FORCED_BYTES // (tile_tokens * slot_bytes(spec)))
            slots += min(pieces * tile_tokens, queries * ways) + forced * tile_tokens
            pieces += forced
            blocks.append((tiles + pieces) * family.blocks_an_item)
            words += (tiles + pieces) * len(ITEM_FIELDS)
            if spec.masked:
                pattern = (family.tokens + 1) * -(-family.keys // 32)
                words += min(tiles * (keys // family.keys + 1) * (2 + pattern), _MASK_WORDS) + 2 * first.words
            fewest_tokens = family.tokens + 1
        if spec.positions:
            words += self.q_tokens + keys
        blocks = [max(pair) for pair in zip(blocks, first.blocks, strict=True)]
        return Extent(tuple(blocks), self.q_tokens, max(slots, first.slots), max(words, first.words))


def rounded_up(needed: Extent) -> Extent:
    """For a plan with no capacities: a little slack, so that most updates leave its launches as they are."""

    def up(n: int) -> int:
        return n + -n % (1 << max(n.bit_length() - 3, 0))

    return Extent(tuple(map(up, needed.blocks)), up(needed.merges), up(needed.slots), up(needed.words))
