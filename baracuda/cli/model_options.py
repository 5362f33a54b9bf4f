"""The options that name a model and how it is stored."""

import argparse
import contextlib
from collections.abc import Callable

from .. import dtypes
from ..errors import InvalidInput
from ..models.placement import QUANTIZED_BITS
from .terminal import add_device_option, positive

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_options(parser: argparse.ArgumentParser, batches: bool = True) -> None:
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a Hugging Face id, a folder, a .gguf file or owner/repo:Q4_K_M (default: %(default)s)",
    )
    add_device_option(parser)
    parser.add_argument(
        "--dtype",
        type=_dtype_among(dtypes.FLOATS),
        help="float32, float16 or bfloat16 (default: the checkpoint's; on the cpu, float32)",
    )
    parser.add_argument("--quantize", choices=QUANTIZED_BITS, help="round an ordinary checkpoint while loading it")
    parser.add_argument(
        "--kv-dtype",
        type=_dtype_among(dtypes.FLOATS + dtypes.QUANTIZED),
        help="those, float8_e4m3fn, float8_e5m2 or int8 (default: as --dtype)",
    )
    if batches:
        parser.add_argument(
            "--batch-size", metavar="N", type=positive, default=64, help="prompts that run at once (default: 64)"
        )


def _dtype_among(allowed: tuple[dtypes.DType, ...]) -> Callable[[str], dtypes.DType]:
    """Checked while parsing, so that a typing error does not cost a download."""

    def parse(name: str) -> dtypes.DType:
        with contextlib.suppress(InvalidInput):
            if (dtype := dtypes.resolve(name)) in allowed:
                return dtype
        raise argparse.ArgumentTypeError(f"expected one of {dtypes.names(allowed)}, got {name!r}")

    return parse
