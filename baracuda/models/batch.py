"""What a forward pass gives its blocks: scratch, RoPE, attention over the cache, and recurrent states."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import baracuda as bc
from baracuda import dtypes
from baracuda.ops.kv.rope_append import can_rope_append, rope_append
from baracuda.paged_kv import Step

from .inputs import StepInputs
from .layers.base import KV, Block, Heads, Scratch, State
from .rope import Rope

_STATE_INPUTS = "lens", "state_indices", "has_state", "token_state_indices"


class StateMode(Enum):
    """How recurrent layers go from the rows that a step reads to those that it writes."""

    DECODE = auto()  # one token a sequence, which needs no lengths
    PER_TOKEN = auto()  # any token's state can be kept, so that drafts roll back
    IN_PLACE = auto()  # on a copy, which allows the chunked kernels

    @classmethod
    def of(cls, step: Step) -> "StateMode":
        if step.num_drafts is not None:
            return cls.PER_TOKEN
        return cls.DECODE if len(step.tokens) == len(step) else cls.IN_PLACE


class Resources:
    """The device memory that these blocks ask for, for steps of `max_tokens` and sequences of `max_length`."""

    def __init__(
        self, blocks: Sequence[Block], cache: bc.PagedKVCache, dtype: dtypes.DType, max_tokens: int, max_length: int
    ) -> None:
        self.cache, device = cache, cache.device
        self.cache_layers = {block: i for i, block in enumerate(block for block in blocks if block.cache)}
        self.attentions = dict.fromkeys(_attention_of(block) for block in blocks if isinstance(block.cache, KV))
        self.has_states = any(isinstance(block.cache, State) for block in blocks)
        names = ["tokens", "positions", "rows", "slots", *(slots_name(kv.window_left) for kv, _ in self.attentions)]
        names += _STATE_INPUTS if self.has_states else ()
        self.inputs = StepInputs(device, max_tokens, **dict.fromkeys(names, "i4"))
        ropes = {rope for block in blocks for rope in block.ropes}
        self.rope_tables = {rope: device.array(rope.table(max_length)) for rope in ropes}
        # Attention reads 8-bit KV with any queries, but a float type only with queries of that type.
        self.attention_dtype = cache.dtype if cache.dtype in dtypes.FLOATS else dtype
        wanted = {scratch for block in blocks for scratch in block.scratch}
        if self.attention_dtype != dtype:
            wanted.update(*(_casts(*attention, self.attention_dtype) for attention in self.attentions))
        self.scratch = {
            each: device.empty((max_tokens, *each.shape), dtype if each.dtype is None else each.dtype)
            for each in wanted
        }


class PackedBatch:
    """One run of a pass. Its methods are those of `Batch`, in `layers/base.py`."""

    def __init__(
        self,
        resources: Resources,
        plans: Mapping[tuple[KV, Heads], bc.AttentionPlan],
        state_mode: StateMode,
        tokens: int,
        seqs: int,
    ) -> None:
        self._resources, self._cache, self._plans, self._state_mode = resources, resources.cache, plans, state_mode
        first = resources.inputs.first
        self._positions = first(tokens, "positions")
        self._slots = {kv: first(tokens, slots_name(kv.window_left)) for kv, _ in plans}
        self._scratch = {each: array[:tokens] for each, array in resources.scratch.items()}
        self.sequences: dict[str, Any] = {}
        if resources.has_states:
            if state_mode is StateMode.DECODE:
                self.sequences = {name: first(tokens, name) for name in ("state_indices", "has_state")}
            else:
                self.sequences = {name: first(seqs, name) for name in ("lens", "state_indices", "has_state")}
            if state_mode is not StateMode.IN_PLACE:
                rows = self.by_sequence(first(tokens, "token_state_indices"))
                self.sequences |= {"token_state_indices": rows, "update_state": False}

    def scratch(self, block: Block) -> list[bc.Array]:
        return [self._scratch[each] for each in block.scratch]

    def rotate(self, rope: Rope, x: bc.Array) -> None:
        table = self._resources.rope_tables[rope]
        bc.dense.rope(x, self._positions, table, rotary_dim=rope.width, interleaved=rope.interleaved, out=x)

    def write(self, block: Block, k: bc.Array, v: bc.Array | None) -> None:
        self._cache.write(self._resources.cache_layers[block], self._slots[_attention_of(block)[0]], k, v)

    def rotate_and_write(self, block: Block, qkv: bc.Array) -> None:
        kv, heads = _attention_of(block)
        if len(block.ropes) == 1 and not block.ropes[0].interleaved and qkv.is_contiguous:
            table = self._resources.rope_tables[block.ropes[0]]
            pages = self._cache.pages(self._resources.cache_layers[block])
            if can_rope_append(qkv, table, *pages):
                return rope_append(qkv, self._positions, table, *pages, self._slots[kv])
        qk, v = qkv[:, : -kv.num_kv_heads], qkv[:, -kv.num_kv_heads :]
        q, k = qk[:, : heads.num_heads], qk[:, heads.num_heads :]
        for rope, x in zip(block.ropes, (q, k) if len(block.ropes) == 2 else (qk,), strict=False):
            self.rotate(rope, x)
        return self.write(block, k, v)

    def attend(self, block: Block, q: bc.Array, out: bc.Array, sinks: bc.Array | None = None) -> None:
        layer, dtype = self._resources.cache_layers[block], self._resources.attention_dtype
        attention, (k_scale, v_scale) = _attention_of(block), self._cache.scales(layer)
        attend = partial(self._plans[attention].run, k_scale=k_scale, v_scale=v_scale, sinks=sinks)
        if dtype == q.dtype:
            attend(q, *self._cache.pages(layer), out=out)
        else:
            cast_q, cast_out = (self._scratch[each] for each in _casts(*attention, dtype))
            attend(bc.dense.cast(q, dtype, out=cast_q), *self._cache.pages(layer), out=cast_out)
            bc.dense.cast(cast_out, out.dtype, out=out)

    def states(self, block: Block) -> tuple[bc.Array, ...]:
        return self._cache.states(self._resources.cache_layers[block])

    def by_sequence(self, x: bc.Array) -> bc.Array:
        leading = (len(x), 1) if self._state_mode is StateMode.DECODE else (1, len(x))
        return x.reshape(*leading, *x.shape[1:])


def slots_name(window_left: int | None) -> str:
    """The layers of each window have their own pages, and so their own slots among a step's inputs."""
    return "slots" if window_left is None else f"slots_{window_left}"


def _attention_of(block: Block) -> tuple[KV, Heads]:
    assert isinstance(block.cache, KV) and block.heads is not None
    return block.cache, block.heads


def _casts(kv: KV, heads: Heads, dtype: dtypes.DType) -> tuple[Scratch, Scratch]:
    """Attention's queries and output in the cache's type."""
    return (
        Scratch("cast_q", (heads.num_heads, kv.head_dim), dtype),
        Scratch("cast_out", (heads.num_heads, kv.latent_dim or kv.head_dim), dtype),
    )
