"""Pools on the device. A bank is one layer's K, V or state; as many as can share an allocation, and so a launch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from baracuda import dtypes
from baracuda.arithmetic import round_up
from baracuda.backends import Array, Device, packed_strides, view
from baracuda.dtypes import DType, HostArray
from baracuda.errors import InvalidInput, Unsupported
from baracuda.kernel import compile_all
from baracuda.layouts import Int32s
from baracuda.ops.call import Call
from baracuda.ops.kv.append import record_append
from baracuda.ops.kv.kernels import move_kernel, word_bytes_for
from baracuda.ops.kv.move import record_moves
from baracuda.ops.kv.spec import PoolSpec, check_divisors, check_unstored
from baracuda.ops.plan import Plan, PlanInfo

from .layers import StateLayer

FP8 = (dtypes.E4M3, dtypes.E5M2)
_BANK_ALIGNMENT = 256
_STAGING_BYTES = 32 << 20


def page_bytes(spec: PoolSpec, num_layers: int) -> int:
    """A page's K and V in all layers, with INT8's scales."""
    row = spec.head_dim * spec.kv_dtype.itemsize + (dtypes.BF16.itemsize if spec.kv_dtype == dtypes.I8 else 0)
    return len(spec.dims) * num_layers * spec.page_size * spec.num_kv_heads * row


def fixed_bytes(spec: PoolSpec, num_layers: int) -> int:
    """FP8's scales, which belong to no page."""
    return len(spec.dims) * num_layers * spec.num_kv_heads * dtypes.F32.itemsize if spec.kv_dtype in FP8 else 0


class Storage(Plan):
    """It is a plan so that a write of the same arrays as before only submits its launch."""

    def __init__(
        self, op: str, device: Any, spec: PoolSpec, num_layers: int, k_scale: Any, v_scale: Any, latent_dim: int | None
    ) -> None:
        """With `latent_dim`, `spec` has no V, and a layer's V and its scales are views of K's."""
        super().__init__("write", device)
        self.spec, sides = spec, len(spec.dims)
        check_unstored(op, spec, v_scale=v_scale)
        divisors = _fp8_scales(op, spec, num_layers, k_scale=k_scale, v_scale=v_scale)
        _check_binding_limit(op, self.device, spec)
        shape = (spec.num_pages, spec.page_size, spec.num_kv_heads, spec.head_dim)
        pools = _allocate(self.device, sides * num_layers, shape, spec.kv_dtype)
        self.pages = [(k, v[..., :latent_dim]) for k, v in _by_layer(pools, sides)]
        self.scales: list[tuple[Any, Any]] = [(None, None)] * num_layers
        if spec.kv_dtype == dtypes.I8:
            scale_pools = _allocate(self.device, sides * num_layers, shape[:-1], dtypes.BF16)
            self.scales = _by_layer(scale_pools, sides)
            pools += scale_pools
        elif divisors is not None:
            (pool,) = _allocate(self.device, sides * num_layers, (spec.num_kv_heads,), dtypes.F32)
            pool.set(divisors[:, :sides].reshape(pool.shape))
            self.scales = _by_layer([pool], sides)
        self._slots_in_use: Any = None
        self.page_rows, self.token_rows = ([_rows(pool, paged) for pool in pools] for paged in (True, False))
        _make_ready(self.device, [*self.page_rows, *self.token_rows])

    @property
    def info(self) -> PlanInfo:
        return PlanInfo(asdict(self.spec), self.device.backend, ("kv_append", "kv_move"))

    def write(self, layer: int, slots: Any, k: Any, v: Any, stream: Any) -> None:
        self._slots_in_use = slots
        self._run((k, v, slots, layer), (), stream)

    def record_write(self, call: Call, layer: int, slots: Any, k: Any, v: Any) -> None:
        k_scale, v_scale = self.scales[layer]
        v_scale = None if self.spec.v_head_dim is None else v_scale
        record_append(call, self.spec, "NHD", k, v, *self.pages[layer], slots, k_scale, v_scale)

    def read(self, layer: int, pages: Int32s, length: int) -> tuple[HostArray, HostArray]:
        sides = len(self.spec.dims)
        banks = [*self.pages[layer][:sides], *(self.scales[layer][:sides] if self.spec.kv_dtype == dtypes.I8 else ())]
        stored = [x.reshape(-1, *x.shape[2:])[:length].astype(np.float32) for x in self._gather(banks, pages)]
        rows, scales = stored[:sides], stored[sides:]
        if self.spec.kv_dtype in FP8:
            scales = [scale.numpy() for scale in self.scales[layer][:sides]]
        if scales:
            rows = [x * scale[..., None] for x, scale in zip(rows, scales, strict=True)]
        return rows[0], rows[-1][..., : self.pages[layer][1].shape[-1]]

    def close(self) -> None:
        super().close()
        self.page_rows, self.token_rows, self.pages, self.scales, self._slots_in_use = [], [], [], [], None

    def _record(self, call: Call, inputs: tuple[Any, ...], outs: tuple[Any, ...]) -> tuple[Array, ...]:
        k, v, slots, layer = inputs
        self.record_write(call, layer, slots, k, v)
        return ()

    def _submit(self, launches: list[Any], stream: int | None, keep: object) -> None:
        # A graph may outlive the slots that were uploaded for it, and the cache itself.
        self.device.submit(launches, stream, (keep, self._slots_in_use, self.pages, self.scales))

    def _gather(self, banks: list[Array], pages: Int32s) -> list[HostArray]:
        copies = [self.device.empty((len(pages), *bank.shape[1:]), bank.dtype) for bank in banks]
        sources, targets = ([_rows(array[None], True) for array in arrays] for arrays in (banks, copies))
        _copy_rows(sources, pages, targets, np.arange(len(pages), dtype=np.int32))
        return [copy.numpy() for copy in copies]


