"""The families of models. Each reads its own `config.json`, and makes its layers from those in `models/layers`."""

from .base import Family
from .llama import Llama
from .mistral import Mistral
from .qwen import Qwen2, Qwen3

FAMILIES: tuple[type[Family], ...] = (
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
)

ARCHITECTURES = {name: model_type for family in FAMILIES for name, model_type in family.architectures.items()}
MODEL_TYPES = {model_type: family for family in FAMILIES for model_type in family.architectures.values()}

__all__ = ["ARCHITECTURES", "FAMILIES", "MODEL_TYPES", "Family"]
