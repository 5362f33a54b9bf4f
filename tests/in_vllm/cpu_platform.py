"""A platform plugin that lets vLLM's CUDA wheel run on the CPU, with the backend that was chosen."""


def plugin():
    return f"{__name__}.InterpretedCpuPlatform"


def __getattr__(name):
    # vLLM loads the plugin while it imports its platforms, so the class is made only once it is asked for.
    if name != "InterpretedCpuPlatform":
        raise AttributeError(name)

    import torch
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    class InterpretedCpuPlatform(CpuPlatform):
        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            backend = selected_backend.get_class()
            if reasons := backend.validate_configuration(device_capability=(9, 0), **attn_selector_config._asdict()):
                raise ValueError(reasons)
            return selected_backend.get_path()

        @classmethod
        def import_kernels(cls):
            torch.ops._C.init_cpu_memory_env = lambda nodes: None
            # 0.26 looks this up, even where it then uses plain torch.
            torch.ops._C.silu_and_mul = None

        @classmethod
        def get_device_capability(cls, device_id=0):
            # With none, 0.26 imports FlashAttention for latent attention, whichever backend was chosen.
            return DeviceCapability(7, 5)

        @classmethod
        def check_and_update_config(cls, vllm_config):
            # vLLM's own CPU backend for latent attention lacks these.
            scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
            kept = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
            super().check_and_update_config(vllm_config)
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = kept
            vllm_config.compilation_config.custom_ops = ["none"]

    return InterpretedCpuPlatform
