"""The paged KV cache, and the block manager and scheduler on top of it."""

from .cache import CacheStats, PagedKVCache
from .defrag import Defragmentation
from .journal import atomic
from .layers import KVLayer, StateLayer
from .manager import BlockManager
from .requests import Request, SchedulerCounts, Step
from .scheduler import ContinuousBatchScheduler
from .slots import Slots, StateRows, WindowPages

__all__ = [
    "BlockManager",
    "CacheStats",
    "ContinuousBatchScheduler",
    "Defragmentation",
    "KVLayer",
    "PagedKVCache",
    "Request",
    "SchedulerCounts",
    "Slots",
    "StateLayer",
    "StateRows",
    "Step",
    "WindowPages",
    "atomic",
]
