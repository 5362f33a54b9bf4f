"""The paged KV cache: the public, validating face of a ledger and of its device memory."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from baracuda.backends import Array
from baracuda.dtypes import HostArray
from baracuda.errors import InvalidInput, Unsupported
from baracuda.layouts import PageTable, checked_int32, integer_array, lives_on_device, unwrapped, whole_number
from baracuda.ops.attention.api import cached_attention
from baracuda.ops.call import Call
from baracuda.ops.kv.spec import check_unstored, checked_rows, host_slots

from .allocator import checked_policy
from .defrag import Defragmentation
from .journal import atomic
from .layers import KVLayer, Layer, checked_kv, checked_layer, spec_of
from .ledger import PageLedger
from .memory import MAX_BYTES, Memory, PoolSizes, pool_sizes, too_large
from .prefix import Salt, TokenChain, token_array
from .requests import Step
from .slots import Slots, StateRows, slots_in_pool, span_positions
from .storage import Storage, fixed_bytes, page_bytes

# A window's table leaves out a sequence's first pages, so these options would count from the wrong token.
_BY_POSITION = ("mask", "score_mod", "q_positions", "kv_positions")


@dataclass(frozen=True)
class CacheStats:
    """`cached_pages` are those of the free pages that the prefix cache can still supply.

    Pages are the main pool's. Bytes are those of all pools, with their scales.
    """

    total_pages: int
    used_pages: int
    free_pages: int
    cached_pages: int
    num_sequences: int
    used_bytes: int
    total_bytes: int
    fragmentation: float


class PagedKVCache:
    """Keys and values of many sequences and layers in one pool of pages, sized by `num_pages` or by `max_bytes`.

    An FP8 cache takes `k_scale` and `v_scale`: a scalar, one for each layer, or one for each layer and head.
    With `latent_dim`, only K is stored, and V is its first so many lanes. `from_layers` makes a cache for
    layers of several kinds. It is for one thread at a time.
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
        latent_dim: int | None = None,
    ) -> None:
        op = "PagedKVCache"
        num_layers = whole_number(op, "num_layers", num_layers, 1)
        layer = checked_kv(op, KVLayer(num_kv_heads, head_dim, latent_dim=latent_dim))
        one_page = spec_of(op, layer, 1, page_size, dtype)
        if (num_pages is None) == (max_bytes is None):
            raise InvalidInput(f"{op}: expected one of num_pages and max_bytes, got {num_pages} and {max_bytes}")
        each, fixed = page_bytes(one_page, num_layers), fixed_bytes(one_page, num_layers)
        if max_bytes is not None:
            num_pages = (whole_number(op, "max_bytes", max_bytes, fixed + each) - fixed) // each
        sizes = PoolSizes(whole_number(op, "num_pages", num_pages, 1), one_page.page_size, {}, 0)
        if each > MAX_BYTES:
            raise Unsupported(too_large(op, sizes.num_pages, sizes.num_pages * each + fixed))
        self._open(Memory(op, device, {layer: range(num_layers)}, sizes, dtype, k_scale, v_scale), sizes)

    @classmethod
    def from_layers(
        cls,
        layers: Iterable[Layer],
        *,
        num_pages: int,
        page_size: int = 16,
        dtype: Any = "float16",
        device: Any = None,
        max_seqs: int = 64,
        max_step_tokens: int = 2048,
        draft_tokens: int = 0,
        window_pages: int | None = None,
        state_rows: int | None = None,
    ) -> PagedKVCache:
        """A cache of `num_pages * page_size` tokens for these `KVLayer`s and `StateLayer`s.

        Window and state layers have pools of their own, of `window_pages` and `state_rows`. By default these suit
        `max_seqs` running sequences, with steps of `max_step_tokens` and `draft_tokens` drafts for each sequence.
        """
        op = "PagedKVCache.from_layers"
        kinds: dict[Layer, list[int]] = {}
        for index, layer in enumerate(layers if isinstance(layers, Iterable) else ()):
            kinds.setdefault(checked_layer(op, layer), []).append(index)
        if not kinds:
            raise InvalidInput(f"{op}: expected a list of at least one layer, got {layers!r:.60}")
        sizes = pool_sizes(
            op,
            list(kinds),
            device,
            num_pages,
            page_size,
            max_seqs=max_seqs,
            max_step_tokens=max_step_tokens,
            draft_tokens=draft_tokens,
            window_pages=window_pages,
            state_rows=state_rows,
        )
        cache = cls.__new__(cls)
        cache._open(Memory(op, device, kinds, sizes, dtype), sizes)
        return cache

    def _open(self, memory: Memory, sizes: PoolSizes) -> None:
        try:
            self.ledger = PageLedger(sizes.num_pages, sizes.page_size, memory.movers[None])
            for window, num_pages in sizes.window_pages.items():
                self.ledger.add_window(window, num_pages, memory.movers[window])
            if sizes.state_rows:
                self.ledger.add_states(sizes.state_rows, memory.state_mover)
        except MemoryError as error:
            raise Unsupported(memory.too_large) from error
        self._memory, self._journal, self.device, self.dtype = memory, self.ledger.journal, memory.device, memory.dtype
        self.layers, self.num_layers = memory.layers, len(memory.layers)
        self.num_pages, self.page_size = sizes.num_pages, sizes.page_size
        first = next((layer for layer in self.layers if isinstance(layer, KVLayer)), KVLayer(0, 0))
        self.num_kv_heads, self.head_dim, self.latent_dim = first.num_kv_heads, first.head_dim, first.latent_dim
        self._is_uniform = not self.ledger.groups and len(set(self.layers)) == 1

    # Sequences

    @property
    def free_pages(self) -> int:
        """Pages that no sequence holds, those of the prefix cache included."""
        return self.ledger.free_pages

    def sequences(self) -> list[int]:
        return self.ledger.sequences()

    def __contains__(self, seq: object) -> bool:
        return seq in self.ledger

    def length(self, seq: int) -> int:
        return self.ledger.state("length", seq).length

    def page_ids(self, seq: int) -> list[int]:
        return self.ledger.state("page_ids", seq).pages.tolist()

    def locate(self, seq: int, position: int) -> tuple[int, int]:
        """The page that holds a token, and the token's offset in it."""
        state = self.ledger.state("locate", seq)
        if whole_number("locate", "position", position) >= state.length:
            raise InvalidInput(f"locate: expected a position below the length {state.length}, got {position}")
        index, offset = divmod(int(position), self.page_size)
        return state.pages[index], offset

    def page_table(self, seqs: Any, *, window: int | None = None) -> PageTable:
        """The main pool's table, or that of the layers with this window."""
        op = "page_table"
        if window is not None and (window := whole_number(op, "window", window)) not in self.ledger.windows:
            raise InvalidInput(f"{op}: expected one of the cache's windows {list(self.ledger.windows)}, got {window}")
        return self.ledger.page_table(op, _as_list(seqs), window)

    def pages_needed(self, seqs: Any, counts: Any) -> int:
        """How many free pages `reserve(seqs, counts)` would take, copies of shared last pages included."""
        return self.ledger.pages_needed("pages_needed", *self._growth("pages_needed", seqs, counts))

    @atomic
    def allocate(self, *, tokens: Any = (), salt: Salt = None) -> int:
        """Starts a sequence. Given its prompt, it starts with the longest prefix published under the same salt.

        `length` then says how many tokens were reused. The last token never is.
        """
        return self.ledger.allocate(TokenChain("allocate", tokens, salt, self.page_size), salt)

    @atomic
    def reserve(self, seqs: Any, counts: Any, *, policy: str = "greedy") -> Slots:
        """Lengthens each sequence by its count, all or nothing, and returns the new tokens' slots, packed."""
        op = "reserve"
        return self.ledger.reserve(op, *self._growth(op, seqs, counts), checked_policy(op, policy))[0]

    @atomic
    def reserve_step(self, seqs: Any, q_lens: Any, tokens: Any) -> Step:
        """`reserve` for these packed tokens, as the `Step` that a scheduler would give. Every sequence samples."""
        op = "reserve_step"
        (seqs, q_lens), ids = self._growth(op, seqs, q_lens), np.array(token_array(op, tokens), np.int32)
        if not q_lens.all() or q_lens.sum() != len(ids):
            raise InvalidInput(
                f"{op}: expected q_lens of at least 1 that sum to the {len(ids)} tokens, "
                f"got {np.array2string(q_lens, threshold=16)}"
            )
        slots, table = self.ledger.reserve(op, seqs, q_lens, "greedy")
        starts, rows = table.lengths - q_lens, q_lens.cumsum(dtype=np.int32) - 1
        positions = span_positions(starts, q_lens).astype(np.int32)
        return Step([*seqs], seqs[:], q_lens, starts, ids, positions, slots, table, [*seqs], rows, [])

    @atomic
    def trim(self, seqs: Any) -> None:
        """After a step, gives back the pages that have left a window, and all states but the newest."""
        seqs = _as_list(seqs)
        self.ledger.states("trim", seqs)
        self.ledger.trim(seqs)

    @atomic
    def fork(self, seq: int) -> int:
        """A new sequence with the same tokens. The two share their pages until one of them writes."""
        self.ledger.even_state("fork", seq)
        return self.ledger.fork(seq)

    @atomic
    def truncate(self, seq: int, length: int) -> None:
        """Drops the tokens from `length` on."""
        state = self.ledger.state("truncate", seq)
        length = whole_number("truncate", "length", length)
        if length > state.length:
            raise InvalidInput(f"truncate: expected a length of at most {state.length}, got {length}")
        if not self.ledger.can_truncate(seq, length):
            raise InvalidInput(
                f"truncate: expected a length at which sequence {seq} still has its window and its state, got {length}"
            )
        self.ledger.truncate(seq, length)

    @atomic
    def keep(self, seq: int, start: int, indices: Any) -> None:
        """Of the tokens from `start` on, keeps those at `start + indices`, which must rise, and closes the gaps."""
        op = "keep"
        if self.ledger.groups:
            raise Unsupported(f"{op}: tokens cannot be moved in a cache with window or state layers; use truncate")
        length = self.ledger.even_state(op, seq).length
        start = whole_number(op, "start", start)
        if start > length:
            raise InvalidInput(f"{op}: expected a start of at most the length {length}, got {start}")
        positions = checked_int32(op, "indices", integer_array(op, "indices", indices)).astype(np.int64) + start
        if np.any(positions[1:] <= positions[:-1]) or np.any(positions >= length):
            raise InvalidInput(
                f"{op}: expected rising indices below {length - start}, counted from start, "
                f"got {np.array2string(positions - start, threshold=16)}"
            )
        self.ledger.keep(seq, start, positions)

    @atomic
    def free(self, seq: int) -> None:
        self.ledger.state("free", seq)
        self.ledger.free(seq)

    @atomic
    def clear(self) -> None:
        """Frees every sequence and empties the prefix cache."""
        self.ledger.clear()

    # The prefix cache

    def pages_to_start(self, tokens: Any, *, salt: Salt = None) -> int:
        """How many free pages it takes to allocate a sequence for this prompt and to reserve the rest of it."""
        return self.ledger.pages_to_start(TokenChain("pages_to_start", tokens, salt, self.page_size))

    @atomic
    def publish(self, seq: int, tokens: Any) -> int:
        """Offers a sequence's full pages, as far as every layer is written, to the prefix cache.

        `tokens` are its token ids from the start. Returns how many tokens it has offered so far.
        """
        salt = self.ledger.state("publish", seq).salt
        return self.ledger.publish(seq, TokenChain("publish", tokens, salt, self.page_size))

    def mark_written(self, seqs: Any) -> None:
        """Vouches that every reserved token is written, by means that the cache cannot see, such as a graph."""
        seqs = _as_list(seqs)
        self.ledger.states("mark_written", seqs)
        self.ledger.mark_written(seqs)

    # Defragmentation

    def fragmentation(self) -> float:
        """`1 - used / (highest used page + 1)`, and 0 for an empty pool. Of several pools, the highest."""
        return self.ledger.fragmentation()

    def needs_defragmentation(self, threshold: float = 0.3) -> bool:
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise InvalidInput(f"needs_defragmentation: expected a threshold in [0, 1], got {threshold!r}")
        return bool(self.fragmentation() > threshold)

    def defragment(self, *, max_pages: int | None = None) -> Defragmentation:
        """Moves used pages, at most `max_pages` of them, into the holes below, and waits for the device."""
        began = time.perf_counter()
        budget = None if max_pages is None else whole_number("defragment", "max_pages", max_pages)
        before = after = self.fragmentation()
        if moved := self._move_pages(budget):
            after = self.fragmentation()
            self.device.synchronize()
        return Defragmentation(moved, (time.perf_counter() - began) * 1e3, before, after)

    @atomic
    def _move_pages(self, max_pages: int | None) -> int:
        return self.ledger.defragment(max_pages)

    # Keys and values

    def pages(self, layer: int = 0) -> tuple[Array, Array]:
        """A layer's K and V, `[pages, page_size, kv_heads, D]`. Their addresses never change."""
        storage, index, _ = self._kv("pages", layer)
        return storage.pages[index]

    def scales(self, layer: int = 0) -> tuple[Any, Any]:
        """What attention takes as `k_scale` and `v_scale` with `pages(layer)`: None unless the cache is 8-bit."""
        storage, index, _ = self._kv("scales", layer)
        return storage.scales[index]

    def states(self, layer: int) -> tuple[Array, ...]:
        """A `StateLayer`'s pools, each `[rows, *shape]`. Their addresses never change."""
        if (index := self._layer("states", layer)) in self._memory.kv:
            raise InvalidInput(f"states: expected a StateLayer, but layer {layer} has keys and values")
        return self._memory.states(index)

    def copy_states(self, rows: StateRows) -> None:
        """Copies a step's `sources` to its `targets` in every state layer, for ops that then update those in place."""
        op = "copy_states"
        self.ledger.check_open(op)
        if self.ledger.recurrent is None or not isinstance(rows, StateRows) or not self.ledger.issued(rows.snapshot):
            raise InvalidInput(f"{op}: expected the states of one of this cache's steps, got {rows!r:.60}")
        rows.snapshot.check(op, "state rows")
        self.ledger.recurrent.copy(rows)

    def write(self, layer: int, slots: Any, k: Any, v: Any = None, *, stream: Any = None) -> None:
        """Stores k and v, `[T, kv_heads, D]`, in one layer. `slots` come from `reserve`, or are any integer array."""
        op = "write"
        storage, index, window = self._kv(op, layer)
        reservation = None
        if isinstance(slots, Slots) and slots.snapshot is not None:
            if not self.ledger.issued(slots.snapshot):
                raise InvalidInput(f"{op}: expected slots of this cache, got those of another")
            slots.check_fresh(op)
            reservation, slots = slots.reservation, slots_in_pool(op, slots, window)
        if reservation is not None:
            if window not in reservation.uploaded:
                reservation.uploaded[window] = self.device.upload(np.asarray(slots))
            slots = reservation.uploaded[window]
        elif not (isinstance(slots, Array) or lives_on_device(slots)):
            slots = host_slots(op, storage.spec, slots)
        if stream is None:
            storage.write(index, slots, k, v, None)
        else:
            with self._joined(op, stream):
                storage.write(index, slots, k, v, stream)
        if reservation is not None:
            reservation.layers_written.add(int(layer))
            if len(reservation.layers_written) == self.num_layers:
                for state, start in zip(reservation.states, reservation.starts, strict=True):
                    state.unwritten.discard(start)

    @atomic
    def append(self, seq: int, k: Any, v: Any = None, *, layer: int | None = None, stream: Any = None) -> None:
        """Adds tokens: `[layers, T, kv_heads, D]` or a list with an array for each layer.

        With `layer`, k and v are `[T, kv_heads, D]` and go to the end of that layer alone.
        """
        op = "append"
        if not self._is_uniform:
            raise Unsupported(f"{op}: takes a cache of equal layers with no window; use reserve and write")
        storage = self._memory.kv[0][0]
        (self.ledger.even_state if layer is None else self.ledger.state)(op, seq)
        call = Call(op, self.device, stream, k[0] if isinstance(k, list | tuple) and k else k)
        layers = range(self.num_layers) if layer is None else range(index := self._layer(op, layer), index + 1)
        check_unstored(op, storage.spec, v=v)

        def by_layer(name: str, x: Any) -> list[Array]:
            return self._split(call, name, x) if layer is None else [call.view(name, x)]

        keys, values = by_layer("k", k), [None] * len(layers) if self.latent_dim else by_layer("v", v)
        count = keys[0].shape[0] if keys[0].ndim else 0
        for rows in zip(keys, values, strict=True):
            checked_rows(call, storage.spec, *rows, count)
        slots = self.ledger.append(seq, layers, self.num_layers, count)
        with self._joined(op, stream):
            uploaded = call.input("slots", slots)
            for index, layer_k, layer_v in zip(layers, keys, values, strict=True):
                storage.record_write(call, index, uploaded, layer_k, layer_v)
            call.finish()

    def read(self, seq: int, layer: int = 0) -> tuple[HostArray, HostArray]:
        """A sequence's K and V in one layer, `[T, kv_heads, D]`, dequantised to float32 on the host.

        In a window layer, these are the last tokens, as far as their pages are still held.
        """
        storage, index, window = self._kv("read", layer)
        state = self.ledger.state("read", seq)
        if window is None:
            return storage.read(index, np.array(state.pages, np.int32), state.length_in(int(layer)))
        table = self.ledger.page_table("read", [seq], window)
        return storage.read(index, table.indices, int(table.lengths[0]))

    def attention(self, q: Any, seqs: Any, layer: int = 0, q_lens: Any = None, **options: Any) -> Any:
        """`paged_attention` over these sequences, within the layer's window, and causal unless told otherwise."""
        op = "attention"
        storage, index, window = self._kv(op, layer)
        scales = dict(zip(("k_scale", "v_scale"), storage.scales[index], strict=True))
        own = {name: scale for name, scale in scales.items() if scale is not None}
        if str(options.get("layout", "NHD")) != "NHD" or any(options.get(name) is not None for name in own):
            raise InvalidInput(f"{op}: expected no other layout or scales than the cache's own, got {list(options)}")
        seqs = _as_list(seqs)
        states = self.ledger.states(op, seqs)
        if any(state.layer_lengths for state in states):
            lengths = [state.length_in(index) for state in states]
            table = PageTable([state.pages for state in states], lengths, self.page_size)
        else:
            table = self.ledger.page_table(op, seqs, window)
        if window is not None:
            options = self._within_window(window, seqs, q_lens, options)
        device = self.device if options.get("device") is None else options["device"]
        options = {"causal": True, **options, **own, "device": device}
        with self._joined(op, options.get("stream")):
            return cached_attention(op, q, storage.pages[index], table, q_lens, options)

    def stats(self) -> CacheStats:
        used = self.num_pages - self.free_pages
        ledger, memory = self.ledger, self._memory
        used_bytes = used * memory.page_bytes[None]
        used_bytes += sum(group.allocator.used * memory.page_bytes[window] for window, group in ledger.windows.items())
        used_bytes += 0 if ledger.recurrent is None else ledger.recurrent.allocator.used * memory.row_bytes
        return CacheStats(
            total_pages=self.num_pages,
            used_pages=used,
            free_pages=self.num_pages - used,
            cached_pages=self.ledger.cached_pages,
            num_sequences=len(self.ledger),
            used_bytes=used_bytes,
            total_bytes=memory.total_bytes,
            fragmentation=self.fragmentation(),
        )

    @atomic
    def close(self) -> None:
        """Frees every sequence and lets go of the memory, which lives on only in arrays or graphs that use it."""
        self.ledger.close()
        self._journal.defer(self._memory.close)

    def __enter__(self) -> PagedKVCache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"PagedKVCache({self.num_layers} layers, {self.num_pages} pages of {self.page_size} x "
            f"{self.num_kv_heads} x {self.head_dim} {self.dtype.name}, on {self.device.name})"
        )

    def _growth(self, op: str, seqs: Any, counts: Any) -> tuple[list[int], np.ndarray]:
        """Distinct, live sequences, and a count for each."""
        seqs = _as_list(seqs)
        self.ledger.states(op, seqs)
        if len(set(seqs)) != len(seqs):
            raise InvalidInput(f"{op}: expected each sequence once, got {Counter(seqs).most_common(1)[0][0]} again")
        counts = unwrapped(counts)
        counts = [counts] * len(seqs) if isinstance(counts, int) else counts
        counts = checked_int32(op, "counts", integer_array(op, "counts", counts))
        if len(counts) != len(seqs):
            raise InvalidInput(f"{op}: expected a count for each of {len(seqs)} sequences, got {len(counts)}")
        return seqs, counts

    def _layer(self, op: str, layer: int) -> int:
        self.ledger.check_open(op)
        if (index := whole_number(op, "layer", layer)) >= self.num_layers:
            raise InvalidInput(f"{op}: expected a layer below {self.num_layers}, got {layer}")
        return index

    def _kv(self, op: str, layer: int) -> tuple[Storage, int, int | None]:
        """A `KVLayer`'s storage, its index there, and its window."""
        if (found := self._memory.kv.get(self._layer(op, layer))) is None:
            raise InvalidInput(f"{op}: expected a layer with keys and values, but layer {layer} is a StateLayer")
        return found

    def _within_window(self, window: int, seqs: list[int], q_lens: Any, options: dict[str, Any]) -> dict[str, Any]:
        """The options with the layer's window. Refuses what would need keys that are gone, or their positions."""
        op, group = "attention", self.ledger.windows[window]
        named = [name for name in _BY_POSITION if options.get(name) is not None]
        if named or options.get("window_left") not in (None, window - 1):
            raise InvalidInput(f"{op}: expected no {(named or ['other window_left'])[0]} in a window layer")
        if not lives_on_device(q_lens):
            queries = [1] * len(seqs) if q_lens is None else integer_array(op, "q_lens", q_lens).tolist()
            for seq, length, count in zip(seqs, self.ledger.lengths(seqs), queries, strict=False):
                if count and group.first_page(length - count) < group.dropped_pages(seq):
                    raise InvalidInput(f"{op}: expected queries whose window sequence {seq} holds, but it is trimmed")
        return {**options, "window_left": window - 1}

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


def _as_list(seqs: Any) -> list[Any]:
    """One sequence stands for a batch of one."""
    seqs = seqs.tolist() if hasattr(type(seqs), "tolist") else seqs
    return list(seqs) if np.iterable(seqs) else [seqs]
