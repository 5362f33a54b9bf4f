"""A seeded attention problem: its hostile data, its exact answer, and a plain implementation's answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..arithmetic import ceil_div
from ..dtypes import BF16, E4M3, F16, F32, I8, DType, HostArray
from ..layouts import PageTable
from ..ops.attention import reference
from ..ops.attention.spec import default_out_dtype
from .checker import Comparison

_SURPLUS_PAGE = 2**31 - 1


@dataclass(frozen=True)
class Problem:
    lens: Sequence[tuple[int, int]]  # each sequence's queries and keys
    dtype: DType = BF16
    heads: int = 4
    kv_heads: int = 1
    dim: int = 64
    v_dim: int | None = None
    page_size: int = 16
    layout: str = "NHD"
    kv_dtype: DType | None = None
    scales: Literal["scalar", "head", "token"] | None = None
    options: Mapping[str, Any] = field(default_factory=lambda: {"causal": True})
    # Options that depend on the sizes above.
    derived: Sequence[Callable[[Problem], dict[str, Any]]] = ()
    # Levels of shared prefix, outermost first: (pages, how many neighbouring sequences share them).
    shared: Sequence[tuple[int, int]] = ()
    # The size of q's elements. At 2 a few keys dominate each row, so one that is missed or misplaced shows.
    q_size: float = 2
    seed: int = 0
    # V is a view of K's leading `v_dim` lanes, and has its scales.
    latent: bool = False
    q_scales: Literal["scalar", "kv_head", "head", "token"] | None = None
    out_dtype: DType | None = None

    @property
    def q_lens(self) -> list[int]:
        return [queries for queries, _ in self.lens]

    @property
    def kv_lens(self) -> list[int]:
        return [keys for _, keys in self.lens]


def _shortened(scores: HostArray) -> Any:
    """Rounded to float16's 11 bits. FP8 tensor cores cut each term of a sum to 14, counted from the largest."""
    fraction, exponent = np.frexp(scores)
    return np.ldexp(fraction.astype(F16).astype(F32), exponent)


