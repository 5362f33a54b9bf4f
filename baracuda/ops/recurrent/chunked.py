"""The tensor-core path, which the delta rule and the scan share.

The scan is the delta rule without its correction: c, b and x stand for q, k and v, and its state is transposed.
"""

from collections.abc import Mapping

from ... import dtypes
from ...arithmetic import ceil_div
from ...backends import Array
from ...errors import Unsupported
from ..call import Call
from . import spec, tiling
from .launch import launch
from .sequences import Sequences

_NORM_WARPS = 8


def divide(
    call: Call, kernel: str | None, q: Array, k: Array, v: Array, sequences: Sequences
) -> tuple[Sequences | None, Sequences | None]:
    """The sequences for the recurrent kernel, and those for the chunked one. `kernel` is the caller's choice."""
    if not isinstance(kernel, str | None) or kernel not in (None, "recurrent", "chunked"):
        raise call.error(f"expected kernel to be 'recurrent', 'chunked' or None, got {kernel!r}")
    lacking = tiling.why_not_chunked(k.shape[3], v.shape[3], (q.dtype, k.dtype, v.dtype), call.limits)
    if sequences.saves_tokens:
        lacking = "token_state_indices=None, since it has a state only after each chunk"
    if kernel == "chunked" and lacking:
        raise Unsupported(f"{call.op}: kernel='chunked' on {call.device.name} needs {lacking}")
    if kernel == "chunked":
        return None, sequences
    if kernel == "recurrent" or lacking or sequences.likely_max_length < tiling.MIN_CHUNKED_LENGTH:
        return sequences, None
    return sequences.within(0, tiling.MIN_CHUNKED_LENGTH - 1), sequences.within(
        tiling.MIN_CHUNKED_LENGTH, sequences.max_length
    )


def normalized(call: Call, q: Array, k: Array) -> dict[str, Array]:
    """q and k [B, T, H, K] with rows of length 1, in scratch of their own type."""
    results = {"q": call.scratch(q.shape, q.dtype), "k": call.scratch(k.shape, k.dtype)}
    batch, tokens, heads, key_dim = q.shape
    launch(
        call,
        "normalize",
        ceil_div(batch * tokens * heads, _NORM_WARPS),
        reads={"q": q, "k": k},
        writes={f"unit_{name}": array for name, array in results.items()},
        scalars={"batch": batch, "tokens": tokens, "heads": heads},
        threads=32 * _NORM_WARPS,
        key_dim=key_dim,
        qk_eps=spec.QK_EPS,
    )
    return results


def launch_chunked(
    call: Call,
    sequences: Sequences,
    inputs: Mapping[str, Array | None],
    out: Array,
    state: Array,
    scalars: Mapping[str, float],
) -> None:
    """`inputs` has q, k and v, then the delta rule's g and beta, or the scan's dt, a, d and dt_bias.

    `state` is seen as [slots, H, K, V].
    """
    _, heads, key_dim, value_dim = state.shape
    corrects = "beta" in inputs
    tiles = tiling.chunk_tiles(key_dim, value_dim, sequences.side_by_side * heads, corrects, call.limits)
    # See FIRST_CHUNK in chunks.cu.j2.
    chunk_stride = 1 if sequences.packed else ceil_div(sequences.tokens, tiling.CHUNK)
    chunks = sequences.count * chunk_stride + (sequences.tokens // tiling.CHUNK if sequences.packed else 0)
    records = call.scratch(chunks * heads * tiling.record_bytes(corrects), dtypes.U8)
    scalars = {**scalars, **next(sequences.arguments(call)), "chunk_stride": chunk_stride}
    constants = {"corrects": corrects, "key_dim": key_dim, "record_bytes": tiling.record_bytes(corrects)}
    record_warps = 2 if corrects else 1
    launch(
        call,
        "chunk_records",
        chunks * heads,
        reads={**{name: x for name, x in inputs.items() if name not in ("v", "d")}, **sequences.arrays},
        writes={"records": records},
        scalars=scalars,
        runs={},
        threads=32 * record_warps,
        min_blocks=tiling.RECORD_WARPS // record_warps,
        **constants,
    )
    launch(
        call,
        "chunk_walk",
        sequences.count * heads * ceil_div(value_dim, 16 * tiles.consumers),
        reads={**{name: inputs.get(name) for name in "qkvd"}, "records": records, **sequences.arrays},
        writes={"out": out, "state": state},
        scalars=scalars,
        runs={},
        value_dim=value_dim,
        shared_bytes=tiles.stages * tiles.stage_bytes,
        **tiles._asdict(),
        **constants,
    )
