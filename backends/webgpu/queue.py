"""Gathering dispatches into submits."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import wgpu

# wgpu-py's wrappers cost several times the three native calls of a dispatch; errors still surface in finish().
from wgpu.backends.wgpu_native._ffi import ffi, lib

from .memory import Block
from .program import ARGUMENT_BYTES, RANGE, Dispatch

# A long batch is submitted in parts, so that the GPU works while the host records. It idles during the first, so
# the parts start short and double. The host idles during the last, so they stop at a modest size.
_FIRST_PART = 64
_LONGEST_PART = 256
_ARGUMENT_SLOTS = 4096


class Encoded(NamedTuple):
    """One submit: a command buffer, which can run only once, and the arguments that it expects in the uniforms."""

    commands: Any
    arguments: bytes
    dispatches: int


class Queue:
    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self.uniforms = gpu.create_buffer(size=_ARGUMENT_SLOTS * ARGUMENT_BYTES, usage=usage)
        self._offset_table = ffi.new("uint32_t[]", [slot * ARGUMENT_BYTES for slot in range(_ARGUMENT_SLOTS)])
        self._offsets = [self._offset_table + slot for slot in range(_ARGUMENT_SLOTS)]
        self._arguments = b""  # what the uniforms hold
        self._pending: list[Dispatch] = []
        self._pending_serials: set[int] = set()
        self._scanned = 0
        self._part = _FIRST_PART
        self.open_batches = 0
        self.submits = 0

    def add(self, dispatches: Sequence[Dispatch]) -> None:
        self._pending += dispatches
        if not self.open_batches or len(self._pending) >= self._part:
            self._part = min(2 * self._part, _LONGEST_PART) if self.open_batches else _FIRST_PART
            self.flush()

    def replay(self, dispatches: list[Dispatch], ahead: list[Encoded]) -> None:
        """Submit a graph, and while it runs, encode its next run into `ahead`."""
        if self.open_batches:
            self.add(dispatches)
            return
        self.flush()
        encoded, ahead[:] = ahead[:], []
        self._pending = dispatches.copy()
        self.flush(encoded)
        done = 0
        while done < len(dispatches):
            ahead.append(self._encode(dispatches[done:]))
            done += ahead[-1].dispatches

    def is_pending(self, block: Block) -> bool:
        """Whether a dispatch that is not yet submitted names this buffer."""
        for dispatch in self._pending[self._scanned :]:
            self._pending_serials.update(serial for serial, _, _ in RANGE.iter_unpack(dispatch.ranges))
        self._scanned = len(self._pending)
        return block.serial in self._pending_serials

    def flush(self, encoded: Sequence[Encoded] = ()) -> None:
        """`encoded` stands for the first of the pending dispatches."""
        try:
            for part in encoded:
                self._submit(part)
            self._submit_all()
        except BaseException:
            # The ops of a batch have returned, some to other threads, so Ctrl-C must not lose them.
            with suppress(Exception):
                self._submit_all()
            raise
        finally:
            self._pending, self._pending_serials, self._scanned = [], set(), 0

    def _submit_all(self) -> None:
        while self._pending:
            self._submit(self._encode(self._pending))

    def _submit(self, part: Encoded) -> None:
        if part.arguments != self._arguments:  # A write takes a staging buffer, and a graph's arguments repeat.
            self._arguments = b""
            self._gpu.queue.write_buffer(self.uniforms, 0, part.arguments)
            self._arguments = part.arguments
        del self._pending[: part.dispatches]  # first, since an op in place must never run twice
        self._gpu.queue.submit([part.commands])
        self.submits += 1

    def _encode(self, waiting: list[Dispatch]) -> Encoded:
        """As many of the first dispatches as one submit has the time and the room for."""
        dispatches = waiting[: _fitting(waiting)]
        encoder = self._gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        native, offsets = compute._internal, self._offsets
        slots: dict[bytes, int] = {}
        set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch, current = lib.wgpuComputePassEncoderDispatchWorkgroups, None
        for program, ranges, arguments, (x, y, z), _ in dispatches:
            if program is not current:
                set_pipeline(native, program.pipeline._internal)
                current = program
            group = program.bind_groups.get(ranges) or program.bind_group(ranges)
            slot = slots.setdefault(arguments, len(slots))
            set_group(native, 0, group._internal, 1, offsets[slot])
            dispatch(native, x, y, z)
        compute.end()
        return Encoded(encoder.finish(), b"".join(slots), len(dispatches))


def _fitting(dispatches: list[Dispatch]) -> int:
    load = 0.0
    for count, dispatch in enumerate(dispatches[:_ARGUMENT_SLOTS]):
        load += dispatch.share
        if count and load > 1:
            return count
    return min(len(dispatches), _ARGUMENT_SLOTS)
