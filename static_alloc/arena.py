"""The two allocators: one byte array with planned offsets, and a heap that records its peak."""

import numpy as np
from numpy.typing import NDArray

from microtwin.static_alloc.buffers import BufferKey, Plan

Block = NDArray[np.uint8]

_CACHE_LINE = 64


class Arena:
    """One real byte array, so that a wrong plan corrupts results as it would on a chip."""

    def __init__(self, plan: Plan) -> None:
        size = plan.size
        storage = np.zeros(size + 2 * _CACHE_LINE, np.uint8)
        start = -storage.ctypes.data % _CACHE_LINE
        self.memory: Block = storage[start : start + size]
        self._blocks = {
            buffer.key: self.memory[offset : offset + buffer.size]
            for buffer, offset in zip(plan.buffers, plan.offsets, strict=True)
        }

    def block(self, key: BufferKey) -> Block:
        return self._blocks[key]


class Heap:
    """Counts exact bytes, with no alignment or bookkeeping, as onert-micro's estimate does."""

    def __init__(self) -> None:
        self.used = 0
        self.peak = 0

    def allocate(self, size: int) -> Block:
        self.used += size
        self.peak = max(self.peak, self.used)
        return np.zeros(size, np.uint8)

    def free(self, size: int) -> None:
        self.used -= size
