"""The plans behind the attention functions. A few are kept, so that a model's layers schedule a step only once."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ... import backends
from ...backends import HOST, Device, HostValue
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
    # Beside kv_positions, the cpu reads its lengths when it plans.
    reader = None if device is HOST and options.get("kv_positions") is not None else device
    try:
        parts = [op, device, stream, threading.get_ident(), q.shape, q.dtype, k.shape, k.dtype, v.shape, v.dtype]
        parts += _value_key(keys, reader), _value_key(q_lens, reader)
        for name, value in options.items():
            parts += name, _form_key(value) if name in PER_RUN else _value_key(value, reader)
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


def _form_key(value: Any) -> Hashable:
    """Scales for each token are compiled in, and take shared memory from the tiles that the work list is cut to."""
    return None if value is None else getattr(value, "ndim", 0) > 1 and str(value.dtype)


def _value_key(value: Any, reader: Device | None = None) -> Hashable:
    """Equal only for values that give the same work list. Arrays that `reader` reads at each run go by place."""
    cls: Any = type(value)
    if cls in _IMMUTABLE:
        return cls, value
    if cls is PageTable:
        arrays = [_value_key(x, reader) for x in table_arrays(value).values()]
        return (value.page_size, *arrays) if arrays else (cls, value)
    if cls is list or cls is tuple:
        return tuple(value) if set(map(type, value)) <= {int, BlockMask} else tuple(map(_value_key, value))
    array = backends.view(value, "")
    if isinstance(array, HostValue):
        return array.dtype, array.shape, np.asarray(array.host).tobytes()
    if reader is not None and array.ndim and (array.device is HOST) == (reader is HOST):
        return array.key
    # Any other is read while planning, as a cpu array is for a GPU, or a CUDA tensor that stands for a number.
    return (array.key, array.host.tobytes()) if array.device is HOST else object()
