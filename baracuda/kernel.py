"""The one path from a template to a launch: render, compile, prepare."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from . import dtypes, shaders
from .backends import Argument, Buffer, Device, KernelSource, Limits, Program, Scalar, TensorMap

__all__ = ["PACK", "Buffer", "Kernel", "Scalar", "TensorMap", "compile_all"]

# The WGSL binding that packable buffers share on an adapter with too few bindings.
PACK = Buffer("pack", dtypes.U32)


class Kernel:
    """A template with its arguments and constants. Build each once, in a cached function.

    `shared_bytes` is CUDA's dynamic shared memory; `min_blocks` is the blocks a multiprocessor must hold, which
    bounds registers. A kernel that `overlaps_previous` may start before the launch ahead of it has ended, so it
    must call `wait_for_previous_kernel()` before it touches what that one writes. A WGSL kernel that
    `stays_in_bounds` of its workgroup and private arrays, whatever its buffers hold, may run without checks on them.
    """

    def __init__(
        self,
        template: str,
        arguments: Iterable[Argument],
        *,
        threads: int,
        shared_bytes: int = 0,
        min_blocks: int = 1,
        cluster: int = 1,
        overlaps_previous: bool = False,
        stays_in_bounds: bool = False,
        **constants: Any,
    ) -> None:
        self.template = template
        self.name = template.replace("/", "_")
        self.arguments = tuple(arguments)
        self.buffers = [argument for argument in self.arguments if isinstance(argument, Buffer)]
        self.threads = threads
        self._shared_bytes = shared_bytes
        self._overlaps_previous = overlaps_previous
        self._stays_in_bounds = stays_in_bounds
        self._context = dict(constants, threads=threads, min_blocks=min_blocks, cluster=cluster)
        self._programs: dict[tuple[Device, frozenset[str]], Program] = {}

    def packed(self, limits: Limits) -> list[Buffer]:
        """The buffers that go through the shared binding on this device."""
        return [buffer for buffer in self.buffers if buffer.packable] if len(self.buffers) > limits.bindings else []

    def source(self, limits: Limits, aliased: frozenset[str] = frozenset()) -> KernelSource:
        """`aliased` names inputs that share a WebGPU buffer with an output, and so must be bound as writable."""
        packed = self.packed(limits)
        arguments: list[Argument] = [PACK] if packed else []
        for argument in self.arguments:
            if isinstance(argument, Buffer) and argument in packed:
                arguments.append(Scalar(f"{argument.name}_at", "u32"))
            elif isinstance(argument, Buffer) and argument.name in aliased:
                arguments.append(replace(argument, write=True))
            else:
                arguments.append(argument)
        context = dict(
            self._context, limits=limits, kernel_name=self.name, kernel_arguments=arguments, packed_buffers=packed
        )
        text = shaders.render(limits.backend, self.template, context)
        return KernelSource(
            self.name,
            text,
            tuple(arguments),
            self.threads,
            self._shared_bytes,
            self._overlaps_previous,
            self._stays_in_bounds,
        )

    def program(self, device: Device, aliased: frozenset[str] = frozenset()) -> Program:
        key = (device, aliased)
        if key not in self._programs:
            self._programs[key] = device.program(self.source(device.limits, aliased))
        return self._programs[key]

    def is_compiled(self, device: Device) -> bool:
        return (device, frozenset()) in self._programs


def compile_all(device: Device, kernels: Iterable[Kernel]) -> None:
    """Compile side by side: NVRTC releases the GIL."""
    missing = [kernel for kernel in kernels if not kernel.is_compiled(device)]
    if len(missing) > 1 and device.backend == "cuda":
        with ThreadPoolExecutor(len(missing)) as pool:
            list(pool.map(lambda kernel: kernel.program(device), missing))
    for kernel in missing:
        kernel.program(device)
