"""How long attention takes on a device, and how `chunked_attention` would cut it."""

import bisect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ... import backends
from ...backends import HOST
from ...errors import InvalidInput
from ...layouts import whole_number
from . import calibration, host
from .batch import Batch, make_batch
from .cutting import check_count, equal_parts, whole_ms
from .passes import Pass
from .planner import DEFAULT_MAX_MS, FILL, Planner
from .schedule import schedule
from .spec import MAX_LENGTH, Options, Spec, positive_number

# macOS's, the shortest among the desktops.
WATCHDOG_MS = 1000.0
_LONGEST_SEARCHED = 1 << 20
_FEWEST_HOST_QUERIES = 32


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
        op, self.device = "AttentionTimeModel", backends.device(device)
        chosen = Options.parse(op, options)
        if chosen.cascade:
            raise InvalidInput(f"{op}: expected no cascade, since its keys are not paged")
        self._spec = Spec.parse(op, chosen, num_heads, num_kv_heads, head_dim, v_head_dim, dtype, kv_dtype, 0)
        self._planner = Planner(op, self.device, chosen, kernel, always_timed=True)

    def chunk_plan(
        self, q_len: int, kv_len: int | None = None, *, batch: int = 1, max_ms: float = DEFAULT_MAX_MS
    ) -> ChunkPlan:
        """What `chunked_attention` does with this problem. With no `kv_len`, there are as many keys as queries."""
        spec, problem = self._spec, self._batch(q_len, kv_len, batch)
        planner = replace(self._planner, max_ms=positive_number(self._planner.op, "max_ms", max_ms))
        if self.device is HOST:
            passes, _ = host_passes(planner, spec, problem)
            return ChunkPlan(tuple(Chunk("numpy", one.size, one.ms) for one in passes), 0)
        work, waiting = planner.plan(spec, planner.kernels(spec), problem, []), calibration.wait_ms(self.device)
        chunks = [Chunk(work.kernel_name(one), one.size, one.ms + waiting) for one in work.passes]
        return ChunkPlan(tuple(chunks), work.partial_bytes(spec))

    def estimate_ms(self, q_len: int, kv_len: int | None = None, *, batch: int = 1) -> float:
        """The time of the problem in a single pass."""
        spec, options, problem = self._spec, self._planner.options, self._batch(q_len, kv_len, batch)
        if self.device is HOST:
            return host.total_scores(options, problem) * calibration.host_score_ms(spec)
        kernels = self._planner.kernels(spec)
        # A bound on a block's length would only make the list longer.
        families = [replace(family, most_span=MAX_LENGTH) for family in kernels.families]
        planned = schedule(spec, options, families, problem)
        pace = calibration.measure_pace(self.device, spec, kernels, planned.extent.blocks)
        merging = planned.extent.slots * pace.slot_ms
        return sum(map(whole_ms, planned.spans, families, pace.step_ms)) + merging + calibration.wait_ms(self.device)

    def risks_timeout(
        self, q_len: int, kv_len: int | None = None, *, batch: int = 1, watchdog_ms: float = WATCHDOG_MS
    ) -> bool:
        """Whether a single pass could outlast the watchdog, allowing for the model's error."""
        allowed = FILL * positive_number(self._planner.op, "watchdog_ms", watchdog_ms)
        return self.estimate_ms(q_len, kv_len, batch=batch) > allowed

    def longest_single_pass(self, max_ms: float = DEFAULT_MAX_MS, *, batch: int = 1) -> int:
        """The most tokens that can attend to themselves within `max_ms`, with the same allowance. At most 2**20."""
        op, options = self._planner.op, self._planner.options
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
        op, options = self._planner.op, self._planner.options
        seqs, queries = whole_number(op, "batch", batch), whole_number(op, "q_len", q_len)
        keys = queries if kv_len is None else whole_number(op, "kv_len", kv_len)
        positions = options.q_positions, options.kv_positions
        return make_batch(op, self.device, [keys] * seqs, [queries] * seqs, options.mask, *positions, dense=True)


def host_passes(planner: Planner, spec: Spec, batch: Batch) -> tuple[list[Pass], int]:
    """Runs of the cpu version's steps, and the queries in a step."""
    score_ms, tile = calibration.host_score_ms(spec), host.QUERY_TILE
    query_ms = score_ms * min(host.KEY_TILE, batch.most_keys)
    while tile > _FEWEST_HOST_QUERIES and 2 * tile * query_ms > planner.pass_ms and not planner.options.batch_invariant:
        tile //= 2
    with planner.naming_errors():
        scores_a_pass = max(planner.pass_ms / score_ms, tile * host.KEY_TILE)
        check_count(int(host.total_scores(planner.options, batch) / scores_a_pass))
        parts = equal_parts(host.step_scores(planner.options, batch, tile) * score_ms, planner.pass_ms)
    return [Pass(0, first, end - first, ms) for first, end, ms in parts], tile
