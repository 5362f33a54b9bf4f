"""The ops around attention that a transformer needs to keep its activations on the device."""

from .api import cast, embedding, rms_norm, rope, rope_table, silu_gate
from .matmul import linear

__all__ = ["cast", "embedding", "linear", "rms_norm", "rope", "rope_table", "silu_gate"]
