"""WGSL attention for a tile of query rows, as two register-tiled matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass

from ....arithmetic import ceil_div
from ....backends import Limits
from ..spec import Spec
from .family import AttentionKernel, Family
from .wgsl import QUAD_BYTES, SPARE_ITERATIONS, WORD_BYTES, first_that_fits, lanes_for

NAME = "prefill"
# A wider V, such as a latent, gets tiles of fewer rows whose threads span it, so that the scores are worked out once.
_WIDE = 256


@dataclass(frozen=True)
class PrefillTile:
    """See prefill.wgsl.j2."""

    spec: Spec
    rows: int
    keys: int
    down: int
    across: int
    slice: int = 16
    v_slice: int = 16
    unrolled: bool = True

    @property
    def pad(self) -> int:
        return 32 // self.slice

    @property
    def probs_stride(self) -> int:
        return self.rows // 4 + 2

    @property
    def unrolled_quads(self) -> int:
        return 2 if self.unrolled else 1

    @property
    def unrolled_keys(self) -> int:
        return min(self.v_slice, 8) if self.unrolled else 1

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def has_few_registers(self) -> bool:
        return self.rows == 4 * self.down

    @property
    def parts(self) -> int:
        """V's columns are cut into so many parts, each with a workgroup that works out the scores again."""
        return ceil_div(self.spec.v_head_dim, 8 * self.across)

    @property
    def left_quads(self) -> int:
        return max(self.slice // 4 * (self.rows + self.pad), self.v_slice * self.probs_stride)

    @property
    def right_quads(self) -> int:
        return max(self.slice // 4 * (self.keys + self.pad), self.across * max(2 * self.v_slice, self.rows // 4))

    @property
    def shared_bytes(self) -> int:
        spec = self.spec
        k_row = v_row = keep = q_row = index = WORD_BYTES
        staged_keys = self.keys * (k_row + v_row + keep + WORD_BYTES * spec.words_per_key)
        rows = self.rows * (
            q_row + index + WORD_BYTES * (spec.positions + spec.alibi + (spec.q_token_scales is not None))
        )
        return QUAD_BYTES * (self.left_quads + self.right_quads) + staged_keys + rows

    @property
    def iterations_per_key_tile(self) -> int:
        slices = ceil_div(self.spec.head_dim, self.slice) + self.keys // self.v_slice
        products = self.spec.head_dim // (4 * self.unrolled_quads) + self.keys // self.unrolled_keys
        return SPARE_ITERATIONS + 2 * slices + products + self.across


def _tiles(spec: Spec, rows: int) -> Iterator[PrefillTile]:
    if spec.v_head_dim > _WIDE:
        for columns in (32, 16, 8) if rows > 16 else (16, 8):
            yield PrefillTile(spec, rows, 256, rows // 8, 64, columns, v_slice=columns // 2)
    for max_across, max_keys in ((32, 128), (16, 128), (16, 64)):
        across = min(max(lanes_for(spec.v_head_dim), 8), max_across)
        yield PrefillTile(spec, rows, min(8 * across, max_keys), min(rows // 4, 8), across)


def _families(spec: Spec, limits: Limits) -> list[Family]:
    if limits.software:
        # Little to unroll, since a software adapter takes long to compile.
        across = min(max(lanes_for(spec.v_head_dim), 8), 16)
        return [first_that_fits(NAME, spec, limits, [PrefillTile(spec, 32, 4 * across, 8, across, unrolled=False)])]
    # The smaller tile holds a few draft tokens, or one token of a group too large for decode.
    small = 32 if 2 < spec.group <= 8 or spec.group > 16 else 16
    sizes = (16, 32) if spec.v_head_dim > _WIDE else (small, 64)
    return [first_that_fits(NAME, spec, limits, _tiles(spec, rows)) for rows in sizes]


KERNEL = AttentionKernel(NAME, "wgpu", _families)