class StateStorage:
    """The recurrent layers' pools, `[rows, *shape]`. A row moves as a page does."""

    def __init__(self, op: str, device: Device, num_rows: int, layers: dict[int, StateLayer]) -> None:
        self.page_rows: list[Array] = []
        self.token_rows: list[Array] = []
        banks = {}
        for (shape, dtype), count in Counter(array for layer in layers.values() for array in layer.arrays).items():
            width = math.prod(shape)
            if num_rows > (fitting := rows_that_fit(device, width * dtype.itemsize)):
                raise Unsupported(
                    f"{op}: {num_rows} states of shape {shape} are beyond the binding limit of {device.name}, "
                    f"{device.limits.binding_bytes} bytes; state_rows={fitting} is the largest that fits"
                )
            pools = _allocate(device, count, (num_rows, *shape), dtype)
            banks[shape, dtype] = iter([pool[index] for pool in pools for index in range(len(pool))])
            self.page_rows += [_rows(pool, True) for pool in pools]
        self.pools = {index: tuple(next(banks[array]) for array in layer.arrays) for index, layer in layers.items()}
        if layers:
            _make_ready(device, self.page_rows)

    def close(self) -> None:
        self.page_rows, self.pools = [], {}


class Mover:
    """The `PageMover` of the storages that share one pool's page ids. There may be none."""

    def __init__(self, storages: Sequence[Storage | StateStorage]) -> None:
        self._storages = storages

    def copy_pages(self, sources: Int32s, targets: Int32s) -> None:
        if pools := self._page_rows():
            _copy_rows(pools, sources, pools, targets)

    def page_swap(self, these: Int32s, those: Int32s) -> Callable[[], None]:
        if not (pools := self._page_rows()):
            return lambda: None
        pairs = np.stack([these, those], axis=1)
        return _StagedMove(pools, pairs.ravel(), pairs[:, ::-1].ravel())

    def token_move(self, sources: Int32s, targets: Int32s) -> Callable[[], None]:
        return _StagedMove([rows for storage in self._storages for rows in storage.token_rows], sources, targets)

    def _page_rows(self) -> list[Array]:
        return [rows for storage in self._storages for rows in storage.page_rows]


