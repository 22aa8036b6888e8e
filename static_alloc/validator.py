"""Checks a plan from any source. It shares no logic with the planners."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from microtwin.static_alloc.buffers import NEVER, Buffer, Plan


@dataclass(frozen=True, slots=True)
class Conflict:
    """Two buffers that hold the same bytes at the same step. `earlier` is written first."""

    earlier: Buffer
    later: Buffer
    distance: int
    """How far `later` starts below `earlier`."""

    def __str__(self) -> str:
        return f"{self.later.key} overlaps {self.earlier.key} at step {self.later.first}"


def find_conflicts(
    plan: Plan, excused: Callable[[Conflict], bool] = lambda conflict: False
) -> Iterator[Conflict]:
    """Yield the plan's conflicts in time order, less those that `excused` proves harmless."""
    live: list[tuple[Buffer, int]] = []
    placed = zip(plan.buffers, plan.offsets, strict=True)
    for buffer, start in sorted(placed, key=lambda pair: pair[0].first):
        if buffer.last == NEVER or not buffer.size:
            continue
        live = [(other, at) for other, at in live if other.last >= buffer.first]
        for other, at in live:
            if start < at + other.size and at < start + buffer.size:
                conflict = Conflict(other, buffer, at - start)
                if not excused(conflict):
                    yield conflict
        live.append((buffer, start))
