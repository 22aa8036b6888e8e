"""What the scheduler knows of a layer: the rows that each iteration of its loop touches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import gcd, lcm

import numpy as np

from microtwin.schema import Array

_MOST_PARTS = 384
_FEWEST_BYTES = 32
"""Rows are scheduled and placed in groups if they are more or smaller than this, since every step
and every offset takes flash."""


@dataclass(eq=False)
class Storage:
    """The bytes of a tensor, and of the tensors that only reshape it."""

    name: str
    nbytes: int
    alignment: int = 1
    is_input: bool = False
    """Whether the caller fills it before the run."""
    is_output: bool = False
    initial: bytes | None = None
    """Set for state, which lasts from run to run: its contents after a reset."""


@dataclass(frozen=True, eq=False)
class Access:
    """Iteration i touches the rows from `first[i]` up to `end[i]`. Each row must be contiguous."""

    storage: Storage
    row_bytes: int
    first: Array
    end: Array


@dataclass(eq=False)
class Loop:
    """A layer's iterations, which run in order. No other loop writes what it writes, but state."""

    iterations: int = 1
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    scratch: int = 0
    """Bytes that last for one iteration."""
    is_barrier: bool = False
    """Whether all earlier loops must end before it starts, and no later one may start before it
    ends. That holds for a loop that touches state or may end the run."""


@dataclass(frozen=True, eq=False)
class Use:
    """The first and last step of one loop that touch each of the listed parts of a storage."""

    storage: Storage
    parts: Array
    first: Array
    last: Array


class Dataflow:
    """The loops, with storages divided into parts and iterations grouped into steps.

    A part has one lifetime. A block is a whole number of parts, and of every loop's rows, and is
    what gets an offset.
    """

    def __init__(self, loops: Sequence[Loop], storages: Sequence[Storage]) -> None:
        self.loops = loops
        self.storages = [s for s in storages if s.initial is None and s.nbytes]
        rows = defaultdict(list)
        for loop in loops:
            for access in (*loop.reads, *loop.writes):
                rows[access.storage].append(access.row_bytes)
        self.part_sizes: dict[Storage, Array] = {}
        self.block_bytes: dict[Storage, int] = {}
        for storage in self.storages:
            size, part = storage.nbytes, gcd(storage.nbytes, *rows[storage])
            part *= _group(size // part, part)
            self.part_sizes[storage] = np.minimum(size - np.arange(0, size, part), part)
            whole = storage.is_input or storage.is_output
            self.block_bytes[storage] = size if whole else min(lcm(part, *rows[storage]), size)
        self.groups = [
            _group(loop.iterations, max((a.row_bytes for a in loop.reads + loop.writes), default=1))
            for loop in loops
        ]
        """How many iterations make a step, for each loop."""
        pairs = list(zip(loops, self.groups, strict=True))
        self.steps = [-(-loop.iterations // group) for loop, group in pairs]
        self.reads = [self._uses(loop.reads, group) for loop, group in pairs]
        self.writes = [self._uses(loop.writes, group) for loop, group in pairs]

    def _uses(self, accesses: Sequence[Access], group: int) -> list[Use]:
        uses = []
        for access in accesses:
            if (sizes := self.part_sizes.get(access.storage)) is None:
                continue
            (active,) = np.nonzero(access.first < access.end)
            starts = access.first[active] * access.row_bytes // sizes[0]
            counts = -(-access.end[active] * access.row_bytes // sizes[0]) - starts
            parts, steps = ranges(starts, counts), np.repeat(active // group, counts)
            touched, first = np.unique(parts, return_index=True)
            _, last = np.unique(parts[::-1], return_index=True)
            uses.append(Use(access.storage, touched, steps[first], steps[::-1][last]))
        return uses


def ranges(starts: Array, counts: Array) -> Array:
    """Return `range(start, start + count)` for each pair, joined into one array."""
    return np.asarray(
        np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    )


def _group(count: int, nbytes: int) -> int:
    """Return how many rows to take together. A power of two needs no division on the chip."""
    group = 1
    while group < count and (count > group * _MOST_PARTS or group * nbytes < _FEWEST_BYTES):
        group *= 2
    return group
