"""The shapes of the WGSL attention kernels' tiles, and what each takes of workgroup memory and of loop passes."""

from dataclasses import dataclass

from ...dtypes import I8
from .spec import Spec

_QUAD_BYTES = 16
# For the step itself, and the last pass of each inner loop, which only finds that it has ended.
_SPARE_PASSES = 8


def lanes_for(dim: int) -> int:
    """The power of two of threads that covers a row with eight elements each."""
    return 1 << (dim // 8 - 1).bit_length()


@dataclass(frozen=True)
class DecodeTile:
    """See decode.wgsl.j2. A workgroup has a thread for each key."""

    spec: Spec
    rows: int
    keys: int
    k_lanes: int
    # The loads that a thread has in flight.
    loads: int

    template = "attention/decode"
    parts = 1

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
    def lazy_top(self) -> bool:
        """Whether a row's top is raised only once it is far exceeded. That pays only where decoding costs most."""
        return self.spec.kv_dtype == I8

    @property
    def v_lanes(self) -> int:
        return lanes_for(self.spec.v_head_dim)

    @property
    def q_octets(self) -> int:
        return -(-self.spec.head_dim // (8 * self.k_lanes)) * self.k_lanes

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
        words = 4 * self.keys + self.lazy_top * self.keys // self.v_lanes
        return _QUAD_BYTES * (self.exchange_quads + self.rows // 4 * self.keys) + 4 * words

    @property
    def passes_a_step(self) -> int:
        k_batches, v_batches = self.q_octets // (self.k_lanes * self.k_batch), self.v_lanes // self.v_batch
        return _SPARE_PASSES + k_batches + (self.rows // 4 + 1) * v_batches


@dataclass(frozen=True)
class PrefillTile:
    """See prefill.wgsl.j2."""

    spec: Spec
    rows: int
    keys: int
    across: int
    unrolled: bool

    template = "attention/prefill"
    slice = 16
    pad = 2

    @property
    def down(self) -> int:
        return min(self.rows // 4, 8)

    @property
    def unrolled_quads(self) -> int:
        return 2 if self.unrolled else 1

    @property
    def unrolled_keys(self) -> int:
        return 8 if self.unrolled else 1

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def has_few_registers(self) -> bool:
        return self.rows == 4 * self.down

    @property
    def parts(self) -> int:
        """V's columns are cut into so many parts, each with a workgroup that works out the scores again."""
        return -(-self.spec.v_head_dim // (8 * self.across))

    @property
    def left_quads(self) -> int:
        return max(self.slice // 4 * (self.rows + self.pad), self.slice * (self.rows // 4 + self.pad))

    @property
    def right_quads(self) -> int:
        return max(self.slice // 4 * (self.keys + self.pad), self.across * max(2 * self.slice, self.rows // 4))

    @property
    def shared_bytes(self) -> int:
        spec = self.spec
        key_words = 3 + spec.positions + (spec.k_token_scales is not None) + (spec.v_token_scales is not None)
        row_words = 2 + spec.positions + spec.alibi
        return _QUAD_BYTES * (self.left_quads + self.right_quads) + 4 * (key_words * self.keys + row_words * self.rows)

    @property
    def passes_a_step(self) -> int:
        slices = -(-self.spec.head_dim // self.slice) + self.keys // self.slice
        products = self.spec.head_dim // (4 * self.unrolled_quads) + self.keys // self.unrolled_keys
        return _SPARE_PASSES + 2 * slices + products + self.across


Tile = DecodeTile | PrefillTile