class _StagedMove:
    """Moves rows within their pools, a batch at a time through a staging buffer.

    Gathering and scattering can each be repeated, so a call that was interrupted is simply made again.
    Batches have an even length, which keeps the two halves of a swap together.
    """

    def __init__(self, pools: list[Array], sources: Int32s, targets: Int32s) -> None:
        self._pools, self._sources, self._targets = pools, sources, targets
        row_bytes = sum(len(pool) * pool.shape[2] * pool.dtype.itemsize for pool in pools)
        self._batch = min(2 * max(_STAGING_BYTES // (2 * row_bytes), 1), len(sources))
        self._staging = []
        for pool in pools:
            banks, _, width = pool.shape
            stride = _bank_stride((self._batch, width), pool.dtype)
            memory = pool.device.empty(banks * stride, pool.dtype)
            self._staging.append(memory.strided((banks, self._batch, width), (stride, width, 1)))
        self._copies_done = 0

    def __call__(self) -> None:
        while (first := self._copies_done // 2 * self._batch) < len(self._sources):
            sources, targets = (rows[first : first + self._batch] for rows in (self._sources, self._targets))
            staged = np.arange(len(sources), dtype=np.int32)
            if self._copies_done % 2:
                _copy_rows(self._staging, staged, self._pools, targets)
            else:
                _copy_rows(self._pools, sources, self._staging, staged)
            self._copies_done += 1


def rows_that_fit(device: Device, row_bytes: int) -> int:
    """In one binding."""
    limit = device.limits.binding_bytes
    return (limit - limit % _BANK_ALIGNMENT) // row_bytes


def _allocate(device: Device, num_banks: int, shape: tuple[int, ...], dtype: DType) -> list[Array]:
    """Arrays of `[banks, *shape]`, each within one binding."""
    stride = _bank_stride(shape, dtype)
    together = max(device.limits.binding_bytes // (stride * dtype.itemsize), 1)
    counts = [min(together, num_banks - first) for first in range(0, num_banks, together)]
    return [
        device.zeros(count * stride, dtype).strided((count, *shape), (stride, *packed_strides(shape)))
        for count in counts
    ]


def _make_ready(device: Device, pools: list[Array]) -> None:
    if device.backend != "cpu":  # so that no fork or roll-back waits for a compiler
        compile_all(device, {move_kernel(word_bytes_for(rows.shape[2] * rows.dtype.itemsize)) for rows in pools})
    device.synchronize()  # the first write may come on any stream


def _copy_rows(from_pools: list[Array], sources: Int32s, to_pools: list[Array], targets: Int32s) -> None:
    call = Call("PagedKVCache", from_pools[0].device, None)
    record_moves(call, zip(from_pools, to_pools, strict=True), sources, targets)
    call.finish()


def _bank_stride(shape: tuple[int, ...], dtype: DType) -> int:
    return round_up(math.prod(shape), _BANK_ALIGNMENT // dtype.itemsize)


def _by_layer(pools: list[Array], sides: int) -> list[tuple[Array, Array]]:
    banks = [pool[index] for pool in pools for index in range(len(pool))]
    return list(zip(banks[::sides], banks[sides - 1 :: sides], strict=True))


def _rows(pool: Array, paged: bool) -> Array:
    """`[banks, pages, page_size, ...]` as `[banks, rows, width]`, where a row is a page or else a token."""
    axes = 2 if paged else 3
    width = math.prod(pool.shape[axes:])
    return pool.strided((len(pool), math.prod(pool.shape[1:axes]), width), (pool.strides[0], width, 1))


def _check_binding_limit(op: str, device: Device, spec: PoolSpec) -> None:
    limit = device.limits.binding_bytes
    one_page = spec.page_size * spec.num_kv_heads * spec.head_dim * spec.kv_dtype.itemsize
    fitting = rows_that_fit(device, one_page)
    if spec.num_pages > fitting:
        raise Unsupported(
            f"{op}: one layer's K takes {spec.num_pages * one_page} bytes, beyond the binding limit of "
            f"{device.name}, {limit} bytes; num_pages={fitting} is the largest that fits"
        )


def _fp8_scales(op: str, spec: PoolSpec, num_layers: int, **given: Any) -> HostArray | None:
    """`[layers, 2, kv_heads]`."""
    scales = np.ones((num_layers, 2, spec.num_kv_heads), np.float32)
    for side, (name, scale) in enumerate(given.items()):
        if scale is None:
            continue
        if spec.kv_dtype not in FP8:
            raise InvalidInput(f"{op}: expected {name} only for an FP8 cache, got it for {spec.kv_dtype.name}")
        array = view(scale, f"{op}: {name}")
        if array.shape not in ((), (num_layers,), (num_layers, 1), (num_layers, spec.num_kv_heads)):
            raise InvalidInput(
                f"{op}: expected {name} to be a scalar, or of shape ({num_layers},) or "
                f"({num_layers}, {spec.num_kv_heads}), got {array.shape}"
            )
        values = array.numpy()
        check_divisors(op, name, values)
        scales[:, side] = values.reshape(num_layers if array.shape else 1, -1)
    return scales if spec.kv_dtype in FP8 else None
