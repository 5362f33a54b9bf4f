"""A pool of GPU buffers. Reusing buffers is what lets their bind groups be reused."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import wgpu

# An array's address is its buffer's serial number, shifted, plus its offset in bytes.
OFFSET_BITS = 48
OFFSET_MASK = (1 << OFFSET_BITS) - 1

_LARGEST_POOLED = 64 << 20
_POOL_BYTES = 512 << 20
# Buffers this small are not reused while unsubmitted work names them, so that filling one forces no submit.
_SMALL = 64 << 10
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_serials = itertools.count(1)


class Block:
    """One GPU buffer, with the cache keys of the bind groups that name it."""

    __slots__ = ("bound_in", "buffer", "serial", "size")

    def __init__(self, gpu: Any, size: int) -> None:
        self.buffer = gpu.create_buffer(size=size, usage=_USAGE)
        self.size = size
        self.serial = next(_serials)
        self.bound_in: set[Any] = set()


class Lease:
    """The owner of an array: its block goes back to the pool when the last view is dropped."""

    __slots__ = ("_returned", "block")

    def __init__(self, block: Block, returned: deque[Block]) -> None:
        self.block = block
        self._returned = returned

    def __del__(self) -> None:
        # The collector can run anywhere, so this only queues the block.
        self._returned.append(self.block)


class Pool:
    def __init__(self, gpu: Any, is_pending: Callable[[Block], bool], forget: Callable[[Block], None]) -> None:
        self._gpu = gpu
        self._is_pending = is_pending
        self._forget = forget
        self._returned: deque[Block] = deque()
        self._free: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._free_bytes = 0

    def lease(self, nbytes: int) -> Lease:
        self.collect()
        # Four sizes for each doubling waste at most a fifth.
        step = 16 if nbytes > _LARGEST_POOLED else max(256, 1 << max(nbytes.bit_length() - 3, 0))
        size = max(nbytes + -nbytes % step, 256)
        free = self._free.get(size)
        if free and not (size <= _SMALL and self._is_pending(free[0])):
            self._free_bytes -= size
            return Lease(free.popleft(), self._returned)
        return Lease(Block(self._gpu, size), self._returned)

    def collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            if block.size > _LARGEST_POOLED or self._free_bytes + block.size > _POOL_BYTES:
                self._forget(block)
            else:
                self._free[block.size].append(block)
                self._free_bytes += block.size

    def empty(self) -> None:
        self.collect()
        for free in self._free.values():
            while free:
                self._forget(free.pop())
        self._free_bytes = 0
