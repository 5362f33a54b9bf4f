"""Language models and a batching loop for them."""

from .checkpoint import Checkpoint
from .config import ModelConfig
from .engine import Engine
from .generation import Generation, Sampling
from .model import Model
from .scoring import logits
from .tokenizer import Tokenizer

__all__ = ["Checkpoint", "Engine", "Generation", "Model", "ModelConfig", "Sampling", "Tokenizer", "logits"]
