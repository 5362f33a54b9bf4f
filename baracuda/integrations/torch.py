"""Attention and sampling as PyTorch custom ops, which `torch.compile(fullgraph=True)` and `torch.export` can trace.

Each function has the meaning of its namesake in `baracuda`, on tensors. None has a gradient.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import baracuda as bc

from .. import dtypes

__all__ = [
    "AttentionPlan",
    "append_kv",
    "attention",
    "merge_state",
    "paged_attention",
    "ragged_attention",
    "sample",
    "sample_probs",
    "verify_chain",
]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _torch_dtype(op: str, spelling: Any) -> Any:
    return getattr(torch, dtypes.resolve(spelling, op).name)


class _NoGradient(bc.Unsupported, RuntimeError):
    """Also a RuntimeError, as torch's own refusals of a backward pass are."""


def _raise_no_gradient(op: str, output_gradients: list[Tensor]) -> Tensor:
    """An op, because a compiler traces the backward pass ahead of time: this raises only when that pass runs."""
    raise _NoGradient(f"{op}: there is no backward pass, so autograd cannot go through it")


_refuse_gradient = torch.library.custom_op("baracuda::refuse_gradient", _raise_no_gradient, mutates_args=())
_refuse_gradient.register_fake(lambda op, output_gradients: output_gradients[0].new_empty(()))


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.forms = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]


