"""Quantised weights: the formats of model files, repacked into the one family of layouts that kernels decode."""

from .encoding import Encoding
from .weight import Weight

__all__ = ["Encoding", "Weight"]
