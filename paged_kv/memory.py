"""All of a cache's device memory. Layers of one shape and window share a `Storage`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baracuda import backends
from baracuda.arithmetic import ceil_div
from baracuda.backends import Array
from baracuda.errors import Unsupported
from baracuda.layouts import whole_number
from baracuda.ops.kv.spec import CHUNK

from .layers import KVLayer, Layer, StateLayer, spec_of, state_bytes
from .storage import Mover, StateStorage, Storage, fixed_bytes, page_bytes, rows_that_fit
from .window import pages_spanned

MAX_BYTES = 2**48  # no address space is larger
# Beyond those that running sequences need, so that even a busy pool keeps some prefixes' states.
_PREFIX_ROWS = 4


@dataclass(frozen=True)
class PoolSizes:
    num_pages: int
    page_size: int
    window_pages: dict[int, int]  # for each window
    state_rows: int


def pool_sizes(
    op: str,
    layers: list[Layer],
    device: Any,
    num_pages: Any,
    page_size: Any,
    *,
    max_seqs: Any,
    max_step_tokens: Any,
    draft_tokens: Any,
    window_pages: Any,
    state_rows: Any,
) -> PoolSizes:
    """Unless they are given, the window and state pools suit `max_seqs` running sequences."""
    num_pages, page_size = whole_number(op, "num_pages", num_pages, 1), whole_number(op, "page_size", page_size, 1)
    max_seqs = min(whole_number(op, "max_seqs", max_seqs, 1), num_pages)
    step_pages = ceil_div(whole_number(op, "max_step_tokens", max_step_tokens, 1), page_size)
    rows = max_seqs * (2 + whole_number(op, "draft_tokens", draft_tokens)) + _PREFIX_ROWS
    windows = {}
    for window in sorted({layer.window for layer in layers if isinstance(layer, KVLayer) and layer.window}):
        span = pages_spanned(window, page_size)
        if window_pages is None:
            windows[window] = min(max_seqs * span + step_pages, num_pages)
        else:
            windows[window] = whole_number(op, "window_pages", window_pages, min(span, num_pages))
    arrays = [array for layer in layers if isinstance(layer, StateLayer) for array in layer.arrays]
    if state_rows is not None:
        rows = whole_number(op, "state_rows", state_rows, 2)
    elif arrays:
        largest = max(math.prod(shape) * dtype.itemsize for shape, dtype in arrays)
        rows = min(rows, max(rows_that_fit(backends.device(device), largest), 2))
    return PoolSizes(num_pages, page_size, windows, rows if arrays else 0)


def too_large(op: str, num_pages: int, num_bytes: int) -> str:
    return f"{op}: {num_pages} pages take {num_bytes} bytes, which is more than can be allocated"


class Footprint:
    """The bytes that a cache will take. Nothing is allocated."""

    def __init__(self, op: str, counts: Mapping[Layer, int], sizes: PoolSizes, dtype: Any) -> None:
        """`counts` has the number of layers of each kind."""
        self.dtype = spec_of(op, KVLayer(1, CHUNK), sizes.num_pages, sizes.page_size, dtype).kv_dtype
        pages: dict[int | None, int] = {None: sizes.num_pages}
        pages.update(sizes.window_pages.items())
        self.specs = {
            kind: spec_of(op, kind, pages[kind.window], sizes.page_size, self.dtype)
            for kind in counts
            if isinstance(kind, KVLayer)
        }
        # By window, with None for the main pool.
        self.page_bytes = dict.fromkeys(pages, 0)
        for kind, spec in self.specs.items():
            self.page_bytes[kind.window] += page_bytes(spec, counts[kind])
        self.row_bytes = sum(
            count * state_bytes(kind) for kind, count in counts.items() if isinstance(kind, StateLayer)
        )
        self.total_bytes = (
            sum(pages[window] * size for window, size in self.page_bytes.items())
            + sum(fixed_bytes(spec, counts[kind]) for kind, spec in self.specs.items())
            + sizes.state_rows * self.row_bytes
        )


class Memory(Footprint):
    def __init__(
        self,
        op: str,
        device: Any,
        kinds: Mapping[Layer, Sequence[int]],
        sizes: PoolSizes,
        dtype: Any,
        k_scale: Any = None,
        v_scale: Any = None,
    ) -> None:
        """`kinds` has the indices of the layers of each kind."""
        self.device = backends.device(device)
        super().__init__(op, {kind: len(indices) for kind, indices in kinds.items()}, sizes, dtype)
        recurrent = {index: kind for kind in kinds if isinstance(kind, StateLayer) for index in kinds[kind]}
        self.too_large = too_large(op, sizes.num_pages, self.total_bytes)
        if self.total_bytes > MAX_BYTES:
            raise Unsupported(self.too_large)
        try:
            self._storages = {
                kind: Storage(op, self.device, spec, len(kinds[kind]), k_scale, v_scale, kind.latent_dim)
                for kind, spec in self.specs.items()
            }
            self._states = StateStorage(op, self.device, sizes.state_rows, recurrent)
        except MemoryError as error:
            raise Unsupported(self.too_large) from error

        by_index = {layer: kind for kind, layers in kinds.items() for layer in layers}
        self.layers = tuple(by_index[layer] for layer in range(len(by_index)))
        # For each KVLayer: its storage, its index there, and its window.
        self.kv = {
            layer: (storage, index, kind.window)
            for kind, storage in self._storages.items()
            for index, layer in enumerate(kinds[kind])
        }
        self.movers = {
            window: Mover([storage for kind, storage in self._storages.items() if kind.window == window])
            for window in self.page_bytes
        }
        self.state_mover = Mover([self._states])

    def states(self, layer: int) -> tuple[Array, ...]:
        return self._states.pools[layer]

    def close(self) -> None:
        for storage in self._storages.values():
            storage.close()
        self._states.close()
