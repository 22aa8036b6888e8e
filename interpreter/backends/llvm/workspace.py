"""The memory that one graph's native steps share."""

from math import prod
from typing import Any

import numpy as np

from microtwin.schema import Array, Shape
from microtwin.static_alloc import CACHE_LINE, align, aligned_bytes

_CHUNK_BYTES = 64 << 10


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


class Workspace:
    """Constants, and working memory that holds nothing from one step to the next."""

    def __init__(self) -> None:
        self.needed = 0
        """The bytes of working memory that the most demanding step needs."""
        self.constant_bytes = 0
        self.tables: dict[bytes, int] = {}
        """The address of each small constant, by its content."""
        self._memory = self._chunk = np.empty(0, np.uint8)
        self._chunk_address = self._taken = 0
        self._chunks: list[Array] = []

    def memory(self) -> Array:
        if len(self._memory) < self.needed:
            self._memory = aligned_bytes(self.needed)
        return self._memory

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Array, int]:
        """Return zeros that last as long as the workspace, and their address."""
        nbytes = align(prod(shape) * dtype.itemsize, CACHE_LINE)
        if self._taken + nbytes >= len(self._chunk):
            self._chunk, self._taken = aligned_bytes(max(nbytes, _CHUNK_BYTES)), 0
            self._chunk_address = address_of(self._chunk)
            self._chunks.append(self._chunk)
        start = self._taken
        self._taken += nbytes
        self.constant_bytes += nbytes
        return np.ndarray(shape, dtype, self._chunk, start), self._chunk_address + start
