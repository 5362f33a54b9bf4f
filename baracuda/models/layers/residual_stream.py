"""The residual stream of a forward pass: each block reads it through a norm and a projection, and adds to it."""

import math

import baracuda as bc
from baracuda.ops.dense import fused
from baracuda.ops.dense.gated import gated_linear

from .linear import Linear
from .norm import RMSNorm

# From this many tokens on, the gate is its product's epilogue. With fewer on CUDA, the next product fetches its first
# weights during the gate's own launch, which gains more.
_GATE_EPILOGUE_TOKENS = {"cpu": 0, "cuda": 65, "wgpu": math.inf}


class ResidualStream:
    """What a block adds waits in `update`, and the next norm adds it, times `scale`."""

    def __init__(self, residual: bc.Array, normed: bc.Array, update: bc.Array, scale: float) -> None:
        self._residual, self._normed, self.update, self._scale = residual, normed, update, scale
        self._has_update = False

    def normed(self, norm: RMSNorm) -> bc.Array:
        if self._has_update:
            norm(self.update, self._normed, residual=self._residual, x_scale=self._scale)
        else:
            norm(self._residual, self._normed)
        self._has_update = False
        return self._normed

    def project(self, norm: RMSNorm, linear: Linear, out: bc.Array) -> None:
        linear(self.normed(norm), out)

    def project_gated(self, norm: RMSNorm, linear: Linear, gate_up: bc.Array, out: bc.Array, activation: str) -> None:
        """`gate_up` is room for the projection."""
        if len(out) >= _GATE_EPILOGUE_TOKENS[out.device.backend] and _can_fuse_gate(linear, activation):
            gated_linear(self.normed(norm), linear.blocks[0], out=out)
            return
        self.project(norm, linear, gate_up)
        gate, up = gate_up[:, : out.shape[1]], gate_up[:, out.shape[1] :]
        if activation == "silu":
            bc.dense.silu_gate(gate, up, out=out)
        else:
            bc.dense.glu(gate, up, activation=activation, out=out)

    def add(self, linear: Linear, x: bc.Array, norm: RMSNorm | None = None) -> None:
        """Add `linear(x)`, or its `norm`."""
        linear(x, self.update)
        if norm is not None:
            norm(self.update, self.update)
        self.add_update()

    def add_update(self) -> None:
        """Add what the block has written to `update`."""
        self._has_update = True


class FusedResidualStream(ResidualStream):
    """For a few tokens on wgpu, where a dispatch costs more than a norm: the products do the rest as well."""

    def project(self, norm: RMSNorm, linear: Linear, out: bc.Array) -> None:
        if not self._has_update and all(map(fused.can_norm, linear.blocks)):
            for block, bias, part in linear.parts(out):
                fused.normed_linear(self._residual, block, norm=norm.weight, eps=norm.eps, bias=bias, out=part)
        else:
            super().project(norm, linear, out)

    def project_gated(self, norm: RMSNorm, linear: Linear, gate_up: bc.Array, out: bc.Array, activation: str) -> None:
        if not self._has_update and _can_fuse_gate(linear, activation):
            fused.normed_linear(self._residual, linear.blocks[0], norm=norm.weight, eps=norm.eps, gated=True, out=out)
        else:
            super().project_gated(norm, linear, gate_up, out, activation)

    def add(self, linear: Linear, x: bc.Array, norm: RMSNorm | None = None) -> None:
        if norm is None and self._scale == 1:
            for block, bias, part in linear.parts(self._residual):
                bc.dense.linear(x, block, bias=bias, residual=part, out=part)
        else:
            super().add(linear, x, norm)


def _can_fuse_gate(linear: Linear, activation: str) -> bool:
    block, *others = linear.blocks
    return activation == "silu" and not others and linear.bias is None and fused.can_gate(block)


def residual_stream(residual: bc.Array, normed: bc.Array, update: bc.Array, scale: float) -> ResidualStream:
    fuses = residual.device.backend == "wgpu" and len(residual) <= fused.MAX_TOKENS
    return (FusedResidualStream if fuses else ResidualStream)(residual, normed, update, scale)
