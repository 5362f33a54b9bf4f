"""Copies between the host and a GPU buffer, through a mapped buffer of our own.

wgpu loses the device if it has no room for the staging memory of its own writes. Its own reads wait on a thread, whose
locks a KeyboardInterrupt can leave held.
"""

import itertools
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api as native

from baracuda.dtypes import HostArray
from baracuda.errors import Error

_READABLE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_WRITABLE = wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC


class Staging:
    """It is for one thread at a time. A copy that is larger than its staging buffer goes in pieces."""

    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self._requests = itertools.count(1)
        self._statuses: dict[int, int] = {}
        self._interruptions: list[BaseException] = []
        # A signal that came during the wait is raised inside the callback, where cffi would only print it.
        self._callback = native.ffi.callback(
            "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)",
            self._on_mapped,
            onerror=lambda _, error, __: self._interruptions.append(error),
        )

    def for_reading(self, size: int) -> Any:
        return self._gpu.create_buffer(size=size, usage=_READABLE)

    def for_writing(self, size: int) -> Any:
        return self._gpu.create_buffer(size=size, usage=_WRITABLE, mapped_at_creation=True)

    def read(self, staging: Any, buffer: Any, offset: int, raw: HostArray) -> None:
        for at in range(0, raw.size, staging.size):
            piece = raw[at : at + staging.size]
            self._copy(buffer, offset + at, staging, 0, piece.size)
            self._map(staging, wgpu.MapMode.READ)
            piece[:] = _mapped(staging, piece.size)
            native.libf.wgpuBufferUnmap(staging._internal)

    def write(self, staging: Any, buffer: Any, offset: int, raw: HostArray) -> None:
        for at in range(0, raw.size, staging.size):
            piece = raw[at : at + staging.size]
            if at:
                self._map(staging, wgpu.MapMode.WRITE)
            _mapped(staging, piece.size)[:] = piece
            native.libf.wgpuBufferUnmap(staging._internal)
            self._copy(staging, 0, buffer, offset + at, piece.size)

    def _copy(self, *arguments: Any) -> None:
        encoder = self._gpu.create_command_encoder()
        encoder.copy_buffer_to_buffer(*arguments)
        self._gpu.queue.submit([encoder.finish()])

    def _map(self, staging: Any, mode: int) -> None:
        request = next(self._requests)
        info = native.new_struct(
            "WGPUBufferMapCallbackInfo",
            mode=native.lib.WGPUCallbackMode_AllowProcessEvents,
            callback=self._callback,
            userdata1=native.ffi.cast("void *", request),
        )
        native.libf.wgpuBufferMapAsync(staging._internal, mode, 0, staging.size, info)
        while request not in self._statuses:
            self._gpu._poll_wait()
            if self._interruptions:
                raise self._interruptions.pop()
        if (status := self._statuses.pop(request)) != native.lib.WGPUMapAsyncStatus_Success:
            raise Error(f"wgpu could not map a buffer (status {status}); the device may have been lost")

    def _on_mapped(self, status: int, message: Any, request: Any, unused: Any) -> None:
        self._statuses[int(native.ffi.cast("intptr_t", request))] = status


def _mapped(staging: Any, size: int) -> HostArray:
    start = native.libf.wgpuBufferGetMappedRange(staging._internal, 0, size)
    return np.frombuffer(native.ffi.buffer(start, size), np.uint8)
