"""The gated delta rule."""

from functools import partial
from typing import Any

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import Array
from ..alignment import is_vectorizable
from ..call import Call, Layout, arrays_in
from ..repeat import remembered
from . import host, spec, tiling
from .chunked import divide, launch_chunked, normalized
from .gating import record_gating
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
    normalize_qk: bool = False,
    a_log: Any = None,
    dt_bias: Any = None,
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
    """For each token: `S = exp(g) * S; S += outer(k, beta * (v - S.T @ k)); out = scale * S.T @ q`. Returns (out, S).

    q and k are [B, T, key heads, K]; v is [B, T, H, V], with H a multiple of the key heads; g and beta are [B, T, H];
    the state is [B, H, K, V]. `kernel` forces "recurrent" or "chunked". `normalize_qk` first scales q and k to
    length 1. With `a_log` and `dt_bias`, g and beta are the `a` and `b` of `gdn_gating`, which is applied first.
    A state that is passed is updated in place. `lens` packs sequences along T, `state_indices` picks rows of a pool
    of states (-1 skips), and a false `has_state` starts a sequence from zeros. `token_state_indices` [B, T] names a row
    of the pool for the state after each token (-1 for none), which is written whatever `update_state` says.
    """
    batching = Batching(lens, state_indices, has_state, token_state_indices)
    arrays = q, k, v, g, beta, state, a_log, dt_bias, *batching, *arrays_in(out)
    call = Call("gated_delta_rule", device, stream, *arrays)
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
    normalize_qk = call.flag("normalize_qk", normalize_qk)
    if (a_log is None) != (dt_bias is None):
        raise call.error("expected both of a_log and dt_bias or neither, got one")
    gating = {} if a_log is None else {"a_log": a_log, "dt_bias": dt_bias}
    gating = {name: spec.per_head(call, name, x, heads) for name, x in gating.items()}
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
    # Only CUDA's token-by-token kernels make the gates themselves: WGSL has no bindings to spare.
    if gating and (long or call.limits.backend != "cuda"):
        spec.check_limit(call, "a gate count", batch * tokens * heads, spec.MAX_EXTENT, minimum=0)
        gates = {name: call.scratch((batch, tokens, heads), dtypes.F32) for name in ("beta", "g")}
        record_gating(call, inputs["beta"], inputs["g"], **gating, **gates)
        inputs, gating = inputs | gates, {}
    by_sequence = {name: sequences.view(x) for name, x in inputs.items()}

    if call.on_cpu:
        layer = partial(host.delta_chunked if long else host.delta_recurrent, scale=scalars["scale"])
        layer = partial(host.with_unit_qk, layer=layer) if normalize_qk else layer
        call.launches.append(
            partial(host.run, layer, list(inputs.values()), result, states.array, states.sequences, states.update)
        )
        return states.finish(result)
    if long:
        units = normalized(call, inputs["q"], inputs["k"]) if normalize_qk else {}
        operands = by_sequence | {name: sequences.view(x) for name, x in units.items()}
        launch_chunked(
            call, long, operands, sequences.view(result), states.array, {**scalars, "update": int(states.update)}
        )
    if short:
        _launch_recurrent(call, short, by_sequence | gating, sequences.view(result), states, scalars, normalize_qk)
    return states.finish(result)


def _launch_recurrent(
    call: Call,
    sequences: Sequences,
    inputs: dict[str, Array],
    out: Array,
    states: States,
    scalars: dict[str, float],
    normalize_qk: bool,
) -> None:
    _, heads, key_dim, value_dim = states.array.shape
    tiles = tiling.delta_tiles(key_dim, value_dim, sequences.tiled_length, call.limits)
    step = call.limits.backend == "cuda" and sequences.tiled_length <= 1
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
                qk_eps=spec.QK_EPS if normalize_qk else None,
                key_dim=key_dim,
                value_dim=value_dim,
                **tiles._asdict(),
            )
