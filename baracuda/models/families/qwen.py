"""Qwen2 is Llama with biases on q, k and v. Qwen3 normalises q and k instead."""

from typing import Any, ClassVar

from ..common_config import FULL, SLIDING, CommonConfig, attention_biases, common_config, sliding_windows
from ..options import Options
from .base import Family


class Qwen2(Family):
    architectures: ClassVar[dict[str, str]] = {"Qwen2ForCausalLM": "qwen2"}
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        return common_config(raw, windows=_windows(raw), qkv_bias=True), Family()


class Qwen3(Family):
    architectures: ClassVar[dict[str, str]] = {"Qwen3ForCausalLM": "qwen3"}
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}

    @classmethod
    def read(cls, raw: Options) -> tuple[CommonConfig, Family]:
        return common_config(raw, windows=_windows(raw), qk_norm=True, **attention_biases(raw)), Family()


def _windows(raw: Options) -> tuple[int | None, ...]:
    if not raw.flag("use_sliding_window"):
        raw |= {"sliding_window": None}
    first = raw.integer("max_window_layers", 28, minimum=0)
    return sliding_windows(raw, [FULL if i < first else SLIDING for i in range(raw.integer("num_hidden_layers"))])
