"""TFLM's greedy planner, offset for offset."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from microtwin.static_alloc.buffers import Buffer, Plan, align


def lowest_gap(starts: NDArray[np.int64], ends: NDArray[np.int64], size: int) -> int:
    """The lowest offset at which `size` bytes avoid all of the given ranges."""
    if not len(starts):
        return 0
    order = starts.argsort(kind="stable")
    floors = np.concatenate(([0], np.maximum.accumulate(ends[order])))
    fits = starts[order] - floors[:-1] >= size
    return int(floors[fits.argmax() if fits.any() else -1])


def plan_greedy(buffers: Sequence[Buffer]) -> Plan:
    """Fixed buffers first, then the others by falling size, the later of two equal ones first."""
    order = sorted(
        range(len(buffers)),
        key=lambda i: (buffers[i].offset is None, -align(buffers[i].size), -i),
    )
    firsts = np.array([buffers[i].first for i in order], np.int32)
    lasts = np.array([buffers[i].last for i in order], np.int32)
    starts, ends = np.zeros((2, len(order)), np.int64)
    offsets = [0] * len(order)
    for placed, index in enumerate(order):
        buffer = buffers[index]
        offset = buffer.offset
        if offset is None:
            live = np.flatnonzero(
                (firsts[:placed] <= buffer.last) & (lasts[:placed] >= buffer.first)
            )
            offset = lowest_gap(starts[live], ends[live], align(buffer.size))
        offsets[index] = starts[placed] = offset
        ends[placed] = offset + align(buffer.size)
    return Plan(tuple(buffers), tuple(offsets))
