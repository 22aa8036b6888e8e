"""Checks a schedule by replaying it. It shares no arithmetic with the scheduler.

Every byte of a pretend arena remembers which byte of which tensor was last written to it, and
every read must find the byte that it expects.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from microtwin.codegen.memory.loops import Access, Loop, Storage
from microtwin.codegen.memory.planning import Schedule
from microtwin.schema import Array

_RUBBISH = -1


class InvalidSchedule(AssertionError):
    """A bug in the scheduler or in an emitter, never a fault of the model."""


def validate(schedule: Schedule, loops: Sequence[Loop], storages: Sequence[Storage]) -> None:
    """Raise unless each iteration runs once, in order, on intact rows that lie within the arena."""
    arena = np.full(schedule.size, _RUBBISH, np.int64)
    bases = dict(zip(storages, accumulate((s.nbytes for s in storages), initial=0), strict=False))

    def spans(storage: Storage, start: int, end: int, row: int) -> Iterator[tuple[Array, Array]]:
        """Yield the arena's bytes for a range of whole rows, each with what they should hold."""
        size = schedule.block_bytes[storage]
        while start < end:
            block, within = divmod(start, size)
            count = min(end - start, size - within)
            at = schedule.offsets[storage][block] + within
            _require(count % row == 0, f"a row of {storage.name} is not contiguous")
            _require(0 <= at <= len(arena) - count, f"{storage.name} lies outside the arena")
            _require(at % storage.alignment == 0, f"{storage.name} is misaligned")
            yield arena[at : at + count], np.arange(count) + (bases[storage] + start)
            start += count

    def touched(accesses: Sequence[Access], iteration: int) -> list[tuple[Array, Array]]:
        return [
            span
            for a in accesses
            for span in spans(
                a.storage,
                int(a.first[iteration]) * a.row_bytes,
                int(a.end[iteration]) * a.row_bytes,
                a.row_bytes,
            )
        ]

    for storage in storages:
        if storage.is_input or storage.initial is not None:
            for held, expected in spans(storage, 0, storage.nbytes, storage.nbytes):
                _require((held == _RUBBISH).all(), f"{storage.name} overlaps an input or state")
                held[:] = expected
    done = [0] * len(loops)
    for index, first, count, scratch in schedule.calls:
        loop = loops[index]
        _require(first == done[index], f"layer {index} skips or repeats a row")
        _require(scratch + loop.scratch <= len(arena), "scratch lies outside the arena")
        if loop.is_barrier:
            in_turn = done[:index] == [other.iterations for other in loops[:index]]
            _require(in_turn and not any(done[index + 1 :]), f"layer {index} is out of turn")
        done[index] += count
        for iteration in range(first, first + count):
            reads, writes = touched(loop.reads, iteration), touched(loop.writes, iteration)
            _require(all((a == b).all() for a, b in reads), f"layer {index} reads a lost row")
            for held, expected in writes:
                held[:] = expected
            arena[scratch : scratch + loop.scratch] = _RUBBISH
            intact = all((a == b).all() for a, b in reads + writes)
            _require(intact, f"the operands of layer {index} overlap")
    _require(done == [loop.iterations for loop in loops], "a layer does not run to its end")
    for storage in storages:
        if storage.is_output or storage.initial is not None:
            for held, expected in spans(storage, 0, storage.nbytes, storage.nbytes):
                _require((held == expected).all(), f"{storage.name} is lost by the end of the run")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidSchedule(message)
