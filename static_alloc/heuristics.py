"""Quick plans: first fit in several orders, and tying aliases into groups that move as one."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from microtwin.static_alloc.buffers import ALIGNMENT
from microtwin.static_alloc.problem import Offsets, Problem, Separation

_WORK = 600_000
"""The most separations to look at. Counting work, not time, keeps the result repeatable."""
_ROUNDS = 150


def first_fit_plans(problem: Problem, target: int, effort: float) -> Iterator[Offsets]:
    """Yield plans from several orders, then from promoting the buffers that end above `target`."""
    sizes, draw = problem.sizes, random.Random(0).random

    def overshoot(offsets: Offsets) -> int:
        return sum(max(at + size - target, 0) for at, size in zip(offsets, sizes, strict=True))

    tried = []
    for order in _orders(problem):
        yield (offsets := _first_fit(problem, order))
        tried.append((overshoot(offsets), order, offsets))
    excess, order, offsets = min(tried)
    rounds = min(_ROUNDS, _WORK // (len(problem.separations) + len(sizes)))
    for _ in range(int(rounds * effort)):
        rank = {
            index: place * (draw() if offsets[index] + sizes[index] > target else 1)
            for place, index in enumerate(order)
        }
        promoted = sorted(order, key=rank.__getitem__)
        yield (placed := _first_fit(problem, promoted))
        # Taking a worse order now and then is the way out of a local minimum.
        if (found := overshoot(placed)) <= excess or draw() < 0.2:
            excess, order, offsets = found, promoted, placed


def _first_fit(problem: Problem, order: Sequence[int]) -> Offsets:
    """Give each buffer in turn the lowest offset that the placed ones allow."""
    offsets = [-1] * len(order)
    for index in order:
        barred, offset = problem.barred[index], 0
        ranges = [(at + low, at + high) for i, low, high in barred if (at := offsets[i]) >= 0]
        for low, high in sorted(ranges):
            if offset <= low:
                break
            if high > offset:
                offset = high
        offsets[index] = offset
    return offsets


def _orders(problem: Problem) -> Iterator[list[int]]:
    keys = [
        ((-size, b.first), (-b.last, -size), (-span, -size), (-span * size,), (b.first, -size))
        for b, size in zip(problem.buffers, problem.sizes, strict=True)
        for span in [b.last - b.first + 1]
    ]
    for column in zip(*keys, strict=True):
        order = sorted(range(len(keys)), key=column.__getitem__)
        yield sorted(order, key=problem.guarded.__contains__)


_LEAST_RATIO = 2.5
"""How many times larger than its guest a host must be."""
_LEAST_SHARE = 0.2
"""The share of the peak that a host must take."""


class TiedProblem(Problem):
    """A problem whose buffers are groups of aliases. Its plans also solve the loose problem.

    Only small guests are tied into large hosts. A search is slow to find that for each of many
    guests, but it chooses better than any rule whether a few large ones should be copied.
    """

    def __init__(self, loose: Problem) -> None:
        self._loose = loose
        count = len(loose.sizes)
        self._leader, self._offset = list(range(count)), [0] * count
        self._members = {index: [index] for index in range(count)}
        sizes, least_host = loose.sizes, _LEAST_SHARE * loose.peak
        ties = [
            (guest, host, shift)
            for (a, b), a_above in loose.alias_offsets.items()
            for guest, host, shift in ((a, b, a_above), (b, a, -a_above))
            if sizes[host] >= max(_LEAST_RATIO * sizes[guest], least_host)
        ]
        for tie in sorted(ties, key=lambda tie: -sizes[tie[1]]):
            self._tie(*tie)
        self._group = {leader: group for group, leader in enumerate(self._members)}
        groups = [
            replace(
                loose.buffers[leader],
                size=loose.sizes[leader] * ALIGNMENT,
                first=min(loose.buffers[i].first for i in members),
                last=max(loose.buffers[i].last for i in members),
            )
            for leader, members in self._members.items()
        ]
        guarded = [loose.buffers[self._leader[i]].key for i in loose.guarded]
        super().__init__(groups, guarded=guarded)

    def loosened(self, offsets: Offsets) -> Offsets:
        pairs = zip(self._leader, self._offset, strict=True)
        return [offsets[self._group[leader]] + offset for leader, offset in pairs]

    @cached_property
    def separations(self) -> list[Separation]:
        barred = defaultdict(list)
        for a, ranges in enumerate(self._loose.barred):
            for b, low, high in ranges:
                groups = self._group[self._leader[a]], self._group[self._leader[b]]
                if groups[0] < groups[1]:
                    inner = self._offset[a] - self._offset[b]
                    barred[groups].append((low - inner, high - inner))
        return [
            Separation(*groups, high, -low)
            for groups, ranges in barred.items()
            for low, high in _merged(ranges)
        ]

    def _tie(self, guest: int, host: int, shift: int) -> None:
        """Move the guest's group into the host's, `shift` above the host, if it fits there."""
        joining, leader, sizes = self._leader[guest], self._leader[host], self._loose.sizes
        start = self._offset[host] + shift - self._offset[guest]
        if joining == leader or not 0 <= start <= sizes[leader] - sizes[joining]:
            return
        if any(
            low < start + self._offset[member] - self._offset[other] < high
            for member in self._members[joining]
            for other, low, high in self._loose.barred[member]
            if self._leader[other] == leader
        ):
            return
        for member in self._members.pop(joining):
            self._leader[member] = leader
            self._offset[member] += start
            self._members[leader].append(member)


def _merged(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Merge open ranges. Two that only touch leave the point between them free."""
    (low, high), *others = sorted(ranges)
    for start, stop in others:
        if start >= high:
            yield low, high
            low = start
        high = max(high, stop)
    yield low, high
