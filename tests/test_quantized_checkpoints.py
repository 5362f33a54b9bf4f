"""Quantised safetensors give the values that their libraries define, and `quantize=` those of `Weight.quantize`."""

import tracemalloc

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save
from tiny_models import CONFIG, write_checkpoint, write_files

import baracuda as bc
from baracuda import cli, models
from baracuda.models import placement, tensors

SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1}
IDS = np.arange(0, 258, 30)
E4M3 = ml_dtypes.float8_e4m3fn
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE_VALUES", 64 * 64)


def pack(codes, bits):
    """Each row as a stream of bits, in words."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return np.packbits(np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32))), 1, "little").copy(order="C").view("i4")


def draw(shape, span, bits):
    """Codes, scales and zeros, and a function that spreads the last two over the matrix."""
    steps = [n if step == -1 else step for n, step in zip(shape, span, strict=True)]
    grid = [-(-n // step) for n, step in zip(shape, steps, strict=True)]
    scales = (rng.uniform(0.2, 0.5, grid) / 2**bits).astype("f2")

    def spread(values):
        return values.astype("f4").repeat(steps[0], 0).repeat(steps[1], 1)[: shape[0], : shape[1]]

    return rng.integers(0, 2**bits, shape), scales, rng.integers(1, 2**bits, grid), spread


def awq():
    def interleaved(codes):
        return pack(codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.T.shape), 4)

    def store(shape):
        codes, scales, zeros, spread = draw(shape, (1, 32), 4)
        parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        return parts, (codes - spread(zeros)) * spread(scales)

    return {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}}, store


def gptq(bits, group, version="gptq"):
    def store(shape):
        codes, scales, zeros, spread = draw(shape, (1, group), bits)
        parts = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - (version == "gptq"), bits)}
        parts |= {"scales": scales.T, "g_idx": np.arange(shape[1], dtype="i4") // (group % 9999)}
        return parts | {"bias": np.zeros(shape[0], "f2")}, (codes - spread(zeros)) * spread(scales)

    options = {"bits": bits, "group_size": group, "checkpoint_format": version, "desc_act": group == -1}
    return {"quantization_config": {"quant_method": "gptq", **options}}, store


def gptq_with_rules():
    """As GPTQModel has it: rules for modules, and zeros of 0, from whose words it has subtracted a 1 for each code."""

    def store(shape):
        bits, group = (8, 64) if shape == (64, 160) else (4, 32)
        codes, scales, zeros, spread = draw(shape, (1, group), bits)
        zeros[::3] = 0
        words = pack(zeros.T, bits) - pack(np.ones_like(zeros.T), bits)
        parts = {"qweight": pack(codes, bits).T, "qzeros": words, "scales": scales.T}
        return parts, (codes - spread(zeros)) * spread(scales)

    rules = {"lm_head": {}, "-:.*visual.*": {}, "+:.*down_proj": {"bits": 8, "group_size": 64}}
    options = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": rules}
    return {"text_config": CONFIG | SIZES | {"quantization_config": options}}, store


def fp8(span, config, part="weight_scale"):
    def store(shape):
        _, scales, _, spread = draw(shape, span, 1)
        values, stored = rng.standard_normal(shape).astype(E4M3), scales.reshape(()) if span[0] == -1 else scales
        return {"weight": values, part: stored, "input_scale": np.ones(1, "f4")}, values.astype("f4") * spread(scales)

    return {"quantization_config": config}, store


def compressed(format, **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": {"weights": weights}}}


def compressed_integers(bits, group, packed, symmetric):
    def store(shape):
        codes, scales, zeros, spread = draw(shape, (1, group), bits)
        if packed:
            parts = {"weight_packed": pack(codes, bits), "weight_shape": np.array(shape)}
            parts["weight_zero_point"] = pack(zeros.T, bits).T
        else:
            parts = {"weight": (codes - 128).astype("i1"), "weight_zero_point": (zeros - 128).astype("i1")}
        if symmetric:
            del parts["weight_zero_point"]
            zeros[...] = 2 ** (bits - 1)
        return parts | {"weight_scale": scales}, (codes - spread(zeros)) * spread(scales)

    weights = {"num_bits": bits, "strategy": "channel" if group == -1 else "group", "group_size": group}
    config = compressed("pack-quantized" if packed else "int-quantized", symmetric=symmetric, **weights)
    return {"quantization_config": config}, store


def reordered(config, store, codes_part, index_part):
    """Activation order: the 4-bit columns of a matrix are mixed, and an index tells each one's group of 32."""

    def store_mixed(shape):
        parts, values = store(shape)
        order = np.random.default_rng(shape[1]).permutation(shape[1])
        turn = np.transpose if codes_part == "qweight" else np.asarray
        codes = (turn(parts[codes_part])[..., None] >> np.arange(0, 32, 4) & 15).reshape(shape)
        mixed = {codes_part: turn(pack(codes[:, order], 4)), index_part: (order // 32).astype("i4")}
        return parts | mixed, values[:, order]

    return config, store_mixed


def mlx(bits):
    def store(shape):
        own_bits = 8 if shape == (64, 160) else bits
        codes, scales, _, spread = draw(shape, (1, 32), own_bits)
        biases = rng.uniform(-0.2, -0.1, scales.shape).astype("f2")
        parts = {"weight": pack(codes, own_bits).view("u4"), "scales": scales, "biases": biases}
        return parts, codes * spread(scales) + spread(biases)

    options = {"group_size": 32, "bits": bits, "model.layers.0.mlp.down_proj": {"group_size": 32, "bits": 8}}
    return {"quantization": options, "quantization_config": options}, store


def mxfp4(config, codes_part, dtype, scales_part):
    def store(shape):
        codes, _, small, spread = draw(shape, (1, 32), 4)
        exponents = (small % 3 + 121).astype("u1")
        values = codes.astype("u1").view(ml_dtypes.float4_e2m1fn).astype("f4") * 2 ** (spread(exponents) - 127)
        return {codes_part: pack(codes, 4).view(dtype), scales_part: exponents}, values

    return config, store


FP4 = compressed("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32)
FORMATS = {
    "awq": awq(),
    "gptq4": gptq(4, 32),
    "gptq4-ordered": reordered(*gptq(4, 32), "qweight", "g_idx"),
    "gptq2": gptq(2, 32),
    "gptq3": gptq(3, 64),
    "gptq8": gptq(8, -1),
    "gptq8-v2": gptq(8, -1, "gptq_v2"),
    "gptq-rules": gptq_with_rules(),
    "fp8-tensor": fp8((-1, -1), {"quant_method": "fp8"}),
    "fp8-channel": fp8((1, -1), {"quant_method": "fbgemm_fp8"}),
    "fp8-block": fp8((128, 128), {"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv"),
    "compressed-fp8": fp8(
        (48, 32), compressed("float-quantized", type="float", strategy="block", block_structure=[48, 32])
    ),
    "compressed-int4": compressed_integers(4, 32, packed=True, symmetric=True),
    "compressed-int4-zeros": compressed_integers(4, 32, packed=True, symmetric=False),
    "compressed-int4-ordered": reordered(*compressed_integers(4, 32, True, False), "weight_packed", "weight_g_idx"),
    "compressed-int8-packed": compressed_integers(8, -1, packed=True, symmetric=True),
    "compressed-int8-zeros": compressed_integers(8, -1, packed=False, symmetric=False),
    "compressed-mxfp4": mxfp4({"quantization_config": FP4}, "weight_packed", "u1", "weight_scale"),
    **{f"mlx{bits}": mlx(bits) for bits in (2, 3, 4, 5, 6)},
    "mlx-mxfp4": mxfp4({"quantization": {"mode": "mxfp4", "bits": 4, "group_size": 32}}, "weight", "u4", "scales"),
}


def write_pair(folder, config, store, changes=()):
    """A quantised checkpoint, and an ordinary one of its values. MLX quantises the embedding and the head too."""
    plain, packed = (write_checkpoint(folder / name, **SIZES) for name in ("plain", "packed"))
    floats = load_file(plain / "model.safetensors")
    stored = dict(floats)
    for name, tensor in list(floats.items()):
        if tensor.ndim == 2 and ("quantization" in config or "proj" in name):
            parts, values = store(stored.pop(name).shape)
            stored |= {name.removesuffix("weight") + key: part.copy(order="C") for key, part in parts.items()}
            floats[name] = values.astype("f4", order="C")
    stored = {name: tensor for name, tensor in (stored | dict(changes)).items() if tensor is not None}
    write_files(packed, {"config.json": CONFIG | SIZES | config, "model.safetensors": save(stored)})
    return packed, write_files(plain, {"model.safetensors": save(floats)})


def logits(model):
    return models.logits(models.Model.load(model, device="cpu"), IDS)


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_gives_its_values(tmp_path, format):
    packed, plain = write_pair(tmp_path, *FORMATS[format])
    checkpoint = models.Checkpoint(packed)
    for name, values in load_file(plain / "model.safetensors").items():
        np.testing.assert_array_equal(checkpoint.tensor(name, values.shape), values)
    assert [type(block) for block in models.Model.load(packed, device="cpu").layers[0].mixer.qkv.blocks] == [bc.Weight]
    np.testing.assert_allclose(logits(packed), logits(plain), atol=1e-3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "group_size": 24}, "group_size"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"lm_head": {"bits": 5}}}, "lm_head.bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed("nvfp4-pack-quantized"), "nvfp4"),
        (FP4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (FP4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"mode": "nvfp4"}, "nvfp4"),
    ],
)
def test_another_scheme_is_refused_before_the_download(tmp_path, monkeypatch, config, message):
    write_files(
        tmp_path, {"config.json": CONFIG | {"quantization" if "mode" in config else "quantization_config": config}}
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("downloaded"))
    with pytest.raises(bc.Unsupported, match=message):
        models.Model.load("owner/name", device="cpu")


