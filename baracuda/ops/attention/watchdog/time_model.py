"""How long attention takes on a device, and how `chunked_attention` would cut it."""

import bisect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .... import backends
from ....backends import HOST
from ....errors import InvalidInput
from ....layouts import whole_number
from .. import host
from ..batch import Batch, make_batch
from ..kernels import KernelSet, choose_kernels
from ..schedule.on_host import schedule_on_host
from ..schedule.tile_scheduler import TileScheduler
from ..spec import MAX_LENGTH, Options, Spec, positive_number
from ..work_list import partial_bytes
from . import calibration
from .cutting import DEFAULT_MAX_MS, FILL, Problem, check_count, equal_parts, timed_passes, whole_ms

_OP = "AttentionTimeModel"
# macOS's, the shortest among the desktops.
WATCHDOG_MS = 1000.0
_MAX_BATCH = 2**24
_LONGEST_SEARCHED = 1 << 20
_MIN_HOST_QUERIES = 32


class Chunk(NamedTuple):
    """One submit: `size` workgroups of a kernel, rows of the merge, or tiles on the cpu."""

    kernel: str
    size: int
    estimated_ms: float


@dataclass(frozen=True)
class ChunkPlan:
    chunks: tuple[Chunk, ...]
    workspace_bytes: int

    @property
    def estimated_ms(self) -> float:
        return sum(chunk.estimated_ms for chunk in self.chunks)

    @property
    def longest_ms(self) -> float:
        return max((chunk.estimated_ms for chunk in self.chunks), default=0.0)


class AttentionTimeModel:
    """Estimates for `attention` with these heads and options. The device is measured on first use, once a process."""

    def __init__(
        self,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: Any,
        kv_dtype: Any = None,
        v_head_dim: int | None = None,
        kernel: str | None = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        op, self.device = _OP, backends.device(device)
        chosen = Options.parse(op, options)
        if chosen.cascade:
            raise InvalidInput(f"{op}: expected no cascade, since its keys are not paged")
        self._spec = Spec.parse(op, chosen, num_heads, num_kv_heads, head_dim, v_head_dim, dtype, kv_dtype, 0)
        self._options, self._forced = chosen, None if kernel is None else str(kernel)

    def chunk_plan(
        self, q_len: int, kv_len: int | None = None, *, batch: int = 1, max_ms: float = DEFAULT_MAX_MS
    ) -> ChunkPlan:
        """What `chunked_attention` does with this problem. With no `kv_len`, there are as many keys as queries."""
        spec, options, made = self._spec, self._options, self._batch(q_len, kv_len, batch)
        max_ms = positive_number(_OP, "max_ms", max_ms)
        if self.device is HOST:
            parts, _ = host_chunks(_OP, spec, options, made, max_ms)
            return ChunkPlan(tuple(Chunk("numpy", end - first, ms) for first, end, ms in parts), 0)
        scheduler, kernels, waiting = TileScheduler(_OP, self.device), self._kernels(), calibration.wait_ms(self.device)
        problem = Problem(scheduler, spec, options, kernels, made, max_ms, always_timed=True)
        _, extent, passes = timed_passes(problem, *scheduler.schedule(spec, options, kernels.families, made))
        chunks = [Chunk(one.kernel_name(kernels), one.size, one.share * FILL * max_ms + waiting) for one in passes]
        return ChunkPlan(tuple(chunks), extent.partials * partial_bytes(spec))

    def estimate_ms(self, q_len: int, kv_len: int | None = None, *, batch: int = 1) -> float:
        """The time of the problem in a single pass."""
        spec, options, problem = self._spec, self._options, self._batch(q_len, kv_len, batch)
        if self.device is HOST:
            return host.total_scores(options, problem) * calibration.host_score_ms(spec)
        kernels = self._kernels()
        # A bound on a block's length would only make the list longer.
        families = [replace(family, max_span=MAX_LENGTH) for family in kernels.families]
        schedule = schedule_on_host(self.device, spec, options, families, problem)
        pace = calibration.measure_pace(self.device, spec, kernels, schedule.extent.blocks)
        merging = schedule.extent.partials * pace.partial_ms
        return (
            sum(map(whole_ms, schedule.spans, families, pace.key_tile_ms)) + merging + calibration.wait_ms(self.device)
        )

    def risks_timeout(
        self, q_len: int, kv_len: int | None = None, *, batch: int = 1, watchdog_ms: float = WATCHDOG_MS
    ) -> bool:
        """Whether a single pass could outlast the watchdog, allowing for the model's error."""
        allowed = FILL * positive_number(_OP, "watchdog_ms", watchdog_ms)
        return self.estimate_ms(q_len, kv_len, batch=batch) > allowed

    def longest_single_pass(self, max_ms: float = DEFAULT_MAX_MS, *, batch: int = 1) -> int:
        """The most tokens that can attend to themselves within `max_ms`, with the same allowance. At most 2**20."""
        op, options = _OP, self._options
        if options.mask is not None or options.has_positions:
            raise InvalidInput(f"{op}: expected no mask or positions in a search over lengths, which they fix")
        max_ms = positive_number(op, "max_ms", max_ms)

        def too_long(tokens: int) -> bool:
            return self.risks_timeout(tokens, batch=batch, watchdog_ms=max_ms)

        high = 1
        while high < _LONGEST_SEARCHED and not too_long(high):
            high *= 2
        return high // 2 + bisect.bisect(range(high // 2 + 1, high + 1), False, key=too_long)

    def _batch(self, q_len: int, kv_len: int | None, batch: int) -> Batch:
        op, options = _OP, self._options
        seqs, queries = whole_number(op, "batch", batch), whole_number(op, "q_len", q_len)
        if seqs > _MAX_BATCH:
            raise InvalidInput(f"{op}: expected a batch of at most {_MAX_BATCH} sequences, got {seqs}")
        keys = queries if kv_len is None else whole_number(op, "kv_len", kv_len)
        made = make_batch(op, self.device, [keys] * seqs, [queries] * seqs, options, dense=True)
        assert isinstance(made, Batch)
        return made

    def _kernels(self) -> KernelSet:
        return choose_kernels(_OP, self._spec, self.device.limits, self._forced)


def host_chunks(
    op: str, spec: Spec, options: Options, batch: Batch, max_ms: float
) -> tuple[list[tuple[int, int, float]], int]:
    """(first, end, ms) of runs of the cpu version's tiles, and the queries in a tile."""
    score_ms, tile, pass_ms = calibration.host_score_ms(spec), host.QUERY_TILE, FILL * max_ms
    query_ms = score_ms * min(host.KEY_TILE, batch.max_kv_len)
    while tile > _MIN_HOST_QUERIES and 2 * tile * query_ms > pass_ms and not options.batch_invariant:
        tile //= 2
    check_count(op, int(host.total_scores(options, batch) / max(pass_ms / score_ms, tile * host.KEY_TILE)))
    scores = np.concatenate([np.zeros(0), *host.tile_scores(options, batch, tile)])
    return equal_parts(op, scores * score_ms, pass_ms), tile
