"""Quantised safetensors give what the library of each format decodes from the same tensors.

These libraries are no dependencies of ours, so a test skips where its own is absent. To have them all:
`pip install 'mlx[cpu]' compressed-tensors` and `pip install --no-deps autoawq auto-gptq`.
"""

import importlib.util
import runpy
from pathlib import Path

import numpy as np
import pytest
from prerequisites import require_module
from safetensors import safe_open
from test_quantized_checkpoints import FORMATS, SIZES, write_pair

from baracuda import models

MODULE, SHAPE = "model.layers.0.mlp.up_proj", (SIZES["intermediate_size"], SIZES["hidden_size"])


def read_source(package, path):
    """Runs one file of a package, which spares importing the rest and installing its dependencies."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    return runpy.run_path(str(Path(spec.origin).parent / path))


def autoawq(parts, config):
    decode = read_source("awq", "utils/packing_utils.py")["dequantize_gemm"]
    return decode(parts["qweight"], parts["qzeros"], parts["scales"], config["bits"], config["group_size"]).T


def autogptq(parts, config):
    layer_class = read_source("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    layer = layer_class(config["bits"], config["group_size"], *SHAPE[::-1], bias=True).float()
    layer.load_state_dict(parts)
    return layer(require_module("torch").eye(SHAPE[1])).T


def transformers_fp8(parts, config):
    """It takes a block's size from the number of scales, so the last block's rows are filled up."""
    torch, library = require_module("torch"), require_module("transformers.integrations.finegrained_fp8")
    scales = parts.get("weight_scale_inv", parts.get("weight_scale"))
    missing_rows = -SHAPE[0] % config.get("weight_block_size", [1])[0]
    values = torch.nn.functional.pad(parts["weight"].float(), (0, 0, 0, missing_rows))
    return library.Fp8Dequantize(None)._dequantize_one(values, scales)[: SHAPE[0]]


def compressed_tensors(parts, config):
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], **config["config_groups"]["group_0"])
    return library.BaseCompressor.get_value_from_registry(config["format"]).decompress(parts, scheme)["weight"]


def mlx(parts, config):
    mx = pytest.importorskip("mlx.core")
    arrays = [mx.array(parts[name].numpy()) for name in ("weight", "scales", "biases") if name in parts]
    options = {key: config[key] for key in ("bits", "group_size", "mode") if key in config}
    return require_module("torch").tensor(np.array(mx.dequantize(*arrays, **options).astype(mx.float32)))


DECODERS = {"awq": autoawq, "gptq": autogptq, "fp8": transformers_fp8, "compressed": compressed_tensors, "mlx": mlx}
# AutoGPTQ reads neither the second version nor rules, and compressed-tensors no longer reads `weight_g_idx`.
WITHOUT_DECODER = ("gptq8-v2", "gptq-rules", "compressed-int4-ordered")


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in WITHOUT_DECODER])
def test_a_format_gives_what_its_library_decodes(tmp_path, format):
    torch, (config, store) = require_module("torch"), FORMATS[format]
    (decode,) = (decoder for prefix, decoder in DECODERS.items() if format.startswith(prefix))
    folder, _ = write_pair(tmp_path, config, store)
    with safe_open(folder / "model.safetensors", "pt") as file:
        parts = {key.rpartition(".")[2]: file.get_tensor(key) for key in file.offset_keys() if MODULE in key}
    # The libraries compute in the scales' type, which would round the values.
    parts = {name: part.float() if part.dtype == torch.float16 else part for name, part in parts.items()}
    wanted = decode(parts, next(iter(config.values()))).float().numpy()
    np.testing.assert_array_equal(models.Checkpoint(folder).tensor(f"{MODULE}.weight", SHAPE), wanted)
