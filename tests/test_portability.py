"""The conformance cases on other kinds of WebGPU adapter. Each compiles anew, so the cases are dealt among them."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from prerequisites import EXHAUSTIVE, missing

import baracuda as bc
from baracuda import conformance
from baracuda.conformance.cases import large

# Subgroups of 16 take four times as long to compile as any other kind, so they get the fewest.
KINDS = ["floor", "opengl", "subgroups-4", "floor", "gpu-tiles", "opengl"] * 4 + ["subgroups-16"]


def share(kind):
    # The large cases reach no other code, and would grow with the multiprocessors that "gpu-tiles" claims.
    cases = [case for case in conformance.all_cases() if case not in large.CASES]
    # Attention's cases take most of the time, and many differ only in a size, so a third of them stand for all.
    left_out = [case for i, case in enumerate(c for c in cases if c.name.startswith("attention/")) if i % 3]
    dealt = [case for case in cases if case not in left_out]
    return cases if EXHAUSTIVE else [case for i, case in enumerate(dealt) if KINDS[i % len(KINDS)] == kind]


def each_case(kind):
    return pytest.mark.parametrize("case", share(kind), ids=lambda case: case.name)


def adapter(*words):
    for device in bc.devices():
        if all(word in device.description for word in words):
            return device
    missing(f"no adapter is {' and '.join(words)}")


def assert_passes(case, device):
    outcome = conformance.check(case, device)
    assert outcome.passed, outcome


def test_the_floor_is_webgpus(floor):
    limits = floor.limits
    assert (limits.bindings, limits.shared_bytes, limits.threads) == (8, 16 << 10, 256)
    assert limits.binding_bytes <= 128 << 20 and not limits.f16 and not limits.subgroups


@each_case("floor")
def test_at_the_floor(floor, case):
    assert_passes(case, floor)


@each_case("opengl")
def test_on_opengl(wgpu, case):
    assert_passes(case, adapter("OpenGL"))


@each_case("gpu-tiles")
def test_with_the_tiles_of_a_gpu(wgpu, case):
    """Planners give a software adapter other tiles, so it would never run those that most users get."""
    device = type(wgpu)(adapter("llvmpipe", "Vulkan").dlpack_device[1], floor=False)
    device.limits = replace(device.limits, software=False, multiprocessors=32)
    assert_passes(case, device)


@pytest.mark.parametrize("size", [4, 16])
def test_at_a_subgroup_size(wgpu, size):
    """A subgroup of lavapipe is one vector register, whose width it reads when it is loaded."""
    command = [sys.executable, "-m", "baracuda", "check", "--device", adapter("llvmpipe", "Vulkan").name]
    # INT8 pages show how ties are rounded, which differs between vector widths.
    command += ["--only=kv/append-*-to-i8*", *(f"--only={case.name}" for case in share(f"subgroups-{size}"))]
    variables = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * size)}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{32 * size} bits" in done.stdout
