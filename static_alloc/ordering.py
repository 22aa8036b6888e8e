"""Finding the order of operators whose peak of live bytes is lowest.

This is dynamic programming over the sets of operators that have run, and so exact, until there are
too many sets of one size. From there on it follows the most promising ones.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_WORK = 400_000
"""How many placements of a task to try. Counting work, not time, keeps the result repeatable."""
_WIDEST_BEAM = 400
_MOST_BRANCHES = 64


@dataclass(frozen=True, slots=True)
class OperatorTask:
    """An operator to schedule, named by its position in a valid order. Tensors have an index."""

    reads: frozenset[int]
    writes: frozenset[int]
    after: frozenset[int]
    """The tasks that must run before this one."""
    scratch: int = 0
    savings: Mapping[int, int] = field(default_factory=dict)
    """{input: the bytes that the output can share with it, if it dies here}"""


class _Path(NamedTuple):
    task: int
    before: "_Path | None"


class _State(NamedTuple):
    peak: int
    live: int
    done: int
    """A bit for each task."""
    ready: tuple[int, ...]
    path: _Path | None


def find_order(
    tasks: Sequence[OperatorTask],
    sizes: Mapping[int, int],
    lasting: Collection[int],
    effort: float = 1,
) -> list[int]:
    """Return an order with a lower peak than the given one has, or else the given one.

    Tensors that `sizes` leaves out take no room. The `lasting` ones never die.
    """
    schedule = _Schedule(tasks, sizes, lasting)
    given = list(range(len(tasks)))
    limit = schedule.peak(given)
    states, work = [schedule.start], int(_WORK * effort)
    for remaining in range(len(tasks), 0, -1):
        reached: dict[int, _State] = {}
        allowance = work // remaining
        for state in states:
            for successor in schedule.successors(state, limit):
                known = reached.get(successor.done)
                if known is None or successor.peak < known.peak:
                    reached[successor.done] = successor
            cost = min(len(state.ready), _MOST_BRANCHES)
            allowance, work = allowance - cost, work - cost
            if allowance <= 0 and reached:
                break
        if not reached:
            return given
        states = sorted(reached.values(), key=lambda state: state[:2])[:_WIDEST_BEAM]
    order, path = [], states[0].path
    while path:
        order.append(path.task)
        path = path.before
    return order[::-1]


class _Schedule:
    def __init__(
        self, tasks: Sequence[OperatorTask], sizes: Mapping[int, int], lasting: Collection[int]
    ) -> None:
        self._tasks, self._sizes = tasks, sizes
        self._followers: list[list[int]] = [[] for _ in tasks]
        self._readers: dict[int, list[int]] = {}
        """The readers of each tensor that can die, latest first, as that is likeliest to wait."""
        for index, task in reversed(list(enumerate(tasks))):
            for earlier in task.after:
                self._followers[earlier].append(index)
            for tensor in task.reads:
                if tensor in sizes and tensor not in lasting:
                    self._readers.setdefault(tensor, []).append(index)
        surviving = {*self._readers, *lasting}
        self._written = [self._total(task.writes) for task in tasks]
        self._added = [self._total(task.writes & surviving) for task in tasks]
        inputs = surviving - {tensor for task in tasks for tensor in task.writes}
        # Starting from what some task needs in any order makes more steps count as free.
        needs = (self._total(t.reads) + self._extra(i, t.reads) for i, t in enumerate(tasks))
        floor = max(needs, default=0)
        ready = tuple(index for index, task in enumerate(tasks) if not task.after)
        self.start = _State(floor, self._total(inputs), 0, ready, None)

    def peak(self, order: Sequence[int]) -> int:
        peak, live, done = self.start[:3]
        for index in order:
            done |= 1 << index
            load, live = self._run(index, live, done)
            peak = max(peak, load)
        return peak

    def successors(self, state: _State, limit: int) -> list[_State]:
        """Return the states one task further on whose peak stays under `limit`."""
        moves = []
        for index in state.ready[:_MOST_BRANCHES]:
            done = state.done | 1 << index
            load, live = self._run(index, state.live, done)
            peak = max(state.peak, load)
            if peak >= limit:
                continue
            if peak == state.peak and live <= state.live:
                # A task that raises neither figure is never better run later.
                return [self._advance(state, index, peak, live, done)]
            moves.append((index, peak, live, done))
        return [self._advance(state, *move) for move in moves]

    def _advance(self, state: _State, index: int, peak: int, live: int, done: int) -> _State:
        freed = [
            follower
            for follower in self._followers[index]
            if all(done >> earlier & 1 for earlier in self._tasks[follower].after)
        ]
        place = state.ready.index(index)
        ready = (*reversed(freed), *state.ready[:place], *state.ready[place + 1 :])
        return _State(peak, live, done, ready, _Path(index, state.path))

    def _run(self, index: int, live: int, done: int) -> tuple[int, int]:
        """Return the live bytes during a task and after it. `done` includes it."""
        dying = [
            tensor
            for tensor in self._tasks[index].reads
            if tensor in self._readers and all(done >> r & 1 for r in self._readers[tensor])
        ]
        return live + self._extra(index, dying), live + self._added[index] - self._total(dying)

    def _extra(self, index: int, dying: Collection[int]) -> int:
        task = self._tasks[index]
        saved = sum(task.savings.get(tensor, 0) for tensor in dying) if task.savings else 0
        return task.scratch + max(self._written[index] - saved, 0)

    def _total(self, tensors: Collection[int]) -> int:
        return sum(self._sizes.get(tensor, 0) for tensor in tensors)
