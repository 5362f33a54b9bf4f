"""The ops around attention that a transformer needs to keep its activations on the device."""

from .api import cast, embedding, rms_norm, rope, rope_table
from .elementwise import glu, silu_gate, soft_cap
from .matmul import linear

__all__ = ["cast", "embedding", "glu", "linear", "rms_norm", "rope", "rope_table", "silu_gate", "soft_cap"]
