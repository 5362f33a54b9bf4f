"""baracuda inside other libraries: `torch`, `transformers`, `vllm`, `flashinfer`, `distributed`. Each needs PyTorch."""
