"""How many tokens each request of a step gets, within the step's budget and the pools."""

from __future__ import annotations

import numpy as np

from baracuda.layouts import Int32s

from .group import NOTHING, Growth
from .ledger import PageLedger
from .requests import Request
from .slots import share_out, tokens_that_fit


def groups_have_room(ledger: PageLedger, running: list[Request], new: Request | None = None, reused: int = 0) -> bool:
    """Whether the window and state pools let every running request advance, and a new one with `reused` pages."""
    for group in ledger.groups:
        needed = sum(group.pages_to_run(group.held[r.seq], r.num_computed, len(r.token_ids)) for r in running)
        if new is not None:
            needed += group.pages_to_start(group.prefix(new.chain, reused) if reused else NOTHING, len(new.token_ids))
        if needed > group.allocator.free:
            return False
    return True


def chunk_lengths(ledger: PageLedger, batch: list[Request], backlogs: Int32s, budget: int) -> Int32s:
    """One token each, so that no decode waits for a prefill; the rest of the budget goes to those ahead."""
    more: np.ndarray = backlogs - 1
    if not more.any():
        return backlogs
    if ledger.recurrent is not None:
        for index in more.nonzero()[0]:
            start, stops = batch[index].num_computed, batch[index].stops
            more[index] = min([more[index], *(stop - start - 1 for stop in stops if stop > start)])
    more = share_out(more, budget - len(batch))
    for group in ledger.groups:
        more = group.affordable(_growth(batch, np.ones_like(more)), more, drafts=False)
    return more.astype(np.int32) + 1


def draft_lengths(
    ledger: PageLedger, batch: list[Request], q_lens: Int32s, proposed: list[int], budget: int, spare_pages: int
) -> Int32s | None:
    """Drafts take only the budget and the pages that known tokens leave. None if there are none."""
    if ledger.recurrent is not None and (q_lens > 1).any():
        return None  # only the token-by-token kernels keep a state for each draft, and they are slow on prompts
    wanted = [
        min(count, request.max_length - len(request.token_ids) - 1)
        if len(request.token_ids) - request.num_computed == 1
        else 0
        for request, count in zip(batch, proposed, strict=True)
    ]
    drafts, growth = share_out(np.array(wanted, np.int64), budget - int(q_lens.sum())), _growth(batch, q_lens)
    drafts = tokens_that_fit(growth.starts + q_lens, drafts, spare_pages, ledger.page_size)
    for group in ledger.groups:
        drafts = group.affordable(growth, drafts, drafts=True)
    return drafts.astype(np.int32) if drafts.any() else None


def _growth(batch: list[Request], counts: np.ndarray) -> Growth:
    starts = np.array([request.num_computed for request in batch], np.int64)
    return Growth([request.seq for request in batch], starts, counts, np.zeros_like(counts))
