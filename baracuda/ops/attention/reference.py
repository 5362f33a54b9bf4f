"""Attention by its definition, in float64: one sequence and one head at a time, with the whole score matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baracuda.errors import InvalidInput
from baracuda.expr import trace
from baracuda.layouts import PageTable, lives_on_device, table_arrays

__all__ = ["attention", "cascade_attention", "chunked_attention", "paged_attention", "ragged_attention"]

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Variant:
    """The options that shape the scores. For one sequence, `causal`, `mask` and the positions are its own."""

    scale: float | None = None
    causal: Any = False
    window_left: int | None = None
    window_right: int | None = None
    mask: Any = None
    q_positions: Any = None
    kv_positions: Any = None
    soft_cap: float | None = None
    alibi_slopes: Any = None
    score_mod: Any = None
    sinks: Any = None

    def for_each(self, q_lens: Sequence[int], kv_lens: Sequence[int]) -> list[Variant]:
        masks = self.mask if isinstance(self.mask, list | tuple) else [self.mask] * len(q_lens)
        flags = np.broadcast_to(_real(False if self.causal is None else self.causal), len(q_lens))
        positions = _positions(self.q_positions, q_lens), _positions(self.kv_positions, kv_lens)
        parts = zip(flags, masks, *positions, strict=True)
        return [replace(self, causal=bool(c), mask=mask, q_positions=p, kv_positions=j) for c, mask, p, j in parts]

    def positions(self, q_len: int, kv_len: int) -> tuple[NDArray[Any], NDArray[Any]]:
        p = np.arange(kv_len - q_len, kv_len) if self.q_positions is None else self.q_positions
        j = np.arange(kv_len) if self.kv_positions is None else self.kv_positions
        return p[:, None], j[None, :]

    def visible(self, q_len: int, kv_len: int) -> NDArray[np.bool_]:
        p, j = self.positions(q_len, kv_len)
        seen: NDArray[np.bool_] = np.tri(q_len, kv_len, kv_len - q_len if self.causal else kv_len, dtype=bool)
        if self.window_left not in (None, -1):
            seen &= p - j <= self.window_left
        if self.window_right not in (None, -1):
            seen &= j - p <= self.window_right
        if self.mask is not None:
            if self.mask.shape[0] < q_len or self.mask.shape[1] != kv_len:
                raise InvalidInput(
                    f"reference: expected a mask of at least {q_len} rows and {kv_len} columns, got {self.mask.shape}"
                )
            seen &= self.mask.to_dense()[self.mask.shape[0] - q_len :]
        return seen

    def scores(self, q: Floats, k: Floats, head: int) -> Floats:
        """One head's scores [queries, keys] before masking, in the float type of q and k."""
        real = q.dtype.type
        p, j = self.positions(len(q), len(k))
        score: Floats = q @ k.T * real(q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        if self.soft_cap:
            score = real(self.soft_cap) * np.tanh(score / real(self.soft_cap))
        if self.alibi_slopes is not None:
            score = score - real(_real(self.alibi_slopes)[head]) * np.abs(p - j).astype(real)
        if self.score_mod is not None:
            score = trace(self.score_mod).evaluate(score, head, p, j)
        return score

    def sink(self, head: int) -> float:
        return -np.inf if self.sinks is None else float(_real(self.sinks)[head])


def _attend(q: Floats, k: Floats, v: Floats, variant: Variant) -> tuple[Floats, Floats]:
    """One sequence: [T, H, D] each."""
    group = q.shape[1] // k.shape[1]
    visible = variant.visible(len(q), len(k))
    v = np.where(np.reshape(visible.any(axis=0), (-1, 1, 1)), v, 0)
    out, lse = np.zeros((*q.shape[:2], v.shape[2])), np.zeros(q.shape[:2])
    for head in range(q.shape[1]):
        score = np.where(visible, variant.scores(q[:, head], k[:, head // group], head), -np.inf)
        logits = np.column_stack([score, np.full(len(q), variant.sink(head))])
        row_max = logits.max(axis=1, keepdims=True)
        probs = np.exp(logits - np.where(row_max == -np.inf, 0, row_max))
        row_sum = np.maximum(probs.sum(axis=1, keepdims=True), 1)  # below 1 only where there is no key and no sink
        out[:, head] = probs[:, :-1] / row_sum @ v[:, head // group]
        lse[:, head] = (row_max + np.log(row_sum))[:, 0]
    return out, lse


def _real(x: Any) -> Floats:
    if hasattr(x, "double"):  # torch has types that its own .numpy() refuses
        x = x.detach().cpu().double()
    return np.asarray(x.numpy() if hasattr(x, "numpy") else x).astype(np.float64)


def _split(x: NDArray[Any], lens: Any) -> list[NDArray[Any]]:
    lens = _real(lens).astype(np.int64)
    if lens.sum() != len(x):
        raise InvalidInput(f"reference: expected lengths that add up to {len(x)}, got {lens.sum()}")
    return np.split(x, np.cumsum(lens))[:-1]


def _positions(given: Any, lens: Sequence[int]) -> list[Any]:
    if given is None:
        return [None] * len(lens)
    rows = given if isinstance(given, list | tuple) and len(given) else [given]
    flat = np.concatenate([_real(row).ravel() for row in rows]).astype(np.int64)
    return [flat] * len(lens) if set(lens) == {len(flat)} else _split(flat, lens)


def _decoded(stored: Any, scale: Any, layout: str) -> Floats:
    """Real values as [..., tokens, heads, D]."""
    if layout not in ("NHD", "HND"):
        raise InvalidInput(f"reference: expected layout 'NHD' or 'HND', got {layout!r}")
    values, factor = _real(stored), _real(1 if scale is None else scale)
    if layout == "HND":
        values, factor = values.swapaxes(-2, -3), factor.swapaxes(-1, -2) if factor.ndim > 1 else factor
    with np.errstate(invalid="ignore"):  # unused slots may hold anything
        return values * factor[..., None]


def real_queries(stored: Any, scale: Any) -> Floats:
    """A scale for each KV head holds for all the query heads that read it."""
    values, factor = _real(stored), _real(1 if scale is None else scale)
    if factor.ndim == 1:
        factor = factor.repeat(values.shape[-2] // len(factor))
    with np.errstate(invalid="ignore"):  # padding rows may hold anything
        return values * factor[..., None]


def _batch(q: Floats, q_lens: Any, ks: Sequence[Floats], vs: Sequence[Floats], width: int, **options: Any) -> Any:
    """Packed queries over each sequence's keys: (out, lse), packed alike."""
    # These say how to compute and round, which the exact result does not depend on.
    for choice in ("batch_invariant", "device", "kernel", "out_dtype"):
        options.pop(choice, None)
    # With lengths on the device, q may have rows after the last sequence.
    padding = max(len(q) - int(_real(q_lens).sum()), 0) if lives_on_device(q_lens) else 0
    qs = _split(q[: len(q) - padding], q_lens)
    variants = Variant(**options).for_each([len(x) for x in qs], [len(x) for x in ks])
    results = [_attend(*sequence) for sequence in zip(qs, ks, vs, variants, strict=True)]
    results.append((np.zeros((padding, q.shape[1], width)), np.full((padding, q.shape[1]), -np.inf)))
    outs, lses = zip(*results, strict=True)
    return np.concatenate(outs), np.concatenate(lses)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    layout: str = "NHD",
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """One sequence [T, H, D], or a batch [B, T, H, D]."""
    q, k, v = real_queries(q, q_scale), _decoded(k, k_scale, layout), _decoded(v, v_scale, layout)
    ks, vs = (k, v) if q.ndim == 4 else (k[None], v[None])
    packed = q.reshape(len(ks) * q.shape[-3], *q.shape[-2:])
    out, lse = _batch(packed, [q.shape[-3]] * len(ks), ks, vs, v.shape[-1], **options)
    out = out.reshape(*q.shape[:-1], v.shape[-1])
    return (out, lse.reshape(q.shape[:-1])) if return_lse else out


def ragged_attention(
    q: Any,
    k: Any,
    v: Any,
    q_lens: Any = None,
    kv_lens: Any = None,
    *,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    layout: str = "NHD",
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Sequences packed along the token axis; or lists with an array for each sequence, which give lists back."""
    listed = isinstance(q, list | tuple)
    if listed:
        if not q:
            return ([], []) if return_lse else []
        axis = 1 if layout == "HND" else 0
        q_lens, kv_lens = [x.shape[0] for x in q], [x.shape[axis] for x in k]
        q = np.concatenate([_real(x) for x in q])
        k, v = (np.concatenate([_real(x) for x in arrays], axis) for arrays in (k, v))
    k, v = _decoded(k, k_scale, layout), _decoded(v, v_scale, layout)
    if lives_on_device(kv_lens):
        k, v = (x[: int(_real(kv_lens).sum())] for x in (k, v))
    out, lse = _batch(real_queries(q, q_scale), q_lens, _split(k, kv_lens), _split(v, kv_lens), v.shape[-1], **options)
    if listed:
        out, lse = _split(out, q_lens), _split(lse, q_lens)
    return (out, lse) if return_lse else out


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    table: PageTable,
    q_lens: Any = None,
    *,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    layout: str = "NHD",
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Packed queries over the pages that the table names; without `q_lens`, one query for each sequence."""
    if table.on_device:
        arrays = {name: _real(x).astype(np.int64) for name, x in table_arrays(table).items()}
        table = (PageTable.from_csr if "indptr" in arrays else PageTable.from_block_table)(
            **arrays, page_size=table.page_size
        )
    k, v = _decoded(k_pages, k_scale, layout), _decoded(v_pages, v_scale, layout)
    places = []
    for first, length in zip(table.indptr[:-1], table.lengths, strict=True):
        page, offset = np.divmod(np.arange(length), table.page_size)
        places.append((table.indices[first + page], offset))
    q_lens = [1] * len(places) if q_lens is None else q_lens
    ks, vs = [k[at] for at in places], [v[at] for at in places]
    out, lse = _batch(real_queries(q, q_scale), q_lens, ks, vs, v.shape[-1], **options)
    return (out, lse) if return_lse else out


def cascade_attention(
    q: Any, k_pages: Any, v_pages: Any, table: PageTable, q_lens: Any = None, *, levels: Any = None, **options: Any
) -> Any:
    """Paged attention: reading a shared prefix once changes only the cost."""
    return paged_attention(q, k_pages, v_pages, table, q_lens, **options)


def chunked_attention(
    q: Any, k: Any, v: Any, max_ms: float = 100, on_progress: Callable[[int, int], Any] | None = None, **options: Any
) -> Any:
    """Attention, as a single chunk."""
    result = attention(q, k, v, **options)
    if on_progress is not None:
        on_progress(1, 1)
    return result
