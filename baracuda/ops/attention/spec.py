"""Attention's options, validated, and the part of a problem that kernels are compiled for."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ... import backends, dtypes
from ...arithmetic import round_up
from ...backends import Array
from ...dtypes import DType
from ...errors import InvalidInput
from ...expr import Expr, trace
from ...layouts import unwrapped, whole_number

MAX_HEAD_DIM = 576
# Kernels take rows in runs of this many lanes.
_OCTET = 8
# What f32 holds.
LARGEST = float(np.finfo(np.float32).max)
# Positions and windows are added in 32 bits. A window this wide is off.
MAX_LENGTH = UNBOUNDED = 2**30 - 1
# The types of k and v that each type of q goes with.
_STORED_UNDER = {
    dtypes.F32: (*dtypes.FLOATS, *dtypes.QUANTIZED),
    dtypes.F16: (dtypes.F16, *dtypes.QUANTIZED),
    dtypes.BF16: (dtypes.BF16, *dtypes.QUANTIZED),
    dtypes.E4M3: (dtypes.E4M3,),
}


@dataclass(frozen=True)
class Options:
    """The `**options` of every attention call. Arrays stay as the caller gave them."""

    scale: float | None = None
    # A bool, or one for each sequence.
    causal: Any = False
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED
    mask: Any = None
    q_positions: Any = None
    kv_positions: Any = None
    soft_cap: float = 0.0
    alibi_slopes: Any = None
    score_mod: Expr | None = None
    sinks: Any = None
    k_scale: Any = None
    v_scale: Any = None
    layout: str = "NHD"
    return_lse: bool = False
    batch_invariant: bool = False
    cascade: bool = False
    levels: Any = None
    q_scale: Any = None
    out_dtype: DType | None = None

    @classmethod
    def parse(cls, op: str, given: dict[str, Any]) -> "Options":
        if unknown := given.keys() - _OPTION_NAMES:
            raise InvalidInput(f"{op}: expected options among {', '.join(_OPTION_NAMES)}; got {min(unknown)!r}")
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & {"causal", "return_lse", "batch_invariant", "cascade"}:
            values[name] = switch(op, name, values[name])
        for name in values.keys() & {"window_left", "window_right"}:
            width = whole_number(op, name, values[name], -1)
            values[name] = UNBOUNDED if width == -1 else min(width, UNBOUNDED)
        for name in values.keys() & {"scale", "soft_cap"}:
            values[name] = finite_number(op, name, values[name])
        if values.get("soft_cap", 0) < 0:
            raise InvalidInput(f"{op}: expected soft_cap >= 0, got {values['soft_cap']}")
        if values.get("soft_cap"):
            # Beyond these, a score over the cap is NaN or is flushed to 0.
            values["soft_cap"] = min(max(values["soft_cap"], 1e-30), 1e32)
        if str(values.get("layout", "NHD")) not in ("NHD", "HND"):
            raise InvalidInput(f"{op}: expected layout 'NHD' or 'HND', got {values['layout']!r}")
        if "score_mod" in values:
            values["score_mod"] = trace(values["score_mod"])
        if "out_dtype" in values:
            values["out_dtype"] = dtypes.resolve(values["out_dtype"], op)
        if "levels" in values:
            values["cascade"] = True
        return cls(**values)

    @property
    def has_positions(self) -> bool:
        return self.q_positions is not None or self.kv_positions is not None

    @property
    def reach(self) -> tuple[int, int]:
        """How far the window lets a query see to its left and right by index. Explicit positions bound neither."""
        return (UNBOUNDED, UNBOUNDED) if self.has_positions else (self.window_left, self.window_right)


_OPTION_NAMES = [field.name for field in fields(Options)]


def switch(op: str, name: str, value: Any) -> Any:
    """A bool. `causal` may also be an array or a list, which the batch checks."""
    if name == "causal" and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        return value
    if not isinstance(unwrapped(value), int):
        raise InvalidInput(f"{op}: expected {name} to be True or False, got {value!r}")
    return bool(value)


def finite_number(op: str, name: str, value: Any) -> float:
    value = unwrapped(value)
    if not isinstance(value, int | float) or not abs(value) <= LARGEST:
        raise InvalidInput(f"{op}: expected {name} to be a finite number, got {value!r}")
    return float(value)


def positive_number(op: str, name: str, value: Any) -> float:
    """Infinity counts, as the largest finite number."""
    number = finite_number(op, name, 3e38 if isinstance(value, float) and value > 3e38 else value)
    if number <= 0:
        raise InvalidInput(f"{op}: expected {name} above 0, got {value!r}")
    return number


@dataclass(frozen=True)
class Spec:
    """Everything that is a compile-time constant. No length is."""

    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: DType
    kv_dtype: DType
    # 0 for keys that are not paged.
    page_size: int
    out_dtype: DType
    # V is a view of K's leading `v_head_dim` lanes, so a kernel may take it from the keys that it has loaded.
    v_in_k: bool = False
    masked: bool = False
    positions: bool = False
    soft_cap: bool = False
    alibi: bool = False
    score_mod: Expr | None = None
    # The type of the scales, where there is one for each token and head.
    k_token_scales: DType | None = None
    v_token_scales: DType | None = None
    # The same for q, whose scales also come this way where they differ among the heads of a group.
    q_token_scales: DType | None = None
    # A view may be of any width. It is widened by so many of K's lanes to `v_head_dim`, and their results are dropped.
    spare_lanes: int = 0

    @classmethod
    def parse(
        cls,
        op: str,
        options: Options,
        num_heads: Any,
        num_kv_heads: Any,
        head_dim: Any,
        v_head_dim: Any,
        dtype: Any,
        kv_dtype: Any,
        page_size: int,
        v_in_k: bool | None = None,
    ) -> "Spec":
        """With no arrays to tell `v_in_k`, it is what such shapes usually mean."""
        queries = dtypes.resolve(dtype, op)
        stored = dtypes.resolve(dtype if kv_dtype is None else kv_dtype, op)
        spec = cls(
            heads=whole_number(op, "num_heads", num_heads),
            kv_heads=whole_number(op, "num_kv_heads", num_kv_heads),
            head_dim=whole_number(op, "head_dim", head_dim),
            v_head_dim=whole_number(op, "v_head_dim", head_dim if v_head_dim is None else v_head_dim),
            dtype=queries,
            kv_dtype=stored,
            page_size=page_size,
            out_dtype=default_out_dtype(queries) if options.out_dtype is None else options.out_dtype,
            masked=options.mask is not None,
            positions=options.has_positions,
            soft_cap=options.soft_cap > 0,
            alibi=options.alibi_slopes is not None,
            score_mod=options.score_mod,
            k_token_scales=_expected_scales(op, options.k_scale, stored),
            v_token_scales=_expected_scales(op, options.v_scale, stored),
        )
        width, narrower = round_up(spec.v_head_dim, _OCTET), spec.v_head_dim < spec.head_dim
        if v_in_k is None:
            v_in_k = narrower and (spec.kv_heads == 1 or spec.head_dim > 256 or width != spec.v_head_dim)
        if v_in_k:
            spec = replace(spec, v_in_k=True, v_head_dim=width, spare_lanes=width - spec.v_head_dim)
        spec.check(op)
        if options.q_scale is not None:
            given = backends.view(options.q_scale, op)
            if given.ndim > 1 or given.size not in (1, spec.kv_heads):
                spec = replace(spec, q_token_scales=scales_dtype(given))
        return spec

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def out_dim(self) -> int:
        """The head dim of the caller's V and output."""
        return self.v_head_dim - self.spare_lanes

    @property
    def wide_dtype(self) -> DType:
        """What kernels without FP8 products widen 8-bit operands to. float16 holds every FP8 query exactly."""
        return dtypes.F16 if self.dtype == dtypes.E4M3 else self.dtype

    @property
    def changes_scores(self) -> bool:
        """Whether each score needs more than the one scale that all share."""
        scaled = self.k_token_scales is not None or self.q_token_scales is not None
        return self.soft_cap or self.alibi or self.score_mod is not None or scaled

    @property
    def words_per_key(self) -> int:
        """The scales and the position that a key brings besides its rows."""
        return (self.k_token_scales is not None) + (self.v_token_scales is not None) + self.positions

    def check(self, op: str) -> None:
        if self.dtype not in _STORED_UNDER:
            raise InvalidInput(f"{op}: expected q to be {dtypes.names(_STORED_UNDER)}, got {self.dtype.name}")
        if self.out_dtype not in dtypes.FLOATS:
            raise InvalidInput(
                f"{op}: expected out_dtype to be {dtypes.names(dtypes.FLOATS)}, got {self.out_dtype.name}"
            )
        if self.kv_dtype not in (stored := _STORED_UNDER[self.dtype]):
            raise InvalidInput(
                f"{op}: expected k and v to be {dtypes.names(stored)} under {self.dtype.name} queries, "
                f"got {self.kv_dtype.name}"
            )
        if min(self.heads, self.kv_heads) < 1 or self.heads % self.kv_heads:
            raise InvalidInput(
                f"{op}: expected the query heads to be a multiple of the KV heads, got {self.heads} and {self.kv_heads}"
            )
        for dim in (self.head_dim, self.v_head_dim):
            if dim % _OCTET or not _OCTET <= dim <= MAX_HEAD_DIM:
                raise InvalidInput(f"{op}: expected a head dim that is a multiple of 8 up to {MAX_HEAD_DIM}, got {dim}")


def default_out_dtype(queries: DType) -> DType:
    return dtypes.BF16 if queries == dtypes.E4M3 else queries


def scales_dtype(scales: Array) -> DType:
    return scales.dtype if scales.dtype in dtypes.FLOATS else dtypes.F32


def _expected_scales(op: str, given: Any, stored: DType) -> DType | None:
    """The type of the per-token scales to compile for. INT8 is expected to come with the cache's."""
    if given is None:
        return dtypes.BF16 if stored == dtypes.I8 else None
    array = backends.view(given, op)
    return None if array.ndim < 2 else scales_dtype(array)
