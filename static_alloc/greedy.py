"""TFLM's greedy planner, offset for offset."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from microtwin.static_alloc.buffers import Buffer, Plan, align

_GROUP = 128
_FEW = 32
"""Up to this many ranges, a loop is faster than NumPy's calls."""


def lowest_gap(starts: NDArray[np.int64], ends: NDArray[np.int64], size: int) -> int:
    """Return the lowest offset at which `size` bytes avoid all of the given ranges."""
    if len(starts) <= _FEW:
        floor = 0
        for start, end in sorted(zip(starts.tolist(), ends.tolist(), strict=True)):
            if start - floor >= size:
                break
            floor = max(floor, end)
        return floor
    order = starts.argsort(kind="stable")
    floors = np.concatenate(([0], np.maximum.accumulate(ends[order])))
    fits = starts[order] - floors[:-1] >= size
    return int(floors[fits.argmax() if fits.any() else -1])


class _Neighbours:
    """Finds the buffers that are live with a given one, without scanning all of them each time.

    Buffers with similar lifetimes form a group, which scans once for all that any member can meet.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._firsts = np.array([buffer.first for buffer in buffers], np.int32)
        self._lasts = np.array([buffer.last for buffer in buffers], np.int32)
        is_long = self._lasts - self._firsts > _GROUP
        by_time = np.lexsort((self._firsts, is_long))
        self._groups: list[int] = (by_time.argsort() // _GROUP).tolist()
        self._candidates = []
        for start in range(0, len(buffers), _GROUP):
            members = by_time[start : start + _GROUP]
            first, last = self._firsts[members].min(), self._lasts[members].max()
            self._candidates.append(np.flatnonzero((self._firsts <= last) & (self._lasts >= first)))

    def before(self, index: int) -> NDArray[np.intp]:
        """Return the buffers ahead of this one in the sequence that are live with it."""
        found = self._candidates[self._groups[index]]
        found = found[: found.searchsorted(index)]
        meets = self._firsts[found] <= self._lasts[index]
        meets &= self._lasts[found] >= self._firsts[index]
        return found.compress(meets)


def plan_greedy(buffers: Sequence[Buffer]) -> Plan:
    """Plan as TFLM does: fixed buffers first, then by falling size, later ones before earlier."""
    order = sorted(
        range(len(buffers)), key=lambda i: (buffers[i].offset is None, -align(buffers[i].size), -i)
    )
    neighbours = _Neighbours([buffers[i] for i in order])
    starts, ends = np.zeros((2, len(order)), np.int64)
    offsets = [0] * len(order)
    for placed, index in enumerate(order):
        buffer = buffers[index]
        offset = buffer.offset
        if offset is None:
            live = neighbours.before(placed)
            offset = lowest_gap(starts[live], ends[live], align(buffer.size))
        offsets[index] = starts[placed] = offset
        ends[placed] = offset + align(buffer.size)
    return Plan(tuple(buffers), tuple(offsets))
