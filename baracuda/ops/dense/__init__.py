"""The ops around attention that a transformer needs to keep its activations on the device."""

from ..moe import linear
from .api import cast, embedding, rms_norm, rope, rope_table, silu_gate

__all__ = ["cast", "embedding", "linear", "rms_norm", "rope", "rope_table", "silu_gate"]
