"""The packing problem: sizes, and the distances that pairs of buffers must keep.

Everything here counts in units of ALIGNMENT bytes, and names a buffer by its position. Buffers
that hold the same bytes may alias: each computed unit has a number, which its copies keep.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from microtwin.static_alloc.buffers import (
    ALIGNMENT,
    NEVER,
    Buffer,
    BufferKey,
    ScratchKey,
    step_totals,
)

Content = tuple[range, ...]
"""The numbers of a buffer's units, in order."""
Contents = Mapping[BufferKey, Content]


def joined(runs: Iterable[range]) -> Content:
    found: list[range] = []
    for run in filter(None, runs):
        if found and found[-1].stop == run.start:
            run = range(found.pop().start, run.stop)
        found.append(run)
    return tuple(found)


def excerpt(content: Content, start: int, stop: int) -> Content:
    return joined(run[max(start - at, 0) : max(stop - at, 0)] for at, run in _placed(content))


def _alias_offset(a: Content, b: Content) -> int | None:
    """Return how far above `b` the buffer `a` must start for their shared bytes to agree."""
    for at_a, run_a in _placed(a):
        for at_b, run_b in _placed(b):
            if run_a.start < run_b.stop and run_b.start < run_a.stop:
                shift = (at_b - run_b.start) - (at_a - run_a.start)
                start, stop = max(shift, 0), min(shift + sum(map(len, a)), sum(map(len, b)))
                if excerpt(a, start - shift, stop - shift) == excerpt(b, start, stop):
                    return shift
    return None


def _duplicates(buffers: Sequence[Buffer], contents: Contents) -> Iterator[tuple[int, int, int]]:
    """Yield (-units, first step, last step) for each stretch that is live more than once."""
    starting: dict[int, list[tuple[int, int, int]]] = {}
    for buffer in buffers:
        for run in contents.get(buffer.key, ()):
            starting.setdefault(run.start, []).append((buffer.first, buffer.last, run.stop))
            starting.setdefault(run.stop, [])
    holders: list[tuple[int, int, int]] = []
    for start, stop in pairwise(sorted(starting)):
        holders = sorted([holder for holder in holders if holder[2] > start] + starting[start])
        held_until = -1
        for first, last, _ in holders:
            yield start - stop, first, min(last, held_until)
            held_until = max(held_until, last)


def _placed(content: Content) -> Iterator[tuple[int, range]]:
    at = 0
    for run in content:
        yield at, run
        at += len(run)


Offsets = list[int]


@dataclass(frozen=True, slots=True)
class Overlap:
    """Permission for an operator's output to share bytes with an input that dies there."""

    output: BufferKey
    source: BufferKey
    safe_offset: int | None = None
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
    """Buffers to pack. The `guarded` ones must lie above every scratch buffer live with them."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        overlaps: Sequence[Overlap] = (),
        guarded: Collection[BufferKey] = (),
        contents: Contents | None = None,
    ) -> None:
        self.buffers = buffers
        self.contents = contents or {}
        self.sizes = [units(buffer.size) for buffer in buffers]
        position = {buffer.key: i for i, buffer in enumerate(buffers)}
        self.guarded = {position[key] for key in guarded if key in position}
        self._unreachable = sum(self.sizes) + 1
        self._safe_offsets = {
            (position[o.source], position[o.output]): o.safe_offset and units(o.safe_offset)
            for o in overlaps
            if o.source in position and o.output in position
        }

    def height(self, offsets: Offsets) -> int:
        return max((at + size for at, size in zip(offsets, self.sizes, strict=True)), default=0)

    @cached_property
    def loads(self) -> list[int]:
        """The least room that the live buffers can take, at each step."""
        spans = [(size, b.first, b.last) for b, size in zip(self.buffers, self.sizes, strict=True)]
        spans += _duplicates(self.buffers, self.contents)
        unshared = list(self.sizes)
        for (source, output), safe_offset in self._safe_offsets.items():
            if self._alias_offset(source, output) is not None:
                continue
            most = shared_size(self.sizes[output], self.sizes[source], safe_offset)
            shared = min(most, unshared[output])
            unshared[output] -= shared
            last = min(self.buffers[source].last, self.buffers[output].last)
            spans.append((-shared, self.buffers[output].first, last))
        return step_totals(spans, self.buffers)

    @property
    def peak(self) -> int:
        """The lower bound on the height of any plan."""
        return max(self.loads + self.sizes)

    @cached_property
    def pair_count(self) -> int:
        """How many pairs are live together, counted without listing them."""
        used = [buffer for buffer in self.buffers if buffer.last != NEVER]
        firsts, lasts = sorted(b.first for b in used), sorted(b.last for b in used)
        return sum(earlier - bisect_left(lasts, first) for earlier, first in enumerate(firsts))

    @cached_property
    def barred(self) -> list[list[tuple[int, int, int]]]:
        """For each buffer, the others, each with the open range of distances that it forbids."""
        barred: list[list[tuple[int, int, int]]] = [[] for _ in self.sizes]
        for a, b, a_above, b_above in self.separations:
            barred[a].append((b, -b_above, a_above))
            barred[b].append((a, -a_above, b_above))
        return barred

    @cached_property
    def separations(self) -> list[Separation]:
        return [found for pair in self._live_pairs() for found in self._separate(*pair)]

    @cached_property
    def alias_offsets(self) -> dict[tuple[int, int], int]:
        """For each (earlier, later) pair that may alias, how far above the earlier one starts."""
        shifts = ((pair, self._alias_offset(*pair)) for pair in self._live_pairs())
        in_place = {pair: 0 for pair, offset in self._safe_offsets.items() if offset is None}
        return in_place | {pair: shift for pair, shift in shifts if shift is not None}

    def _live_pairs(self) -> Iterator[tuple[int, int]]:
        buffers = self.buffers
        used = (i for i, buffer in enumerate(buffers) if buffer.last != NEVER and buffer.size)
        live: list[int] = []
        for later in sorted(used, key=lambda i: buffers[i].first):
            live = [i for i in live if buffers[i].last >= buffers[later].first]
            yield from ((earlier, later) for earlier in live)
            live.append(later)

    def _alias_offset(self, a: int, b: int) -> int | None:
        first, second = (self.contents.get(self.buffers[i].key) for i in (a, b))
        return _alias_offset(first, second) if first and second else None

    def _separate(self, a: int, b: int) -> Iterator[Separation]:
        a_above, b_above = self.sizes[b], self.sizes[a]
        if a in self.guarded and isinstance(self.buffers[b].key, ScratchKey):
            b_above = self._unreachable
        if b in self.guarded and isinstance(self.buffers[a].key, ScratchKey):
            a_above = self._unreachable
        shift = self.alias_offsets.get((a, b))
        if shift is None:
            safe_offset = self._safe_offsets.get((a, b), a_above)
            yield Separation(a, b, min(safe_offset or 0, a_above), b_above)
        else:  # Together these two leave: apart, or at that one distance.
            yield Separation(a, b, shift, b_above)
            yield Separation(a, b, a_above, -shift)


def shared_size(output: int, source: int, safe_offset: int | None) -> int:
    """Return the most that an output and its input, of these sizes, can have in common."""
    return max(min(output - (safe_offset or 0), source, output), 0)
