"""The depthwise causal convolution."""

from functools import partial
from typing import Any

from ...arithmetic import ceil_div, round_up
from ...backends import Array
from ..alignment import is_vectorizable
from ..call import Call, arrays_in
from ..repeat import remembered
from . import host, spec, tiling
from .launch import RUN, launch
from .sequences import Batching
from .states import States


@remembered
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
    token_state_indices: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """Convolve each channel of x [B, C, T] with weight [C, W], last tap on the newest input. Returns (y, state).

    The state is [B, C, W]: the last W inputs, oldest first. `activation` is "silu" or None. When x is a device array
    with its channels adjacent in memory, as a transposed [B, T, C] has, a new y is laid out likewise.
    A state that is passed is updated in place. `lens` packs sequences along T, `state_indices` picks rows of a pool
    of states (-1 skips), and a false `has_state` starts a sequence from zeros. `token_state_indices` [B, T] names a row
    of the pool for the state after each token (-1 for none), which is written whatever `update_state` says.
    """
    batching = Batching(lens, state_indices, has_state, token_state_indices)
    call = Call("causal_conv1d", device, stream, x, weight, state, bias, *batching, *arrays_in(out))
    x, weight = spec.activations(call, "x", x, "B, C, T"), call.view("weight", weight)
    batch, channels, tokens = x.shape
    if weight.ndim != 2 or len(weight) != channels:
        raise call.error(f"expected weight of shape ({channels}, W), got {weight.shape}")
    if not isinstance(activation, str | None) or activation not in ("silu", "swish", None):
        raise call.error(f"expected activation to be 'silu' or None, got {activation!r}")
    spec.check_limit(call, "a width", weight.shape[1], spec.MAX_CONV_WIDTH)
    spec.check_limit(call, "a batch times channel count", batch * channels, spec.MAX_EXTENT, minimum=0)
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
        call.launches.append(
            partial(
                host.run,
                layer,
                [x.transpose(0, 2, 1)],
                y.transpose(0, 2, 1),
                states.array,
                states.sequences,
                states.update,
            )
        )
    else:
        _Convolution(call, x, weight, bias, y, states, silu=activation is not None).add_launches()
    if transposed:
        call.present(result, _channels_first)
    return states.finish(result)


def _channels_first(y: Any) -> Any:
    return y.transpose(0, 2, 1) if isinstance(y, Array) else y.swapaxes(1, 2)


def _channels_are_adjacent(x: Array) -> bool:
    return x.shape[1] > 1 and abs(x.strides[1]) < abs(x.strides[2])


class _Convolution:
    """One kernel convolves each batch row as if it were one sequence; a second corrects every sequence's edge."""

    def __init__(
        self, call: Call, x: Array, weight: Array, bias: Array | None, y: Array, states: States, silu: bool
    ) -> None:
        self.call, self.x, self.y, self.states = call, x, y, states
        self.on_cuda, self.width = call.limits.backend == "cuda", weight.shape[1]
        self.tiles = tiling.conv_tiles(self.width, states.sequences.max_length, call.limits)
        self.reads = {"x": x, "weight": weight, "bias": bias}
        self.sizes = {"channels": x.shape[1], "tokens": x.shape[2]}
        # CUDA moves a whole window as one run.
        run, whole = self.width if self.on_cuda else RUN, self.width in (2, 4, 8, 16)
        self.runs = {
            "weight": whole and is_vectorizable(weight, run),
            "state": whole and is_vectorizable(states.array, run),
        }
        self.launch = partial(launch, call, threads=self.tiles.threads, width=self.width, silu=silu)

    def add_launches(self) -> None:
        if self.states.sequences.saves_tokens:
            self.walk()
        elif self.states.sequences.max_length <= self.tiles.edge:
            self.edges(by_rows=False)
        elif _channels_are_adjacent(self.x):
            self.along_channels()
            self.edges(by_rows=False)
        else:
            self.along_tokens()

    def walk(self) -> None:
        """One kernel instead takes each sequence token by token, so that it has the state after each."""
        sequences, blocks = self.states.sequences, ceil_div(self.x.shape[1], self.tiles.threads)
        arguments = {**next(sequences.arguments(self.call)), "update": int(self.states.update)}
        self.launch(
            "conv_walk",
            sequences.count * blocks,
            reads={**self.reads, "x": sequences.view(self.x), **sequences.arrays},
            writes={"y": sequences.view(self.y), "state": self.states.array},
            scalars={**self.sizes, **arguments, "blocks_per_sequence": blocks},
            runs=self.runs,
        )

    def along_channels(self) -> None:
        (batch, channels, tokens), tiles = self.x.shape, self.tiles
        blocks, spans = ceil_div(channels, RUN * tiles.threads), ceil_div(tokens, tiles.span)
        wide = {"x": is_vectorizable(self.x, RUN, axis=1), "y": is_vectorizable(self.y, RUN, axis=1)}
        fits_64_registers = self.width <= 4 and self.x.dtype.itemsize == 2 and all(wide.values())
        self.launch(
            "conv_channels",
            batch * spans * blocks,
            reads=self.reads,
            writes={"y": self.y},
            scalars={**self.sizes, "batch": batch, "spans": spans, "blocks_per_span": blocks},
            runs=self.runs | wide,
            run=RUN,
            span=tiles.span,
            min_blocks=8 if fits_64_registers else 1,
        )

    def along_tokens(self) -> None:
        (batch, channels, tokens), run, sequences = self.x.shape, self.tiles.run, self.states.sequences
        flat = all(a.is_contiguous and is_vectorizable(a.strided((a.size,)), run) for a in (self.x, self.y))
        pitch = tokens if flat else round_up(tokens, run)
        reads, writes = self.reads, {"y": self.y}
        scalars = {**self.sizes, "rows": batch * channels, "pitch": pitch}
        can_take_edges = self.on_cuda and not sequences.packed and pitch % run == 0 and self.width <= run
        with_edges = can_take_edges and tokens <= tiling.MAX_FUSED_EDGE_TOKENS
        if with_edges:
            reads, writes = reads | sequences.arrays, writes | {"state": self.states.array}
            scalars |= {**next(sequences.arguments(self.call)), "update": int(self.states.update)}
        self.launch(
            "conv_tokens",
            ceil_div(batch * channels * pitch, run * self.tiles.threads),
            reads=reads,
            writes=writes,
            scalars=scalars,
            runs={**self.runs, "x": flat or is_vectorizable(self.x, run), "y": flat or is_vectorizable(self.y, run)},
            run=run,
        )
        if not with_edges:
            self.edges(by_rows=self.on_cuda)

    def edges(self, by_rows: bool) -> None:
        sequences, tiles = self.states.sequences, self.tiles
        block_channels = tiles.threads // tiles.edge if by_rows else tiles.threads * tiles.edge_channels
        blocks = ceil_div(self.x.shape[1], block_channels)
        for arguments in sequences.arguments(self.call):
            self.launch(
                "conv_edge_rows" if by_rows else "conv_edge",
                sequences.count * blocks,
                reads={**self.reads, "x": sequences.view(self.x), **sequences.arrays},
                writes={"y": sequences.view(self.y), "state": self.states.array},
                scalars={**self.sizes, **arguments, "blocks_per_sequence": blocks, "update": int(self.states.update)},
                runs=self.runs,
                edge=tiles.edge,
                thread_channels=tiles.edge_channels,
            )
