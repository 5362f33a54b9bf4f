"""Print the generated source of a kernel, as a conformance case compiles it for a device."""

import argparse
from fnmatch import fnmatchcase

from .. import backends, conformance
from ..backends import Device
from ..conformance import Case
from ..errors import InvalidInput
from .check import select_cases
from .terminal import add_device_option

# A glob also selects these kernels by a second name.
_ALIASES = {
    **{f"gemm_{family}": f"moe_{family}" for family in ("gemv", "mma", "tiled", "wgmma")},
    "gemm_sort_pairs": "moe_route",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", help="a case or a glob, which sets the shapes: see check --list")
    parser.add_argument("--kernel", metavar="GLOB", default="*", help="only these of the case's kernels")
    add_device_option(parser)


def run(arguments: argparse.Namespace) -> int:
    device = backends.device(arguments.device)
    if device.backend == "cpu":
        raise InvalidInput("source: expected --device cuda or wgpu, got cpu, which has no kernels")
    for case in select_cases([arguments.case]):
        if _print_kernels(case, device, arguments.kernel):
            return 0
    found = ", ".join(sorted({source.name for source in device.programs}))
    raise InvalidInput(f"source: no kernel of {arguments.case} matches {arguments.kernel!r}; they are {found}")


def _print_kernels(case: Case, device: Device, glob: str) -> bool:
    conformance.check(case, device)
    sources = [source for source in device.programs if _matches(source.name, glob)]
    for source in sources:
        print(f"// ---- {source.name}, {source.threads} threads, from {case.name} on {device.description}")
        print(source.text)
    return bool(sources)


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(_ALIASES.get(name, name), glob)
