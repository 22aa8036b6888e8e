"""Deciding beforehand which buffers lie on each other, so that each such group moves as one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from microtwin.static_alloc.buffers import ALIGNMENT
from microtwin.static_alloc.problem import Offsets, Problem, Separation

_LEAST_RATIO = 2.5
"""Of a host's size to its guest's."""
_LEAST_SHARE = 0.2
"""Of the peak, for a host."""


class TiedProblem(Problem):
    """Its buffers are the groups. A plan for it is one for the loose problem, but not vice versa.

    Only small pieces are tied into large hosts. A search is slow to find that for each of many
    pieces, but it chooses better than any rule whether a few large ones should be copied.
    """

    def __init__(self, loose: Problem) -> None:
        self._loose = loose
        count = len(loose.sizes)
        self._leader, self._offset = list(range(count)), [0] * count
        self._members = {index: [index] for index in range(count)}
        self._barred: list[list[tuple[int, int, int]]] = [[] for _ in range(count)]
        for a, b, a_above, b_above in loose.separations:
            self._barred[a].append((b, -b_above, a_above))
            self._barred[b].append((a, -a_above, b_above))
        sizes, least_host = loose.sizes, _LEAST_SHARE * loose.peak
        ties = [
            (guest, host, shift)
            for (a, b), a_above in loose.coincidences.items()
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
        super().__init__(
            groups, guarded=[loose.buffers[self._leader[i]].key for i in loose.guarded]
        )

    def loosened(self, offsets: Offsets) -> Offsets:
        pairs = zip(self._leader, self._offset, strict=True)
        return [offsets[self._group[leader]] + offset for leader, offset in pairs]

    @cached_property
    def separations(self) -> list[Separation]:
        barred = defaultdict(list)
        for a, ranges in enumerate(self._barred):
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
            for other, low, high in self._barred[member]
            if self._leader[other] == leader
        ):
            return
        for member in self._members.pop(joining):
            self._leader[member] = leader
            self._offset[member] += start
            self._members[leader].append(member)


def _merged(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Open ranges: two that only touch leave the point between them free."""
    (low, high), *others = sorted(ranges)
    for start, stop in others:
        if start >= high:
            yield low, high
            low = start
        high = max(high, stop)
    yield low, high
