"""Mamba-2's selective scan."""

import math
from functools import partial
from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import Array
from ..alignment import is_vectorizable
from ..call import Call, Layout, arrays_in
from ..repeat import remembered
from . import host, spec, tiling
from .chunked import divide, launch_chunked
from .launch import RUN, launch
from .sequences import Batching, Sequences
from .states import States

_AS_DELTA_RULE = {"c": "q", "b": "k", "x": "v", "dt": "dt"}


@remembered
def selective_scan(
    x: Any,
    dt: Any,
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    dt_bias: Any,
    state: Any = None,
    dt_min: float = 0.0,
    dt_max: float = math.inf,
    *,
    lens: Any = None,
    state_indices: Any = None,
    has_state: Any = None,
    update_state: bool = True,
    token_state_indices: Any = None,
    kernel: str | None = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """For each token: `step = clamp(softplus(dt + dt_bias), dt_min, dt_max)`;
    `state = exp(step * a) * state + step * outer(x, b)`; `y = state @ c + d * x`. Returns (y, state).

    x is [B, T, H, P]; dt is [B, T, H]; b and c are [B, T, groups, N]; a, d and dt_bias are [H], and the last two may
    be None; the state is [B, H, P, N]. `kernel` forces "recurrent" or "chunked".
    A state that is passed is updated in place. `lens` packs sequences along T, `state_indices` picks rows of a pool
    of states (-1 skips), and a false `has_state` starts a sequence from zeros. `token_state_indices` [B, T] names a row
    of the pool for the state after each token (-1 for none), which is written whatever `update_state` says.
    """
    batching = Batching(lens, state_indices, has_state, token_state_indices)
    call = Call("selective_scan", device, stream, x, dt, a, b, c, d, dt_bias, state, *batching, *arrays_in(out))
    x = spec.activations(call, "x", x, "B, T, H, P")
    b, c = (spec.activations(call, name, array, "B, T, groups, N") for name, array in (("b", b), ("c", c)))
    batch, tokens, heads, head_dim = x.shape
    groups, state_size = b.shape[2:]
    views = {
        "x": x,
        "dt": spec.shaped(call, "dt", dt, (batch, tokens, heads)),
        "b": spec.shaped(call, "b", b, (batch, tokens, groups, state_size)),
        "c": spec.shaped(call, "c", c, b.shape),
    }
    spec.check_limit(call, "a state size", state_size, spec.MAX_STATE_DIM)
    spec.check_limit(call, "a head count times head dim", heads * head_dim, spec.MAX_EXTENT)
    group = spec.group_size(call, heads, "x", groups, "b and c")
    min_step, max_step = spec.number(call, "dt_min", dt_min), spec.number(call, "dt_max", dt_max)
    if min_step > max_step:
        raise call.error(f"expected dt_min <= dt_max, got {dt_min} and {dt_max}")
    a = spec.per_head(call, "a", a, heads)
    d = None if d is None else spec.per_head(call, "d", d, heads)
    dt_bias = None if dt_bias is None else spec.per_head(call, "dt_bias", dt_bias, heads)
    out, state_out = call.outs(out, 2)
    shape = (heads, head_dim, state_size)
    states = States(
        call, state, state_out, update_state, batching, batch=batch, tokens=tokens, shape=shape, dtype=dtypes.F32
    )
    sequences = states.sequences
    short, long = divide(call, kernel, c, b, x, sequences)
    layout: Layout = "rows" if long and not call.on_cpu else "any"
    y = call.output("out[0]", out, x.shape, spec.float_type(x), layout)
    inputs = {name: spec.place(call, name, v, y, layout=layout if v.ndim == 4 else "any") for name, v in views.items()}
    by_sequence = {name: sequences.view(array) for name, array in inputs.items()}
    parameters = {"a": a, "d": d, "dt_bias": dt_bias}
    scalars = {"heads": heads, "group": group, "dt_min": min_step, "dt_max": max_step}

    if call.on_cpu:
        layer = partial(host.scan, a=a, d=d, dt_bias=dt_bias, limits=(min_step, max_step), chunked=long is not None)
        call.launches.append(
            partial(host.run, layer, list(inputs.values()), y, states.array, states.sequences, states.update)
        )
        return states.finish(y)
    if long:
        renamed = {_AS_DELTA_RULE[name]: array for name, array in by_sequence.items()}
        transposed = states.array.transpose(0, 1, 3, 2)
        more = {"scale": 1.0, "update": int(states.update)}
        launch_chunked(call, long, renamed | parameters, sequences.view(y), transposed, scalars | more)
    if short:
        _launch_recurrent(call, short, by_sequence, parameters, sequences.view(y), states, scalars)
    return states.finish(y)


def _launch_recurrent(
    call: Call,
    sequences: Sequences,
    inputs: dict[str, Array],
    parameters: dict[str, Array | None],
    y: Array,
    states: States,
    scalars: dict[str, float],
) -> None:
    _, heads, head_dim, state_size = states.array.shape
    tiles = tiling.scan_tiles(head_dim, state_size, sequences.tiled_length, call.limits)
    with states.carried() as (state, update):
        for arguments in sequences.arguments(call):
            launch(
                call,
                "scan",
                sequences.count * heads * ceil_div(head_dim, tiles.block_rows),
                reads={**inputs, **parameters, **sequences.arrays},
                writes={"y": y, "state": state},
                scalars={**scalars, **arguments, "update": int(update)},
                runs={
                    "state": is_vectorizable(state, RUN),
                    **{name: is_vectorizable(inputs[name], RUN) for name in "xbc"},
                },
                head_dim=head_dim,
                state_size=state_size,
                **tiles._asdict(),
            )
