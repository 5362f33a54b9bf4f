"""The public type of quantised weights."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array, Device
from ..dtypes import F32, U32, HostArray
from ..errors import InvalidInput
from . import sources
from .encoding import Encoding
from .sources import Rows, Source

# A thread repacks this many values at a time, which stay in its cache, and a batch of such pieces is uploaded at once.
_PIECE_VALUES = 1 << 19
_BATCH_VALUES = 1 << 25
_MAX_THREADS = 8


class Weight:
    """A quantised matrix `[N, K]`, or one for each expert `[E, N, K]`, for `linear`, `embedding` and `moe_gemm`.

    It stands for exactly the values that its source defines. Make one with a class method.
    """

    __slots__ = ("_encoding", "_format", "_k", "_order", "_words")

    def __init__(self, words: Array, encoding: Encoding, k: int, format: str, order: HostArray | None = None) -> None:
        self._words, self._encoding, self._k, self._format = words, encoding, k, format
        self._order = None if order is None else words.device.array(order)

    @classmethod
    def from_gguf(cls, blocks: Any, format: Any, device: Any = None) -> Weight:
        """From uint8 `[N, row bytes]` or `[E, N, row bytes]`, as the `gguf` package's reader gives a tensor.

        `format` is Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K to Q6_K or MXFP4, by name or as that package's enum.
        """
        return cls._pack(sources.gguf(blocks, format), device)

    @classmethod
    def quantize(cls, array: Any, format: str, device: Any = None, *, group_size: int | None = None) -> Weight:
        """Round floats to the nearest "int4", "int8" or "fp8", with a scale for each `group_size` values of a row.

        The default is 128 for int4, and the whole row for the others.
        """
        device = backends.device_of(array) if device is None else device
        return cls._pack(sources.rounded(array, format, group_size), device)

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        scales: Any,
        *,
        bits: int,
        group_size: int | None = None,
        zeros: Any = None,
        biases: Any = None,
        group_index: Any = None,
        device: Any = None,
    ) -> Weight:
        """`scales * (codes - zeros) + biases`, for integer codes of 2 to 6 or 8 bits, which are signed if int8.

        The others are `[..., N, groups]`, or one number. Without `group_size` a row is one group.
        `group_index` `[K]` names each column's group, where a group's columns are not neighbours.
        """
        return cls._pack(sources.integers(codes, scales, bits, group_size, zeros, biases, group_index), device)

    @classmethod
    def from_fp8(cls, values: Any, scales: Any, *, block: tuple[int, int] | None = None, device: Any = None) -> Weight:
        """`values * scales`, for float8_e4m3fn values: one scale, one for each row, or one for each `block`."""
        return cls._pack(sources.fp8(values, scales, block), device)

    @classmethod
    def from_mxfp4(cls, codes: Any, exponents: Any, *, device: Any = None) -> Weight:
        """From FP4 (E2M1) codes, one an element, and a scale of `2 ** (exponent - 127)` for each 32 of a row."""
        return cls._pack(sources.mxfp4(codes, exponents), device)

    @classmethod
    def concatenate(cls, weights: Sequence[Weight], device: Any = None) -> Weight:
        """The rows of several weights, in turn, on `device` or else on the first one's. Each `can_join` the first."""
        if not (isinstance(weights, list | tuple) and weights and all(isinstance(w, Weight) for w in weights)):
            raise InvalidInput(f"Weight.concatenate: expected a list of Weights, got {weights!r:.60}")
        first = weights[0]
        if not all(map(first.can_join, weights)):
            raise InvalidInput(f"Weight.concatenate: expected one format, grouping, K and E, got {weights}")
        shape = (*first.shape[:-2], sum(weight.shape[-2] for weight in weights), first._words.shape[-1])
        words, start = backends.device(first.device if device is None else device).empty(shape, U32), 0
        for weight in weights:
            for rows in _batches(weight.shape, _BATCH_VALUES):
                words[..., start : start + weight.shape[-2], :][rows].set(weight._words[rows])
            start += weight.shape[-2]
        return cls(words, first._encoding, first._k, first._format, first._host_order())

    def can_join(self, other: Weight) -> bool:
        """Whether the two are stored alike, and differ at most in N."""
        return isinstance(other, Weight) and self._storage() == other._storage()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._words.shape[:-1], self._k)

    @property
    def format(self) -> str:
        """A GGUF format's name, "int2" to "int8", or "fp8"."""
        return self._format

    @property
    def nbytes(self) -> int:
        return self._words.nbytes

    @property
    def device(self) -> Device:
        return self._words.device

    def numpy(self) -> HostArray:
        """The float32 values that it stands for."""
        values, order = backends.HOST.empty(self.shape, F32).host, self._host_order()
        columns = slice(None) if order is None else order
        for rows in _batches(self.shape, _BATCH_VALUES // 8):
            values[rows][:, columns] = self._encoding.decode(self._words[rows].numpy(), self._k)
        return values

    def __repr__(self) -> str:
        return f"Weight(shape={self.shape}, format={self.format!r}, device={self.device.name!r})"

    def _call_arguments(self) -> tuple[Any, ...]:
        return self._words, self._k, self._encoding.key, self._order

    def _storage(self) -> tuple[Any, ...]:
        order = self._host_order()
        return self._encoding, self._k, self.shape[:-2], None if order is None else order.tobytes()

    def _host_order(self) -> HostArray | None:
        return None if self._order is None else self._order.numpy()

    @classmethod
    def _pack(cls, source: Source, device: Any) -> Weight:
        *outer, k = source.shape
        words = backends.device(device).empty((*outer, source.encoding.planes(k).words), U32)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            for rows in _batches(source.shape, _BATCH_VALUES):
                words[rows].set(_packed(source, rows, pool))
        return cls(words, source.encoding, k, source.format, source.order)


def _batches(shape: tuple[int, ...], values: int) -> Iterator[Rows]:
    """Runs of whole rows, each with about this many values."""
    *experts, n, k = shape
    step = max(1, values // k)
    for expert in np.ndindex(*experts):
        for start in range(0, n, step):
            yield *expert, slice(start, min(start + step, n))


def _packed(source: Source, rows: Rows, pool: ThreadPoolExecutor) -> HostArray:
    *expert, batch = rows
    k = source.shape[-1]
    words = np.zeros((batch.stop - batch.start, source.encoding.planes(k).words), U32)

    def pack(piece: Rows) -> None:
        within = slice(batch.start + piece[0].start, batch.start + piece[0].stop)
        source.encoding.pack(source.fields((*expert, within)), words[piece])

    list(pool.map(pack, _batches((len(words), k), _PIECE_VALUES)))
    return words
