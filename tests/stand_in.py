"""A device that runs nothing, to find the kernels that the conformance cases would compile on any hardware."""

import functools
from typing import NamedTuple
from unittest import mock

import numpy as np

from baracuda import conformance, shaders
from baracuda.backends import Device, Graph, KernelSource, Limits
from baracuda.conformance.attention_problem import Data
from baracuda.conformance.cases import large

H100 = Limits("cuda", 132, 227 << 10, 1024, 90, f16=True, subgroups=True)


class Launch(NamedTuple):
    source: KernelSource
    blocks: int
    scalars: dict


class _Program(NamedTuple):
    source: KernelSource

    def prepare(self, grid, values):
        return Launch(self.source, int(np.prod(grid)), {name: x for name, x in values.items() if np.isscalar(x)})


class _Memory:
    def __init__(self, nbytes):
        self.bytes = np.zeros(nbytes, np.uint8)


class StandIn(Device):
    """Its memory keeps what is written to it, and kernels leave it as it is."""

    name = description = "stand-in"
    dlpack_device = (0, 0)

    def __init__(self, limits):
        super().__init__()
        self.limits = limits
        self.launches = []

    def submit(self, launches, stream, keep):
        self.launches += launches

    def synchronize(self):
        pass

    def capture(self, record):
        return Graph(lambda: None, record())

    def _allocate(self, nbytes, stream):
        memory = _Memory(nbytes)
        return memory, memory.bytes.ctypes.data

    def _clear(self, array, stream):
        pass

    def _read_bytes(self, owner, address, size, stream):
        return owner.bytes[address - owner.bytes.ctypes.data :][:size].copy()

    def _write_bytes(self, owner, address, raw, stream):
        owner.bytes[address - owner.bytes.ctypes.data :][: raw.size] = raw

    def _compile(self, source):
        return _Program(source)


class Reached(NamedTuple):
    kernels: dict  # each KernelSource, with the name of the first case that needs it
    templates: set
    launches: dict  # by case


def _environment(limits):
    return shaders._environment("cuda" if limits.backend == "cuda" else "wgsl")


@functools.cache
def reached(limits):
    """The large cases take seconds to make up, so they are run for Hopper alone."""
    device, environment, kernels, launches = StandIn(limits), _environment(limits), {}, {}
    with (
        mock.patch.object(environment, "get_template", wraps=environment.get_template) as get_template,
        # No result is looked at, and attention's reference takes most of the time.
        mock.patch.object(Data, "judge", return_value=()),
    ):
        for case in conformance.all_cases():
            if case in large.CASES and limits.arch != 90:
                continue
            device.launches = launches[case.name] = []
            list(case.run(device))
            kernels = dict.fromkeys(device.programs, case.name) | kernels
    return Reached(kernels, {call.args[0] for call in get_template.call_args_list}, launches)


def never_reached(targets):
    """The templates that no case renders for any of these limits, which are of one backend."""
    left = set(_environment(targets[0]).list_templates())
    for limits in targets:
        left = left and left - reached(limits).templates
    return sorted(left)
