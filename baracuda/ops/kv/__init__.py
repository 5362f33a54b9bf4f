"""Writing keys and values into pages, and moving them about."""

from .append import append_kv
from .plan import AppendPlan

__all__ = ["AppendPlan", "append_kv"]
