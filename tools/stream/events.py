"""From scores to events, block by block, in memory that does not grow with the blocks."""

from collections.abc import Iterator, Sequence

import numpy as np

from microtwin.schema import Array

_MOST_POINTS = 2048
_ROUNDING = 1e-9
"""Times are quotients, so a gap of just the refractory time may come out a little shorter."""


class Triggers:
    """A trigger for each threshold and class. Each fires when its score rises to the threshold,
    unless it has fired within the refractory time."""

    def __init__(self, thresholds: Sequence[float], classes: int, refractory: float) -> None:
        self._thresholds = thresholds
        self._refractory = refractory - _ROUNDING
        self._before = np.full((1, classes), np.nan)
        self._fired = np.full((len(thresholds), classes), -np.inf)
        self.runs_above = np.zeros(len(thresholds), int)
        """By threshold, the runs in which any class was at it or higher."""

    def push(self, times: Array, scores: Array) -> Iterator[tuple[int, int, int]]:
        """Yield the positions of each event's threshold, run and class."""
        scores = np.concatenate([self._before, scores])
        self._before = scores[-1:]
        for level, (threshold, fired) in enumerate(zip(self._thresholds, self._fired, strict=True)):
            above = scores >= threshold
            self.runs_above[level] += np.count_nonzero(above[1:].any(axis=1))
            for run, column in np.argwhere(above[1:] & ~above[:-1]).tolist():
                if times[run] - fired[column] >= self._refractory:
                    fired[column] = times[run]
                    yield level, run, column


class Curve:
    """The highest scores over equal spans of runs, which double whenever there are too many."""

    def __init__(self, classes: int) -> None:
        self.rows: Array = np.empty((0, 1 + classes))
        """A span's last time, then its scores."""
        self._span, self._runs = 1, 0

    def push(self, times: Array, scores: Array) -> None:
        new = self._runs + np.arange(len(times))
        firsts = np.concatenate([np.arange(len(self.rows)) * self._span, new])
        self._runs += len(times)
        while self._runs > _MOST_POINTS * self._span:
            self._span *= 2
        if len(times):
            rows = np.concatenate([self.rows, np.column_stack([times, scores])])
            starts = np.flatnonzero(np.diff(firsts // self._span, prepend=-1))
            self.rows = np.fmax.reduceat(rows, starts)
