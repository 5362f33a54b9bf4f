"""A model's weights on a device, in the layers that its family makes of them."""

import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

import baracuda as bc
from baracuda.ops.attention.spec import MAX_HEAD_DIM
from baracuda.ops.kv.spec import CHUNK

from .cache_size import token_bytes
from .checkpoint import Checkpoint, as_checkpoint
from .config import ModelConfig
from .layers.base import KV, blocks_of
from .layers.linear import Linear
from .layers.norm import RMSNorm
from .layers.weights import Placeholders, Weights
from .placement import Placement
from .progress import loading_bar
from .tensors import Conversion, Shape, Tensor, WeightSource, zeros

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Model:
    """The weights of a model. `Engine` and `logits` run it."""

    def __init__(self, config: ModelConfig, weights: WeightSource) -> None:
        if not isinstance(config, ModelConfig) or not callable(weights):
            raise bc.InvalidInput(
                f"Model: expected a ModelConfig and a source of weights, got {config!r:.80} and {weights!r:.80}; "
                "Model.load reads a checkpoint"
            )
        self.config = config
        table = (config.vocab_size, config.hidden_size)
        self.embedding = weights({_EMBEDDING: table})
        self.layers = config.family.layers(config, weights)
        norm = Weights(weights).array({"model.norm.weight": (config.hidden_size,)})
        self.final_norm = RMSNorm.with_offset(norm, config.norm_eps, config.family.norm_offset)
        self.head = Linear(self.embedding if config.tied_embeddings else weights({_HEAD: table}))
        self.device, self.dtype = norm.device, norm.dtype

    @classmethod
    def load(
        cls,
        model: Checkpoint | str | os.PathLike[str],
        *,
        device: Any = None,
        dtype: Any = None,
        quantize: str | None = None,
    ) -> "Model":
        """Load a hub model, a folder or GGUF. Activations and float weights share `dtype`.

        `quantize` rounds the layers' matrices of an ordinary checkpoint to "int4", "int8" or "fp8".
        """
        checkpoint = as_checkpoint(model)
        placement = Placement.of(checkpoint, device, dtype, quantize)
        _check_head_dims(checkpoint.config)
        config, tensors = _match_tensors(checkpoint)
        checkpoint._tensors.download()
        total = sum(placement.nbytes(name, tensor) for name, tensor in tensors.items())
        with loading_bar(total, token_bytes(config, placement)) as advance:

            def weights(shapes: dict[str, Shape], convert: Conversion | None = None) -> tuple[Any, ...]:
                blocks = placement.place({name: tensors[name] for name in shapes}, convert)
                advance(sum(placement.nbytes(name, tensors[name]) for name in shapes))
                return blocks

            return cls(config, weights)


def blank_model(config: ModelConfig, placement: Placement) -> Model:
    """Zeros, stored as those of an ordinary checkpoint would be, in one layer of each kind: it reaches every kernel."""
    placed: dict[object, tuple[Any, ...]] = {}

    def weights(shapes: dict[str, Shape], convert: Conversion | None = None) -> tuple[Any, ...]:
        in_any_layer = tuple((re.sub(r"\.\d+\.", ".", name), shape) for name, shape in shapes.items())
        if in_any_layer not in placed:
            placed[in_any_layer] = placement.place({name: zeros(shape) for name, shape in shapes.items()}, convert)
        return placed[in_any_layer]

    model = Model(config, weights)
    model.layers = list({tuple(block.kind for block in blocks_of([layer])): layer for layer in model.layers}.values())
    return model


def weight_bytes(checkpoint: Checkpoint, placement: Placement) -> int:
    """About what the weights will take. Only quantised safetensors must be downloaded to tell."""
    if checkpoint._tensors.is_quantized:
        tensors = _match_tensors(checkpoint)[1]
    else:
        tensors = {name: zeros(shape) for name, shape in tensor_shapes(checkpoint.config).items()}
    return sum(placement.nbytes(name, tensor) for name, tensor in tensors.items())


def _check_head_dims(config: ModelConfig) -> None:
    """Or the cache and attention would refuse them, after the download."""
    for block in blocks_of(config.family.layers(config, Placeholders())):
        if isinstance(kv := block.cache, KV):
            for name, dim in ("head_dim", kv.head_dim), ("kv_lora_rank", kv.latent_dim):
                if dim and (dim % CHUNK or dim > MAX_HEAD_DIM):
                    raise bc.Unsupported(
                        f"model: expected {name} to be a multiple of {CHUNK} up to {MAX_HEAD_DIM}, got {dim}"
                    )


def _match_tensors(checkpoint: Checkpoint) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Check every tensor before one is uploaded. Returns the config that they bear out, and those that it asks for.

    As in transformers, tied embeddings may be stored under either name, and two that differ are not tied.
    """
    config, stored = checkpoint.config, checkpoint._tensors
    shapes = tensor_shapes(config)
    if not (config.tied_embeddings and _HEAD in stored):
        return config, stored.get_all(shapes)
    shapes[_HEAD] = shapes[_EMBEDDING]
    if _EMBEDDING not in stored:
        del shapes[_EMBEDDING]
    tensors = stored.get_all(shapes)
    head = tensors.pop(_HEAD)
    table = tensors.setdefault(_EMBEDDING, head)
    if table is head or all(np.array_equal(table.floats(rows), head.floats(rows)) for rows in head.pieces()):
        return config, tensors
    return replace(config, tied_embeddings=False), tensors | {_HEAD: head}


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    """What a model of this config asks its source of weights for."""
    Model(config, placeholders := Placeholders())
    return placeholders.shapes