def _backward(op: str, ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    refusal = _refuse_gradient(op, output_gradients)
    # The forms go on to the options that the call left out.
    forms = ctx.forms[: len(ctx.needs_input_grad)]
    return tuple(form and refusal.to(form[2], form[1]).expand(form[0]) for form in forms)


class _Op:
    """`torch.ops.baracuda.<name>`: it takes `arguments` and then each option, and returns a list of new tensors.

    `options` gives each option's type in torch's schema language. That has no unions, so an option of the type
    "Tensor|float" takes two places, the second named `<option>_value`. Numbers thus reach baracuda as host values,
    which it validates. `run` and `shapes` get the options that were given as keywords.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        options: dict[str, str],
        run: Callable[..., Any],
        shapes: Callable[..., list[Tensor]],
        mutates: Sequence[str] = (),
    ) -> None:
        self._name, self._options = name, options
        self._places = [
            (option, kind, option + suffix)
            for option, kinds in options.items()
            for kind, suffix in zip(kinds.split("|"), ("", "_value"), strict=False)
        ]
        count = arguments.count(",") + 1

        def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*values: Any) -> Any:
                pairs = zip(self._places, values[count:], strict=False)
                results = function(*values[:count], **{place[0]: value for place, value in pairs if value is not None})
                return None if mutates else [results] if isinstance(results, Tensor) else list(results)

            return call

        optional = ", ".join(f"{kind}? {place}=None" for _, kind, place in self._places)
        schema = f"({arguments}, {optional}) -> {'()' if mutates else 'Tensor[]'}"
        definition = torch.library.custom_op(f"baracuda::{name}", adapted(run), mutates_args=mutates, schema=schema)
        definition.register_fake(adapted(shapes))
        if not mutates:
            definition.register_autograd(functools.partial(_backward, name), setup_context=_note_inputs)
        self._overload = getattr(torch.ops.baracuda, name).default

    def apply(self, *arguments: Any, **options: Any) -> Any:
        """One tensor, a tuple of several, or None."""
        for option, value in options.items():
            if option not in self._options:
                known = ", ".join(self._options)
                raise bc.InvalidInput(f"{self._name}: expected options among {known}; got {option!r}")
            if "Tensor" in self._options[option] and isinstance(value, list | tuple | np.ndarray):
                options[option] = torch.as_tensor(value)
            elif self._options[option] == "ScalarType" and not (value is None or isinstance(value, torch.dtype)):
                options[option] = _torch_dtype(self._name, value)
            elif self._options[option] == "Tensor" and not (value is None or isinstance(value, Tensor)):
                raise bc.InvalidInput(f"{self._name}: expected {option} to be a tensor, got {type(value).__name__}")
        values = []
        for option, kind, _ in self._places:
            value = options.get(option)
            belongs_elsewhere = "|" in self._options[option] and isinstance(value, Tensor) != (kind == "Tensor")
            values.append(None if belongs_elsewhere else value)
        results = self._overload(*arguments, *values)
        return None if results is None else results[0] if len(results) == 1 else tuple(results)


_SCALES = {"k_scale": "Tensor|float", "v_scale": "Tensor|float"}
_FP8_QUERIES = {"q_scale": "Tensor|float", "out_dtype": "ScalarType"}
_ATTENTION = {
    "scale": "float",
    "causal": "bool",
    "window_left": "SymInt",
    "window_right": "SymInt",
    "q_positions": "Tensor",
    "kv_positions": "Tensor",
    "soft_cap": "float",
    "alibi_slopes": "Tensor",
    "sinks": "Tensor",
    **_SCALES,
    "layout": "str",
    "return_lse": "bool",
    "batch_invariant": "bool",
    "device": "str",
    "causal_tensor": "Tensor",
    **_FP8_QUERIES,
}
_DRAW = {"seed": "Tensor|SymInt", "step": "Tensor|SymInt", "device": "str"}
_SAMPLING = {
    "temperature": "Tensor|float",
    "top_k": "Tensor|SymInt",
    "top_p": "Tensor|float",
    "min_p": "Tensor|float",
    "joint": "bool",
    **_DRAW,
}

# An op's arguments cannot be objects, so a plan travels as a number. Numbers are never used again.
_plans: "weakref.WeakValueDictionary[int, AttentionPlan]" = weakref.WeakValueDictionary()
_plan_numbers = itertools.count()


def _attention_shapes(
    q: Tensor, k: Tensor, v: Tensor, *_: Any, return_lse: bool = False, out_dtype: Any = None, **__: Any
) -> list[Tensor]:
    default = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=out_dtype or default)
    return [out, q.new_empty(q.shape[:-1], dtype=torch.float32)] if return_lse else [out]


def _state_shapes(out: Tensor, lse: Tensor, *_: Any, **__: Any) -> list[Tensor]:
    return [out.new_empty(out.shape), lse.new_empty(lse.shape, dtype=torch.float32)]


def _token_shapes(rows: Tensor, **_: Any) -> list[Tensor]:
    return [rows.new_empty(rows.shape[:-1], dtype=torch.int32)]


def _chain_shapes(draft_probs: Any, draft_ids: Tensor, target_probs: Tensor, **_: Any) -> list[Tensor]:
    return [target_probs.new_empty(target_probs.shape[:axes], dtype=torch.int32) for axes in (2, 1)]


def _tensors_apart(options: dict[str, Any], **lengths: Any) -> tuple[list[Any], dict[str, Any]]:
    """Lengths in a tensor, and a causal flag for each sequence, travel as `<name>_tensor` and are not read back."""
    moved = {f"{name}_tensor": value for name, value in lengths.items() if isinstance(value, Tensor)}
    causal = options.get("causal")
    if isinstance(causal, list | tuple) or (isinstance(causal, Tensor | np.ndarray) and causal.ndim):
        moved |= {"causal": None, "causal_tensor": causal}
    return [[] if isinstance(value, Tensor) else value for value in lengths.values()], options | moved


def _rejoined(options: dict[str, Any], **lengths: Any) -> dict[str, Any]:
    """The keywords that `_tensors_apart` was given."""
    return lengths | {name.removesuffix("_tensor"): value for name, value in options.items()}


def _run_dense(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return bc.attention(q, k, v, **_rejoined(options))


def _run_ragged(q: Tensor, k: Tensor, v: Tensor, q_lens: Any, kv_lens: Any, **options: Any) -> Any:
    return bc.ragged_attention(q, k, v, **_rejoined(options, q_lens=q_lens, kv_lens=kv_lens))


def _run_paged(q: Tensor, k: Tensor, v: Tensor, pages: Tensor, lengths: Tensor, q_lens: Any, **options: Any) -> Any:
    page_size = k.shape[-2 if options.get("layout") == "HND" else -3]
    table = bc.PageTable.from_block_table(pages, lengths, page_size)
    return bc.paged_attention(q, k, v, table, **_rejoined(options, q_lens=q_lens))


def _run_plan(
    q: Tensor, k: Tensor, v: Tensor, plan: int, return_lse: bool = False, out_dtype: Any = None, **options: Any
) -> Any:
    """The plan knows `return_lse` and `out_dtype`, which are given for the results' shapes."""
    if plan not in _plans:
        raise bc.InvalidInput("AttentionPlan: expected the plan that was traced to be alive in this process")
    return bc.AttentionPlan.run(_plans[plan], q, k, v, **options)


_QKV = "Tensor q, Tensor k, Tensor v"
_attention = _Op("attention", _QKV, _ATTENTION, _run_dense, _attention_shapes)
_ragged = _Op(
    "ragged_attention",
    f"{_QKV}, SymInt[] q_lens, SymInt[] kv_lens",
    {**_ATTENTION, "q_lens_tensor": "Tensor", "kv_lens_tensor": "Tensor"},
    _run_ragged,
    _attention_shapes,
)
_paged = _Op(
    "paged_attention",
    f"{_QKV}, Tensor block_table, Tensor lengths, SymInt[]? q_lens",
    {**_ATTENTION, "q_lens_tensor": "Tensor"},
    _run_paged,
    _attention_shapes,
)
_planned = _Op(
    "planned_attention",
    f"{_QKV}, SymInt plan",
    {**_SCALES, "sinks": "Tensor", "return_lse": "bool", **_FP8_QUERIES},
    _run_plan,
    _attention_shapes,
)
_append = _Op(
    "append_kv",
    "Tensor k, Tensor? v, Tensor(a!) k_pages, Tensor(b!)? v_pages, Tensor slots, "
    "Tensor(c!)? k_token_scales, Tensor(d!)? v_token_scales",
    {**_SCALES, "layout": "str", "device": "str"},
    lambda *arrays, **options: bc.append_kv(*arrays[:5], **{"k_scale": arrays[5], "v_scale": arrays[6], **options}),
    lambda *_, **__: [],
    mutates=("k_pages", "v_pages", "k_token_scales", "v_token_scales"),
)
_merge = _Op(
    "merge_state",
    "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b",
    {"device": "str"},
    bc.merge_state,
    _state_shapes,
)
_sample = _Op("sample", "Tensor logits", _SAMPLING, bc.sample, _token_shapes)
_sample_probs = _Op("sample_probs", "Tensor probs", _SAMPLING, bc.sample_probs, _token_shapes)
_verify = _Op(
    "verify_chain",
    "Tensor? draft_probs, Tensor draft_ids, Tensor target_probs",
    {"uniforms": "Tensor", **_DRAW},
    bc.verify_chain,
    _chain_shapes,
)


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Attention over [T, H, D] or [B, T, H, D]. `mask` and `score_mod` need an `AttentionPlan`."""
    return _attention.apply(q, k, v, **_tensors_apart(options)[1])


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, q_lens: Sequence[int] | Tensor, kv_lens: Sequence[int] | Tensor, **options: Any
) -> Any:
    """Attention over sequences packed along the token axis."""
    lists, options = _tensors_apart(options, q_lens=q_lens, kv_lens=kv_lens)
    return _ragged.apply(q, k, v, *lists, **options)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    q_lens: Sequence[int] | Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention over pages. `block_table`, [seqs, width], and `lengths` stand in for the PageTable."""
    lists, options = _tensors_apart(options, q_lens=q_lens)
    return _paged.apply(q, k_pages, v_pages, block_table, lengths, *lists, **options)


class AttentionPlan(bc.AttentionPlan):
    """A plan whose `run` can be traced. Build and `update` it outside the compiled function: no update recompiles."""

    def __init__(self, table: Any, q_lens: Any = None, **configuration: Any) -> None:
        super().__init__(table, q_lens, **configuration)
        self._number, self._returns_lse = next(_plan_numbers), bool(configuration.get("return_lse"))
        self._out_dtype = _torch_dtype(self._op, self.info.configuration["out_dtype"])
        _plans[self._number] = self

    def run(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        """As `baracuda.AttentionPlan.run`. Under a compiler, which owns memory and streams, no `out` or `stream`."""
        if not torch.compiler.is_compiling():
            return super().run(q, k, v, **options)
        return _planned.apply(q, k, v, self._number, return_lse=self._returns_lse, out_dtype=self._out_dtype, **options)


def append_kv(
    k: Tensor, v: Tensor | None, k_pages: Tensor, v_pages: Tensor | None, slots: Tensor, **options: Any
) -> None:
    """Stores rows of k and v at their slots, in place."""
    # Only the scales of INT8 pages are written, and a compiler must be told which tensors are.
    written = [options.pop(name, None) if k_pages.dtype == torch.int8 else None for name in _SCALES]
    _append.apply(k, v, k_pages, v_pages, slots, *written, **options)


def merge_state(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, device: str | None = None) -> Any:
    """The (out, lse) of attention over the union of two disjoint sets of keys."""
    return _merge.apply(out_a, lse_a, out_b, lse_b, device=device)


def sample(logits: Tensor, *, seed: Tensor | int | None = None, **options: Any) -> Tensor:
    """One token a row. With no `seed`, torch's generator supplies one, anew at each replay of a graph."""
    return _sample.apply(logits, seed=_seed_or_fresh(seed, logits), **options)


def sample_probs(probs: Tensor, *, seed: Tensor | int | None = None, **options: Any) -> Tensor:
    """`sample`, from probabilities."""
    return _sample_probs.apply(probs, seed=_seed_or_fresh(seed, probs), **options)


def verify_chain(
    draft_probs: Tensor | None,
    draft_ids: Tensor,
    target_probs: Tensor,
    *,
    seed: Tensor | int | None = None,
    **options: Any,
) -> Any:
    """Speculative decoding's (ids, accepted)."""
    return _verify.apply(draft_probs, draft_ids, target_probs, seed=_seed_or_fresh(seed, target_probs), **options)


def _seed_or_fresh(seed: Tensor | int | None, like: Tensor) -> Tensor | int:
    # Drawn outside the op, which thereby stays a pure function that a compiler may merge with an equal call.
    return torch.randint(2**62, (), device=like.device) if seed is None else seed
