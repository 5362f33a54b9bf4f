"""The layout of quantised weights that a `config.json` describes. Any other is refused here, before the download."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from baracuda.errors import InvalidInput, Unsupported

from ..files import ModelFiles
from . import layouts
from .layouts import CHANNEL, MLX_BITS, MLX_GROUPS, TENSOR, Layout, Span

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
    # A multimodal checkpoint may have it among the text model's options.
    for path, section in (("", config), ("text_config.", config.get("text_config") or {})):
        for key in ("quantization_config", "compression_config"):
            if section.get(key) is not None:
                options = _Options(path + key, section[key])
                method = options.among("quant_method", *_METHODS, required=True)
                # GPTQModel's rotated weights need a Hadamard transform of the activations.
                options.among("rotation", None)
                return _METHODS[method](options)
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
    """`dynamic` has rules that leave modules out, which start with "-:", and rules that give them settings."""
    versions = {options.among(key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    options.among("is_marlin_format", False)
    options.among("pack_dtype", "int32")
    rules = options.inner("dynamic") if options.values.get("dynamic") else _Options("", {})
    own = [rules.inner(rule) for rule, value in rules.values.items() if isinstance(value, Mapping) and rule[:2] != "-:"]
    widths = [each.among("bits", 2, 3, 4, 8, required=True) for each in (options, *_having("bits", own))]
    groups = [each.group(128) for each in (options, *_having("group_size", own))]
    return partial(layouts.gptq, widths=widths, groups=groups, is_first_version="gptq_v2" not in versions)


def _having(key: str, sections: list[_Options]) -> list[_Options]:
    return [section for section in sections if key in section.values]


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
    for each in (options, *map(options.inner, names)):
        is_affine = each.among("mode", "affine", "mxfp4") == "affine"
        each.among("bits", *(MLX_BITS if is_affine else [4]))
        each.among("group_size", *(MLX_GROUPS if is_affine else [32]))
    return layouts.mlx


_METHODS: dict[str, Callable[[_Options], Layout]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda options: layouts.mxfp4,
}
