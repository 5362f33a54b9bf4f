"""A model of any family with random weights, made on the device."""

import itertools
import math
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import models
from baracuda.models.tensors import Conversion, Shape, zeros

from .data import Random, default_dtype

_SHIFT = 1000


def random_model(raw: dict[str, Any], device: bc.Device, dtype: str) -> models.Model:
    """The weights are 16-bit values whatever type holds them, so an f32 model is the reference for a 16-bit one."""
    config = models.ModelConfig.from_dict(raw)
    shapes, starts = list(outline(config)[1].values()), itertools.count(0, _SHIFT)
    # Each matrix is a copy of its own stretch of one random array, which is far quicker than drawing them all.
    size = max(map(math.prod, shapes)) + _SHIFT * len(shapes)
    pool = Random(device, [size], default_dtype(device), transform=lambda x: x / 100).array

    def weights(shapes: dict[str, Shape], convert: Conversion | None = None) -> tuple[bc.Array, ...]:
        shape, name = _placed_shape(shapes, convert), next(iter(shapes))
        if len(shape) == 1:
            has_offset = config.family.norm_offset and name.endswith("norm.weight") and "linear_attn" not in name
            return (device.array(np.full(shape, 0.0 if has_offset else 1.0), "float32" if convert else dtype),)
        rows = pool[next(starts) :][: math.prod(shape)].reshape(-1, shape[-1])
        return (bc.dense.cast(rows, dtype).reshape(shape),)

    return models.Model(config, weights)


def outline(config: models.ModelConfig) -> tuple[models.Model, dict[str, Shape]]:
    """The model with placeholders for weights, and the shape of each array that it asks for."""
    asked, placeholder = {}, bc.device("cpu").array(np.zeros(1, np.float32))

    def record(shapes: dict[str, Shape], convert: Conversion | None = None) -> tuple[bc.Array, ...]:
        asked[next(iter(shapes))] = _placed_shape(shapes, convert)
        return (placeholder,)

    return models.Model(config, record), asked


def _placed_shape(shapes: dict[str, Shape], convert: Conversion | None) -> Shape:
    if convert is not None:
        return convert(*map(zeros, shapes.values())).shape
    first = next(iter(shapes.values()))
    axis = 1 if len(first) == 3 else 0
    return (*first[:axis], sum(shape[axis] for shape in shapes.values()), *first[axis + 1 :])
