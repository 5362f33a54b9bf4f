"""The plans behind the attention functions. A few are kept, so that a model's layers schedule a step only once."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ... import backends
from ...backends import HostValue
from ...errors import Error
from ...expr import Expr
from ...layouts import PageTable, table_arrays
from ...masks import BlockMask
from .plan import AttentionPlan

_MAX_PLANS = 8
_MAX_BYTES = 256 << 20
_IMMUTABLE = {type(None), type(...), bool, int, float, str, BlockMask, Expr}

# In order of last use. A plan is taken out while it is in use, so no two threads share one.
_plans: dict[Hashable, AttentionPlan] = {}


def take(key: Hashable) -> AttentionPlan | None:
    return _plans.pop(key, None)


def put_back(key: Hashable, plan: AttentionPlan, is_new: bool) -> None:
    if not is_new:
        _plans[key] = plan
    elif (total := plan._work.nbytes) <= _MAX_BYTES:
        for count, (other, kept) in enumerate(reversed(list(_plans.items())), 2):
            total += kept._work.nbytes
            if count > _MAX_PLANS or total > _MAX_BYTES:
                _plans.pop(other, None)
        _plans[key] = plan


def value_key(value: Any) -> Hashable:
    """Equal only for values that give the same work list. Device arrays go by place, since each run reads them."""
    cls = type(value)
    if cls in _IMMUTABLE:
        return cls, value
    if cls is PageTable:
        return (value.page_size, *map(value_key, table_arrays(value).values())) if value.on_device else value
    if cls is list or cls is tuple:
        return tuple(value) if set(map(type, value)) <= {int, BlockMask} else tuple(map(value_key, value))
    try:
        array = backends.view(value, "")
    except Error:
        return object()
    return (array.dtype, array.shape, np.asarray(array.host).tobytes()) if isinstance(array, HostValue) else array.key
