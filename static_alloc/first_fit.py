"""Quick plans: each buffer in turn takes the lowest offset that the placed ones allow."""

import random
from collections.abc import Callable, Iterator, Sequence

from microtwin.static_alloc.problem import Offsets, Problem

_WORK = 600_000
"""Separations looked at while promoting buffers. Counting work, not time, keeps it repeatable."""
_ROUNDS = 150


class FirstFit:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._barred: list[list[tuple[int, int, int]]] = [[] for _ in problem.sizes]
        """For each buffer: another one, and the open range around its offset that is barred."""
        for a, b, a_above, b_above in problem.separations:
            self._barred[a].append((b, -b_above, a_above))
            self._barred[b].append((a, -a_above, b_above))

    def place(self, order: Sequence[int]) -> Offsets:
        offsets = [-1] * len(order)
        for index in order:
            ranges = [
                (at + low, at + high)
                for other, low, high in self._barred[index]
                if (at := offsets[other]) >= 0
            ]
            offset = 0
            for low, high in sorted(ranges):
                if offset <= low:
                    break
                if high > offset:
                    offset = high
            offsets[index] = offset
        return offsets

    def plans(self, target: int, effort: float) -> Iterator[Offsets]:
        """Plans from several orders, then from moving up the buffers that end above `target`."""
        tried = []
        for order in self._orders():
            offsets = self.place(order)
            tried.append((self._excess(offsets, target), order, offsets))
            yield offsets
        excess, order, offsets = min(tried)
        sizes, draw = self.problem.sizes, random.Random(0).random
        rounds = min(_ROUNDS, _WORK // (len(self.problem.separations) + len(sizes)))
        for _ in range(int(rounds * effort)):
            rank = {
                index: place * (draw() if offsets[index] + sizes[index] > target else 1)
                for place, index in enumerate(order)
            }
            promoted = sorted(order, key=rank.__getitem__)
            placed = self.place(promoted)
            yield placed
            # Taking a worse order now and then is the way out of a local minimum.
            if (found := self._excess(placed, target)) <= excess or draw() < 0.2:
                excess, order, offsets = found, promoted, placed

    def _excess(self, offsets: Offsets, target: int) -> int:
        ends = (at + size for at, size in zip(offsets, self.problem.sizes, strict=True))
        return sum(end - target for end in ends if end > target)

    def _orders(self) -> Iterator[list[int]]:
        problem = self.problem
        buffers, sizes = problem.buffers, problem.sizes
        spans = [buffer.last - buffer.first + 1 for buffer in buffers]
        keys: list[Callable[[int], tuple[int, ...]]] = [
            lambda i: (-sizes[i], buffers[i].first),
            lambda i: (-buffers[i].last, -sizes[i]),
            lambda i: (-spans[i], -sizes[i]),
            lambda i: (-spans[i] * sizes[i],),
            lambda i: (buffers[i].first, -sizes[i]),
        ]
        for key in keys:
            order = sorted(range(len(buffers)), key=key)
            yield sorted(order, key=problem.guarded.__contains__)