class Data:
    """Pages are shuffled, unused slots and pages hold NaN, and surplus table entries are huge."""

    def __init__(self, problem: Problem, fp8_products: bool = False) -> None:
        """With `fp8_products`, the plain implementation rounds the scores of FP8 queries, as FP8 tensor cores do."""
        self.problem = problem
        self.out_dtype = problem.out_dtype or default_out_dtype(problem.dtype)
        self._short_scores = fp8_products and problem.dtype == E4M3
        self._rng = np.random.default_rng(problem.seed)
        self.options = dict(problem.options)
        for derive in problem.derived:
            self.options |= derive(problem)
        self.block_table, self._num_pages = self._assign_pages()
        self.table = PageTable.from_block_table(self.block_table, problem.kv_lens, problem.page_size)
        tokens = [np.divmod(np.arange(length), problem.page_size) for length in problem.kv_lens]
        self._slots = [
            row[page] * problem.page_size + at for row, (page, at) in zip(self.block_table, tokens, strict=True)
        ]
        q_shape = (sum(problem.q_lens), problem.heads, problem.dim)
        spread = 1 if problem.q_scales is None else 8
        self.q = (spread * problem.q_size * self._rng.standard_normal(q_shape)).astype(problem.dtype)
        self.out_shape = (*q_shape[:2], problem.v_dim or problem.dim)
        k, k_scale = self._fill_slots(problem.dim)
        v, v_scale = (k[..., : problem.v_dim], k_scale) if problem.latent else self._fill_slots(self.out_shape[-1])
        self._by_slot = {"k": k, "v": v} | ({"k_scale": k_scale, "v_scale": v_scale} if problem.scales else {})
        self._q_scale: Any = None
        if problem.q_scales:
            each = (self._rng.uniform(0.5, 1.5, q_shape[:2]) / spread).astype(F32)
            forms = {
                "scalar": float(each[0, 0]),
                "kv_head": each[0, : problem.kv_heads],
                "head": each[0],
                "token": each,
            }
            self._q_scale = forms[problem.q_scales]

    def arranged(self, form: Literal["paged", "ragged", "dense"]) -> dict[str, Any]:
        """k, v and any scales, as this way of addressing keys takes them."""
        problem, arrays = self.problem, dict(self._by_slot)
        slots_of: dict[str, Callable[[], HostArray]] = {
            "paged": lambda: np.arange(len(arrays["k"])).reshape(-1, problem.page_size),
            "ragged": lambda: np.concatenate(self._slots),
            "dense": lambda: np.stack(self._slots),
        }
        slots = slots_of[form]()
        for name, values in arrays.items():
            if np.ndim(values) > 1:
                taken = values[slots]
                arrays[name] = taken.swapaxes(slots.ndim - 1, slots.ndim).copy() if problem.layout == "HND" else taken
        if problem.latent:
            arrays["v"] = arrays["k"][..., : problem.v_dim]
        if problem.q_scales:
            batched = form == "dense" and problem.q_scales == "token"
            arrays["q_scale"] = self._q_scale.reshape(len(slots), -1, problem.heads) if batched else self._q_scale
        return arrays

    def judge(self, label: str, out: Any, lse: Any) -> Iterator[Comparison]:
        """Each sequence has its own tolerance: short ones have far larger outputs than long ones."""
        if not hasattr(self, "_answers"):
            self._answers = self._exact(), self._plain()
        (exact_out, exact_lse), (plain_out, plain_lse) = self._answers
        got, edges = np.asarray(out).reshape(self.out_shape), np.cumsum([0, *self.problem.q_lens])
        yield Comparison(f"{label}: dtypes", [got.dtype == self.out_dtype, lse.dtype == F32], [True, True])
        for i, lens in enumerate(self.problem.lens):
            rows = slice(edges[i], edges[i + 1])
            yield Comparison(f"{label}: out of sequence {i} {lens}", got[rows], exact_out[rows], plain_out[rows])
        yield Comparison(f"{label}: lse", np.asarray(lse).reshape(exact_lse.shape), exact_lse, plain_lse)

    def _exact(self) -> Any:
        arrays = self.arranged("paged")
        k, v, options = arrays.pop("k"), arrays.pop("v"), self.options | {"layout": self.problem.layout}
        return reference.paged_attention(
            self.q, k, v, self.table, self.problem.q_lens, return_lse=True, **arrays, **options
        )

    def _plain(self) -> tuple[HostArray, HostArray]:
        """Textbook attention with f32 scores, whose probabilities and output are rounded to the storage type."""
        problem = self.problem
        k, v = (
            self._by_slot[x].astype(F32) * np.asarray(self._by_slot.get(f"{x}_scale", 1), F32)[..., None] for x in "kv"
        )
        variant = reference.Variant(**{name: x for name, x in self.options.items() if name != "batch_invariant"})
        out, lse = np.zeros(self.out_shape, self.out_dtype), np.zeros(self.out_shape[:2], F32)
        q, rows = reference.real_queries(self.q, self._q_scale).astype(F32), slice(0, 0)
        for own, slots, q_len in zip(
            variant.for_each(problem.q_lens, problem.kv_lens), self._slots, problem.q_lens, strict=True
        ):
            rows, visible = slice(rows.stop, rows.stop + q_len), own.visible(q_len, len(slots))
            for head in range(problem.heads):
                kv_head, sink = head // (problem.heads // problem.kv_heads), np.float32(own.sink(head))
                score = np.where(visible, own.scores(q[rows, head], k[slots, kv_head], head), -np.inf)
                score = _shortened(score) if self._short_scores else score
                row_max = score.max(axis=1, keepdims=True, initial=max(sink, np.finfo(F32).min))
                probs = np.exp(score - row_max)
                row_sum = probs.sum(axis=1, keepdims=True) + np.exp(sink - row_max)
                rounded = (probs / np.maximum(row_sum, 1)).astype(default_out_dtype(problem.dtype))
                out[rows, head] = rounded.astype(F32) @ v[slots, kv_head]
                with np.errstate(divide="ignore"):
                    lse[rows, head] = (row_max + np.log(row_sum))[:, 0]
        return out, lse

    def _assign_pages(self) -> tuple[HostArray, int]:
        problem = self.problem
        sharers = [sequences for pages, sequences in problem.shared for _ in range(pages)]
        table = np.full((len(problem.lens), max(problem.kv_lens, default=0) // problem.page_size + 2), -1)
        numbers: dict[tuple[int, int], int] = {}
        for seq, length in enumerate(problem.kv_lens):
            for page in range(ceil_div(length, problem.page_size)):
                owner = seq // sharers[page] if page < len(sharers) else seq
                table[seq, page] = numbers.setdefault((page, owner), len(numbers))
        # Page 0 is never used, since a kernel that clamps or zero-fills an id lands there.
        ids = 1 + self._rng.permutation(len(numbers) + 2)
        return np.where(table < 0, _SURPLUS_PAGE, ids[table]).astype(np.int32), len(ids) + 1

    def _fill_slots(self, dim: int) -> tuple[HostArray, Any]:
        """Stored values [slots, kv heads, dim] whose real values are about unit normal, and their scale."""
        problem, dtype = self.problem, self.problem.kv_dtype or self.problem.dtype
        shape = (self._num_pages * problem.page_size, problem.kv_heads)
        unused = np.ones(shape[0], bool)
        for slots in self._slots:
            unused[slots] = False
        spread = 1 if problem.scales is None else 30 if dtype == I8 else 4
        values = spread * self._rng.standard_normal((*shape, dim))
        if dtype == I8:
            values = values.round().clip(-127, 127)
        values[unused] = 127 if dtype == I8 else np.nan
        scale = (self._rng.uniform(0.5, 1.5, shape) / spread).astype(BF16 if dtype == I8 else F32)
        forms = {None: None, "scalar": float(scale[0, 0]), "head": scale[0].astype(F32), "token": scale}
        scale[unused] = np.nan
        return values.astype(dtype), forms[problem.scales]
