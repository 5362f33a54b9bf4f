"""Writing keys and values into pages, and moving them about."""

from .append import AppendPlan, append_kv

__all__ = ["AppendPlan", "append_kv"]
