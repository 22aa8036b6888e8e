"""Whether the buffers fit under a given height: a backtracking search with bounds propagation.

Deciding a separation says which of two buffers lies above the other. The decisions so far give
each buffer a lowest and a highest offset. Once the lowest offsets break no separation, they are a
plan. Unlike first fit, this can lift a placed buffer, which a chain of overlaps needs: each output
starts a little below its input, so the first must leave room for all the rest.
"""

from enum import Enum

import numpy as np

from microtwin.static_alloc.problem import Offsets, Problem

_OPEN = -1
_FIRST_RESTART = 20
_RESTART_GROWTH = 1.3
_SEPARATIONS_PER_WORK = 16
"""NumPy scans this many in the time of one step in Python."""


class NoPlan(Enum):
    IMPOSSIBLE = "proved"
    GAVE_UP = "out of work"


class BacktrackingSearch:
    """Each choice, numbered 2 * separation + side, puts `upper` at least `gap` above `lower`."""

    def __init__(self, problem: Problem) -> None:
        self._sizes = problem.sizes
        self._choices = [
            choice
            for a, b, a_above, b_above in problem.separations
            for choice in ((a, b, a_above), (b, a, b_above))
        ]
        self._columns = np.array(problem.separations, np.int64).reshape(-1, 4).T.copy()
        self._as_upper: list[list[tuple[int, int, int]]] = [[] for _ in self._sizes]
        self._as_lower: list[list[tuple[int, int, int]]] = [[] for _ in self._sizes]
        for choice, (upper, lower, gap) in enumerate(self._choices):
            self._as_upper[upper].append((choice, lower, gap))
            self._as_lower[lower].append((choice, upper, gap))
        self._failures = np.ones(len(self._sizes))
        """Each buffer's dead ends. Those with many are decided first, also at the next height."""
        self.work = 0
        """The steps so far. Counting them, not time, keeps the result repeatable."""
        self._low: list[int] = []
        self._high: list[int] = []
        self._decided: list[int] = []
        self._trail: list[tuple[list[int], int, int]] = []

    def fit(self, height: int, work: int) -> Offsets | NoPlan:
        limit = self.work + work
        self._low = [0] * len(self._sizes)
        self._high = [height - size for size in self._sizes]
        self._decided = [_OPEN] * (len(self._choices) // 2)
        self._trail = []
        self.work += len(self._choices)
        forced = [choice ^ 1 for choice in range(len(self._choices)) if self._slack(choice) < 0]
        if min(self._high, default=0) < 0 or not self._decide(forced):
            return NoPlan.IMPOSSIBLE
        path: list[tuple[int, int]] = []
        dead_ends, restart = 0, float(_FIRST_RESTART)
        while (choice := self._next_choice()) is not None:
            if self.work > limit:
                return NoPlan.GAVE_UP
            path.append((choice, len(self._trail)))
            while not self._decide([choice]):
                if not path:
                    return NoPlan.IMPOSSIBLE
                dead_ends += 1
                refuted, mark = path.pop()
                self._undo(mark)
                choice = refuted ^ 1
            if dead_ends > restart and path:
                self._undo(path[0][1])
                path, dead_ends, restart = [], 0, restart * _RESTART_GROWTH
        return self._low

    def _slack(self, choice: int) -> int:
        upper, lower, gap = self._choices[choice]
        return self._high[upper] - self._low[lower] - gap

    def _next_choice(self) -> int | None:
        """Return the roomier side of the tightest separation that the lowest offsets break."""
        a, b, a_above, b_above = self._columns
        self.work += 40 + (len(a) + 2 * len(self._low)) // _SEPARATIONS_PER_WORK
        low = np.array(self._low)
        distance = low[a] - low[b]
        broken = np.flatnonzero((distance < a_above) & (-distance < b_above))
        if not len(broken):
            return None
        a, b, a_above, b_above = self._columns[:, broken]
        high = np.array(self._high)
        slack = high[a] - low[b] - a_above + high[b] - low[a] - b_above + 1
        weight = (self._failures[a] + self._failures[b]) * (a_above + b_above)
        choice = 2 * int(broken[(slack / weight).argmin()])
        return max(choice, choice + 1, key=self._slack)

    def _decide(self, pending: list[int]) -> bool:
        """Make these choices and all that they force. Return False at a dead end."""
        while pending:
            choice = pending.pop()
            if self._decided[choice >> 1] == choice:
                continue
            upper, lower, gap = self._choices[choice]
            possible = self._decided[choice >> 1] == _OPEN and self._slack(choice) >= 0
            if possible:
                self._set(self._decided, choice >> 1, choice)
            if not (possible and self._lift(upper, self._low[lower] + gap, lower, pending)):
                self._failures[upper] += 1
                self._failures[lower] += 1
                return False
            self._press(lower, self._high[upper] - gap, pending)
        return True

    def _lift(self, start: int, floor: int, origin: int, pending: list[int]) -> bool:
        """Raise a lowest offset, and those above it. False if that comes round to `origin`."""
        low, high, decided = self._low, self._high, self._decided
        queue = [(start, floor)]
        for index, offset in queue:
            if offset <= low[index]:
                continue
            if index == origin:
                return False
            self._set(low, index, offset)
            self.work += 2 + len(self._as_lower[index]) // 4
            for choice, upper, gap in self._as_lower[index]:
                state = decided[choice >> 1]
                if state == choice:
                    queue.append((upper, offset + gap))
                elif state == _OPEN and offset + gap > high[upper]:
                    pending.append(choice ^ 1)
        return True

    def _press(self, start: int, ceiling: int, pending: list[int]) -> None:
        """Lower a highest offset, and those beneath it."""
        low, high, decided = self._low, self._high, self._decided
        queue = [(start, ceiling)]
        for index, offset in queue:
            if offset >= high[index]:
                continue
            self._set(high, index, offset)
            self.work += 2 + len(self._as_upper[index]) // 4
            for choice, lower, gap in self._as_upper[index]:
                state = decided[choice >> 1]
                if state == choice:
                    queue.append((lower, offset - gap))
                elif state == _OPEN and offset - gap < low[lower]:
                    pending.append(choice ^ 1)

    def _set(self, values: list[int], index: int, value: int) -> None:
        self._trail.append((values, index, values[index]))
        values[index] = value

    def _undo(self, mark: int) -> None:
        for values, index, value in reversed(self._trail[mark:]):
            values[index] = value
        del self._trail[mark:]
