"""Which buffers hold the same bytes, and so may lie on each other.

Each unit of ALIGNMENT bytes that an operator computes has a number, and copies keep it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from microtwin.static_alloc.buffers import Buffer, BufferKey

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


def coincidence(a: Content, b: Content) -> int | None:
    """How far above `b` the buffer `a` starts when they agree wherever they overlap."""
    for at_a, run_a in _placed(a):
        for at_b, run_b in _placed(b):
            if run_a.start < run_b.stop and run_b.start < run_a.stop:
                shift = (at_b - run_b.start) - (at_a - run_a.start)
                start, stop = max(shift, 0), min(shift + sum(map(len, a)), sum(map(len, b)))
                if excerpt(a, start - shift, stop - shift) == excerpt(b, start, stop):
                    return shift
    return None


def duplicates(buffers: Sequence[Buffer], contents: Contents) -> Iterator[tuple[int, int, int]]:
    """(units, first step, last step) of each stretch that is live more than once."""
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
            yield stop - start, first, min(last, held_until)
            held_until = max(held_until, last)


def _placed(content: Content) -> Iterator[tuple[int, range]]:
    at = 0
    for run in content:
        yield at, run
        at += len(run)
