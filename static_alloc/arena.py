"""The arena: one byte array with planned offsets."""

import numpy as np

from microtwin.schema import Array
from microtwin.static_alloc.buffers import Plan

CACHE_LINE = 64


def aligned_bytes(count: int) -> Array:
    """Return zeros that start on a cache line."""
    storage = np.zeros(count + 2 * CACHE_LINE, np.uint8)
    start = -storage.ctypes.data % CACHE_LINE
    return storage[start : start + count]


class Arena:
    """One real byte array, so that a wrong plan corrupts results as it would on a chip."""

    def __init__(self, plan: Plan) -> None:
        self.memory = aligned_bytes(plan.size)
        self.blocks = {
            buffer.key: self.memory[offset : offset + buffer.size]
            for buffer, offset in zip(plan.buffers, plan.offsets, strict=True)
        }
