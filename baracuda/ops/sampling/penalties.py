"""Validation and the launches of the penalties, and of the counting that feeds them."""

import functools
from typing import Any

from ...arithmetic import ceil_div
from ...backends import Argument, Array
from ...dtypes import BOOL, I32, I64, INTEGERS, DType
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from ..overlap import apart_from
from . import host, settings
from .rows import check_shape, row_ranges
from .settings import PENALTIES, Settings

_THREADS = 256
# The tokens of one block.
_SPAN = 2048


def _strides(*names: str) -> list[Scalar]:
    return [Scalar(f"{name}_{axis}_stride", "index") for name in names for axis in ("row", "token")]


def _strided(**arrays: Array | None) -> dict[str, Any]:
    """The arrays with the values of their `_strides`."""
    values: dict[str, Any] = dict(arrays)
    for name, array in arrays.items():
        values[f"{name}_row_stride"], values[f"{name}_token_stride"] = (0, 0) if array is None else array.strides
    return values


@functools.cache
def penalty_kernel(dtype: DType) -> Kernel:
    arguments = [
        Buffer("logits", dtype, write=True, word="atomic<u32>" if dtype.itemsize < 4 else None),
        Buffer("counts", I32),
        Buffer("prompt", BOOL),
        Buffer("lines", I32),
        *settings.arguments(*PENALTIES),
        *_strides("logits", "counts", "prompt"),
        *(Scalar(name) for name in ("first_row", "row_count", "line_count", "vocabulary", "has_prompt", "has_lines")),
    ]
    return Kernel("sampling/penalise", arguments, threads=_THREADS, dtype=dtype, span=_SPAN)


@functools.cache
def count_kernel() -> Kernel:
    arguments: list[Argument] = [
        Buffer("counts", I32, write=True, word="atomic<i32>"),
        Buffer("ids", I32),
        Buffer("lines", I32),
        *_strides("counts"),
        *(Scalar(name, "index") for name in ("total", "width")),
        *(Scalar(name) for name in ("line_count", "vocabulary", "has_lines")),
    ]
    return Kernel("sampling/count", arguments, threads=_THREADS)


def _low_words(counts: Array) -> Array:
    """Counts are far below 2^31, so int64 ones need no copy."""
    return counts if counts.dtype == I32 else counts.strided((*counts.shape, 1), (*counts.strides, 1)).view(I32)[..., 0]


def pool_lines(call: Call, rows: Any, batch: int, name: str, pool: Array) -> Array | None:
    """Which row of a pool serves each row of the batch; None if they are the same."""
    if rows is None:
        if len(pool) != batch:
            raise call.error(f"expected {name} for {batch} rows, or rows= to pick some, got {pool.shape}")
        return None
    if (found := call.view("rows", rows).shape) != (batch,):
        raise call.error(f"expected rows of shape {(batch,)}, got {found}")
    return call.indices("rows", rows, -1, len(pool))


def view_logits(call: Call, logits: Any) -> Array:
    array = call.floats("logits", logits)
    check_shape(call, "logits", array, "rows", "vocabulary")
    return array


def _copied(call: Call, given: Any, out: Any) -> Array:
    source = call.input("logits", view_logits(call, given), layout="any")
    copy = call.output("out", out, source.shape, source.dtype, "any")
    call.copy(apart_from(call, source, copy), copy)
    return copy


def record_penalties(
    call: Call, given: Any, counts: Any, prompt_mask: Any, rows: Any, chosen: Settings, out: Any = None
) -> Array:
    logits = call.inout_floats("logits", given) if out is None or out is given else _copied(call, given, out)
    batch, vocabulary = logits.shape
    seen = call.view("counts", counts, (*INTEGERS, BOOL))
    if seen.shape[1:] != (vocabulary,):
        raise call.error(f"expected counts of shape [rows, {vocabulary}], got {seen.shape}")
    lines = pool_lines(call, rows, batch, "counts", seen)
    seen = call.input("counts", seen, layout="any") if seen.dtype in (I32, I64) else call.values("counts", seen, I32)
    prompt = None if prompt_mask is None else call.values("prompt_mask", prompt_mask, BOOL, seen.shape)
    if call.on_cpu:
        call.compute(host.apply_penalties, logits, seen, prompt, lines, chosen)
        return logits
    seen = _low_words(seen)
    for part in row_ranges(call, logits, *([seen] if lines is None else [])):
        own = part if lines is None else slice(None)
        call.launch(
            penalty_kernel(logits.dtype),
            (part.stop - part.start) * ceil_div(vocabulary, _SPAN),
            **_strided(logits=logits[part], counts=seen[own], prompt=None if prompt is None else prompt[own]),
            **settings.launch_values(chosen),
            lines=None if lines is None else lines[part],
            first_row=part.start,
            row_count=part.stop - part.start,
            line_count=len(seen[own]),
            vocabulary=vocabulary,
            has_prompt=int(prompt is not None),
            has_lines=int(lines is not None),
        )
    return logits


def record_count(call: Call, given: Any, new_ids: Any, rows: Any) -> Array:
    counts = call.inout("counts", given, (I32, I64), "any")
    check_shape(call, "counts", counts, "rows", "vocabulary")
    ids = call.indices("ids", new_ids, -1, counts.shape[1])
    if ids.ndim not in (1, 2):
        raise call.error(f"expected ids of shape [rows] or [rows, n], got {ids.shape}")
    ids = ids if ids.ndim == 2 else ids[:, None]
    lines = pool_lines(call, rows, len(ids), "counts", counts)
    if call.on_cpu:
        call.compute(host.count_tokens, counts, ids, lines)
        return counts
    call.launch(
        count_kernel(),
        ceil_div(ids.size, _THREADS),
        **_strided(counts=_low_words(counts)),
        ids=ids,
        lines=lines,
        total=ids.size,
        width=ids.shape[1],
        line_count=len(counts),
        vocabulary=counts.shape[1],
        has_lines=int(lines is not None),
    )
    return counts
