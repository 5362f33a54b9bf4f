"""GGUF files, presented as a Hugging Face checkpoint is: a config, tensors under transformers' names, a tokenizer."""
