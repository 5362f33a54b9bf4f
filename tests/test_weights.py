"""Quantised weights: their values, their size, and the ops' handling of them. Conformance has the kernels' cases."""

import itertools
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from prerequisites import require_module
from test_cuda_targets import TARGETS

import baracuda as bc
from baracuda.conformance.cases.weights import random_blocks, random_weight
from baracuda.dtypes import BF16, E4M3, F16, F32, U32
from baracuda.ops.gemm.kernels.quantized_mma import QuantizedMma
from baracuda.ops.gemm.kernels.quantized_wgmma import QuantizedWgmma
from baracuda.ops.gemm.spec import GemmDesc, GemmShape
from baracuda.quantized import Encoding, weight
from baracuda.quantized.gguf_blocks import FORMATS

Weight = bc.Weight


@pytest.fixture
def rng(monkeypatch):
    """The cpu is the default device, and a small weight takes several batches of several pieces."""
    monkeypatch.setenv("BARACUDA_DEVICE", "cpu")
    monkeypatch.setattr(weight, "_BATCH_VALUES", 3000)
    monkeypatch.setattr(weight, "_PIECE_VALUES", 1100)
    return np.random.default_rng(0)


def spread(by_group, group, k):
    return by_group.astype(F32).repeat(group, -1)[..., :k]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outer", "count"), [((7,), 2), ((2, 9), 3)])
