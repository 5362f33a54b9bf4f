"""The gated delta rule."""

from functools import partial
from typing import Any

from ... import dtypes
from ...backends import Array
from ...errors import Unsupported
from ..call import Call, Layout
from . import host, plan, spec
from .kernels import ceil_div, is_wide, launch
from .sequences import Batching
from .states import States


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
    chunked = _is_chunked(call, kernel, q, k, v, states.sequences.likely_longest)
    layout: Layout = "rows" if chunked and not call.on_cpu else "any"
    result = call.output("out[0]", out, v.shape, spec.float_type(v), layout)
    inputs = {
        name: spec.place(call, name, x, result, layout=layout if x.ndim == 4 else "any") for name, x in views.items()
    }

    if call.on_cpu:
        layer = partial(host.delta_chunked if chunked else host.delta_recurrent, scale=scalars["scale"])
        call.launches.append(partial(host.run, layer, list(inputs.values()), result, states))
    else:
        inputs = {name: states.sequences.view(x) for name, x in inputs.items()}
        (_launch_chunked if chunked else _launch_recurrent)(
            call, inputs, states.sequences.view(result), states, scalars
        )
    return states.finish(result)


def _is_chunked(call: Call, kernel: str | None, q: Array, k: Array, v: Array, longest: int) -> bool:
    if kernel not in (None, "recurrent", "chunked"):
        raise call.error(f"expected kernel to be 'recurrent', 'chunked' or None, got {kernel!r}")
    lacking = plan.why_not_chunked(k.shape[3], v.shape[3], (q.dtype, k.dtype, v.dtype), call.limits)
    if kernel == "chunked" and lacking:
        raise Unsupported(f"{call.op}: kernel='chunked' on {call.device.name} needs {lacking}")
    return kernel == "chunked" or (kernel is None and not lacking and longest >= plan.CHUNKED_FROM)


def _launch_recurrent(
    call: Call, inputs: dict[str, Array], out: Array, states: States, scalars: dict[str, float]
) -> None:
    sequences = states.sequences
    _, heads, key_dim, value_dim = states.array.shape
    tiles = plan.delta_tiles(key_dim, value_dim, call.limits)
    with states.carried() as (state, update):
        writes = {"out": out, "state": state}
        for arguments in sequences.arguments(call):
            launch(
                call,
                "delta_recurrent",
                sequences.count * heads * ceil_div(value_dim, tiles.columns),
                reads={**inputs, **sequences.arrays},
                writes=writes,
                scalars={**scalars, **arguments, "update": int(update)},
                runs={name: is_wide(x) for name, x in (inputs | writes).items() if x.ndim == 4},
                key_dim=key_dim,
                value_dim=value_dim,
                **tiles._asdict(),
            )


def _launch_chunked(
    call: Call, inputs: dict[str, Array], out: Array, states: States, scalars: dict[str, float]
) -> None:
    sequences = states.sequences
    _, heads, key_dim, value_dim = states.array.shape
    tiles = plan.chunk_tiles(key_dim, value_dim, sequences.count * heads, call.limits)
    # See FIRST_CHUNK in chunks.cu.j2.
    chunk_stride = 1 if sequences.packed else ceil_div(sequences.tokens, plan.CHUNK)
    chunks = sequences.count * chunk_stride + (sequences.tokens // plan.CHUNK if sequences.packed else 0)
    records = call.scratch(chunks * heads * plan.RECORD_BYTES, dtypes.U8)
    scalars = {**scalars, **next(sequences.arguments(call)), "chunk_stride": chunk_stride}
    shared = {"key_dim": key_dim, "record_bytes": plan.RECORD_BYTES}
    launch(
        call,
        "delta_prepare",
        chunks * heads,
        reads={**{name: inputs[name] for name in ("q", "k", "g", "beta")}, **sequences.arrays},
        writes={"records": records},
        scalars=scalars,
        runs={},
        threads=64,
        min_blocks=plan.PREPARE_BLOCKS,
        **shared,
    )
    launch(
        call,
        "delta_chunked",
        sequences.count * heads * ceil_div(value_dim, 16 * tiles.workers),
        reads={**{name: inputs[name] for name in "qkv"}, "records": records, **sequences.arrays},
        writes={"out": out, "state": states.array},
        scalars={**scalars, "update": int(states.update)},
        runs={},
        value_dim=value_dim,
        shared_bytes=tiles.stages * tiles.stage_bytes,
        **tiles._asdict(),
        **shared,
    )
