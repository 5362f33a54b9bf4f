"""The gated delta rule."""

from functools import partial
from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import Array
from ..alignment import is_vectorizable
from ..call import Call, Layout
from ..repeat import remembered
from . import host, spec, tiling
from .chunked import divide, launch_chunked
from .launch import RUN, launch
from .sequences import Batching, Sequences
from .states import States


@remembered
def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any = None,
    scale: float = 1.0,
    *,
    lens: Any = None,
    state_indices: Any = None,
    has_state: Any = None,
    update_state: bool = True,
    kernel: str | None = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """For each token: `S = exp(g) * S; S += outer(k, beta * (v - S.T @ k)); out = scale * S.T @ q`. Returns (out, S).

    q and k are [B, T, key heads, K] and are not normalised; v is [B, T, H, V], with H a multiple of the key heads;
    g and beta are [B, T, H]; the state is [B, H, K, V]. `kernel` forces "recurrent" or "chunked".
    A state that is passed is updated in place. `lens` packs sequences along T, `state_indices` picks rows of a pool
    of states (-1 skips), and a false `has_state` starts a sequence from zeros.
    """
    batching = Batching(lens, state_indices, has_state)
    call = Call("gated_delta_rule", device, stream, q, k, v, g, beta, state, *batching, *spec.arrays_in(out))
    q, k = (spec.activations(call, name, x, "B, T, H, K") for name, x in (("q", q), ("k", k)))
    v = spec.activations(call, "v", v, "B, T, H, V")
    batch, tokens, key_heads, key_dim = q.shape
    heads, value_dim = v.shape[2:]
    views = {
        "q": q,
        "k": spec.shaped(call, "k", k, q.shape),
        "v": spec.shaped(call, "v", v, (batch, tokens, heads, value_dim)),
        "g": spec.shaped(call, "g", g, (batch, tokens, heads)),
        "beta": spec.shaped(call, "beta", beta, (batch, tokens, heads)),
    }
    spec.check_limit(call, "a key dim", key_dim, spec.MAX_STATE_DIM)
    spec.check_limit(call, "a head count times value dim", heads * value_dim, spec.MAX_EXTENT)
    scalars = {
        "heads": heads,
        "group": spec.group_size(call, heads, "v", key_heads, "q and k"),
        "scale": spec.number(call, "scale", scale),
    }
    out, state_out = call.outs(out, 2)
    shape = (heads, key_dim, value_dim)
    states = States(
        call, state, state_out, update_state, batching, batch=batch, tokens=tokens, shape=shape, dtype=dtypes.F32
    )
    sequences = states.sequences
    short, long = divide(call, kernel, q, k, v, sequences)
    layout: Layout = "rows" if long and not call.on_cpu else "any"
    result = call.output("out[0]", out, v.shape, spec.float_type(v), layout)
    inputs = {
        name: spec.place(call, name, x, result, layout=layout if x.ndim == 4 else "any") for name, x in views.items()
    }
    by_sequence = {name: sequences.view(x) for name, x in inputs.items()}

    if call.on_cpu:
        layer = partial(host.delta_chunked if long else host.delta_recurrent, scale=scalars["scale"])
        call.launches.append(
            partial(host.run, layer, list(inputs.values()), result, states.array, states.sequences, states.update)
        )
        return states.finish(result)
    if long:
        launch_chunked(
            call, long, by_sequence, sequences.view(result), states.array, {**scalars, "update": int(states.update)}
        )
    if short:
        _launch_recurrent(call, short, by_sequence, sequences.view(result), states, scalars)
    return states.finish(result)


def _launch_recurrent(
    call: Call, sequences: Sequences, inputs: dict[str, Array], out: Array, states: States, scalars: dict[str, float]
) -> None:
    _, heads, key_dim, value_dim = states.array.shape
    tiles = tiling.delta_tiles(key_dim, value_dim, sequences.max_length, call.limits)
    step = call.limits.backend == "cuda" and sequences.max_length <= 1
    with states.carried() as (state, update):
        writes = {"out": out, "state": state}
        for arguments in sequences.arguments(call):
            launch(
                call,
                "delta_step" if step else "delta_recurrent",
                sequences.count * heads * ceil_div(value_dim, tiles.columns),
                reads={**inputs, **sequences.arrays},
                writes=writes,
                scalars={**scalars, **arguments, "update": int(update)},
                runs={name: is_vectorizable(x, RUN) for name, x in (inputs | writes).items() if x.ndim == 4},
                min_blocks=tiling.STEP_THREADS // tiles.threads if step else 1,
                key_dim=key_dim,
                value_dim=value_dim,
                **tiles._asdict(),
            )
