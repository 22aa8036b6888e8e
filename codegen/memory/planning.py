"""From loops to a schedule: the calls in order, and an offset for every block of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from microtwin.codegen.memory.loops import Dataflow, Loop, Storage
from microtwin.codegen.memory.placement import Block, place_blocks
from microtwin.codegen.memory.runs import RunSearch
from microtwin.schema import Array
from microtwin.static_alloc import align

_WORD = 4
_SLACK = 0.85
"""A tensor stays in one piece if the live bytes then stay below this share of the budget."""


class Call(NamedTuple):
    """Consecutive iterations of one loop, and the offset of their scratch."""

    loop: int
    first: int
    iterations: int
    scratch: int


@dataclass(frozen=True, eq=False)
class Schedule:
    calls: list[Call]
    offsets: dict[Storage, list[int]]
    """Where each block of a storage lies in the arena."""
    block_bytes: dict[Storage, int]
    size: int
    """The arena's size in bytes, a multiple of 4."""
    cuts: list[int]
    """The loop at which each run starts, and then the number of loops."""
    live: list[int]
    """For each loop, the most bytes that are live while it executes."""


def plan_rows(
    loops: Sequence[Loop], storages: Sequence[Storage], ram: int | None = None
) -> Schedule:
    """Return the schedule with the shortest runs that fits `ram`, or else the smallest."""
    flow = Dataflow(loops, storages)
    search = RunSearch(flow)
    if ram is not None:
        budget = room = ram - sum(align(s.nbytes, 8) for s in storages if s.initial is not None)
        while found := search.within(budget):
            schedule = _place(flow, storages, search, found[0], room)
            if schedule.size <= ram:
                return schedule
            budget = found[1] - max(schedule.size - ram, found[1] // 50, 1)
    return _place(flow, storages, search, *search.smallest())


def _place(
    flow: Dataflow, storages: Sequence[Storage], search: RunSearch, cuts: list[int], budget: int
) -> Schedule:
    order = search.order(cuts)
    lives = _lifetimes(flow, order)
    live = np.array([flow.loops[loop].scratch for loop in order] + [0])
    for block in lives.values():
        _add_live(live, block, 1)
    peaks = np.zeros(len(flow.loops), np.int64)
    np.maximum.at(peaks, order, live[:-1])

    blocks: list[Block] = []
    spans: dict[Storage, slice] = {}
    block_bytes = {s: max(s.nbytes, 1) for s in storages}
    for storage, block in sorted(lives.items(), key=lambda item: item[0].nbytes):
        start = len(blocks)
        whole = Block(
            np.array([storage.nbytes]),
            block.first.min(None, keepdims=True),
            block.last.max(None, keepdims=True),
        )
        if _fits_whole(live, block, whole, budget * _SLACK):
            blocks.append(whole)
        else:
            block_bytes[storage] = flow.block_bytes[storage]
            count = -(-block_bytes[storage] // int(block.sizes[0]))
            for at in range(0, len(block.sizes), count):
                part = slice(at, at + count)
                blocks.append(Block(block.sizes[part], block.first[part], block.last[part]))
        spans[storage] = slice(start, len(blocks))

    calls, done, step = [], [0] * len(flow.loops), 0
    for loop, steps in groupby(order.tolist()):
        count, first, scratch = len(list(steps)), done[loop], flow.loops[loop].scratch
        done[loop] = min(first + count * flow.groups[loop], flow.loops[loop].iterations)
        calls.append(Call(loop, first, done[loop] - first, len(blocks) if scratch else -1))
        if scratch:
            blocks.append(Block(*np.array([[scratch], [step], [step + count - 1]])))
        step += count

    alignment = max([_WORD, *(storage.alignment for storage in storages)])
    placed, size = place_blocks(blocks, alignment, budget + budget // 100)
    offsets = {storage: placed[spans[storage]] if storage in spans else [0] for storage in storages}
    state = 0
    for storage in storages:
        if storage.initial is not None:
            offsets[storage] = [size + state]
            state += align(storage.nbytes, alignment)
    calls = [c._replace(scratch=placed[c.scratch] if c.scratch >= 0 else 0) for c in calls]
    return Schedule(
        calls, offsets, block_bytes, max(size + state, _WORD), cuts, (peaks + state).tolist()
    )


def _lifetimes(flow: Dataflow, order: Array) -> dict[Storage, Block]:
    """Return each storage's parts. Inputs are born at step -1, and outputs outlast every step."""
    steps = np.split(order.argsort(kind="stable"), np.cumsum(flow.steps)[:-1])
    lives = {
        storage: Block(
            sizes,
            np.full(len(sizes), -1),
            np.full(len(sizes), len(order) if storage.is_output else -1),
        )
        for storage, sizes in flow.part_sizes.items()
    }
    for loop, (reads, writes) in enumerate(zip(flow.reads, flow.writes, strict=True)):
        for use in writes:
            lives[use.storage].first[use.parts] = steps[loop][use.first]
        for use in reads + writes:
            last = lives[use.storage].last
            last[use.parts] = np.maximum(last[use.parts], steps[loop][use.last])
    return lives


def _add_live(live: Array, block: Block, sign: int) -> None:
    start, end = max(int(block.first.min()), 0), int(block.last.max()) + 1
    changes = np.zeros(end - start + 1, np.int64)
    np.add.at(changes, np.maximum(block.first, 0) - start, block.sizes)
    np.subtract.at(changes, block.last + 1 - start, block.sizes)
    live[start:end] += sign * changes.cumsum()[:-1]


def _fits_whole(live: Array, parts: Block, whole: Block, limit: float) -> bool:
    """Tell whether a storage may live as a whole within the limit, and if so count it in `live`."""
    _add_live(live, parts, -1)
    during = live[max(whole.first[0], 0) : whole.last[0] + 1]
    fits = bool(during.max(initial=0) + whole.sizes[0] <= limit)
    _add_live(live, whole if fits else parts, 1)
    return fits
