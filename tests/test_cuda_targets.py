"""NVRTC compiles the CUDA templates for every target. No GPU is needed."""

import functools
import re
from pathlib import Path

import pytest
from prerequisites import EXHAUSTIVE, require_module
from stand_in import never_reached, reached

from baracuda import shaders
from baracuda.backends import Limits

# T4, A100, RTX 4090, H100 and RTX 5090: multiprocessors, and KiB of shared memory a block.
CARDS = {90: (132, 227), 75: (40, 64), 80: (108, 163), 89: (128, 99), 120: (170, 99)}
TARGETS = {arch: Limits("cuda", count, kib << 10, 1024, arch, True, True) for arch, (count, kib) in CARDS.items()}
OPS = sorted(folder.name for folder in (Path(shaders.__file__).parent / "cuda").iterdir() if folder.name != "lib")


def kernels(arch, op):
    return [source for source in reached(TARGETS[arch]).kernels if source.name.startswith(f"{op}_")]


@functools.cache
def statements(source):
    """The source's lines without their numbers and types, so that two differ only where the template branched."""
    return set(re.sub(r"\b(b?f(16|32)|e4m3|e5m2|[iu](8|16|32|64))\b|\d+|//.*| ", "", source.text).splitlines())


def risks(source):
    """What one target may accept and another refuse: the template, its element types and its PTX instructions."""
    types = {argument.dtype for argument in source.arguments if hasattr(argument, "dtype")}
    return {source.name, *types, *re.findall(r'"[{ ]*([a-z]+(?:\.[\w:]+)+)', source.text)}


def sample(arch, op):
    """Few kernels that take all the op's risks. Each statement is also in one, for sm_90a if it occurs there."""
    elsewhere = set() if arch == 90 else set().union(*map(statements, kernels(90, op)))
    left = {source: risks(source) | (statements(source) - elsewhere) for source in kernels(arch, op)}
    while left:
        best = max(left, key=lambda source: len(left[source]))
        yield best
        left = {source: rest for source, own in left.items() if (rest := own - left[best])}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_compile_and_fit_the_card(arch, op):
    compiler, limits = require_module("baracuda.backends.cuda.compiler"), TARGETS[arch]
    assert kernels(arch, op)
    for source in kernels(arch, op):
        assert source.threads <= limits.threads and source.shared_bytes <= limits.shared_bytes, source.name
    for source in kernels(arch, op) if EXHAUSTIVE else sample(arch, op):
        case = reached(limits).kernels[source]
        print(f"{source.name} of {case}")
        cubin, report = compiler.compile_cubin(source.text, source.name, arch)
        assert cubin.startswith(b"\x7fELF")
        static_bytes = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
        assert static_bytes + source.shared_bytes <= limits.shared_bytes


def test_every_template_is_reached_by_a_conformance_case():
    assert never_reached(list(TARGETS.values())) == []
