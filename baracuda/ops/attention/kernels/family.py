"""What the rest of attention knows of a kernel, and the argument list that all kernels share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .... import dtypes
from ....backends import Argument, Limits
from ....kernel import Buffer, Kernel, Scalar
from .. import work_list
from ..spec import MAX_LENGTH, Spec

Values = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """A kernel with its tile sizes. Row r of a tile is token r // heads and head r % heads."""

    name: str
    kernel: Kernel
    rows: int
    # The query heads in a tile, which all read one KV head.
    heads: int
    # The keys in a key tile: 16, 32, 64 or 128.
    keys: int
    # Query heads / `heads`, times the parts that V's columns are cut into.
    blocks_per_item: int
    # Blocks that the device runs side by side.
    resident: int
    # A split is worth its merge only with this many key tiles in it.
    min_span: int
    # The most key tiles that one block may take.
    max_span: int = MAX_LENGTH
    # How many blocks reach the memory's whole bandwidth, where that is known.
    saturating: int | None = None
    matrix_bound: bool = False
    # Whether `resident` blocks stay and take work tiles from a counter.
    persistent: bool = False
    # With this, blocks loop over the work tiles, so a grid sized for capacities need be no larger.
    max_grid: int | None = None
    # The arguments that this kernel alone takes, from those that all take.
    own_values: Callable[[Values], Values] = lambda values: {}

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    def grid(self, blocks: int, exact: bool) -> int:
        if self.persistent:
            return min(blocks, self.resident)
        return blocks if exact or self.max_grid is None else min(blocks, self.max_grid)


class AttentionKernel(NamedTuple):
    """An entry of the list from which kernels are chosen. `families` gives its tiles that fit, fewest rows first."""

    name: str
    backend: str
    families: Callable[[Spec, Limits], Iterable[Family]]
    why_not: Callable[[Spec, Limits], str | None] = lambda spec, limits: None


def heads_in_tile(group: int, rows: int) -> int:
    return max(heads for heads in range(1, min(group, rows) + 1) if group % heads == 0)


def _strides(array: str, *axes: str) -> list[Scalar]:
    return [Scalar(f"{array}_{axis}_stride", "index") for axis in axes]


def _results(spec: Spec, words: dict[str, str]) -> list[Argument]:
    return [
        Buffer("work", dtypes.I32, word=words.get("work")),
        Buffer("out", spec.out_dtype, write=True, word=words.get("out")),
        Buffer("lse", dtypes.F32, write=True),
        *_strides("out", "batch", "token", "head"),
        Scalar("q_rows"),
        Scalar("has_lse"),
    ]


def arguments(spec: Spec, **words: str) -> list[Argument]:
    """`words` gives WGSL element types by buffer name. Strides count elements."""
    listed: list[Argument] = [
        *_results(spec, words),
        Buffer("partials", dtypes.F32, write=True, word=words.get("partials")),
        Buffer("q", spec.dtype, word=words.get("q")),
        Buffer("k", spec.kv_dtype, word=words.get("k")),
        Buffer("v", spec.kv_dtype, word=words.get("v")),
        *_strides("q", "batch", "token", "head"),
        *_strides("k", "page", "token", "head"),
        *_strides("v", "page", "token", "head"),
        # Pages in k and v, or their tokens when they are not paged.
        Scalar("pool_size"),
        # The family's place in the header, and the work tiles that this launch covers.
        *map(Scalar, ("family", "first_tile", "tile_limit")),
        # Whether this is the op's first launch, which must wait for the work before it.
        Scalar("leads"),
        # How far a query sees by index, and by explicit position.
        *map(Scalar, ("reach_left", "window_left", "window_right")),
        *(Scalar(name, "f32") for name in ("scale", "v_scale", "soft_cap")),
    ]
    for name in ("sinks", "slopes", "q_head_scales", "k_head_scales", "v_head_scales"):
        listed += [Buffer(name, dtypes.F32, packable=True), Scalar(f"has_{name}")]
    for name, dtype in (("k_token_scales", spec.k_token_scales), ("v_token_scales", spec.v_token_scales)):
        if dtype is not None:
            listed += [Buffer(name, dtype, packable=True), *_strides(name, "page", "token", "head")]
    if spec.q_token_scales is not None:
        name = "q_token_scales"
        listed += [Buffer(name, spec.q_token_scales, packable=True), *_strides(name, "batch", "token", "head")]
    return listed


def merge_arguments(spec: Spec, **words: str) -> list[Argument]:
    return [*_results(spec, words), Buffer("partials", dtypes.F32, word=words.get("partials"))]


def constants(spec: Spec) -> dict[str, Any]:
    """What every attention template sees."""
    return {"spec": spec, "partial_row": work_list.partial_row(spec), **work_list.LAYOUT}
