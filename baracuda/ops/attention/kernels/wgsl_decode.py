"""WGSL attention for a few query rows, bound by reading K and V."""

from collections.abc import Iterator
from dataclasses import dataclass

from ....arithmetic import ceil_div
from ....backends import Limits
from ....dtypes import I8
from ..spec import Spec
from .family import AttentionKernel, Family
from .wgsl import QUAD_BYTES, SPARE_ITERATIONS, WORD_BYTES, first_that_fits, lanes_for

NAME = "decode"


@dataclass(frozen=True)
class DecodeTile:
    """See decode.wgsl.j2. A workgroup has a thread for each key."""

    spec: Spec
    rows: int
    keys: int
    k_lanes: int
    # The loads that a thread has in flight.
    loads: int

    @property
    def parts(self) -> int:
        """V's columns are cut into so many parts, each with a workgroup that works out the scores again."""
        return ceil_div(self.spec.v_head_dim, 8 * self.v_lanes)

    @property
    def threads(self) -> int:
        return self.keys

    @property
    def has_few_registers(self) -> bool:
        return self.rows == 4 and max(self.q_octets, self.v_lanes) <= self.loads

    @property
    def interleaved(self) -> bool:
        """Whether loads go out one by one amid the arithmetic, of which 8-bit keys have the most for each byte."""
        return self.spec.kv_dtype.itemsize == 1

    @property
    def lazy_rescale(self) -> bool:
        """Whether row_max is raised only once it is far exceeded. That pays only where decoding costs most."""
        return self.spec.kv_dtype == I8

    @property
    def v_lanes(self) -> int:
        return min(lanes_for(self.spec.v_head_dim), self.keys)

    @property
    def q_octets(self) -> int:
        return ceil_div(self.spec.head_dim, 8 * self.k_lanes) * self.k_lanes

    @property
    def k_batch(self) -> int:
        """The octets of each of its keys that a thread loads together."""
        rounds = self.q_octets // self.k_lanes
        return max(n for n in range(1, max(self.loads // self.k_lanes, 1) + 1) if rounds % n == 0)

    @property
    def v_batch(self) -> int:
        return min(self.loads, self.v_lanes)

    @property
    def exchange_quads(self) -> int:
        return max(self.rows // 4 * (8 * self.q_octets + self.k_lanes * (self.keys + 1)), 4 * self.keys)

    @property
    def shared_bytes(self) -> int:
        exchange, probs = QUAD_BYTES * self.exchange_quads, QUAD_BYTES * self.rows // 4 * self.keys
        k_rows = keeps = WORD_BYTES * self.keys
        v_rows, raised = 2 * k_rows, WORD_BYTES * self.lazy_rescale * self.keys // self.v_lanes
        return exchange + probs + k_rows + v_rows + keeps + raised

    @property
    def iterations_per_key_tile(self) -> int:
        k_batches, v_batches = self.q_octets // (self.k_lanes * self.k_batch), self.v_lanes // self.v_batch
        return SPARE_ITERATIONS + k_batches + (self.rows // 4 + 1) * v_batches


def _tiles(spec: Spec, limits: Limits) -> Iterator[DecodeTile]:
    for rows in (8, 4) if spec.group > 4 else (4,):
        if limits.software:
            yield DecodeTile(spec, rows, 64, k_lanes=1, loads=1)
            continue
        k_lanes = min(16 // rows, lanes_for(min(spec.head_dim, spec.v_head_dim)))
        for keys in (128, 64):
            yield DecodeTile(spec, rows, keys, k_lanes, loads=8 if spec.kv_dtype.itemsize == 4 else 16)


def _families(spec: Spec, limits: Limits) -> list[Family]:
    return [first_that_fits(NAME, spec, limits, _tiles(spec, limits))]


KERNEL = AttentionKernel(NAME, "wgpu", _families)
