"""A mixture of experts: a router chooses a few gated MLPs for each token, and a shared one may serve all."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import baracuda as bc
from baracuda import dtypes

from ..common_config import CommonConfig
from ..options import Options, bad_value
from ..tensors import Tensor, computed, concatenate
from .base import Batch, Block, Scratch
from .linear import Linear
from .norm import RMSNorm
from .residual_stream import ResidualStream
from .weights import Weights


@dataclass(frozen=True)
class GroupedRouting:
    """Sigmoid scores, chosen with a correcting bias from the best `top_groups` of the experts' groups."""

    groups: int
    top_groups: int
    scale: float


@dataclass(frozen=True)
class ExpertConfig:
    """Without `grouped`, the scores are a softmax."""

    count: int
    top_k: int
    width: int
    renormalize: bool = True
    shared_width: int = 0
    grouped: GroupedRouting | None = None

    @classmethod
    def read(cls, raw: Options, width_key: str, **fields: Any) -> "ExpertConfig":
        """transformers has several names for the count."""
        count_key = next((key for key in ("n_routed_experts", "num_experts") if key in raw), "num_local_experts")
        count, top_k = raw.integer(count_key), raw.integer("num_experts_per_tok")
        if top_k > count:
            raise bad_value("num_experts_per_tok", f"at most {count_key} ({count})", top_k)
        return cls(count, top_k, raw.integer(width_key), **fields)


@dataclass(frozen=True)
class SharedNames:
    """The modules of a shared expert, within the layer. Two `inputs` are its gate and up; one holds both."""

    module: str
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    gate: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts(Block):
    """If the shared expert has a gate, its logit is the router's last column."""

    config: ExpertConfig
    norm: RMSNorm
    router: Linear
    router_correction: bc.Array | None
    gate_up: bc.Array | bc.Weight
    down: bc.Array | bc.Weight
    gate_up_bias: bc.Array | None
    down_bias: bc.Array | None
    glu_options: Mapping[str, Any]
    shared: tuple[Linear, Linear] | None

    @classmethod
    def load(
        cls,
        config: CommonConfig,
        experts: ExpertConfig,
        weights: Weights,
        *,
        router: str = "gate",
        bias: bool = False,
        shared: SharedNames | None = None,
        norm_offset: float = 0.0,
        **glu_options: Any,
    ) -> "Experts":
        """`glu_options` are those of `dense.glu`."""
        hidden, count, top_k, width = config.hidden_size, experts.count, experts.top_k, experts.width
        each, inputs = weights / "mlp.experts.*", ("gate_proj", "up_proj")
        logits = {f"mlp.{router}": count} | ({shared.gate: 1} if shared and shared.gate else {})
        correction = {f"mlp.{router}.e_score_correction_bias": (count,)}
        scratch = [
            Scratch("router_logits", (sum(logits.values()),), dtypes.F32),
            Scratch("expert_weights", (top_k,), dtypes.F32),
            Scratch("expert_ids", (top_k,), dtypes.I32),
            Scratch("expert_gate_up", (top_k, 2 * width)),
            Scratch("expert_activated", (top_k, width)),
            Scratch("expert_outputs", (top_k, hidden)),
        ]
        shared_mlp = None
        if shared is not None:
            own, inner = weights / shared.module, experts.shared_width
            rows = dict.fromkeys(shared.inputs, 2 * inner // len(shared.inputs))
            shared_mlp = (
                own.linear(hidden, False, None, **rows),
                own.linear(inner, False, None, **{shared.output: hidden}),
            )
            scratch += [Scratch("gate_up", (2 * inner,)), Scratch("activated", (inner,)), Scratch("shared", (hidden,))]
        return cls(
            config=experts,
            norm=weights.norm("post_attention_layernorm", hidden, config.norm_eps, norm_offset),
            router=weights.linear(hidden, bias, _unrounded, **logits),
            router_correction=weights.array(correction, partial(computed, dtype=dtypes.F32))
            if experts.grouped
            else None,
            gate_up=each.blocks({f"{name}.weight": (count, width, hidden) for name in inputs})[0],
            down=each.blocks({"down_proj.weight": (count, hidden, width)})[0],
            gate_up_bias=each.array({f"{name}.bias": (count, width) for name in inputs}, _side_by_side)
            if bias
            else None,
            down_bias=each.array({"down_proj.bias": (count, hidden)}) if bias else None,
            glu_options=glu_options,
            shared=shared_mlp,
            scratch=tuple(scratch),
        )

    def __call__(self, stream: ResidualStream, batch: Batch) -> None:
        logits, weights, ids, gate_up, activated, outputs, *shared_scratch = batch.scratch(self)
        x, count = stream.normed(self.norm), self.config.count
        self.router(x, logits)
        self._choose(logits[:, :count], weights, ids)
        # A GEMV takes few pairs as they come. More must be sorted, and once serves both products.
        routing = ids if ids.size <= max(2, count // 4) else bc.moe_route(ids, count)
        bc.moe_gemm(x, self.gate_up, routing, bias=self.gate_up_bias, out=gate_up)
        bc.dense.glu(gate_up, out=activated, **self.glu_options)
        bc.moe_gemm(activated, self.down, routing, weights, bias=self.down_bias, out=outputs)
        shared = None
        if self.shared is not None:
            (project, project_back), (gate_up, activated, shared) = self.shared, shared_scratch
            project(x, gate_up)
            project_back(bc.dense.glu(gate_up, out=activated), shared)
        shared_gate = logits[:, count] if logits.shape[1] > count else None
        bc.moe_sum(outputs, shared=shared, shared_gate=shared_gate, out=stream.update)
        stream.add_update()

    def _choose(self, logits: bc.Array, weights: bc.Array, ids: bc.Array) -> None:
        config, grouped = self.config, self.config.grouped
        if grouped is None:
            bc.topk_softmax(logits, config.top_k, config.renormalize, out=(weights, ids))
        else:
            options = {"bias": self.router_correction, **vars(grouped)}
            bc.topk_sigmoid(logits, config.top_k, config.renormalize, out=(weights, ids), **options)


def _unrounded(*tensors: Tensor) -> Tensor:
    """A router is small, and its errors change which experts run."""
    return computed(concatenate([computed(tensor) for tensor in tensors]))


def _side_by_side(gate: Tensor, up: Tensor) -> Tensor:
    return computed(concatenate([gate, up]), lambda both: np.hstack(np.split(both, 2)))
