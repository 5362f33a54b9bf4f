"""The ops around attention that a transformer needs to keep its activations on the device."""

from .api import embedding, rms_norm, rope, rope_table, silu_gate

__all__ = ["embedding", "rms_norm", "rope", "rope_table", "silu_gate"]
