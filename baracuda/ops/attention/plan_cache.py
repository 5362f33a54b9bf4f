"""The plans behind the attention functions. A few are kept, so that a model's layers schedule a step only once."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ... import backends
from ...backends import Device, HostValue
from ...errors import Error
from ...expr import Expr
from ...layouts import PageTable, table_arrays
from ...masks import BlockMask
from .plan import AttentionPlan

_MAX_PLANS = 8
_MAX_BYTES = 256 << 20
_IMMUTABLE = {type(None), type(...), bool, int, float, str, range, BlockMask, Expr}

# A run takes these options, so calls that differ in their values share a plan.
PER_RUN = ("q_scale", "k_scale", "v_scale", "sinks", "alibi_slopes")

# The oldest first. Each is for one thread and one stream, since its runs share scratch.
plans: dict[Hashable, AttentionPlan] = {}


def key(
    op: str, device: Device, stream: int | None, arrays: Sequence[Any], keys: Any, q_lens: Any, options: dict[str, Any]
) -> Hashable:
    """Equal only for calls that one plan serves. None if there is no telling."""
    q, k, v = arrays
    try:
        parts = [op, device, stream, threading.get_ident(), q.shape, q.dtype, k.shape, k.dtype, v.shape, v.dtype]
        parts += _value_key(keys), _value_key(q_lens)
        for name, value in options.items():
            parts += name, value is None if name in PER_RUN else _value_key(value)
    except (AttributeError, Error):
        return None
    return tuple(parts)


def keep(key: Hashable, plan: AttentionPlan) -> None:
    if key is None or (total := plan._nbytes) > _MAX_BYTES:
        return
    for count, (other, kept) in enumerate(reversed(plans.copy().items()), 2):
        total += kept._nbytes
        if count > _MAX_PLANS or total > _MAX_BYTES:
            plans.pop(other, None)
    plans[key] = plan


def _value_key(value: Any) -> Hashable:
    """Equal only for values that give the same work list. Device arrays go by place, since each run reads them."""
    cls: Any = type(value)
    if cls in _IMMUTABLE:
        return cls, value
    if cls is PageTable:
        return (value.page_size, *map(_value_key, table_arrays(value).values())) if value.on_device else value
    if cls is list or cls is tuple:
        return tuple(value) if set(map(type, value)) <= {int, BlockMask} else tuple(map(_value_key, value))
    array = backends.view(value, "")
    return (array.dtype, array.shape, np.asarray(array.host).tobytes()) if isinstance(array, HostValue) else array.key
