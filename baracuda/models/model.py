"""A model's weights on a device, with the projections that share an input fused."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

import baracuda as bc

from .checkpoint import Checkpoint, as_checkpoint
from .config import ModelConfig
from .placement import Block, Placement, cache_bytes
from .progress import loading_bar
from .tensors import Shape, Tensor

# Puts the named tensors on the device, one below the other, in as many blocks of rows as it needs.
WeightSource = Callable[[dict[str, Shape]], tuple[Block, ...]]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, for a weight in blocks of rows."""

    blocks: tuple[Block, ...]
    bias: bc.Array | None = None

    def __call__(self, x: bc.Array, out: bc.Array) -> None:
        # Without matrix units, integer products are far faster. A float32 model is never rounded.
        activations = "int8" if x.device.backend == "wgpu" and x.dtype.itemsize == 2 else None
        for block, bias, part in self.parts(out):
            bc.dense.linear(x, block, bias=bias, out=part, activations=activations)

    def parts(self, out: bc.Array) -> Iterator[tuple[bc.Array | bc.Weight, bc.Array | None, bc.Array]]:
        """Each block, with its columns of the bias and of `out`."""
        first = 0
        for block in self.blocks:
            columns = slice(first, first + block.shape[0])
            yield block, None if self.bias is None else self.bias[columns], out[:, columns]
            first = columns.stop


@dataclass(frozen=True)
class Layer:
    attention_norm: bc.Array
    qkv: Linear
    q_norm: bc.Array | None
    k_norm: bc.Array | None
    output: Linear
    mlp_norm: bc.Array
    gate_up: Linear
    down: Linear


class Model:
    """The weights of a Llama, Mistral, Qwen2 or Qwen3 model. `Engine` and `logits` run it."""

    def __init__(self, config: ModelConfig, weights: WeightSource) -> None:
        if not isinstance(config, ModelConfig) or not callable(weights):
            raise bc.InvalidInput(
                f"Model: expected a ModelConfig and a source of weights, got {config!r:.80} and {weights!r:.80}; "
                "Model.load reads a checkpoint"
            )
        self.config = config
        table = (config.vocab_size, config.hidden_size)
        self.embedding = weights({_EMBEDDING: table})
        self.layers = [_layer(config, weights, f"model.layers.{i}") for i in range(config.num_layers)]
        self.final_norm = _vector(weights, {"model.norm.weight": (config.hidden_size,)})
        self.head = Linear(self.embedding if config.tied_embeddings else weights({_HEAD: table}))
        self.device, self.dtype = self.final_norm.device, self.final_norm.dtype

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
        config, tensors = _match_tensors(checkpoint)
        checkpoint._tensors.download()
        total = sum(placement.nbytes(name, tensor) for name, tensor in tensors.items())
        with loading_bar(total, cache_bytes(config, 1, placement.dtype)) as advance:

            def weights(shapes: dict[str, Shape]) -> tuple[Block, ...]:
                blocks = placement.place({name: tensors[name] for name in shapes})
                advance(sum(placement.nbytes(name, tensors[name]) for name in shapes))
                return blocks

            return cls(config, weights)


def blank_model(config: ModelConfig, placement: Placement) -> Model:
    """Zeros, stored as those of an ordinary checkpoint would be."""
    return Model(config, lambda shapes: placement.place({name: _zeros(shape) for name, shape in shapes.items()}))


def weight_bytes(checkpoint: Checkpoint, placement: Placement) -> int:
    """About what the weights will take. Only quantised safetensors must be downloaded to tell."""
    if checkpoint._tensors.is_quantized:
        tensors = _match_tensors(checkpoint)[1]
    else:
        tensors = {name: _zeros(shape) for name, shape in _tensor_shapes(checkpoint.config).items()}
    return sum(placement.nbytes(name, tensor) for name, tensor in tensors.items())


def _zeros(shape: Shape) -> Tensor:
    return Tensor(shape, np.broadcast_to(np.float32(0), shape).__getitem__)


def _match_tensors(checkpoint: Checkpoint) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Check every tensor before one is uploaded. Returns the config that they bear out, and those that it asks for.

    As in transformers, tied embeddings may be stored under either name, and two that differ are not tied.
    """
    config, stored = checkpoint.config, checkpoint._tensors
    shapes = _tensor_shapes(config)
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


def _tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    """What a model of this config asks its source of weights for."""
    asked: dict[str, Shape] = {}
    placeholder = bc.device("cpu").empty(1)

    def record(shapes: dict[str, Shape]) -> tuple[bc.Array, ...]:
        asked.update(shapes)
        return (placeholder,)

    Model(config, record)
    return asked


def _vector(weights: WeightSource, shapes: dict[str, Shape]) -> bc.Array:
    return cast(bc.Array, weights(shapes)[0])


def _layer(config: ModelConfig, weights: WeightSource, prefix: str) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def norm(name: str, width: int) -> bc.Array:
        return _vector(weights, {f"{prefix}.{name}.weight": (width,)})

    def linear(module: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        blocks = weights({f"{prefix}.{module}.{name}.weight": (n, inputs) for name, n in outputs.items()})
        if not has_bias:
            return Linear(blocks)
        return Linear(blocks, _vector(weights, {f"{prefix}.{module}.{name}.bias": (n,) for name, n in outputs.items()}))

    return Layer(
        attention_norm=norm("input_layernorm", hidden),
        qkv=linear("self_attn", hidden, config.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
        q_norm=norm("self_attn.q_norm", config.head_dim) if config.qk_norm else None,
        k_norm=norm("self_attn.k_norm", config.head_dim) if config.qk_norm else None,
        output=linear("self_attn", queries, config.output_bias, o_proj=hidden),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=linear("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner),
        down=linear("mlp", inner, config.mlp_bias, down_proj=hidden),
    )
