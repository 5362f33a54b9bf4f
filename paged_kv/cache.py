"""The paged KV cache: a pool's bookkeeping together with its device memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from baracuda.backends import Array
from baracuda.dtypes import HostArray
from baracuda.errors import InvalidInput
from baracuda.layouts import PageTable, lives_on_device, whole_number
from baracuda.ops.attention.api import cached_attention
from baracuda.ops.call import Call
from baracuda.ops.kv.spec import check_rows, host_slots, pool_spec

from .ledger import Holding
from .pool import PagePool
from .slots import Slots, slots_at
from .storage import Storage, fixed_bytes, page_bytes


@dataclass(frozen=True)
class CacheStats:
    """`cached_pages` are those of the free pages that the prefix cache can still supply. Bytes include scales."""

    total_pages: int
    used_pages: int
    free_pages: int
    cached_pages: int
    num_sequences: int
    used_bytes: int
    total_bytes: int
    fragmentation: float


class PagedKVCache(PagePool):
    """Keys and values of many sequences and layers in one pool of pages, sized by `num_pages` or by `max_bytes`.

    An FP8 cache takes `k_scale` and `v_scale`: a scalar, one for each layer, or one for each layer and head.
    It is for one thread at a time.
    """

    def __init__(
        self,
        *,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        num_pages: int | None = None,
        max_bytes: int | None = None,
        page_size: int = 16,
        dtype: Any = "float16",
        k_scale: Any = None,
        v_scale: Any = None,
        device: Any = None,
    ) -> None:
        op = "PagedKVCache"
        self.num_layers = whole_number(op, "num_layers", num_layers, 1)
        one_page = pool_spec(op, 1, page_size, num_kv_heads, head_dim, head_dim, dtype)
        self._page_bytes, self._fixed_bytes = (
            page_bytes(one_page, self.num_layers),
            fixed_bytes(one_page, self.num_layers),
        )
        if (num_pages is None) == (max_bytes is None):
            raise InvalidInput(f"{op}: expected one of num_pages and max_bytes, got {num_pages} and {max_bytes}")
        if max_bytes is not None:
            budget = whole_number(op, "max_bytes", max_bytes, self._fixed_bytes + self._page_bytes)
            num_pages = (budget - self._fixed_bytes) // self._page_bytes
        spec = pool_spec(
            op, whole_number(op, "num_pages", num_pages, 1), page_size, num_kv_heads, head_dim, head_dim, dtype
        )
        self._storage = Storage(op, device, spec, self.num_layers, k_scale, v_scale)
        super().__init__(spec.num_pages, spec.page_size, self._storage)
        self.device = self._storage.device
        self.num_kv_heads, self.head_dim, self.dtype = spec.num_kv_heads, spec.head_dim, spec.kv_dtype

    def pages(self, layer: int = 0) -> tuple[Array, Array]:
        """A layer's K and V, `[pages, page_size, kv_heads, D]`. Their addresses never change."""
        return self._storage.pages[self._layer("pages", layer)]

    def scales(self, layer: int = 0) -> tuple[Any, Any]:
        """What attention takes as `k_scale` and `v_scale` with `pages(layer)`: None unless the cache is 8-bit."""
        return self._storage.scales[self._layer("scales", layer)]

    def write(self, layer: int, slots: Any, k: Any, v: Any, *, stream: Any = None) -> None:
        """Stores k and v, `[T, kv_heads, D]`, in one layer. `slots` come from `reserve`, or are any integer array."""
        op = "write"
        layer = self._layer(op, layer)
        reservation = None
        if isinstance(slots, Slots) and slots.snapshot is not None:
            if slots.snapshot.generations is not self._generations:
                raise InvalidInput(f"{op}: expected slots of this cache, got those of another")
            slots.check_fresh(op)
            reservation = slots.reservation
        if reservation is not None:
            if reservation.uploaded is None:
                reservation.uploaded = self.device.upload(np.asarray(slots))
            slots = reservation.uploaded
        elif not lives_on_device(slots):
            slots = host_slots(op, self._storage.spec, slots)
        if stream is None:
            self._storage.write(layer, slots, k, v, None)
        else:
            with self._joined(op, stream):
                self._storage.write(layer, slots, k, v, stream)
        if reservation is not None:
            reservation.layers_written.add(layer)
            if len(reservation.layers_written) == self.num_layers:
                for holding, start in zip(reservation.holdings, reservation.starts, strict=True):
                    holding.unwritten.discard(start)

    def append(self, seq: int, k: Any, v: Any, *, layer: int | None = None, stream: Any = None) -> None:
        """Adds tokens: `[layers, T, kv_heads, D]` or a list with an array for each layer.

        With `layer`, k and v are `[T, kv_heads, D]` and go to the end of that layer alone.
        """
        op = "append"
        holding = self._even_holding(op, seq) if layer is None else self._holding(op, seq)
        call = Call(op, self.device, stream, k[0] if isinstance(k, list | tuple) and k else k)
        layers = range(self.num_layers) if layer is None else [self._layer(op, layer)]
        keys, values = (
            [call.view(name, x)] if layer is not None else self._split(call, name, x)
            for name, x in (("k", k), ("v", v))
        )
        count = keys[0].shape[0] if keys[0].ndim else 0
        for rows in zip(keys, values, strict=True):
            check_rows(op, self._storage.spec, *rows, count)

        before, uneven = holding.length, holding.layer_lengths
        start = before if uneven is None else uneven[layers[0]]
        holding.layer_lengths = None
        try:
            self.reserve([seq], [max(start + count - before, 0)])
            slots = slots_at(holding.pages, np.arange(start, start + count), self.page_size)
            with self._joined(op, stream):
                uploaded = call.input("slots", slots)
                for index, layer_k, layer_v in zip(layers, keys, values, strict=True):
                    self._storage.record_write(call, index, uploaded, layer_k, layer_v)
                call.finish()
        except BaseException:
            self.truncate(seq, before)
            holding.layer_lengths = uneven
            raise
        holding.unwritten.discard(before)
        lengths = uneven or [before] * self.num_layers
        for index in layers:
            lengths[index] = start + count
        holding.layer_lengths = lengths if min(lengths) < holding.length else None

    def read(self, seq: int, layer: int = 0) -> tuple[HostArray, HostArray]:
        """A sequence's K and V in one layer, `[T, kv_heads, D]`, dequantised to float32 on the host."""
        layer = self._layer("read", layer)
        holding = self._holding("read", seq)
        return self._storage.read(layer, np.array(holding.pages, np.int32), _length_in(holding, layer))

    def attention(self, q: Any, seqs: Any, layer: int = 0, q_lens: Any = None, **options: Any) -> Any:
        """`paged_attention` over these sequences, causal unless told otherwise."""
        op = "attention"
        layer = self._layer(op, layer)
        scales = dict(zip(("k_scale", "v_scale"), self._storage.scales[layer], strict=True))
        own = {name: scale for name, scale in scales.items() if scale is not None}
        if options.get("layout", "NHD") != "NHD" or any(options.get(name) is not None for name in own):
            raise InvalidInput(f"{op}: expected no other layout or scales than the cache's own, got {list(options)}")
        seqs, holdings = self._batch(op, seqs)
        if any(holding.layer_lengths for holding in holdings):
            lengths = [_length_in(holding, layer) for holding in holdings]
            table = PageTable([holding.pages for holding in holdings], lengths, self.page_size)
        else:
            table = self.page_table(seqs)
        options = {"causal": True, **options, **own, "device": options.get("device") or self.device}
        with self._joined(op, options.get("stream")):
            return cached_attention(op, q, self._storage.pages[layer], table, q_lens, options)

    def stats(self) -> CacheStats:
        allocator = self._allocator
        return CacheStats(
            total_pages=self.num_pages,
            used_pages=allocator.used,
            free_pages=allocator.free,
            cached_pages=len(allocator.prefixes.idle),
            num_sequences=len(self._holdings),
            used_bytes=allocator.used * self._page_bytes,
            total_bytes=self.num_pages * self._page_bytes + self._fixed_bytes,
            fragmentation=allocator.fragmentation(),
        )

    def close(self) -> None:
        """Frees every sequence and lets go of the memory, which lives on only in arrays or graphs that use it."""
        self.clear()
        self._storage.close()

    def __enter__(self) -> PagedKVCache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"PagedKVCache({self.num_layers} layers, {self.num_pages} pages of {self.page_size} x "
            f"{self.num_kv_heads} x {self.head_dim} {self.dtype.name}, on {self.device.name})"
        )

    def _open(self, holding: Holding) -> int:
        self._layer("allocate", 0)
        return super()._open(holding)

    def _layer(self, op: str, layer: int) -> int:
        if not self._storage.pages:
            raise InvalidInput(f"{op}: expected an open cache, got a closed one")
        if (index := whole_number(op, "layer", layer)) >= self.num_layers:
            raise InvalidInput(f"{op}: expected a layer below {self.num_layers}, got {layer}")
        return index

    def _split(self, call: Call, name: str, layers: Any) -> list[Array]:
        if isinstance(layers, list | tuple):
            arrays = [call.view(name, rows) for rows in layers]
            shape = (len(arrays), *(arrays[0].shape if arrays else ()))
        else:
            stacked = call.view(name, layers)
            shape = stacked.shape
            arrays = [stacked[index] for index in range(self.num_layers)] if shape[:1] == (self.num_layers,) else []
        if len(shape) != 4 or shape[0] != self.num_layers:
            raise call.error(
                f"expected {name} of shape ({self.num_layers}, T, {self.num_kv_heads}, {self.head_dim}), "
                f"or layer= for one layer's, got {shape}"
            )
        return arrays

    @contextmanager
    def _joined(self, op: str, stream: Any) -> Iterator[None]:
        """Page copies run on the current stream, so work on another is ordered after it, and it after that work."""
        if stream is None:
            yield
            return
        handle = self.device.resolve_stream(stream, op)
        self.device.fence(None)(handle)
        yield
        self.device.fence(handle)(None)


def _length_in(holding: Holding, layer: int) -> int:
    return holding.length if holding.layer_lengths is None else holding.layer_lengths[layer]
