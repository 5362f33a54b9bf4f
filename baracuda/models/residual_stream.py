"""The residual stream of a forward pass: each block reads it through a norm and a projection, and adds to it."""

import baracuda as bc
from baracuda.ops.dense import fused

from .model import Linear


class ResidualStream:
    """An update waits in its own array, and the next norm adds it."""

    def __init__(self, residual: bc.Array, normed: bc.Array, update: bc.Array, eps: float) -> None:
        self._residual, self._normed, self._update, self._eps = residual, normed, update, eps
        self._has_update = False

    def normed(self, norm: bc.Array) -> bc.Array:
        x, residual = (self._update, self._residual) if self._has_update else (self._residual, None)
        bc.dense.rms_norm(x, norm, eps=self._eps, residual=residual, out=self._normed)
        self._has_update = False
        return self._normed

    def project(self, norm: bc.Array, linear: Linear, out: bc.Array) -> None:
        linear(self.normed(norm), out)

    def project_gated(self, norm: bc.Array, linear: Linear, gate_up: bc.Array, out: bc.Array) -> None:
        """`gate_up` is room for the projection."""
        self.project(norm, linear, gate_up)
        bc.dense.silu_gate(gate_up[:, : out.shape[1]], gate_up[:, out.shape[1] :], out=out)

    def add(self, linear: Linear, x: bc.Array) -> None:
        linear(x, self._update)
        self._has_update = True


class FusedResidualStream(ResidualStream):
    """For a few tokens on wgpu, where a dispatch costs more than a norm: the products do the rest as well."""

    def project(self, norm: bc.Array, linear: Linear, out: bc.Array) -> None:
        if all(map(fused.can_norm, linear.blocks)):
            for block, bias, part in linear.parts(out):
                fused.normed_linear(self._residual, block, norm=norm, eps=self._eps, bias=bias, out=part)
        else:
            super().project(norm, linear, out)

    def project_gated(self, norm: bc.Array, linear: Linear, gate_up: bc.Array, out: bc.Array) -> None:
        if len(linear.blocks) == 1 and linear.bias is None and fused.can_gate(linear.blocks[0]):
            fused.normed_linear(self._residual, linear.blocks[0], norm=norm, eps=self._eps, gated=True, out=out)
        else:
            super().project_gated(norm, linear, gate_up, out)

    def add(self, linear: Linear, x: bc.Array) -> None:
        for block, bias, part in linear.parts(self._residual):
            bc.dense.linear(x, block, bias=bias, residual=part, out=part)


def residual_stream(residual: bc.Array, normed: bc.Array, update: bc.Array, eps: float) -> ResidualStream:
    fuses = residual.device.backend == "wgpu" and len(residual) <= fused.MAX_TOKENS
    return (FusedResidualStream if fuses else ResidualStream)(residual, normed, update, eps)
