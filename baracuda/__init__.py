"""LLM inference kernels for CUDA and WebGPU."""
