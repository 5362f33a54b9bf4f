"""Weights in safetensors files: floats, or quantised as one of the libraries stores them."""
