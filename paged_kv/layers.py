"""What a layer of a model keeps in a cache."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from baracuda import dtypes
from baracuda.errors import InvalidInput
from baracuda.layouts import whole_number
from baracuda.ops.kv.spec import CHUNK, PoolSpec, pool_spec


@dataclass(frozen=True)
class KVLayer:
    """Keys and values. With `window`, a token sees that many, itself included, and older pages are given back.

    With `latent_dim`, only K is stored, and V is its first so many lanes.
    """

    num_kv_heads: int
    head_dim: int
    window: int | None = None
    latent_dim: int | None = None


@dataclass(frozen=True)
class StateLayer:
    """A recurrent layer's state: the (shape, dtype) of each array that it keeps for one sequence."""

    arrays: tuple[tuple[tuple[int, ...], Any], ...]


Layer = KVLayer | StateLayer


def checked_layer(op: str, layer: Any) -> Layer:
    """The layer with plain ints and NumPy dtypes, so that equal layers compare equal."""
    if isinstance(layer, KVLayer):
        return checked_kv(op, layer)
    if isinstance(layer, StateLayer):
        return _checked_state(op, layer)
    raise InvalidInput(f"{op}: expected each layer to be a KVLayer or a StateLayer, got {layer!r:.60}")


def spec_of(op: str, layer: KVLayer, num_pages: int, page_size: int, dtype: Any) -> PoolSpec:
    v_head_dim = layer.head_dim if layer.latent_dim is None else None
    return pool_spec(op, num_pages, page_size, layer.num_kv_heads, layer.head_dim, v_head_dim, dtype)


def state_bytes(layer: StateLayer) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layer.arrays)


def checked_kv(op: str, layer: KVLayer) -> KVLayer:
    spec = spec_of(op, layer, 1, 1, dtypes.F16)
    window = None if layer.window is None else whole_number(op, "window", layer.window, 1)
    latent_dim = None if layer.latent_dim is None else whole_number(op, "latent_dim", layer.latent_dim, 1)
    if latent_dim and (latent_dim % CHUNK or latent_dim > spec.head_dim):
        raise InvalidInput(
            f"{op}: expected latent_dim to be a multiple of {CHUNK} up to head_dim={spec.head_dim}, got {latent_dim}"
        )
    return KVLayer(spec.num_kv_heads, spec.head_dim, window, latent_dim)


def _checked_state(op: str, layer: StateLayer) -> StateLayer:
    expected = f"{op}: expected a state to be (shape, dtype) pairs of {dtypes.names(dtypes.FLOATS)}"
    try:
        pairs = [(tuple(shape), dtype) for shape, dtype in layer.arrays]
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{expected}, got {layer.arrays!r:.60}") from error
    arrays = tuple(
        (tuple(whole_number(op, "each size of a state", size, 1) for size in shape), dtypes.resolve(dtype, op))
        for shape, dtype in pairs
    )
    if not arrays or any(dtype not in dtypes.FLOATS for _, dtype in arrays):
        raise InvalidInput(f"{expected}, got {layer.arrays!r:.60}")
    return StateLayer(arrays)
