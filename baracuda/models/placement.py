"""Putting a checkpoint's tensors on a device a piece at a time, and the memory that they take there."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import numpy as np

import baracuda as bc
from baracuda import dtypes

from .checkpoint import Checkpoint
from .tensors import Block, Conversion, Tensor, aligned_rows, cut_rows, stack

# What `quantize=` takes, with about the bits of a value.
QUANTIZED_BITS = {"int4": 4.25, "int8": 8.0, "fp8": 8.0}
# The pieces of a quantised block wait on the host until it is whole.
_MAX_QUANTIZED_BYTES = 1 << 29


@dataclass(frozen=True)
class Placement:
    """Where a model's weights go, the type of its floats, and the format to which its layers are rounded, if any."""

    device: bc.Device
    dtype: dtypes.DType
    quantize: str | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, device: Any, dtype: Any, quantize: Any) -> "Placement":
        """By default the checkpoint's dtype; but float32 on the cpu, where NumPy would convert at each use."""
        target = bc.device(device)
        default = "float32" if target.backend == "cpu" else checkpoint.config.dtype
        resolved = dtypes.resolve(default if dtype is None else dtype, "model")
        if resolved not in dtypes.FLOATS:
            raise bc.InvalidInput(f"model: expected dtype to be {dtypes.names(dtypes.FLOATS)}, got {resolved.name}")
        if quantize is not None:
            if not isinstance(quantize, str) or quantize not in QUANTIZED_BITS:
                raise bc.InvalidInput(f"model: expected quantize to be int4, int8 or fp8, got {quantize!r:.80}")
            if checkpoint._tensors.is_quantized:
                raise bc.InvalidInput(f"model: expected no quantize, as {checkpoint.name} is quantised already")
        return cls(target, resolved, quantize)

    def nbytes(self, name: str, tensor: Tensor) -> int:
        bits = self._rounded(name, tensor).bits or 8 * (tensor.dtype or self.dtype).itemsize
        return round(math.prod(tensor.shape) * bits / 8)

    def place(self, tensors: Mapping[str, Tensor], convert: Conversion | None = None) -> tuple[Block, ...]:
        """The tensors, one below the other. A block ends at the binding limit, and where the format changes."""
        first_name = next(iter(tensors))
        if convert is not None:
            tensors = {first_name: convert(*tensors.values())}
        rounded = [self._rounded(name, part) for name, tensor in tensors.items() for part in tensor.parts or [tensor]]
        if len(rounded[0].shape) == 3:
            return (self._stack(first_name, rounded),)
        blocks: list[Block] = []
        for is_float, run in groupby(rounded, key=lambda tensor: tensor.bits is None):
            blocks += (self._float_blocks if is_float else self._quantized_blocks)(list(run))
        return tuple(blocks)

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        """The embedding and the head lose most by rounding, so they stay as they are."""
        format = self.quantize
        is_layer_weight = name.startswith("model.layers.") and name.endswith(".weight")
        if format is None or len(tensor.shape) == 1 or not is_layer_weight or not tensor.may_round:
            return tensor
        if len(tensor.shape) == 3:
            return stack([self._rounded(name, matrix) for matrix in tensor.matrices()])
        bits = QUANTIZED_BITS[format]
        return Tensor(tensor.shape, lambda rows: bc.Weight.quantize(tensor.floats(rows), format, "cpu"), bits)

    def _float_blocks(self, tensors: list[Tensor]) -> list[bc.Array]:
        row, dtype = tensors[0].shape[1:], tensors[0].dtype or self.dtype
        step = aligned_rows(self.device.limits.binding_bytes // (math.prod(row) * dtype.itemsize))
        spans = cut_rows(sum(tensor.shape[0] for tensor in tensors), step)
        blocks = [self.device.empty((span.stop - span.start, *row), dtype) for span in spans]
        done = 0
        for tensor in tensors:
            for rows in tensor.pieces():
                values = tensor.floats(rows).astype(dtype, copy=False)
                while len(values):
                    target = blocks[done // step][done % step :][: len(values)]
                    target.set(values[: len(target)])
                    values, done = values[len(target) :], done + len(target)
        return blocks

    def _quantized_blocks(self, tensors: list[Tensor]) -> Iterator[bc.Weight]:
        limit = min(self.device.limits.binding_bytes, _MAX_QUANTIZED_BYTES)
        pieces: list[bc.Weight] = []
        for tensor in tensors:
            # No format takes two bytes a value, so such a piece fits a block.
            for rows in tensor.pieces(limit // (2 * tensor.shape[1])):
                piece = cast(bc.Weight, tensor.read(rows))
                if pieces and (not piece.can_join(pieces[0]) or sum(p.nbytes for p in pieces) + piece.nbytes > limit):
                    yield bc.Weight.concatenate(pieces, self.device)
                    pieces = []
                pieces.append(piece)
        yield bc.Weight.concatenate(pieces, self.device)

    def _stack(self, name: str, stacks: list[Tensor]) -> Block:
        """One block of any size, since `moe_gemm` splits what is past the binding limit."""
        experts, k = stacks[0].shape[0], stacks[0].shape[2]
        matrices = [matrix for own in zip(*(each.matrices() for each in stacks), strict=True) for matrix in own]
        pieces = (matrix.read(rows) for matrix in matrices for rows in matrix.pieces())
        rows, done = sum(matrix.shape[0] for matrix in matrices), 0
        first = matrices[0].read(slice(0, 1))
        if isinstance(first, bc.Weight):
            target = self.device.empty((rows, first._words.shape[1]), first._words.dtype)
        else:
            target = self.device.empty((rows, k), self.dtype)
        for piece in pieces:
            if not (first.can_join(piece) if isinstance(first, bc.Weight) else isinstance(piece, np.ndarray)):
                raise bc.Unsupported(
                    f"model: expected the gate and up matrices of all experts in {name} to be stored alike; "
                    "a mix of formats, or an order of columns for each (desc_act), is not read"
                )
            values = piece._words.host if isinstance(piece, bc.Weight) else piece.astype(self.dtype, copy=False)
            target[done : done + len(values)].set(values)
            done += len(values)
        target = target.reshape(experts, rows // experts, -1)
        if isinstance(first, bc.Weight):
            return bc.Weight(target, first._encoding, k, first.format, first._host_order())
        return target
