"""The layout of quantised weights that a `config.json` describes. Any other is refused here, before the download."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from baracuda.errors import InvalidInput, Unsupported

from ..files import ModelFiles
from . import layouts
from .layouts import CHANNEL, TENSOR, Layout, MLXMode, Span
from .names import usual_name

_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")


class _Options:
    """An object of the config, with the path that names it in an error."""

    def __init__(self, path: str, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise InvalidInput(f"model: expected {path} in config.json to be an object, got {values!r:.200}")
        self.path, self.values = path, values

    def inner(self, key: str) -> "_Options":
        return _Options(f"{self.path}.{key}", self.values.get(key))

    def among(self, key: str, *allowed: Any, required: bool = False) -> Any:
        """One that is left out is the first of those allowed."""
        value = self.values.get(key)
        if value is None and not required:
            return allowed[0]
        spelt = value.lower() if isinstance(value, str) else value
        if spelt not in allowed:
            raise self.refusal(key, " or ".join(map(repr, allowed)))
        return allowed[allowed.index(spelt)]

    def group(self, default: int | None = None) -> int:
        size = self.values.get("group_size", default)
        if not _is_group(size):
            raise self.refusal("group_size", "16, a multiple of 32 or -1")
        return int(size)

    def block(self, key: str) -> Span:
        match self.values.get(key):
            case [int(rows), columns] if rows > 0 and _is_group(columns):
                return rows, columns
        raise self.refusal(key, "[rows, a multiple of 32]")

    def refusal(self, key: str, expectation: str) -> Unsupported:
        found = self.values.get(key)
        return Unsupported(f"model: expected {self.path}.{key} in config.json to be {expectation}, got {found!r:.200}")


def read_layout(files: ModelFiles) -> Layout | None:
    """None for an ordinary checkpoint."""
    config = files.json("config.json")
    if files.has("hf_quant_config.json"):
        raise Unsupported(f"model: {files.name} has an hf_quant_config.json, and ModelOpt's weights are not read")
    if config.get("quantization") is not None:
        return _mlx(_Options("quantization", config["quantization"]))
    for key in ("quantization_config", "compression_config"):
        if config.get(key) is not None:
            options = _Options(key, config[key])
            return _METHODS[options.among("quant_method", *_METHODS, required=True)](options)
    return None


def _is_group(size: Any) -> bool:
    return type(size) is int and (size in (-1, 16) or (size > 0 and size % 32 == 0))


def _awq(options: _Options) -> Layout:
    options.among("bits", 4)
    options.among("zero_point", True)
    for key in ("version", "format", "checkpoint_format"):
        options.among(key, "gemm")
    if options.values.get("backend") == "llm-awq":
        raise options.refusal("backend", "'autoawq'")
    return partial(layouts.awq, group=options.group(128))


def _gptq(options: _Options) -> Layout:
    bits, group = options.among("bits", 2, 3, 4, 8, required=True), options.group(128)
    versions = {options.among(key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    options.among("is_marlin_format", False)
    options.among("pack_dtype", "int32")
    if options.values.get("dynamic") and not all(rule.startswith("-:") for rule in options.inner("dynamic").values):
        raise options.refusal("dynamic", "only rules that leave modules out")
    return partial(layouts.gptq, bits=bits, group=group, zero_offset=int("gptq_v2" not in versions))


def _fp8(options: _Options) -> Layout:
    options.among("fmt", "e4m3")
    has_blocks = options.values.get("weight_block_size") is not None
    return partial(layouts.fp8, spans=[options.block("weight_block_size")] if has_blocks else [TENSOR, CHANNEL])


def _compressed_tensors(options: _Options) -> Layout:
    options.among("format", *_COMPRESSED_FORMATS, "mixed-precision", required=True)
    options.among("transform_config", {})
    if options.values.get("sparsity_config"):
        options.inner("sparsity_config").among("format", "dense")
    groups, widths, spans, symmetries = options.inner("config_groups"), [], [], []
    for group in map(groups.inner, groups.values):
        if group.values.get("weights") is None:
            continue
        group.among("format", *_COMPRESSED_FORMATS)
        weights = group.inner("weights")
        bits, span = weights.among("num_bits", 8, 4), _compressed_span(weights)
        if weights.among("type", "int", "float") == "int":
            widths.append(bits)
            symmetries.append(weights.among("symmetric", True, False))
        elif bits == 4:
            weights.among("group_size", 32, required=True)
        else:
            weights.among("scale_dtype", None, "torch.float32", "torch.float16", "torch.bfloat16")
        spans.append(span)
    if not spans:
        raise options.refusal("config_groups", "schemes for weights")
    return partial(layouts.compressed_tensors, widths=widths, spans=spans, symmetric=any(symmetries))


def _compressed_span(weights: _Options) -> Span:
    strategy = weights.among("strategy", "tensor", "channel", "group", "block", required=True)
    if strategy == "block":
        return weights.block("block_structure")
    return (1, weights.group()) if strategy == "group" else CHANNEL if strategy == "channel" else TENSOR


def _mlx(options: _Options) -> Layout:
    """A module's own settings stand under its name."""
    names = [name for name, value in options.values.items() if isinstance(value, Mapping)]
    own = {usual_name(f"{name}.weight").removesuffix(".weight"): _mlx_mode(options.inner(name)) for name in names}
    return partial(layouts.mlx, default=_mlx_mode(options), modes=own)


def _mlx_mode(options: _Options) -> MLXMode:
    if options.among("mode", "affine", "mxfp4") == "mxfp4":
        return MLXMode("mxfp4", options.among("bits", 4), options.among("group_size", 32))
    return MLXMode("affine", options.among("bits", 4, 2, 3, 5, 6, 8), options.group(64))


_METHODS: dict[str, Callable[[_Options], Layout]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda options: layouts.mxfp4,
}
