"""Packing as arithmetic: sizes, and the distances that pairs of buffers must keep.

Everything here counts in units of ALIGNMENT bytes, and names a buffer by its position.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from microtwin.static_alloc.buffers import ALIGNMENT, NEVER, Buffer, BufferKey, ScratchKey
from microtwin.static_alloc.contents import Contents, coincidence, duplicates

Offsets = list[int]


@dataclass(frozen=True, slots=True)
class Overlap:
    """Permission for an operator's output to share bytes with an input that dies there."""

    output: BufferKey
    source: BufferKey
    lead: int | None = None
    """The output must start at least this many bytes below the input. None: exactly on it."""


class Separation(NamedTuple):
    """Either `a` starts at least `a_above` higher than `b`, or `b` at least `b_above` than `a`."""

    a: int
    b: int
    a_above: int
    b_above: int


def units(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT)


class Problem:
    """`guarded` buffers must lie above every scratch buffer that is live with them."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        overlaps: Sequence[Overlap] = (),
        guarded: Collection[BufferKey] = (),
        contents: Contents | None = None,
    ) -> None:
        self.buffers = buffers
        self._contents = contents or {}
        self.sizes = [units(buffer.size) for buffer in buffers]
        position = {buffer.key: i for i, buffer in enumerate(buffers)}
        self.guarded = {position[key] for key in guarded if key in position}
        self._unreachable = sum(self.sizes) + 1
        self._leads = {
            (position[o.source], position[o.output]): None if o.lead is None else units(o.lead)
            for o in overlaps
            if o.source in position and o.output in position
        }

    def height(self, offsets: Offsets) -> int:
        return max((at + size for at, size in zip(offsets, self.sizes, strict=True)), default=0)

    @cached_property
    def loads(self) -> list[int]:
        """At each step, the least room that the live buffers can take."""
        changes = [0] * (max((buffer.last for buffer in self.buffers), default=0) + 2)

        def add(size: int, first: int, last: int) -> None:
            if last != NEVER and first <= last:
                changes[max(first, 0)] += size
                changes[last + 1] -= size

        for buffer, size in zip(self.buffers, self.sizes, strict=True):
            add(size, buffer.first, buffer.last)
        for size, first, last in duplicates(self.buffers, self._contents):
            add(-size, first, last)
        unshared = list(self.sizes)
        for (source, output), lead in self._leads.items():
            if self._coincidence(source, output) is not None:
                continue
            most = shared_size(self.sizes[output], self.sizes[source], lead)
            shared = min(most, unshared[output])
            unshared[output] -= shared
            last = min(self.buffers[source].last, self.buffers[output].last)
            add(-shared, self.buffers[output].first, last)
        return list(accumulate(changes[:-1]))

    @property
    def peak(self) -> int:
        """No plan is lower than this."""
        return max(self.loads + self.sizes)

    @cached_property
    def pair_count(self) -> int:
        """How many pairs are live together, counted without listing them."""
        starting: dict[int, int] = defaultdict(int)
        ending: dict[int, int] = defaultdict(int)
        for buffer in self.buffers:
            if buffer.last != NEVER:
                starting[buffer.first] += 1
                ending[buffer.last] += 1
        live = pairs = 0
        for step in sorted({*starting, *ending}):
            pairs += starting[step] * live + starting[step] * (starting[step] - 1) // 2
            live += starting[step] - ending[step]
        return pairs

    @cached_property
    def separations(self) -> list[Separation]:
        return [found for pair in self._live_pairs() for found in self._separate(*pair)]

    @cached_property
    def coincidences(self) -> dict[tuple[int, int], int]:
        """{(earlier, later): how far above the later one the earlier starts if they share}"""
        shifts = ((pair, self._coincidence(*pair)) for pair in self._live_pairs())
        in_place = {pair: 0 for pair, lead in self._leads.items() if lead is None}
        return in_place | {pair: shift for pair, shift in shifts if shift is not None}

    def _live_pairs(self) -> Iterator[tuple[int, int]]:
        buffers = self.buffers
        used = (i for i, buffer in enumerate(buffers) if buffer.last != NEVER and buffer.size)
        live: list[int] = []
        for later in sorted(used, key=lambda i: buffers[i].first):
            live = [i for i in live if buffers[i].last >= buffers[later].first]
            yield from ((earlier, later) for earlier in live)
            live.append(later)

    def _coincidence(self, a: int, b: int) -> int | None:
        first, second = (self._contents.get(self.buffers[i].key) for i in (a, b))
        return coincidence(first, second) if first and second else None

    def _separate(self, a: int, b: int) -> Iterator[Separation]:
        a_above, b_above = self.sizes[b], self.sizes[a]
        if a in self.guarded and isinstance(self.buffers[b].key, ScratchKey):
            b_above = self._unreachable
        if b in self.guarded and isinstance(self.buffers[a].key, ScratchKey):
            a_above = self._unreachable
        shift = self.coincidences.get((a, b))
        if shift is None:
            lead = self._leads.get((a, b), a_above)
            yield Separation(a, b, min(lead or 0, a_above), b_above)
        else:  # Together these two leave: apart, or at that one distance.
            yield Separation(a, b, shift, b_above)
            yield Separation(a, b, a_above, -shift)


def shared_size(output: int, source: int, lead: int | None) -> int:
    """The most that an output and its input, of these sizes, can have in common."""
    return max(min(output - (lead or 0), source, output), 0)
