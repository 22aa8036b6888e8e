"""Calls of kernels as data, and the memory that one graph's native steps share.

A descriptor is a row of int64: the kernel's address, the row's length in bytes, then the fields.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.core.node import Node
from microtwin.schema import Array, Shape
from microtwin.static_alloc import align

CACHE_LINE = 64

_CHUNK_BYTES = 64 << 10
HEADER_WORDS = 2


def aligned_bytes(count: int) -> Array:
    storage = np.zeros(count + CACHE_LINE, np.uint8)
    start = -address_of(storage) % CACHE_LINE
    return storage[start : start + count]


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


class Workspace:
    """Constants, and working memory that holds nothing from one step to the next."""

    def __init__(self) -> None:
        self.needed = 0
        """The working bytes."""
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


@dataclass(slots=True, eq=False)
class Descriptors:
    """One node's. Some fields still lack the address of an operand."""

    isa: Isa
    words: list[int]
    pending: dict[int, int]
    """For those fields, what each points into: an index into inputs, outputs and workspace."""
    sizes: list[int]
    """The bytes of each input and output, on which the proofs of all accesses rest."""
    workspace: Workspace
    resident: list[Array]
    """What else they point into."""
    multiply_adds: int
    for_samples: Callable[[int], Descriptors | None] | None
    """Lowers the node again for stacks of that many samples, if that shares work among them."""
    after: Callable[[Node], Descriptors | None] | None
    """Lowers the node again, if it can do better when that one runs natively just before."""


Bound = tuple[Descriptors, list[Array]]
"""With the inputs and outputs."""


def link_table(steps: Sequence[Bound], working: Array) -> Array:
    """Return the descriptors in order, and a zero after them."""
    table, working_address = [], address_of(working)
    for step, operands in steps:
        assert [x.nbytes if x.flags.c_contiguous else -1 for x in operands] == step.sizes
        words, addresses = step.words.copy(), {len(operands): working_address}
        for position, slot in step.pending.items():
            if slot not in addresses:
                addresses[slot] = address_of(operands[slot])
            words[position] += addresses[slot]
        table += words
    return np.array([*table, 0], np.int64)
