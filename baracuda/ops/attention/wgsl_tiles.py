"""The shapes of the WGSL attention kernels' tiles, and what each takes of workgroup memory and of loop passes."""

from dataclasses import dataclass

from .spec import Spec

_QUAD_BYTES = 16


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
    v_when: int = 1
    k_when: int = 2
    i8: int = 2

    template = "attention/decode"
    parts = 1

    @property
    def threads(self) -> int:
        return self.keys

    @property
    def quads_a_thread(self) -> int:
        return self.rows // 4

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
        return _QUAD_BYTES * (self.exchange_quads + self.rows // 4 * self.keys) + 16 * self.keys

    @property
    def passes_a_step(self) -> int:
        return 8 + self.q_octets // (self.k_lanes * self.k_batch) + (self.rows // 4 + 1) * self.v_lanes // self.v_batch


@dataclass(frozen=True)
class PrefillTile:
    """See prefill.wgsl.j2."""

    spec: Spec
    rows: int
    keys: int
    down: int
    across: int
    depth: int
    slice: int
    k_unroll: int
    v_unroll: int
    prefetch: bool = False

    template = "attention/prefill"

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def quads_a_thread(self) -> int:
        return self.rows // (4 * self.down)

    @property
    def parts(self) -> int:
        """V's columns are cut into so many parts, each with a workgroup that works out the scores again."""
        return -(-self.spec.v_head_dim // (8 * self.across))

    @property
    def pad(self) -> int:
        return max(32 // self.depth, 1)

    @property
    def left_quads(self) -> int:
        return max(self.depth // 4 * (self.rows + self.pad), self.slice * (self.rows // 4 + 2))

    @property
    def right_quads(self) -> int:
        return max(self.depth // 4 * (self.keys + self.pad), self.across * max(2 * self.slice, self.rows // 4))

    @property
    def shared_bytes(self) -> int:
        spec = self.spec
        key_words = 3 + spec.positions + (spec.k_token_scales is not None) + (spec.v_token_scales is not None)
        row_words = 2 + spec.positions + spec.alibi
        return _QUAD_BYTES * (self.left_quads + self.right_quads) + 4 * (key_words * self.keys + row_words * self.rows)

    @property
    def passes_a_step(self) -> int:
        slices = -(-self.spec.head_dim // self.depth) + self.keys // self.slice
        return 8 + 2 * slices + self.spec.head_dim // (4 * self.k_unroll) + self.across + self.keys // self.v_unroll


Tile = DecodeTile | PrefillTile
