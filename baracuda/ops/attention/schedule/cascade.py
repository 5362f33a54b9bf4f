"""Finding the prefixes that sequences of a page table share."""

from typing import Any, NamedTuple

import numpy as np

from ....arithmetic import ceil_div
from ....backends import HOST, Device
from ....dtypes import HostArray
from ....errors import InvalidInput
from ....layouts import PageTable, integer_array, whole_number
from ..batch import Batch, DeviceBatch
from ..spec import Options, Spec

# A level costs its sequences a partial result each, so it must be this long and save this many key reads.
_MIN_KEYS = 128
_MIN_SAVED = 1024


class Prefix(NamedTuple):
    """These sequences have the same keys in [start, end)."""

    seqs: HostArray
    start: int
    end: int


def shared_prefixes(op: str, device: Device, spec: Spec, options: Options, batch: Batch | DeviceBatch) -> list[Prefix]:
    if not options.cascade:
        return []
    table = batch.table
    # The cpu shares no work, so it has no need to see the pages.
    if table is not None and table.on_device and device is HOST:
        return []
    if table is None or table.on_device:
        raise InvalidInput(f"{op}: expected a PageTable on the host for cascade, got {table or 'none'}")
    stated = None if options.levels is None else _stated_prefixes(op, table, options.levels)
    # Masks, key positions and causal flags belong to single sequences, so with them no work can be shared.
    separate = batch.masks is not None or batch.kv_positions is not None or not isinstance(batch.causal, bool)
    if separate or options.batch_invariant or isinstance(batch, DeviceBatch):
        return []
    if stated is not None:
        return stated
    # A sequence whose own queries fill large tiles has nothing to gain.
    few = (batch.q_lens > 0) & (batch.q_lens * spec.group <= max(64, spec.group))
    return _find_prefixes(table, np.flatnonzero(few))


def _find_prefixes(table: PageTable, candidates: HostArray) -> list[Prefix]:
    """Walk the trie of the candidates' full pages. A level too small to pay is left to the levels below it."""
    full_pages, first, ids = table.lengths // table.page_size, table.indptr[:-1], table.indices
    found = []
    # Each entry: sequences, the pages that they are known to share, and the keys that levels already cover.
    stack = [(candidates, 0, 0)]
    while stack:
        seqs, depth, covered = stack.pop()
        seqs = seqs[full_pages[seqs] > depth]
        next_page = ids[first[seqs] + depth]
        pages, counts = np.unique(next_page, return_counts=True)
        for page in pages[counts > 1]:
            group = seqs[next_page == page]
            shared = depth + _common_pages(ids, first[group] + depth, int(full_pages[group].min()) - depth)
            end = shared * table.page_size
            pays = end - covered >= _MIN_KEYS and (end - covered) * (len(group) - 1) >= _MIN_SAVED
            if pays:
                found.append(Prefix(group, covered, end))
            stack.append((group, shared, end if pays else covered))
    return found


def _common_pages(ids: HostArray, starts: HostArray, limit: int) -> int:
    rows = np.lib.stride_tricks.sliding_window_view(ids, limit)[starts]
    differs = (rows != rows[0]).any(axis=0)
    return int(differs.argmax()) if differs.any() else limit


def _stated_prefixes(op: str, table: PageTable, levels: Any) -> list[Prefix]:
    """`levels` holds (sequences, shared tokens) pairs. A longer one's sequences lie within one shorter one's."""
    try:
        pairs = [(seqs, tokens) for seqs, tokens in levels]
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{op}: expected levels of (sequences, shared tokens), got {levels!r:.60}") from error
    stated = [(integer_array(op, "a level's sequences", s), whole_number(op, "shared tokens", n)) for s, n in pairs]
    covered, prefixes = np.zeros(len(table), np.int64), []
    for seqs, end in sorted(stated, key=lambda level: level[1]):
        if not len(seqs) or seqs.min() < 0 or seqs.max() >= len(table) or len(np.unique(seqs)) < len(seqs):
            raise InvalidInput(f"{op}: expected a level of distinct sequences below {len(table)}, got {seqs.tolist()}")
        pages = ceil_div(end, table.page_size)
        if table.lengths[seqs].min() < end or (
            pages and _common_pages(table.indices, table.indptr[seqs], pages) < pages
        ):
            raise InvalidInput(
                f"{op}: expected sequences {seqs.tolist()} to hold their first {end} keys in the same pages"
            )
        if np.ptp(covered[seqs]):
            raise InvalidInput(f"{op}: expected nested levels, but sequences {seqs.tolist()} lie in different ones")
        if end > covered[seqs[0]]:
            prefixes.append(Prefix(seqs.astype(np.int64), int(covered[seqs[0]]), end))
        covered[seqs] = end
    return prefixes
