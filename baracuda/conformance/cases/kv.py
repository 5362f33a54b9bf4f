"""Appending to pages, and the cache's moves. All but RoPE's results must match to the bit."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ... import dtypes
from ...backends import Device
from ...dtypes import BF16, E4M3, E5M2, F16, F32, I8, DType, HostArray
from ...ops.dense import reference as dense_reference
from ...ops.dense import rope_table
from ...ops.kv import append_kv, reference
from ...ops.kv.rope_append import rope_append
from ...paged_kv import PagedKVCache
from ..checker import Case, Comparison


def _rows(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> HostArray:
    """Tokens of very different sizes, then zeros, one beyond FP8's range, one with NaN and one with infinity."""
    rows = rng.standard_normal(shape) * 2.0 ** rng.integers(-12, 7, (shape[0], 1, 1))
    rows[0] = 0
    rows[1, :, :2] = 60000, -60000
    rows[2, 0, -1], rows[3, 0, 3] = np.nan, -np.inf
    return rows.astype(dtype)


def _append(
    row_type: DType, page_type: DType, heads: int, dims: tuple[int, ...], page_size: int, layout: str, device: Device
) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    tokens, num_pages = 37, 48 // page_size + 1
    slots = rng.permutation(num_pages * page_size)[:tokens]
    skipped = int(slots[17])
    slots[[5, 11, 17]] = -1, num_pages * page_size, -(2**31)  # a kernel skips device slots that are out of range
    fused = _rows(rng, (tokens, heads, sum(dims)), row_type)
    shape = (num_pages, page_size, heads) if layout == "NHD" else (num_pages, heads, page_size)
    exact: dict[str, HostArray] = {
        f"{side}_pages": np.full((*shape, dim), 5, page_type) for side, dim in zip("kv", dims, strict=False)
    }
    scale_names = ("k_scale", "v_scale")[: len(dims)]
    if page_type == I8:
        exact |= {name: np.full(shape, 5, BF16) for name in scale_names}
    options: dict[str, Any] = {"layout": layout} | ({"v_pages": None} if len(dims) == 1 else {})
    if page_type in (E4M3, E5M2):
        options |= dict(zip(scale_names, (0.37, rng.uniform(0.01, 2, heads)), strict=False))

    def sides(rows: Any) -> dict[str, Any]:
        return {"k": rows[..., : dims[0]], "v": None if len(dims) == 1 else rows[..., dims[0] :]}

    got: dict[str, Any] = {name: device.array(array) for name, array in exact.items()}
    on_device = device.array(fused)
    in_range = np.where((slots >= 0) & (slots < num_pages * page_size), slots, -1)
    if layout == "NHD":
        slots[17] = 2**32 + skipped  # its low word is a slot that nothing writes
    stored = np.concatenate([[0], slots]).astype(np.int64 if layout == "NHD" else np.int32)
    given = in_range if device.backend == "cpu" else device.array(stored)[1:]
    append_kv(slots=given, **sides(on_device) | got | options)
    exact_options: dict[str, Any] = {**exact, **options}
    reference.append_kv(slots=slots, **sides(fused), **exact_options)
    for name, array in exact.items():
        yield Comparison(name, got[name].numpy(), array)


def _rope_append(dtype: DType, q_heads: int, kv_heads: int, dim: int, device: Device) -> Iterator[Comparison]:
    rng, tokens, shape = np.random.default_rng(2), 37, (14, 3, kv_heads, dim)
    slots, positions = rng.permutation(42)[:tokens].astype(np.int32), rng.integers(0, 512, tokens, np.int32)
    slots[[5, 11]], positions[[5, 7, 9]] = (-1, 42), (-1, -1, 512)
    table = rope_table(10000.0 ** (-np.arange(0, dim, 2) / dim), 512)
    host = rng.standard_normal((tokens, q_heads + 2 * kv_heads, dim)).astype(dtype)
    qkv, pages = device.array(host), device.array(np.full((*shape[:2], 2, *shape[2:]), 5, dtype))
    rope_append(qkv, device.array(positions), device.array(table), pages[:, :, 0], pages[:, :, 1], device.array(slots))
    q, k = np.split(dense_reference.rope(host[:, :-kv_heads], positions, table), [q_heads], axis=1)
    k_pages, v_pages = np.full((2, *shape), 5.0)
    reference.append_kv(k, host[:, -kv_heads:], k_pages, v_pages, slots)
    yield Comparison("q", qkv.numpy()[:, :q_heads], q, q.astype(dtype))
    yield Comparison("k_pages", pages.numpy()[:, :, 0], k_pages, k_pages.astype(dtype))
    yield Comparison("v_pages", pages.numpy()[:, :, 1], v_pages)


