"""Tint, a stricter compiler than wgpu's, accepts the WGSL kernels. It comes with npm's `webgpu`, found by NODE_PATH."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from prerequisites import missing
from stand_in import StandIn, never_reached, reached

import baracuda as bc
from baracuda.backends import Buffer, Limits
from baracuda.conformance.cases.weights import random_weight
from baracuda.ops.dense import fused
from baracuda.quantized.gguf_blocks import FORMATS

FLOOR = Limits("wgpu", multiprocessors=32, shared_bytes=16 << 10, threads=256, bindings=8, binding_bytes=128 << 20)
TARGETS = {
    "floor": FLOOR,
    "discrete": Limits("wgpu", 128, 48 << 10, 1024, f16=True, subgroups=True, bindings=64, binding_bytes=2**31 - 16),
    "software": replace(FLOOR, multiprocessors=4, software=True),
}


@pytest.fixture(scope="module")
def tint():
    node = shutil.which("node")
    if not node or subprocess.run([node, "-e", "require.resolve('webgpu')"], capture_output=True).returncode:
        missing("Tint needs node, and npm's webgpu in NODE_PATH")

    def errors(codes, pipelines):
        request = {"pipelines": pipelines, "kernels": [{"label": label, "code": code} for label, code in codes]}
        command = [node, Path(__file__).with_name("tint.cjs")]
        return json.loads(subprocess.check_output(command, input=json.dumps(request).encode(), timeout=600))

    return errors


@pytest.mark.parametrize("target", TARGETS)
def test_tint_accepts_every_kernel(tint, target):
    limits = TARGETS[target]
    # wgpu refuses this directive and Tint requires it.
    header = "enable subgroups;\n" if limits.subgroups else ""
    codes = [(f"{source.name} of {case}", header + source.text) for source, case in reached(limits).kernels.items()]
    errors = tint(codes, pipelines=limits.shared_bytes == FLOOR.shared_bytes)
    assert not errors, "\n".join(errors)


def test_tint_accepts_the_kernels_of_every_encoding_and_the_fused_ones(tint):
    device = StandIn(FLOOR)
    for name in [*FORMATS, "zeros_3_16", "zeros_8_0", "biases_2_64", "fp_8_128"]:
        weight = random_weight(name, (8, 256), device)
        kernels = ["packed_gemv", "tiled"] + ["int8_tiled"] * (name not in ("MXFP4", "fp_8_128"))
        for kernel in kernels:
            bc.dense.linear(device.empty((1, 256), "float16"), weight, activations="int8", kernel=kernel)
    x, norm, out = (device.empty(shape, "float16") for shape in ((2, 256), 256, (2, 4)))
    for matrix in (weight, device.empty((8, 256), "float16")):
        fused.normed_linear(x, matrix, norm=norm, eps=1e-6, gated=True, out=out)
    errors = tint([(source.name, source.text) for source in device.programs], pipelines=False)
    assert not errors, "\n".join(errors)


def test_tint_finds_what_wgpu_lets_pass(tint):
    entry = "@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) i: u32)"
    faults = {
        "divergent barrier": entry + "{ if i == 0u { workgroupBarrier(); } }",
        "too much memory": "var<workgroup> x: array<u32, 4100>;" + entry + "{ x[i] = i; }",
    }
    assert [error.partition(":")[0] for error in tint(faults.items(), pipelines=True)] == list(faults)


def test_kernels_for_the_floor_keep_to_its_bindings_and_threads():
    for source, case in reached(FLOOR).kernels.items():
        buffers = sum(isinstance(argument, Buffer) for argument in source.arguments)
        assert buffers <= FLOOR.bindings and source.threads <= FLOOR.threads, f"{source.name} of {case}"


def test_every_template_is_reached_by_a_conformance_case():
    assert never_reached(list(TARGETS.values())) == []
