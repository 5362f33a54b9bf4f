"""One attention layer: it stores its keys and values, and runs the plan that the step's metadata holds for it."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import baracuda as bc

from .metadata import BaracudaMetadata, LayerConfig

FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class _Pages(NamedTuple):
    """K and V as `[pages, page_size, kv_heads, D]`, and the tensor that they are views of."""

    k: Tensor
    v: Tensor
    device: bc.Device
    kv_cache: "weakref.ref[Tensor]"


class BaracudaImpl(AttentionImpl):  # type: ignore[misc]
    """Outside a full graph, `forward` and `do_kv_cache_update` run for each layer of each step, so they make no view
    unless they must: one costs about 2 us."""

    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.is_causal = attn_type == AttentionType.DECODER
        self.is_paged = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._is_fp8 = self.is_paged and kv_cache_dtype in FP8_CACHES
        # vLLM builds a model with its type as the default.
        dtype = kv_dtype = torch.get_default_dtype()
        if self.is_paged and kv_cache_dtype != "auto":
            kv_dtype = FP8_CACHES.get(kv_cache_dtype) or getattr(torch, kv_cache_dtype)
        # vLLM's window counts the query's own token. It reaches as far to the right, unless the request is causal.
        reach = None if sliding_window is None else sliding_window - 1
        slopes = None if alibi_slopes is None else tuple(map(float, alibi_slopes))
        self.config = LayerConfig(
            num_heads, self.num_kv_heads, head_size, dtype, kv_dtype, self.scale, reach, reach, logits_soft_cap, slopes
        )
        self._sink_weights = self.sinks = sinks
        self._pages: _Pages | None = None

    def head_size_v(self, layer: Any) -> int:
        return int(layer.head_size_v)

    def appended_sizes(self, layer: Any) -> tuple[int, int]:
        """The head sizes of the K and V that `append_kv` gets; 0 for no V."""
        return self.head_size, self.head_size_v(layer)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Sinks become float32 here, or each run would convert them. A reload keeps the address that graphs hold."""
        if self.sinks is self._sink_weights and self.sinks is not None:
            self.sinks = self.sinks.detach().float()
        elif self.sinks is not None:
            self.sinks.copy_(self._sink_weights.detach())  # type: ignore[union-attr]

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if not self.is_paged:
            return
        if key.shape[0] != slots.shape[0]:
            # One of them is padded to a graph's size.
            count = min(key.shape[0], slots.shape[0])
            key, value, slots = key[:count], value[:count], slots[:count]
        pages = self._pages_of(kv_cache)
        k_scale, v_scale = self._scales(layer)
        bc.append_kv(key, value, pages.k, pages.v, slots, k_scale=k_scale, v_scale=v_scale, device=pages.device)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: BaracudaMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise bc.Unsupported("baracuda's attention backend: expected no scale for the output, got one")
        if attn_metadata is None:
            # vLLM is measuring its memory, or capturing the pieces between the attention layers.
            return output.zero_()
        if self.is_paged:
            key, value, _, _ = self._pages_of(kv_cache)
        out = output
        if query.shape[0] > attn_metadata.max_q_tokens:
            query, out = query[: attn_metadata.num_actual_tokens], output[: attn_metadata.num_actual_tokens]
        k_scale, v_scale = self._scales(layer)
        plan = attn_metadata.plans[self.config]
        plan.run(query, key, value, out=out, k_scale=k_scale, v_scale=v_scale, sinks=self.sinks)
        return output

    def _scales(self, layer: Any) -> tuple[Any, Any]:
        if not self._is_fp8:
            return None, None
        if layer._k_scale.numel() > 1:
            return layer._k_scale, layer._v_scale
        return layer._k_scale_float, layer._v_scale_float

    def _pages_of(self, kv_cache: Tensor) -> _Pages:
        """`kv_cache` has any strides, and FP8 as bytes."""
        if self._pages is None or self._pages.kv_cache() is not kv_cache:
            k, v = self._keys_and_values(kv_cache.detach().view(self.config.kv_dtype))
            # vLLM frees a trial cache to make room for the real one, so the views must go when it does.
            self._pages = _Pages(k, v, bc.device(str(kv_cache.device)), weakref.ref(kv_cache, self._drop_pages))
        return self._pages

    def _keys_and_values(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """`stored` is `[pages, kv_heads, page_size, K's dim + V's]`."""
        both = stored.transpose(1, 2)
        return both[..., : self.head_size], both[..., self.head_size :]

    def _drop_pages(self, _: object) -> None:
        self._pages = None