def _moves(dtype: DType, heads: int, dim: int, page_size: int, device: Device) -> Iterator[Comparison]:
    """Copy on write, `keep` and defragmentation, with a page of the prefix cache in the way."""
    rng = np.random.default_rng(1)
    cache = PagedKVCache(
        num_layers=2, num_kv_heads=heads, head_dim=dim, num_pages=80, page_size=page_size, dtype=dtype, device=device
    )

    def grow(seq: int, count: int) -> int:
        k, v = rng.standard_normal((2, 2, count, heads, dim), np.float32)
        cache.append(seq, k, v)
        return seq

    def contents(seq: int) -> HostArray:
        return np.array([cache.read(seq, layer) for layer in range(2)])

    idle, blank = grow(cache.allocate(), 2 * page_size), grow(cache.allocate(), 5 * page_size)
    parent = grow(cache.allocate(), 23)
    prefix, original = contents(idle), contents(parent)
    cache.publish(idle, range(2 * page_size))
    child = grow(cache.fork(parent), 2)
    yield Comparison("the fork", contents(child)[:, :, :23], original)

    path = [0, 2, 3, 4, 5, 6, 9, 10, 11, 17, 20]
    kept = contents(child)[:, :, [0, 1, 2, 3, *(4 + node for node in path)]]
    cache.keep(child, 4, path)
    yield Comparison("the kept path", contents(child), kept)

    cache.free(idle)
    cache.free(blank)
    yield Comparison("fragmentation", cache.defragment().fragmentation_after, 0)
    yield Comparison("the moved parent", contents(parent), original)
    yield Comparison("the moved fork", contents(child), kept)
    yield Comparison("the moved prefix", contents(cache.allocate(tokens=range(2 * page_size + 1))), prefix)


_APPENDS = [
    (BF16, BF16, 8, (128, 128), 16, "NHD"),
    (F16, F16, 2, (80, 80), 3, "HND"),
    (F32, F32, 1, (8, 8), 1, "NHD"),
    (F32, F16, 3, (96, 64), 4, "NHD"),
    (F16, BF16, 1, (576, 512), 16, "NHD"),
    (BF16, E4M3, 8, (128, 128), 16, "NHD"),
    (F32, E5M2, 3, (24, 24), 3, "HND"),
    (E4M3, E4M3, 2, (40, 40), 4, "NHD"),
    (BF16, I8, 8, (128, 128), 16, "NHD"),
    (F32, I8, 3, (24, 264), 3, "HND"),
    (F16, I8, 1, (8, 8), 1, "NHD"),
]
# K alone.
_LATENT_APPENDS = [
    (BF16, BF16, 1, (576,), 64, "NHD"),
    (BF16, E4M3, 1, (576,), 16, "NHD"),
    (F16, I8, 2, (576,), 3, "HND"),
]
_ROPE_APPENDS = [(BF16, 32, 8, 128), (F16, 9, 3, 48), (F32, 2, 1, 16)]
_MOVES = [(BF16, 8, 128, 4), (E4M3, 1, 8, 3), (I8, 3, 24, 3), (I8, 4, 16, 1)]
_name = dtypes.SHORT_NAMES

CASES = [
    *(Case(f"kv/append-{_name[row[0]]}-to-{_name[row[1]]}-{row[5]}", partial(_append, *row)) for row in _APPENDS),
    *(Case(f"kv/append-latent-to-{_name[row[1]]}", partial(_append, *row)) for row in _LATENT_APPENDS),
    *(Case(f"kv/rope-append-{_name[row[0]]}", partial(_rope_append, *row)) for row in _ROPE_APPENDS),
    *(Case(f"kv/moves-{_name[row[0]]}-page{row[3]}", partial(_moves, *row)) for row in _MOVES),
]
