"""What is particular to the WGSL kernels: a GPU's tiles, WebGPU's floor, 8-bit codes and llvmpipe's loop cap."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import baracuda as bc
from baracuda import conformance
from baracuda.backends import Limits
from baracuda.dtypes import BF16, E4M3, E5M2, F16, F32, I8
from baracuda.ops.attention import kernels
from baracuda.ops.attention.spec import Spec

FLOOR = Limits("wgpu", multiprocessors=32, shared_bytes=16 << 10, threads=256, bindings=8)
ROOMY = replace(FLOOR, shared_bytes=48 << 10, threads=1024, bindings=32, f16=True, subgroups=True)
EVERY_HOOK = {"masked": True, "positions": True, "alibi": True} | {f"{name}_token_scales": F32 for name in "qkv"}


def passes(name, device):
    (case,) = (case for case in conformance.all_cases() if case.name == f"attention/{name}")
    outcome = conformance.check(case, device)
    assert outcome.passed, outcome


@pytest.mark.parametrize(
    ("name", "floor"),
    [
        ("mixed-updated-plan", False),
        ("mixed-bf16-d96-group6-page24", False),
        ("mixed-f16-d512", False),
        ("everything-at-once-int8", True),
    ],
)
def test_the_tiles_of_a_gpu(wgpu, name, floor):
    """A software adapter is otherwise given smaller ones, which compile sooner."""
    device = type(wgpu)(0, floor)
    device.limits = replace(device.limits, software=False)
    passes(name, device)


@pytest.mark.parametrize("name", ["scaled-f16-by-head", "fp8-e4m3-token-scales-hnd"])
def test_small_arrays_share_a_binding_at_the_floor(floor, name):
    passes(name, floor)


def declared_bytes(source):
    """The workgroup memory in WGSL source, which wgpu does not hold against the limit."""
    text = re.sub(r"//.*|(?<=\d)u\b", "", source).replace("/", "//")
    names = {"f32": 4, "u32": 4, "i32": 4, "atomic<i32>": 4, "vec4<f32>": 16, "vec4<i32>": 16, "Octet": 32}
    for name, value in re.findall(r"^const (\w+) = ([\w *+/-]+);", text, re.M):
        names[name] = eval(value.removesuffix("f"), {}, names)
    for name, body in re.findall(r"^struct (RowQuad|StagedKey|State) {(.*?)}", text, re.M | re.S):
        sizes = [names[member] for member in re.findall(r": ([\w<>]+)", body)]
        names[name] = sum(sizes) + -sum(sizes) % min(max(sizes), 16)
    arrays = re.findall(r"var<workgroup> \w+: array<([\w<>]+), (.*)>;", text)
    assert len(arrays) == text.count("var<workgroup>")
    return sum(names[element] * eval(count, {}, names) for element, count in arrays)


@pytest.mark.parametrize("limits", [FLOOR, ROOMY, replace(FLOOR, software=True)], ids=["floor", "roomy", "software"])
def test_every_kernel_keeps_to_the_limits(limits):
    dims = [(8, 8), (64, 64), (128, 128), (200, 256), (576, 8), (8, 576), (576, 512), (576, 576)]
    for (dim, v_dim), group, hooks in itertools.product(dims, (1, 8, 16), ({}, EVERY_HOOK)):
        spec = Spec(group, 1, dim, v_dim, BF16, I8, 16, BF16, **hooks)
        chosen = kernels.choose_kernels("test", spec, limits, None)
        families = chosen.families
        assert [family.rows for family in families] == sorted({family.rows for family in families})
        for kernel in (*(family.kernel for family in families), chosen.merge):
            source = kernel.source(limits).text
            assert 0 < declared_bytes(source) <= limits.shared_bytes, (spec, kernel.name)
            assert kernel.threads <= limits.threads
            assert source.count("var<storage") <= limits.bindings


@pytest.mark.parametrize("kernel", kernels.names("wgpu"))
@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8], ids=str)
def test_every_finite_code_in_rows_aligned_to_8_bytes(wgpu, dtype, kernel):
    """Each sequence has one key, so its output is that key's value, and its lse the key's sum."""
    codes = np.arange(264).astype(np.uint8).view(dtype).reshape(33, 1, 8)
    codes[~np.isfinite(codes.astype(F32))] = 0
    kv, ones = wgpu.array(codes)[1:], [1] * 32
    q = wgpu.array(np.ones((32, 1, 8), F32))
    out, lse = bc.ragged_attention(q, kv, kv, ones, ones, scale=1, return_lse=True, kernel=kernel)
    np.testing.assert_allclose(out.numpy(), codes[1:].astype(F32), rtol=1e-6)
    np.testing.assert_allclose(lse.numpy(), codes[1:].astype(F32).sum(-1), rtol=1e-6, atol=1e-6)


def test_a_long_sequence_outlasts_the_loop_cap_of_llvmpipe(wgpu):
    """With batch_invariant, only the cap splits prefill's keys. The last key alone has a value."""
    keys = 70_000
    q, k, v = np.zeros((1, 1, 64), F16), np.zeros((keys, 1, 64), F16), np.zeros((keys, 1, 64), F16)
    v[-1] = keys / 2
    for device in (device for device in bc.devices() if device.backend == "wgpu"):
        out, lse = bc.attention(q, k, v, batch_invariant=True, return_lse=True, kernel="prefill", device=device)
        np.testing.assert_allclose(out, 0.5, rtol=2e-3)
        np.testing.assert_allclose(lse, np.log(keys), rtol=1e-6)


def test_int8_decode_follows_scores_that_rise_slowly_and_then_leap(wgpu):
    """Its row_max lags behind a slow rise, and must catch up before the weights overflow."""
    rng = np.random.default_rng(0)
    k, v = np.zeros((256, 1, 8), I8), rng.integers(-127, 128, (256, 1, 8), I8)
    k[:, 0, 0] = np.append(np.arange(200) // 25, rng.integers(120, 124, 56))
    for keys in (200, 256):
        arrays = np.ones((1, 1, 8), F32), k[:keys], v[:keys]
        got = bc.attention(*arrays, scale=1, return_lse=True, kernel="decode", device=wgpu)
        for result, exact in zip(got, bc.reference.attention(*arrays, scale=1, return_lse=True), strict=True):
            np.testing.assert_allclose(result, exact, rtol=1e-5, atol=1e-4)
