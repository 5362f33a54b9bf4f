"""The depthwise causal convolution."""

from functools import partial
from typing import Any

from ...backends import Array
from ..call import Call
from . import host, plan, spec
from .kernels import RUN, ceil_div, is_wide, launch
from .sequences import Batching
from .states import States


def causal_conv1d(
    x: Any,
    weight: Any,
    state: Any = None,
    bias: Any = None,
    activation: str | None = "silu",
    *,
    lens: Any = None,
    state_indices: Any = None,
    has_state: Any = None,
    update_state: bool = True,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """Convolve each channel of x [B, C, T] with weight [C, W], last tap on the newest input. Returns (y, state).

    The state is [B, C, W]: the last W inputs, oldest first. `activation` is "silu" or None. When x is a device array
    with its channels adjacent in memory, as a transposed [B, T, C] has, a new y is laid out likewise.
    A state that is passed is updated in place. `lens` packs sequences along T, `state_indices` picks rows of a pool
    of states (-1 skips), and a false `has_state` starts a sequence from zeros.
    """
    batching = Batching(lens, state_indices, has_state)
    call = Call("causal_conv1d", device, stream, x, weight, state, bias, *batching, *spec.arrays_in(out))
    x, weight = spec.activations(call, "x", x, "B, C, T"), call.view("weight", weight)
    batch, channels, tokens = x.shape
    if weight.ndim != 2 or len(weight) != channels:
        raise call.error(f"expected weight of shape ({channels}, W), got {weight.shape}")
    if activation not in ("silu", "swish", None):
        raise call.error(f"expected activation to be 'silu' or None, got {activation!r}")
    spec.check_limit(call, "a width", weight.shape[1], spec.MAX_CONV_WIDTH)
    spec.check_limit(call, "a batch times channel count", batch * channels, spec.MAX_EXTENT, least=0)
    bias = None if bias is None else spec.per_head(call, "bias", bias, channels)
    out, state_out = call.outs(out, 2)
    dtype = spec.float_type(x)
    states = States(
        call, state, state_out, update_state, batching, batch=batch, tokens=tokens, shape=weight.shape, dtype=dtype
    )
    transposed = out is None and not call.kind.on_host and tokens > 1 and _channels_are_adjacent(x)
    result = call.output("out[0]", out, (batch, tokens, channels) if transposed else x.shape, dtype, "any")
    y = result.transpose(0, 2, 1) if transposed else result
    x, weight = spec.place(call, "x", x, y), spec.place(call, "weight", weight, y)

    if call.on_cpu:
        layer = partial(host.conv, weight=weight, bias=bias, silu=activation is not None)
        call.launches.append(partial(host.run, layer, [x.transpose(0, 2, 1)], y.transpose(0, 2, 1), states))
    else:
        _launch(call, x, weight, bias, y, states, silu=activation is not None)
    made, state = states.finish(result)
    if transposed:
        made = made.transpose(0, 2, 1) if isinstance(made, Array) else made.swapaxes(1, 2)
    return made, state


def _channels_are_adjacent(x: Array) -> bool:
    return x.shape[1] > 1 and abs(x.strides[1]) < abs(x.strides[2])


def _launch(call: Call, x: Array, weight: Array, bias: Array | None, y: Array, states: States, silu: bool) -> None:
    """One kernel convolves each batch row as if it were one sequence; a second corrects every sequence's edge."""
    sequences = states.sequences
    batch, channels, tokens = x.shape
    width = weight.shape[1]
    tiles = plan.conv_tiles(width, sequences.longest, call.limits)
    # CUDA moves a whole window as one run.
    window_run = width if call.limits.backend == "cuda" else RUN
    wide_weight, wide_state = (width in (2, 4, 8, 16) and is_wide(a, run=window_run) for a in (weight, states.array))
    convolve = partial(launch, call, threads=tiles.threads, width=width, silu=silu)
    reads = {"x": x, "weight": weight, "bias": bias}
    sizes = {"channels": channels, "tokens": tokens}

    if sequences.longest > tiles.edge and _channels_are_adjacent(x):
        blocks, spans = ceil_div(channels, RUN * tiles.threads), ceil_div(tokens, tiles.span)
        convolve(
            "conv_channels",
            batch * spans * blocks,
            reads=reads,
            writes={"y": y},
            scalars={**sizes, "batch": batch, "spans": spans, "blocks_per_span": blocks},
            runs={"x": is_wide(x, 1), "y": is_wide(y, 1), "weight": wide_weight},
            run=RUN,
            span=tiles.span,
        )
    elif sequences.longest > tiles.edge:
        flat = all(a.is_contiguous and is_wide(a.strided((a.size,)), run=tiles.run) for a in (x, y))
        pitch = tokens if flat else tiles.run * ceil_div(tokens, tiles.run)
        wide = {name: flat or is_wide(a, run=tiles.run) for name, a in (("x", x), ("y", y))}
        convolve(
            "conv_tokens",
            ceil_div(batch * channels * pitch, tiles.run * tiles.threads),
            reads=reads,
            writes={"y": y},
            scalars={**sizes, "rows": batch * channels, "pitch": pitch},
            runs={**wide, "weight": wide_weight},
            run=tiles.run,
        )

    by_rows = call.limits.backend == "cuda" and sequences.longest > tiles.edge and not _channels_are_adjacent(x)
    blocks = ceil_div(channels, tiles.threads // tiles.edge if by_rows else tiles.threads * tiles.edge_channels)
    for arguments in sequences.arguments(call):
        convolve(
            "conv_edge_rows" if by_rows else "conv_edge",
            sequences.count * blocks,
            reads={**reads, "x": sequences.view(x), **sequences.arrays},
            writes={"y": sequences.view(y), "state": states.array},
            scalars={**sizes, **arguments, "blocks_per_sequence": blocks, "update": int(states.update)},
            runs={"weight": wide_weight, "state": wide_state},
            edge=tiles.edge,
            thread_channels=tiles.edge_channels,
        )
