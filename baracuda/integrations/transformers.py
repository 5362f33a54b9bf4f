"""baracuda as an attention implementation of Hugging Face transformers."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask, sdpa_mask

import baracuda as bc

from ..masks.block_mask import assemble
from ..masks.blocks import Grid
from ..masks.checks import DEFAULT_BLOCK, pair

__all__ = ["register"]


_OP = "transformers attention"
# What models pass that changes the result, and that the kernels have no form for.
_LACKING = ("position_bias", "head_mask", "indices", "block_indices", "cache")
# Decoders that make no causal mask unless the caller gives one. Eager attention then looks ahead, and sdpa does not.
_NEEDING_A_MASK = ("moshi", "moshi_depth", "kyutai_speech_to_text")
# Each sequence's mask, and which queries see no key, [B or 1, queries], if any do.
_Masks: TypeAlias = tuple[list[bc.BlockMask], Tensor | None]


def register(name: str = "baracuda", *, device: Any = "wgpu") -> str:
    """Lets models take `attn_implementation=name`, and returns the name.

    CUDA tensors are used where they lie. CPU tensors run on `device`, which is opened when first needed.
    """
    # Masks are read back to plan from, which no compiler can trace.
    transformers.AttentionInterface.register(name, torch.compiler.disable(functools.partial(_attention, device)))
    transformers.AttentionMaskInterface.register(name, torch.compiler.disable(_make_mask))
    _refuse_in_class_tables(name)
    return name


@functools.cache
def _refuse_in_class_tables(name: str) -> None:
    """Older models look the name up in a table of their own attention classes, and would raise a bare KeyError.

    Their modules are imported on demand, so the tables are reached when transformers checks the name for a model.
    """
    check = transformers.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def checked(model: Any, *arguments: Any, **options: Any) -> str:
        chosen: str = check(model, *arguments, **options)
        for module in map(inspect.getmodule, type(model).__mro__ if chosen == name else ()):
            for table_name, table in getattr(module, "__dict__", {}).items():
                if table_name.endswith("_ATTENTION_CLASSES"):
                    table.setdefault(name, _refuse_own_attention)
        return chosen

    transformers.PreTrainedModel.get_correct_attn_implementation = checked


def _refuse_own_attention(config: Any, *_: Any, **__: Any) -> NoReturn:
    raise bc.Unsupported(f"{_OP}: {config.model_type} models have attention code that cannot be replaced")


def _make_mask(*, config: Any = None, **arguments: Any) -> Tensor | None:
    """[B, 1, queries, keys] or None, in the form that the model expects, with a place for its block masks."""
    if not _uses_attention_interface(config.__class__):
        _refuse_own_attention(config)
    if getattr(config, "use_bidirectional_attention", False):
        # That clears Gemma's `is_causal`, which then cannot stand for a causal mask.
        arguments["allow_is_causal_skip"] = False
    mask = (sdpa_mask if _follows_sdpa(config.__class__) else eager_mask)(config=config, **arguments)
    if mask is not None:
        mask.baracuda_masks = {}
    return mask


@functools.cache
def _uses_attention_interface(config_class: Any) -> bool:
    """Other models would accept our name and run their own attention."""
    model_class = transformers.MODEL_MAPPING.get(config_class, None)
    return not isinstance(model_class, type) or bool(model_class._can_set_attn_implementation())  # type: ignore[attr-defined]


@functools.cache
def _follows_sdpa(config_class: type) -> bool:
    """Whether the config's models take boolean masks, and have an `is_causal` that can stand for a missing one.

    That spares a long prompt its n x n mask. Other models' flags were never checked, so they get eager's masks.
    """
    if getattr(config_class, "model_type", None) in _NEEDING_A_MASK:
        return False
    package = config_class.__module__.rpartition(".")[0]
    models = [m for m in _subclasses(transformers.PreTrainedModel) if m.__module__.rpartition(".")[0] == package]
    return bool(models) and all(model._supports_sdpa and model._can_set_attn_implementation() for model in models)


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _attention(
    host_device: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[B, H, T, D] in, [B, T, H, D] out. Windows and packed sequences arrive in the mask."""
    lacking = [name for name in _LACKING if others.get(name) is not None]
    lacking += [
        name for name, on in (("dropout", dropout), ("output_attentions", others.get("output_attentions"))) if on
    ]
    if lacking:
        raise bc.Unsupported(f"{_OP}: {lacking[0]} is not supported; use attn_implementation='eager'")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    queries = query.shape[2]
    causal = attention_mask is None and queries > 1 and _is_causal_unmasked(module, is_causal)
    if causal:  # With no mask the first query is the first key; any further keys are a static cache's empty slots.
        key, value = key[:, :, :queries], value[:, :, :queries]

    shape = len(query), queries, key.shape[2]
    masks, sees_nothing = (None, None) if attention_mask is None else _kept_block_masks(attention_mask, *shape)
    options = {"layout": "HND", "scale": scaling, "soft_cap": softcap, "causal": causal, "mask": masks}
    run = functools.partial(bc.attention, device=None if query.is_cuda else host_device, **options)
    out = _WithoutGradient.apply(run, query.transpose(1, 2), key, value, s_aux)
    if sees_nothing is not None and s_aux is None:
        # Eager gives a pad token the mean of all values, and recurrent layers carry that on to the real tokens.
        mean = value.mean(2).repeat_interleave(query.shape[1] // value.shape[1], 1)
        out = torch.where(sees_nothing[:, :, None, None], mean[:, None].to(out.dtype), out)
    return out, None


def _is_causal_unmasked(module: Any, is_causal: bool | None) -> bool:
    config = getattr(module, "config", None)
    if (model_type := getattr(config, "model_type", None)) in _NEEDING_A_MASK:
        raise bc.Unsupported(f"{_OP}: {model_type} models are not causal without an attention_mask; pass one")
    flag = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return bool(flag) and (config is None or _follows_sdpa(config.__class__))


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """A forward pass need not be under `no_grad`, yet training must fail rather than lose attention's gradient."""

    @staticmethod
    def forward(_: Any, run: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return run(q, k, v, sinks=sinks)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> None:
        raise bc.Unsupported(f"{_OP}: there is no backward pass; train with attn_implementation='sdpa'")


def _kept_block_masks(mask: Tensor, *shape: int) -> _Masks:
    """A step's layers get the same objects, and so share a plan. A caller's own mask may change, and keeps nothing."""
    kept: dict[tuple[int, ...], _Masks] = getattr(mask, "baracuda_masks", {})
    if shape not in kept:
        kept[shape] = _block_masks(mask, *shape)
    return kept[shape]


def _block_masks(mask: Tensor, batch: int, queries: int, keys: int) -> _Masks:
    fits = mask.ndim == 4 and mask.shape[0] in (1, batch) and mask.shape[2] in (1, queries) and mask.shape[3] >= keys
    if not fits:
        raise bc.InvalidInput(f"{_OP}: expected a mask of shape {[batch, 1, queries, keys]}, got {list(mask.shape)}")
    if mask.shape[1] > 1 and not torch.equal(mask[:, 1:], mask[:, :-1]):
        raise bc.Unsupported(f"{_OP}: a mask for each head is not supported; use attn_implementation='eager'")
    distinct = mask[: 1 if mask.stride(0) == 0 else batch, 0, :, :keys]
    visible = _visible(distinct).expand(-1, queries, -1)
    # Padding, causality and windows leave each query one run of keys, so only its two ends need to be read back.
    # Nothing here counts keys, since torch would widen the whole mask to int64 first.
    first = visible.view(torch.uint8).argmax(-1)
    end = (keys - visible.flip(-1).view(torch.uint8).argmax(-1)) * visible.any(-1)
    columns = torch.arange(keys, device=mask.device)
    is_run = (visible == ((columns >= first[..., None]) & (columns < end[..., None]))).all(-1)
    starts, ends, runs = torch.stack([first, end, is_run]).cpu().numpy()
    grid = Grid((queries, keys), pair(_OP, "block_size", DEFAULT_BLOCK, 1))
    masks = [
        assemble(grid, grid.from_ranges([(starts[seq], ends[seq])]))
        if runs[seq].all()
        else bc.BlockMask.from_dense(visible[seq].cpu().numpy())
        for seq in range(len(visible))
    ]
    return masks * (batch // len(masks)), None if ends.all() else end == 0


def _visible(mask: Tensor) -> Tensor:
    """Booleans from booleans, or from the additive form: 0, and -10,000 or less for a hidden key."""
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    if not (visible | (mask <= -1e4)).all():
        raise bc.Unsupported(f"{_OP}: a mask that adds a bias is not supported; use attn_implementation='eager'")
    return visible
