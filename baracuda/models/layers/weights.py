"""Asking a source of weights for the parts of a layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

import baracuda as bc

from ..tensors import Conversion, Shape, WeightSource
from .linear import Linear
from .norm import RMSNorm


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`. `weights / "mlp"` is those of one module.

    A model is also built from `Placeholders`, so no size may be taken from a loaded array.
    """

    source: WeightSource
    prefix: str = ""

    def __truediv__(self, module: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def blocks(
        self, shapes: Mapping[str, Shape], convert: Conversion | None = None
    ) -> tuple[bc.Array | bc.Weight, ...]:
        """The tensors one below the other, or what `convert` makes of them, in as many blocks of rows as it takes."""
        named = {self.prefix + name: shape for name, shape in shapes.items()}
        return self.source(named) if convert is None else self.source(named, convert)

    def array(self, shapes: Mapping[str, Shape], convert: Conversion | None = None) -> bc.Array:
        """For what is too small to be split or quantised."""
        return cast(bc.Array, self.blocks(shapes, convert)[0])

    def linear(self, inputs: int, bias: bool = False, convert: Conversion | None = None, **outputs: int) -> Linear:
        """The modules that `outputs` names, which share their input, as one."""
        blocks = self.blocks({f"{name}.weight": (n, inputs) for name, n in outputs.items()}, convert)
        biases = {f"{name}.bias": (n,) for name, n in outputs.items()}
        return Linear(blocks, self.array(biases, convert) if bias else None)

    def norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> RMSNorm:
        return RMSNorm.with_offset(self.array({f"{name}.weight": (width,)}), eps, offset)

    def head_norms(self, width: int, eps: float, offset: float = 0.0, **heads: int) -> RMSNorm:
        """Several modules' norms as one, with a row of weights for each of their `heads`."""
        norms = [self.norm(name, width, eps, offset).weight for name in heads]
        rows = np.repeat([norm.numpy() for norm in norms], list(heads.values()), axis=0)
        return RMSNorm(norms[0].device.array(rows), eps)


class Placeholders:
    """A source that loads nothing, for learning what a model's tensors and layers are."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}

    def __call__(self, shapes: dict[str, Shape], convert: Conversion | None = None) -> tuple[bc.Array]:
        self.shapes.update(shapes)
        return (bc.device("cpu").zeros(1, "float32"),)
