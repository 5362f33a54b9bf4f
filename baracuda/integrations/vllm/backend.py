"""What the backend can serve. vLLM checks a model against this at start-up, and refuses what is not declared here."""

from typing import Any, ClassVar

from . import releases

# Before any import that another release may lack.
releases.check_version()

import torch  # noqa: E402
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf  # noqa: E402

from .layer import FP8_CACHES, BaracudaImpl  # noqa: E402
from .metadata import BaracudaMetadataBuilder  # noqa: E402


class _EitherImpl(BaracudaImpl):
    """One name must serve both kinds of layer, and vLLM does not say for which it asks."""

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        if "kv_lora_rank" not in named:
            return super().__new__(cls)
        # It loads parts of vLLM that other models do not need.
        from .latent import LatentImpl

        return LatentImpl(*arguments, **named)


class BaracudaBackend(releases.CacheLayout, AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_CACHES]
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return releases.backend_name()

    @staticmethod
    def get_impl_cls() -> type[BaracudaImpl]:
        return _EitherImpl

    @staticmethod
    def get_builder_cls() -> type[BaracudaMetadataBuilder]:
        return BaracudaMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        # Any size. Layers with a window get the smallest one that is named, which would otherwise be 1.
        return [16, MultipleOf(1)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and 8 <= head_size <= 576

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_compute_capability(cls, capability: tuple[int, int]) -> bool:
        return tuple(capability) >= (7, 5)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        kinds = AttentionType.DECODER, AttentionType.ENCODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER
        return attn_type in kinds

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, *arguments: Any, **named: Any) -> list[str]:
        """vLLM takes a backend to be either for latent attention or for the rest."""
        return list(super().validate_configuration(*arguments, **named | {"use_mla": False}))

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and dtype not in (getattr(torch, kv_cache_dtype), torch.float32):
            return f"a {kv_cache_dtype} cache under {dtype} queries not supported"
        return releases.unasked_refusal()
