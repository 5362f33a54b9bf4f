"""The families of models. Each reads its own `config.json`, and makes its layers from those in `models/layers`."""

from .base import Family
from .deepseek_v3 import DeepseekV3
from .gemma import Gemma2, Gemma3
from .gpt_oss import GptOss
from .granite import GraniteHybrid
from .llama import Llama
from .mistral import Ministral3, Mistral
from .mixtral import Mixtral
from .phi import Phi3
from .qwen import Qwen2, Qwen3
from .qwen3_moe import Qwen3Moe
from .qwen3_next import Qwen3Next, Qwen35, Qwen35Moe
from .smollm3 import SmolLM3

FAMILIES: tuple[type[Family], ...] = (
    Gemma2,
    Gemma3,
    Llama,
    Ministral3,
    Mistral,
    Phi3,
    Qwen2,
    Qwen3,
    SmolLM3,
    Mixtral,
    Qwen3Moe,
    GptOss,
    DeepseekV3,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    GraniteHybrid,
)

ARCHITECTURES = {name: model_type for family in FAMILIES for name, model_type in family.architectures.items()}
MODEL_TYPES = {model_type: family for family in FAMILIES for model_type in family.architectures.values()}

__all__ = ["ARCHITECTURES", "FAMILIES", "MODEL_TYPES", "Family"]
