"""What a scheduler hands out: requests, steps and counts."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

from baracuda.layouts import Int32s, PageTable

from .prefix import Salt, TokenChain
from .slots import Slots, StateRows, WindowPages


class Request:
    """One prompt and what has been generated for it. It stays readable after the scheduler is done with it."""

    # The slots are public. The other attributes are the scheduler's.
    __slots__ = ("__dict__", "cached_tokens", "id", "max_length", "prompt_length", "seq", "state")

    def __init__(self, id: Hashable, chain: TokenChain, salt: Salt, max_length: int, rank: tuple[float, int]) -> None:
        self.id = id
        self.state: Literal["waiting", "running", "completed", "cancelled"] = "waiting"
        self.prompt_length = len(chain.tokens)
        self.max_length = max_length
        self.cached_tokens = 0  # what the prefix cache supplied when it last started
        self.seq = -1  # its sequence in the cache, while it runs
        self.chain = chain
        self.token_ids = chain.tokens
        self.salt = salt
        self.rank = rank  # the lowest is served first
        self.num_computed = 0
        self.reused_pages = False  # whether any of its starts took pages from the prefix cache
        self.stops: tuple[int, ...] = ()  # lengths at which a chunk must end, so that the state there can be reused

    @property
    def tokens(self) -> list[int]:
        return self.token_ids.tolist()

    @property
    def output(self) -> list[int]:
        return self.token_ids[self.prompt_length :].tolist()

    def __lt__(self, other: Request) -> bool:
        """Whether it is served first."""
        return self.rank < other.rank

    def __repr__(self) -> str:
        return f"Request({self.id!r}, {self.state}, {self.prompt_length} + {len(self.output)} tokens)"


@dataclass(frozen=True, eq=False)
class Step:
    """One forward pass. Its length is its number of requests, so an empty step is false."""

    request_ids: list[Hashable]
    seqs: list[int]
    q_lens: Int32s  # [requests] tokens to compute
    starts: Int32s  # [requests] position of the first of them
    tokens: Int32s  # [tokens] ids, packed in the order of the requests
    positions: Int32s  # [tokens]
    slots: Slots  # [tokens] for `cache.write`
    table: PageTable  # includes this step's tokens
    sample_ids: list[Hashable]  # the requests that reach their last known token, and so get a new one
    sample_rows: Int32s  # the rows of `tokens` whose logits they sample from
    preempted: list[Hashable]  # sent back to wait, to free pages for this step
    num_drafts: Int32s | None = None  # for each of `sample_ids`, the drafts that follow its row; None if none has any

    @property
    def windows(self) -> Mapping[int, WindowPages]:
        """The table and slots of the layers of each window."""
        return self.slots.windows

    @property
    def states(self) -> StateRows | None:
        return self.slots.states

    def __len__(self) -> int:
        return len(self.request_ids)


@dataclass(frozen=True)
class SchedulerCounts:
    """`waiting` and `running` are of now; the others are totals."""

    waiting: int
    running: int
    completed: int
    cancelled: int
    preemptions: int
    steps: int
    cached_tokens: int
