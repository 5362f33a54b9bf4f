"""Which layers of a hybrid model are recurrent."""

from ..common_config import FULL, layer_types
from ..options import Options

LINEAR = "linear_attention"


def recurrent_layers(raw: Options, default_types: list[str]) -> tuple[bool, ...]:
    """transformers 4 had other names for the two types."""
    types = layer_types(raw, (FULL, LINEAR, "attention", "mamba"), default_types)
    return tuple(kind in (LINEAR, "mamba") for kind in types)
