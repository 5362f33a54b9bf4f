"""baracuda inside other libraries: `torch`, `transformers`, `flashinfer` and `distributed`. Each needs PyTorch."""
