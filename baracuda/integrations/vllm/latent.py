"""One layer of latent attention (MLA).

vLLM's layer absorbs the up-projections into the queries and outputs of what it takes for decode tokens. The metadata
names every token so, which leaves one paged attention over the latents for prompts, drafts and decodes alike.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

import baracuda as bc

from . import releases
from .layer import BaracudaImpl
from .metadata import BaracudaMetadata


class UnusedPrefill(MLAPrefillBackend):  # type: ignore[misc]
    """vLLM's layer must have a backend for its other form, and its own need FlashAttention or FlashInfer."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def run_prefill_new_tokens(self, *arguments: Any, **named: Any) -> Any:
        raise bc.Unsupported("baracuda's attention backend: expected latent attention in its absorbed form alone")

    run_prefill_context_chunk = run_prefill_new_tokens


def _choose_unused_prefill() -> None:
    """Unless the user or another plugin has a say, or a layer with another backend may need a real one."""
    config, custom = get_current_vllm_config().attention_config, MLAPrefillBackendEnum.CUSTOM
    path = f"{__name__}.{UnusedPrefill.__name__}"
    if not custom.is_overridden():
        register_mla_prefill_backend(custom, path)
    speculation = get_current_vllm_config().speculative_config
    shared = config.backend_per_kind or getattr(speculation, "attention_backend", None) not in (None, config.backend)
    if config.mla_prefill_backend is None and custom.get_path() == path and not shared:
        config.mla_prefill_backend = custom


class LatentImpl(BaracudaImpl, MLAAttentionImpl):  # type: ignore[misc]
    """A token's row of the cache is its latent, which is V, and then its rotary lanes."""

    supports_pcp = False

    def __init__(
        self,
        *,
        kv_lora_rank: int,
        q_lora_rank: int | None,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        indexer: None = None,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        self.kv_lora_rank = kv_lora_rank
        releases.latent_head_sizes.add(self.head_size)
        _choose_unused_prefill()

    def head_size_v(self, layer: Any) -> int:
        return self.kv_lora_rank

    def appended_sizes(self, layer: Any) -> tuple[int, int]:
        return self.kv_lora_rank, self.head_size - self.kv_lora_rank

    def do_kv_cache_update(  # type: ignore[override]
        self,
        latents: Tensor,
        rotary: Tensor,
        kv_cache: Tensor,
        slots: Tensor,
        kv_cache_dtype: str,
        scale: Tensor,
        *_: Any,
    ) -> None:
        """The two parts of a row go in as an append's K and V, so that nothing has to join them first."""
        if not kv_cache.numel():
            return
        count, pages = min(latents.shape[0], slots.shape[0]), self._pages_of(kv_cache)
        options: dict[str, Any] = {"k_scale": scale if self._is_fp8 else None, "device": pages.device}
        if self.kv_lora_rank == self.head_size:
            bc.append_kv(latents[:count, None], None, pages.k, None, slots[:count], **options)
        else:
            rows, rotary_pages = (latents[:count, None], rotary[:count]), pages.k[..., self.kv_lora_rank :]
            bc.append_kv(*rows, pages.v, rotary_pages, slots[:count], v_scale=options["k_scale"], **options)

    def forward_mqa(
        self, query: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: BaracudaMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        # With FP8, `kv_cache` is a new view of the layer's each time.
        pages, scale = self._pages_of(layer.kv_cache), layer._k_scale if self._is_fp8 else None
        query = torch.cat(query, -1) if isinstance(query, tuple) else query
        plan = attn_metadata.plans[self.config]
        return plan.run(query, pages.k, pages.v, k_scale=scale, v_scale=scale, sinks=self.sinks), None

    def _keys_and_values(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """`stored` is `[pages, page_size, D]`."""
        return stored[:, :, None], stored[:, :, None, : self.kv_lora_rank]
