"""A model's weights on a device, with the projections that share an input fused."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import dtypes

from .checkpoint import Checkpoint, as_checkpoint
from .config import ModelConfig
from .weights import Shape as Shape

# Puts the named tensors on the device, one below the other, in as many blocks of rows as it needs.
WeightSource = Callable[[dict[str, Shape]], tuple[bc.Array, ...]]

# Blocks of a multiple of this many rows keep the columns that they produce aligned.
_BLOCK_ROWS = 64
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, for a weight in blocks of rows."""

    blocks: tuple[bc.Array, ...]
    bias: bc.Array | None = None

    def __call__(self, x: bc.Array, out: bc.Array) -> None:
        for block, bias, part in self.parts(out):
            bc.dense.linear(x, block, bias=bias, out=part)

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
        (self.final_norm,) = weights({"model.norm.weight": (config.hidden_size,)})
        self.head = Linear(self.embedding if config.tied_embeddings else weights({_HEAD: table}))
        self.device, self.dtype = self.final_norm.device, self.final_norm.dtype

    @classmethod
    def load(cls, model: Checkpoint | str | os.PathLike[str], *, device: Any = None, dtype: Any = None) -> "Model":
        """Load a hub model or a folder. Weights and activations share `dtype`: see `model_dtype`."""
        checkpoint, target = as_checkpoint(model), bc.device(device)
        stored = model_dtype(checkpoint.config, target, dtype)
        config, stored_names = _match_tensors(checkpoint)

        def weights(shapes: dict[str, Shape]) -> tuple[bc.Array, ...]:
            tensors = (checkpoint.tensor(stored_names.get(name, name), shape) for name, shape in shapes.items())
            stacked = np.concatenate([tensor.astype(stored, copy=False) for tensor in tensors])
            return tuple(target.array(stacked[rows]) for rows in row_blocks(stacked.shape, stored, target))

        return cls(config, weights)


def _match_tensors(checkpoint: Checkpoint) -> tuple[ModelConfig, dict[str, str]]:
    """Check every tensor before one is uploaded. Returns the config that they bear out, and any other name for one.

    As in transformers, tied embeddings may be stored under either name, and two that differ are not tied.
    """
    config, weights = checkpoint.config, checkpoint._weights
    shapes = _tensor_shapes(config)
    table, stored_names = shapes[_EMBEDDING], {}
    if config.tied_embeddings and _HEAD in weights:
        shapes[_HEAD] = table
        if _EMBEDDING not in weights:
            del shapes[_EMBEDDING]
            stored_names[_EMBEDDING] = _HEAD
        elif not np.array_equal(weights.read(_EMBEDDING, table), weights.read(_HEAD, table)):
            config = replace(config, tied_embeddings=False)
    weights.check_all(shapes)
    return config, stored_names


def _tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    """What a model of this config asks its source of weights for."""
    asked: dict[str, Shape] = {}
    placeholder = bc.device("cpu").empty(1)

    def record(shapes: dict[str, Shape]) -> tuple[bc.Array, ...]:
        asked.update(shapes)
        return (placeholder,)

    Model(config, record)
    return asked


def model_dtype(config: ModelConfig, device: bc.Device, dtype: Any) -> dtypes.DType:
    """`dtype`, or by default the checkpoint's; but float32 on the cpu, where NumPy would convert at each use."""
    default = "float32" if device.backend == "cpu" else config.dtype
    resolved = dtypes.resolve(default if dtype is None else dtype, "model")
    if resolved not in dtypes.FLOATS:
        raise bc.InvalidInput(f"model: expected dtype to be {dtypes.names(dtypes.FLOATS)}, got {resolved.name}")
    return resolved


def row_blocks(shape: Shape, dtype: dtypes.DType, device: bc.Device) -> list[slice]:
    """Cut a tensor into blocks that each fit the device's binding limit."""
    row_bytes = int(np.prod(shape[1:])) * dtype.itemsize
    step = max(device.limits.binding_bytes // row_bytes // _BLOCK_ROWS, 1) * _BLOCK_ROWS
    return [slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step)]


def _layer(config: ModelConfig, weights: WeightSource, prefix: str) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def norm(name: str, width: int) -> bc.Array:
        return weights({f"{prefix}.{name}.weight": (width,)})[0]

    def linear(module: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        blocks = weights({f"{prefix}.{module}.{name}.weight": (n, inputs) for name, n in outputs.items()})
        if not has_bias:
            return Linear(blocks)
        return Linear(blocks, *weights({f"{prefix}.{module}.{name}.bias": (n,) for name, n in outputs.items()}))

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
