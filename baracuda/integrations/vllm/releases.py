"""The releases of vLLM that the backend serves, and all that differs between them.

This is imported under any release, so it takes from vLLM only inside its functions.
"""

import logging
from typing import Any

import baracuda as bc

SUPPORTED = ("0.26", "0.35")
# Of this process's layers of latent attention. 0.26 asks for a cache's layout without saying whose it is.
latent_head_sizes: set[int] = set()


def _refusal() -> str:
    import vllm

    return f"baracuda's attention backend: expected vLLM {' or '.join(SUPPORTED)}, got {vllm.__version__}"


def check_version() -> None:
    """vLLM's interface for backends changes with most releases, and a change that we miss could give wrong tokens."""
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in SUPPORTED:
        raise bc.Unsupported(_refusal())


def claim_name(class_path: str) -> str | None:
    """An unsupported release gets the name too, so that only those who choose it meet the refusal."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        logging.getLogger(__name__).warning(_refusal())
        return None

    if not hasattr(AttentionBackendEnum, "register"):
        # 0.26 has one name for all plugins, and another one may hold it.
        custom = AttentionBackendEnum.CUSTOM
        if not custom.is_overridden():
            register_backend(custom, class_path)
        return "CUSTOM" if custom.get_path() == class_path else None

    if "BARACUDA" not in AttentionBackendEnum.__members__:
        register_backend("BARACUDA", class_path)
        # A spawned engine unpickles its configuration, with this member in it, before it loads the plugins.
        AttentionBackendEnum.BARACUDA.__reduce_ex__ = lambda protocol: (_claim_member, (class_path,))
    return "BARACUDA"


def _claim_member(class_path: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return AttentionBackendEnum[claim_name(class_path)]


def backend_name() -> str:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return "BARACUDA" if hasattr(AttentionBackendEnum, "register") else "CUSTOM"


def unasked_refusal() -> str | None:
    """What 0.35 asks a backend about, and 0.26 does not."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config is not None and config.parallel_config.decode_context_parallel_size > 1:
        return "decode context parallelism not supported"
    if config is not None and config.model_config is not None and config.model_config.rswa_window is not None:
        return "reference sliding windows not supported"
    return None


class CacheLayout:
    """0.26 asks the backend how to lay the cache out. The answers are what 0.35 decides by itself."""

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        if num_kv_heads == 1 and head_size in latent_head_sizes:
            return num_blocks, block_size, head_size
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if latent_head_sizes:
            raise NotImplementedError  # vLLM then keeps the axes of each shape in their order.
        if get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)
