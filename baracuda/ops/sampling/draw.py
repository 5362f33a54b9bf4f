"""The launches of sampling and filtering.

`summarise` reads the logits once, over the whole device, and leaves the max and the mass of each group of tokens.
One block a row (`pick`, or `cut` for `filter_probs`) then works from those, and reads only the groups that matter.
"""

import functools
from typing import Any, NamedTuple

from ...arithmetic import ceil_div, round_up
from ...backends import Array
from ...dtypes import F32, I32, U32, DType
from ...kernel import Buffer, Kernel, Scalar
from ..call import Call
from . import host, rows, settings
from .philox import GROUP, Purpose
from .settings import FILTERS, RANDOMNESS, Settings

_THREADS = 256
# The order of a row's sums follows from this, so it must not depend on the batch.
_ROW_THREADS = {"cuda": 512, "wgpu": 256}
# The tokens of a block in the kernels that spread a row over the device.
_SPAN = {"cuda": 2048, "wgpu": 8192}
# What `cut` leaves for a row: its max, its cutoff, and the kept mass or the one kept token.
CUT_WORDS = 4


class Kernels(NamedTuple):
    summarise: Kernel
    pick: Kernel
    cut: Kernel
    normalise: Kernel


@functools.cache
def kernels(backend: str, dtype: DType, in_quads: bool, from_probs: bool) -> Kernels:
    def kernel(stem: str, threads: int, *own: Buffer | Scalar, **options: Any) -> Kernel:
        arguments = [
            Buffer("logits", dtype, word=f"vec{dtype.itemsize}<u32>" if in_quads else "u32"),
            Buffer("summary", U32, write=stem == "summarise", word="u32" if stem == "summarise" else "vec4<u32>"),
            *own,
            *settings.arguments(*FILTERS, *(RANDOMNESS if stem == "pick" else ())),
            Scalar("row_stride", "index"),
            *(Scalar(name) for name in ("first_row", "row_count", "vocabulary", "groups", "joint")),
        ]
        options.update(dtype=dtype, in_quads=in_quads, from_probs=from_probs, span=_SPAN[backend], Purpose=Purpose)
        return Kernel(f"sampling/{stem}", arguments, threads=threads, **options)

    per_row = functools.partial(kernel, min_blocks=2, overlaps_previous=True)
    return Kernels(
        kernel("summarise", _THREADS, overlaps_previous=True),
        per_row("pick", _ROW_THREADS[backend], Buffer("ids", I32, write=True)),
        per_row("cut", _ROW_THREADS[backend], Buffer("cuts", U32, write=True)),
        kernel("normalise", _THREADS, Buffer("cuts", U32), Buffer("probs", F32, write=True)),
    )


def summary_shape(batch: int, vocabulary: int) -> tuple[int, int, int]:
    """The scratch for each group's max and mass. A row has a multiple of four groups, which share a Philox counter."""
    return batch, round_up(ceil_div(vocabulary, GROUP), 4), 2


class _Launcher:
    """What the launches of one call share."""

    def __init__(self, call: Call, logits: Array, chosen: Settings, joint: bool, from_probs: bool) -> None:
        batch, vocabulary = logits.shape
        self.call = call
        self.summary = call.scratch(summary_shape(batch, vocabulary), U32)
        self.logits = rows.place(call, "the rows", logits)
        self.kernels = kernels(call.limits.backend, logits.dtype, rows.in_quads(vocabulary), from_probs)
        self.spans = ceil_div(vocabulary, _SPAN[call.limits.backend])
        self.values = settings.launch_values(chosen) | {
            "row_stride": self.logits.strides[0],
            "vocabulary": vocabulary,
            "groups": self.summary.shape[1],
            "joint": int(joint),
        }

    def launch(self, kernel: Kernel, part: slice, blocks_per_row: int, **own: Array) -> None:
        count = part.stop - part.start
        arrays = {name: array[part] for name, array in dict(own, logits=self.logits, summary=self.summary).items()}
        self.call.launch(kernel, count * blocks_per_row, first_row=part.start, row_count=count, **arrays, **self.values)


def record_sample(call: Call, logits: Array, chosen: Settings, joint: bool, from_probs: bool, out: Any) -> Array:
    if call.on_cpu:
        ids = call.output("out", out, logits.shape[:1], I32)
        call.compute(host.sample, logits, chosen, joint, from_probs, ids)
        return ids
    launcher = _Launcher(call, logits, chosen, joint, from_probs)
    ids = call.output("out", out, logits.shape[:1], I32)
    for part in rows.row_ranges(call, launcher.logits):
        launcher.launch(launcher.kernels.summarise, part, launcher.spans)
        launcher.launch(launcher.kernels.pick, part, 1, ids=ids)
    return ids


def record_filter(call: Call, logits: Array, chosen: Settings, joint: bool, from_probs: bool, out: Any) -> Array:
    if call.on_cpu:
        probs = call.output("out", out, logits.shape, F32)
        call.compute(host.filter_probs, logits, chosen, joint, from_probs, probs)
        return probs
    launcher = _Launcher(call, logits, chosen, joint, from_probs)
    probs = call.output("out", out, logits.shape, F32)
    cuts = call.scratch((len(logits), CUT_WORDS), U32)
    for part in rows.row_ranges(call, launcher.logits, probs):
        launcher.launch(launcher.kernels.summarise, part, launcher.spans)
        launcher.launch(launcher.kernels.cut, part, 1, cuts=cuts)
        launcher.launch(launcher.kernels.normalise, part, launcher.spans, cuts=cuts, probs=probs)
    return probs
