"""The CUDA backend on a driver that runs nothing. It logs launches, and its streams finish when a test says so."""

import ctypes
import itertools
import struct
import threading
from collections import defaultdict
from types import SimpleNamespace

from prerequisites import require_module

CONTEXT = 77
# The distance between two allocations.
SPACING = 1 << 36


class Gpu:
    """Stands in for both the driver and CuPy."""

    def __init__(self, monkeypatch, arch=90):
        self.real = require_module("cuda.bindings.driver")
        self.module = require_module("baracuda.backends.cuda.device")
        self.ok = self.real.CUresult.CUDA_SUCCESS
        self.launches, self.capturing, self.held = [], set(), []
        # For each stream, how many pieces of work were queued and how many have finished.
        self.queued, self.finished = defaultdict(int), defaultdict(int)
        self.events, self.free, self.next_address = {}, defaultdict(list), 1 << 60
        self._thread, self._sizes, self._handles = threading.local(), {}, itertools.count(1000)
        properties = {"major": arch // 10, "minor": arch % 10, "name": b"Fake", "multiProcessorCount": 132}
        properties |= {"sharedMemPerBlockOptin": 227 << 10, "maxThreadsPerBlock": 1024}
        runtime = SimpleNamespace(getDeviceProperties=lambda _: properties, getDevice=lambda: 0)
        self.cuda = SimpleNamespace(
            runtime=runtime,
            alloc=self._alloc,
            Stream=self._stream_type(),
            Event=lambda **_: SimpleNamespace(ptr=next(self._handles)),
            get_current_stream=lambda _: SimpleNamespace(ptr=self._stack("streams")[-1]),
            memory=SimpleNamespace(OutOfMemoryError=MemoryError),
        )
        for name in ("device", "program", "memory", "capture", "calls"):
            module = require_module(f"baracuda.backends.cuda.{name}")
            for library in {"driver", "cupy"} & set(vars(module)):
                monkeypatch.setattr(module, library, self)
        monkeypatch.setattr(self.module, "cached_cubin", lambda text, name, arch: (text, arch))
        monkeypatch.setattr(self.module, "hold_for_graph", lambda stream, keep: self.held.append(keep))
        monkeypatch.setattr(self.module, "_quarantines", {})
        monkeypatch.setattr(self.module, "_as_cupy_stream", lambda handle, index: self.cuda.Stream(handle))

    def open(self, held_to=""):
        device = self.device = self.module.CudaDevice(0, held_to)
        compile_kernel = device._compile

        def compile_and_note_size(source):
            program = compile_kernel(source)
            self._sizes[program.function] = program._layout.size
            return program

        device._compile = compile_and_note_size
        return device

    def finish(self, stream):
        self.finished[stream] = self.queued[stream]

    def _stack(self, name):
        return vars(self._thread).setdefault(name, [0])

    def _stream_type(self):
        gpu = self

        class Stream:
            def __init__(self, handle=None, **_):
                self.ptr = next(gpu._handles) if handle is None else handle

            def __enter__(self):
                gpu._stack("streams").append(self.ptr)
                return self

            def __exit__(self, *_):
                gpu._stack("streams").pop()

            def begin_capture(self):
                gpu.capturing.add(self.ptr)

            def end_capture(self):
                gpu.capturing.remove(self.ptr)

        return Stream

    def _alloc(self, nbytes):
        """As CuPy's pool: freed memory goes at once to the next request on the stream that allocated it."""
        free = self.free[self._stack("streams")[-1], nbytes]
        if not free:
            free.append(self.next_address)
            self.next_address += SPACING
        return _Pointer(free)

    def __getattr__(self, name):
        return (
            (lambda *_: (self.ok, CONTEXT)) if name.startswith("cu") and name[2].isupper() else getattr(self.real, name)
        )

    def _in_context(self):
        return self.ok if self._stack("contexts")[-1] else self.real.CUresult.CUDA_ERROR_INVALID_CONTEXT

    def cuCtxGetCurrent(self):
        return self.ok, self._stack("contexts")[-1]

    def cuCtxPushCurrent(self, context):
        return self.ok, self._stack("contexts").append(context)

    def cuCtxPopCurrent(self):
        return self.ok, self._stack("contexts").pop()

    def cuCtxSynchronize(self):
        self.finished.update(self.queued)
        return (self._in_context(),)

    def cuStreamIsCapturing(self, stream):
        return self.ok, stream in self.capturing

    def cuModuleLoadData(self, cubin):
        return self._in_context(), cubin

    def cuModuleGetFunction(self, module, name):
        return self.ok, (name.decode(), *module)

    def cuLaunchKernelEx(self, config, function, parameters, _):
        stream, grid = int(config.hStream), (config.gridDimX, config.gridDimY, config.gridDimZ)
        arguments = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, self._sizes[function])
        self.launches.append((arguments, function, grid, stream, config.numAttrs))
        return self._queue(stream)

    def cuMemsetD8Async(self, address, value, size, stream):
        return self._queue(stream)

    cuMemcpyHtoDAsync = cuMemsetD8Async

    def _queue(self, stream):
        self.queued[stream] += 1
        return (self._in_context(),)

    def cuEventRecord(self, event, stream):
        self.events[event] = stream, self.queued[stream]
        return (self._in_context(),)

    def cuEventQuery(self, event):
        stream, count = self.events[event]
        return (self.ok if self.finished[stream] >= count else self.real.CUresult.CUDA_ERROR_NOT_READY,)

    def cuEventSynchronize(self, event):
        stream, count = self.events[event]
        self.finished[stream] = max(self.finished[stream], count)
        return (self.ok,)

    def cuTensorMapEncodeTiled(self, kind, rank, address, shape, strides, *_):
        encoded, words = self.real.CUtensorMap(), [address, *map(int, shape), *map(int, strides)]
        ctypes.memmove(encoded.getPtr(), struct.pack("16Q", *words, *[0] * (16 - len(words))), 128)
        return self._in_context(), encoded

    def cuTensorMapReplaceAddress(self, encoded, address):
        assert encoded.getPtr() % 64 == address % 16 == 0
        ctypes.c_uint64.from_address(encoded.getPtr()).value = address
        return (self._in_context(),)


class _Pointer:
    def __init__(self, free):
        self._free, self.ptr = free, free.pop()

    def __del__(self):
        self._free.append(self.ptr)