def test_any_gguf_bytes_mean_what_the_gguf_package_says(name, outer, count, rng):
    gguf = require_module("gguf")
    kind = gguf.GGMLQuantizationType[name]
    blocks = rng.integers(0, 256, (*outer, count * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    blocks.flags.writeable = False
    made = Weight.from_gguf(blocks, kind)
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(blocks, kind)
    assert (made.shape, made.format, made.device.name) == (wanted.shape, name, "cpu")
    np.testing.assert_array_equal(made.numpy(), wanted, strict=True)


def test_a_gguf_weight_is_at_most_15_percent_larger(rng):
    for (name, known), count in itertools.product(FORMATS.items(), range(1, 20)):
        blocks = np.zeros((1, count * known.block_bytes), np.uint8)
        assert Weight.from_gguf(blocks, name).nbytes <= max(1.15 * blocks.nbytes, 20), (name, count)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("group", "k", "scale_type"), [(16, 37, F16), (96, 200, BF16), (128, 256, F32), (50, 50, F16)])
def test_codes_with_zeros_or_biases(bits, group, k, scale_type, rng):
    codes = rng.integers(0, 1 << bits, (2, k, 21)).swapaxes(1, 2)
    scales, biases = rng.normal(size=(2, 2, 21, -(-k // group))).astype(scale_type)
    zeros, half = rng.integers(0, 1 << bits, scales.shape), 1 << bits - 1

    def values(codes, **options):
        return Weight.from_codes(codes, scales, bits=bits, group_size=group, **options).numpy()

    wide, steps = codes.astype(F32), spread(scales, group, k)
    with_zeros = (wide - spread(zeros, group, k)) * steps
    np.testing.assert_array_equal(values(codes, biases=biases), wide * steps + spread(biases, group, k))
    np.testing.assert_array_equal(values(codes, zeros=zeros), with_zeros)
    np.testing.assert_array_equal(values((codes - half).astype(np.int8), zeros=zeros - half), with_zeros)
    np.testing.assert_array_equal(values(codes, zeros=half), (wide - half) * steps)
    np.testing.assert_array_equal(values((codes - half).astype(np.int8)), (wide - half) * steps)


def test_groups_whose_columns_are_not_neighbours(device, rng):
    codes, scales = rng.integers(0, 16, (30, 100)), rng.random((30, 4), np.float32)
    x, made = rng.normal(size=(1, 100)).astype(F32), []
    for index in (rng.permutation(100) // 32, rng.permutation(100) // 32):
        part = Weight.from_codes(codes, scales, bits=4, group_size=32, group_index=index)
        made.append(Weight.concatenate([part, part], device))
        wanted = np.tile(codes.astype(F32) * scales[:, index], (2, 1))
        np.testing.assert_array_equal(made[-1].numpy(), wanted)
        np.testing.assert_allclose(bc.dense.linear(device.array(x), made[-1]).numpy(), x @ wanted.T, atol=1e-4)
    assert not made[0].can_join(made[1])
    with pytest.raises(bc.InvalidInput, match="group_index"):
        bc.dense.embedding([0], made[0])


def test_fp8_by_tensor_row_and_block(rng):
    values, scales = (rng.normal(size=(2, 150, 200)) * 30).astype(E4M3), rng.random((2, 150, 2), np.float32)
    wide, by_row = values.astype(F32), scales[..., :1]
    np.testing.assert_array_equal(Weight.from_fp8(values, 0.25).numpy(), wide / 4)
    np.testing.assert_array_equal(Weight.from_fp8(values, by_row[:, :1]).numpy(), wide * by_row[:, :1])
    for given in (by_row, by_row[..., 0]):
        np.testing.assert_array_equal(Weight.from_fp8(values, given).numpy(), wide * by_row)
    wanted = wide * spread(scales[:, :2], 128, 200).repeat(128, 1)[:, :150]
    np.testing.assert_array_equal(Weight.from_fp8(values, scales[:, :2], block=(128, 128)).numpy(), wanted)


def test_mxfp4(rng):
    codes, exponents = rng.integers(0, 16, (40, 96), np.uint8), rng.integers(0, 250, (40, 3), np.uint8)
    wanted = codes.view(ml_dtypes.float4_e2m1fn).astype(F32) * spread(exponents.view(ml_dtypes.float8_e8m0fnu), 32, 96)
    np.testing.assert_array_equal(Weight.from_mxfp4(codes, exponents).numpy(), wanted)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize(("format", "steps"), [("int4", 14.8), ("int8", 253.9), ("fp8", 27.9)])
def test_rounding_is_within_half_a_step_of_each_group(format, steps, size, rng):
    values = (rng.normal(size=(2, 20, 200)) * size * spread(10 ** rng.random((2, 20, 4)), 64, 200)).astype(F32)
    values[0, 0], values[0, 1], values[0, 2, ::3] = 0, np.abs(values[0, 1]), 0
    got = Weight.quantize(values, format, group_size=64).numpy()
    largest = spread(np.maximum.reduceat(np.abs(values), range(0, 200, 64), -1), 64, 200)
    assert (np.abs(got - values) <= largest / steps).all()
    assert not got[values == 0].any()


def test_joined_moved_and_pickled(device, rng):
    parts = [Weight.from_gguf(random_blocks("Q5_K", (2, n, 256)), "q5_k") for n in (13, 0, 30)]
    joined = pickle.loads(pickle.dumps(Weight.concatenate(parts, device)))
    assert joined.device is device
    np.testing.assert_array_equal(joined.numpy(), np.concatenate([part.numpy() for part in parts], axis=1))


def test_a_repeated_call_follows_its_weight(device, rng):
    """Q4_0 and MXFP4 have words of one shape here."""
    x = device.array(rng.normal(size=(1, 96)).astype(F16))
    for name, sign in itertools.product(("Q4_0", "MXFP4"), (1, -1)):
        made = Weight.from_gguf(random_blocks(name, (72, 96))[::sign], name, device)
        got = bc.dense.linear(x, made, activations="fp8", out_dtype="float32").numpy()
        np.testing.assert_allclose(got, bc.reference.linear(x, made), atol=1e-5)


def test_a_repeated_call_follows_the_scale_of_fp8_x(device, rng):
    made, x = random_weight("Q4_0", (72, 96), device), rng.normal(size=(1, 96)).astype(E4M3)
    on_device = device.array(x)
    for scale in (0.5, 3.0, [2], None):
        got = bc.dense.linear(on_device, made, x_scale=scale).numpy()
        assert got.dtype == BF16
        wanted = bc.reference.linear(x, made) * (scale or 1)
        np.testing.assert_allclose(got.astype(F32), wanted, rtol=2**-8, atol=1e-6)


def test_the_cpu_never_forms_the_whole_weights():
    made, x = Weight.from_gguf(random_blocks("Q4_0", (4096, 2048)), "Q4_0", "cpu"), np.ones((1, 2048), F32)
    tracemalloc.start()
    bc.dense.linear(x, made)
    bc.dense.embedding([5], made)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < made.nbytes


def test_every_tensor_core_tiling_fits_every_card():
    smallest, largest = Encoding(2, 0, F16), Encoding(8, 16, F32, has_zeros=True, has_biases=True)
    problems = itertools.product((smallest, largest), (80, 89, 90), (1, 8, 16, 32, 64), (64, 14336, 65536))
    for encoding, arch, rows, n in problems:
        desc, limits = GemmDesc(F16, U32, F16, encoding=encoding), TARGETS[arch]
        tiling = QuantizedMma().tiling(desc, GemmShape(rows, n, 4096), limits)
        assert tiling.block_k * tiling.columns // tiling.threads >= 64
        assert QuantizedMma().build(desc, tiling).source(limits).shared_bytes <= limits.shared_bytes
        if arch == 90:
            assert QuantizedWgmma().tiling(desc, GemmShape(8 * rows, n, 4096), limits).stages >= 2


@pytest.mark.parametrize(
    ("name", "rows", "columns"), [("Q6_K", 2, 128), ("zeros_4_128", 16, 64), ("Q4_K", 60, 128), ("zeros_8_32", 30, 64)]
)
def test_the_wide_tensor_core_tiles(cuda, name, rows, columns):
    part, x = random_weight(name, (99, 2560), cuda), np.random.default_rng(0).normal(size=(rows, 2560)).astype(BF16)
    copies = 2 * columns * cuda.limits.multiprocessors // 99
    got = bc.dense.linear(x, Weight.concatenate([part] * copies), out_dtype="float32", kernel="quantized_mma")
    wanted = np.tile(bc.reference.linear(x, part), copies)
    np.testing.assert_allclose(got, wanted, atol=4e-6 * np.abs(wanted).max())


ONES, CODES = np.ones((4, 64), F32), np.ones((4, 64), np.uint8)


def int8(*shape):
    return Weight.quantize(np.ones(shape), "int8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Weight.from_gguf(CODES, "IQ4_XS"), "formats Q4_0.*IQ4_XS"),
        (lambda: Weight.from_gguf(CODES, 12), "name of a format"),
        (lambda: Weight.from_gguf(CODES, "Q4_0"), "18 bytes, got 64"),
        (lambda: Weight.from_gguf(ONES, "Q4_0"), "uint8, got float32"),
        (lambda: Weight.quantize(ONES[0], "int4"), r"shape \(64,\)"),
        (lambda: Weight.quantize(ONES, "int3"), "int4, int8, fp8"),
        (lambda: Weight.quantize(ONES * np.nan, "int4"), "finite"),
        (lambda: Weight.quantize(ONES, "int4", group_size=24), "got 24"),
        (lambda: Weight.quantize(ONES, "int4", group_size=0), "positive"),
        (lambda: Weight.from_codes(CODES, 1.0, bits=7), "bits"),
        (lambda: Weight.from_codes(CODES * 16, 1.0, bits=4), "0 to 15, got 16"),
        (lambda: Weight.from_codes(CODES, 1.0, bits=4, zeros=17), "0 to 16, got 17"),
        (lambda: Weight.from_codes(CODES, ONES[:, 0], bits=4, group_size=16), r"scales of shape \(4, 4\)"),
        (lambda: Weight.from_codes(CODES, 1.0, bits=4, group_size=32, group_index=CODES[0]), "each group 32 times"),
        (lambda: Weight.from_fp8((CODES * 255).view(E4M3), 1.0), "NaN"),
        (lambda: Weight.from_fp8(ONES.astype(E4M3), 1.0, block=128), "rows, columns"),
        (lambda: Weight.from_mxfp4(CODES, 255), "got 255"),
        (lambda: Weight.concatenate([int8(4, 64), Weight.quantize(ONES, "fp8")]), "one format"),
        (lambda: Weight.concatenate([]), "list of Weights"),
        (lambda: bc.dense.linear(ONES, int8(4, 63)), "K = 63"),
        (lambda: bc.dense.linear(ONES, int8(2, 4, 64)), r"weight \[N, K\]"),
        (lambda: bc.dense.linear(ONES, int8(4, 64), activations="int4"), "activations"),
        (lambda: bc.dense.linear(ONES, int8(4, 64), x_scale=2), "x_scale only with float8"),
        (lambda: bc.dense.linear(ONES.astype(E4M3), int8(4, 64), x_scale=[1, 2]), r"x_scale of shape \(4,\)"),
        (lambda: bc.dense.linear(ONES.astype(E4M3), ONES), "got float8_e4m3fn"),
        (lambda: bc.dense.embedding([4], int8(4, 64)), "0 to 3, got 4"),
        (lambda: bc.dense.embedding([0], int8(2, 4, 64)), r"\[V, D\]"),
        (lambda: bc.dense.embedding([0], (ONES, int8(4, 64))), r"\[V, D\]"),
        (lambda: bc.moe_gemm(ONES, int8(2, 64, 64), [[0]] * 4, transposed=True), "transposed"),
    ],
)
def test_refusals(call, message, rng):
    with pytest.raises(bc.InvalidInput, match=message):
        call()
