"""The paged KV cache, and the block manager and scheduler on top of it."""

from .cache import CacheStats, PagedKVCache
from .defrag import Defragmentation
from .journal import atomic
from .manager import BlockManager
from .requests import Request, SchedulerCounts, Step
from .scheduler import ContinuousBatchScheduler
from .slots import Slots

__all__ = [
    "BlockManager",
    "CacheStats",
    "ContinuousBatchScheduler",
    "Defragmentation",
    "PagedKVCache",
    "Request",
    "SchedulerCounts",
    "Slots",
    "Step",
    "atomic",
]
