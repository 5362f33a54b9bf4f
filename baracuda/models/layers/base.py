"""What a block of a layer tells the forward pass, and what it gets from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import baracuda as bc

from ..rope import Rope
from ..tensors import Shape
from .residual_stream import ResidualStream


class KV(NamedTuple):
    """Keys and values of each token, or only of a window. With `latent_dim`, V is K's first lanes."""

    num_kv_heads: int
    head_dim: int
    window_left: int | None = None
    latent_dim: int | None = None

    def layer(self, dtype: Any) -> bc.KVLayer:
        window = None if self.window_left is None else self.window_left + 1
        return bc.KVLayer(self.num_kv_heads, self.head_dim, window, self.latent_dim)


class State(NamedTuple):
    """Arrays of a fixed size for each sequence: their shapes, and their types, with None for the model's."""

    arrays: tuple[tuple[Shape, Any], ...]

    def layer(self, dtype: Any) -> bc.StateLayer:
        return bc.StateLayer(tuple((shape, dtype if own is None else own) for shape, own in self.arrays))


class Heads(NamedTuple):
    """The queries that read a block's KV."""

    num_heads: int
    scale: float | None = None
    soft_cap: float | None = None


class Scratch(NamedTuple):
    """An array with a row of `shape` for each token, of the model's type by default. Blocks share equal ones."""

    name: str
    shape: Shape
    dtype: Any = None


class Batch(Protocol):
    """The packed tokens of one step."""

    # The options with which the recurrent ops find each sequence's tokens and states.
    sequences: dict[str, Any]

    def scratch(self, block: "Block") -> list[bc.Array]:
        """The arrays that the block asked for, with a row for each of these tokens."""

    def rotate(self, rope: Rope, x: bc.Array) -> None:
        """Apply RoPE in place to the first lanes of x `[T, H, D]`."""

    def write(self, block: "Block", k: bc.Array, v: bc.Array | None) -> None:
        """Add keys and values to the block's cache. A latent cache takes no v."""

    def rotate_and_write(self, block: "Block", qkv: bc.Array) -> None:
        """For the heads of q, k and v side by side: turn q and k by the block's `ropes`, and `write`. It spoils k."""

    def attend(self, block: "Block", q: bc.Array, out: bc.Array, sinks: bc.Array | None = None) -> None:
        """Attend to what the block's cache holds, this step's tokens included."""

    def states(self, block: "Block") -> tuple[bc.Array, ...]:
        """The pool `[rows, *shape]` of each array of the block's `State`."""

    def by_sequence(self, x: bc.Array) -> bc.Array:
        """x `[T, ...]` as the `[B, T, ...]` that `sequences` describes."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Block(ABC):
    """Reads the residual stream through its own norm, and adds to it. It allocates nothing, so graphs can replay it."""

    cache: KV | State | None = None
    heads: Heads | None = None  # goes with KV
    ropes: tuple[Rope, ...] = ()
    scratch: tuple[Scratch, ...] = ()

    @property
    def kind(self) -> tuple[object, ...]:
        """Blocks of one kind launch the same kernels."""
        return type(self), self.cache, self.heads, self.ropes, self.scratch

    @abstractmethod
    def __call__(self, stream: ResidualStream, batch: Batch) -> None: ...


class Layer(NamedTuple):
    """`mixer` passes information between tokens, and `mlp` works on each alone."""

    mixer: Block
    mlp: Block | None


def blocks_of(layers: Iterable[Layer]) -> list[Block]:
    return [block for layer in layers for block in layer if block is not None]
