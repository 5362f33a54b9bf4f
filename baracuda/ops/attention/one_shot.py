"""The runners behind the attention functions. A few are kept, so that a model's layers plan a step only once."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...backends import Array
from ...layouts import PageTable
from ...masks import BlockMask
from ..call import Call
from .batch import make_batch
from .planner import Planner
from .runner import Runner
from .spec import Options, Spec

_MOST_KEPT = 8
_MOST_KEPT_BYTES = 32 << 20
_PLAN_ONLY = {"max_seqs", "max_q_tokens", "max_pages", "dtype", "kv_dtype", "v_head_dim"}

# In order of last use. A runner is taken out while it is in use, so one that fails is dropped.
_kept: dict[Hashable, "OneShot"] = {}


class OneShot(Runner):
    """All of a call's options come with it, so none is left over from the call before."""

    _planned_for: object = None

    def attend(
        self, call: Call, arrays: Sequence[Any], keys: Any, q_lens: Any, options: Options, out: Any, dense: bool
    ) -> Any:
        outs = call.outs(out, 2) if options.return_lse else (out,)
        planned_for = _batch_key(keys, q_lens, options, dense)
        if planned_for != self._planned_for:
            positions = options.q_positions, options.kv_positions
            batch = make_batch(self._op, self.device, keys, q_lens, options.mask, *positions, dense)
            self._adopt(batch, options.levels, call.stream)
            self._planned_for = planned_for
        elif isinstance(keys, PageTable):
            keys.check_fresh(self._op)
        inputs = (*arrays, options.k_scale, options.v_scale, options.sinks, options.alibi_slopes)
        return self._run(inputs, outs, call.stream)

    @property
    def held_bytes(self) -> int:
        held = (*self._memory.scratch, *self._memory.own)
        return sum(array.nbytes for array in held if isinstance(array, Array))


def describe(call: Call, views: Sequence[Array], keys: Any, given: dict[str, Any]) -> tuple[Options, Spec]:
    if reserved := given.keys() & _PLAN_ONLY:
        raise call.error(f"expected {min(reserved)} only on an AttentionPlan")
    (q, k, v), options = views, Options.parse(call.op, given)
    kv_heads = k.shape[-3 if options.layout == "HND" else -2]
    page_size = keys.page_size if isinstance(keys, PageTable) else 0
    shape = q.shape[-2], kv_heads, q.shape[-1], v.shape[-1]
    return options, Spec.parse(call.op, options, *shape, q.dtype, k.dtype, page_size)


def attend_once(
    call: Call, arrays: Sequence[Any], views: Sequence[Array], keys: Any, q_lens: Any, out: Any, given: dict[str, Any]
) -> Any:
    forced, workspace = given.pop("kernel", None), given.pop("workspace", None)
    options, spec = describe(call, views, keys, given)
    # A graph needs a work list that no later call overwrites.
    keep = workspace is None and not call.device.is_capturing(call.stream)
    key = (call.op, call.device, call.stream, threading.get_ident(), str(forced), spec, options.settings)
    runner = _kept.pop(key, None) if keep else None
    if runner is None:
        planner = Planner(call.op, call.device, options.without_arrays(), forced, tight=workspace is not None)
        runner = OneShot(planner, spec, call.stream, workspace)
    results = runner.attend(call, arrays, keys, q_lens, options, out, views[0].ndim == 4)
    if keep and runner.held_bytes <= _MOST_KEPT_BYTES:
        _kept[key] = runner
        for oldest in list(_kept)[:-_MOST_KEPT]:
            _kept.pop(oldest, None)
    return results


def _batch_key(keys: Any, q_lens: Any, options: Options, dense: bool) -> object:
    """Equal only for calls whose batches are the same."""
    if options.levels is not None:
        return object()
    return (dense, *map(_value_key, (keys, q_lens, options.mask, options.q_positions, options.kv_positions)))


def _value_key(value: Any) -> object:
    if value is None or isinstance(value, PageTable | BlockMask):
        return value
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes())
    if isinstance(value, list | tuple) and set(map(type, value)) <= {int, BlockMask}:
        return list(value)
    return object()
