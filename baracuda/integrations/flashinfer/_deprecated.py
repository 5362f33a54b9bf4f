"""The wrappers' deprecated names, which servers still call. `forward` takes its score options at each call."""

from typing import Any

from torch import Tensor

from ._wrapper import PagedWrapper, Wrapper


class Forward(Wrapper):
    plan: Any
    forward: Any

    def begin_forward(self, *args: Any, **options: Any) -> None:
        self.plan(*args, **options)

    def forward_return_lse(self, *args: Any, **options: Any) -> Any:
        return self.forward(*args, return_lse=True, **options)

    def end_forward(self) -> None:
        """There is nothing to end."""


class DecodeForward(Forward, PagedWrapper):
    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Any,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        with self._scoring(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale):
            return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)


class PagedPrefillForward(Forward, PagedWrapper):
    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Any,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        with self._scoring(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale):
            return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)


class RaggedPrefillForward(Forward):
    run: Any

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        with self._scoring(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale):
            return self.run(q, k, v, return_lse=return_lse)
