"""What the planner knows of a kernel family, and the argument list that all families share."""

from dataclasses import dataclass
from typing import Any

from ... import dtypes
from ...backends import Argument
from ...kernel import Buffer, Kernel, Scalar
from . import work
from .spec import Spec


@dataclass(frozen=True)
class Family:
    """A kernel that attends one tile of query rows to one range of keys. Row r is token r // heads, head r % heads."""

    name: str
    kernel: Kernel
    rows: int
    # The query heads in a tile, which all read one KV head.
    heads: int
    # The keys in one step of the main loop: 16, 32, 64 or 128.
    keys: int
    # Blocks for each work item: query heads / `heads`, times the parts that V's columns are cut into.
    blocks_an_item: int
    # Blocks that the device runs side by side.
    resident: int
    # A split is worth its merge only with this many steps in it.
    least_span: int
    # The most steps that one block may take.
    most_span: int = 1 << 30
    # How many blocks draw the whole rate of the memory, where that is known.
    saturating: int | None = None
    matrix_bound: bool = False
    # Whether `resident` blocks stay and draw work from a counter.
    persistent: bool = False

    @property
    def tokens(self) -> int:
        return self.rows // self.heads


def heads_in_tile(group: int, rows: int) -> int:
    return max(heads for heads in range(1, min(group, rows) + 1) if group % heads == 0)


def _strides(array: str, *axes: str) -> list[Scalar]:
    return [Scalar(f"{array}_{axis}_stride", "index") for axis in axes]


def _results(spec: Spec, words: dict[str, str]) -> list[Argument]:
    return [
        Buffer("work", dtypes.I32, word=words.get("work")),
        Buffer("out", spec.dtype, write=True, word=words.get("out")),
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
        # The family's place in the header, and the blocks' worth of its work that this launch covers.
        *map(Scalar, ("family", "first_work", "work_limit")),
        # Whether this is the op's first launch, which must wait for the work before it.
        Scalar("leads"),
        # How far a query sees by index, and by explicit position.
        *map(Scalar, ("reach_left", "reach_right", "window_left", "window_right")),
        *(Scalar(name, "f32") for name in ("scale", "v_scale", "soft_cap")),
    ]
    for name in ("sinks", "slopes", "k_head_scales", "v_head_scales"):
        listed += [Buffer(name, dtypes.F32, packable=True), Scalar(f"has_{name}")]
    for name, dtype in (("k_token_scales", spec.k_token_scales), ("v_token_scales", spec.v_token_scales)):
        if dtype is not None:
            listed += [Buffer(name, dtype, packable=True), *_strides(name, "page", "token", "head")]
    return listed


def merge_arguments(spec: Spec, **words: str) -> list[Argument]:
    return [*_results(spec, words), Buffer("partials", dtypes.F32, word=words.get("partials"))]


def constants(spec: Spec) -> dict[str, Any]:
    """What every attention template sees."""
    return {"spec": spec, "HEADER": work.HEADER, "ITEM_FIELDS": work.ITEM_FIELDS, "partial_row": work.partial_row(spec)}