@pytest.mark.parametrize(
    ("format", "part", "tensor"),
    [
        ("gptq4", "g_idx", np.arange(64, dtype="i4") % 3),
        ("awq", "scales", np.ones((1, 64), "f2")),
        ("awq", "qzeros", None),
        ("compressed-int4-zeros", "weight_zero_point", None),
        ("compressed-fp8", "weight_zero_point", np.ones(1, E4M3)),
        ("fp8-block", "weight", np.ones((64, 64), ml_dtypes.float8_e5m2)),
    ],
)
def test_a_tensor_that_contradicts_the_scheme_is_named(tmp_path, format, part, tensor):
    packed, _ = write_pair(tmp_path, *FORMATS[format], {f"model.layers.0.self_attn.q_proj.{part}": tensor})
    with pytest.raises(bc.Error, match=f"q_proj.{part}"):
        models.Model.load(packed, device="cpu")


def test_packed_weights_that_the_config_does_not_explain_are_named(tmp_path):
    packed, _ = write_pair(tmp_path, {}, FORMATS["gptq4"][1])
    with pytest.raises(bc.Unsupported, match="no quantization_config"):
        models.Model.load(packed, device="cpu")


@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_quantize_rounds_the_layers_matrices(tmp_path, monkeypatch, format):
    monkeypatch.setattr(placement, "_MAX_QUANTIZED_BYTES", 8192)
    folder = write_checkpoint(tmp_path, **SIZES)
    model, floats = models.Model.load(folder, device="cpu", quantize=format), load_file(folder / "model.safetensors")
    blocks = model.layers[0].mlp.gate_up.blocks
    assert len(blocks) > 1 and all(block.format == format and block.nbytes <= 8192 for block in blocks)
    floats |= {name: bc.Weight.quantize(w, format, "cpu").numpy() for name, w in floats.items() if "proj" in name}
    write_files(folder, {"model.safetensors": save(floats)})
    np.testing.assert_allclose(models.logits(model, IDS), logits(folder), atol=1e-4)


def test_quantize_is_refused_for_another_format_or_a_quantised_checkpoint(tmp_path, capsys):
    packed, plain = write_pair(tmp_path, *FORMATS["awq"])
    with pytest.raises(bc.InvalidInput, match="int4, int8 or fp8, got 'nf4'"):
        models.Model.load(plain, device="cpu", quantize="nf4")
    for folder, status in ((plain, 0), (packed, 2)):
        options = ["--model", str(folder), "--device", "cpu", "--max-tokens", "1", "--quantize", "int4"]
        assert cli.main(["generate", "hi", *options]) == status
    assert "quantised already" in capsys.readouterr().err


def test_loading_holds_no_second_copy_of_a_tensor(tmp_path):
    folder = write_checkpoint(tmp_path, **SIZES | {"vocab_size": 16384, "tie_word_embeddings": True})
    checkpoint = models.Checkpoint(folder)
    tracemalloc.start()
    try:
        (table,) = models.Model.load(checkpoint, device="cpu", dtype="float16").embedding
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept > table.nbytes and peak - kept < table.nbytes / 4
