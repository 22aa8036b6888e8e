"""Cutting a model into runs of layers, each of which executes depth first."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from microtwin.codegen.memory.loops import Dataflow, Storage
from microtwin.schema import Array

_LONGEST_RUN = 128
_MOST_UNDIVIDED = 8
"""Layers in a run, and those of them that have a single step. Both keep the search linear."""


class _Run:
    """The steps of the loops from `begin` up to `end`, each as late as its readers allow.

    It grows at the front, so one pass gives the peak of every run that ends at `end`.
    """

    def __init__(self, flow: Dataflow, last_reader: dict[Storage, int], end: int) -> None:
        self._flow, self._last_reader = flow, last_reader
        self.begin = self.end = end
        self.order, self._allocated, self._freed = np.zeros((3, 0), np.int64)
        """For each step: its loop, and the bytes that come to life before it and die after it."""
        self._wanted: dict[Storage, Array] = {}
        """For what the run reads but does not write: each part's first and last reading step."""

    def grow(self) -> None:
        self.begin = loop = self.begin - 1
        before = self._deadlines(loop)
        steps = before + np.arange(len(before))
        scratch = self._flow.loops[loop].scratch
        self.order = np.insert(self.order, before, loop)
        self._allocated = np.insert(self._allocated, before, scratch)
        self._freed = np.insert(self._freed, before, scratch)
        for span in self._wanted.values():
            span += before.searchsorted(span, "right")
        for use in self._flow.reads[loop]:
            if use.storage not in self._wanted:
                count = len(self._flow.part_sizes[use.storage])
                self._wanted[use.storage] = np.repeat([[len(self.order)], [-1]], count, axis=1)
            first, last = self._wanted[use.storage]
            first[use.parts] = np.minimum(first[use.parts], steps[use.first])
            last[use.parts] = np.maximum(last[use.parts], steps[use.last])
        for use in self._flow.writes[loop]:
            sizes = self._flow.part_sizes[use.storage]
            np.add.at(self._allocated, steps[use.first], sizes)
            read = self._wanted.pop(use.storage, (-1, -1))[1]
            if self._last_reader[use.storage] < self.end:
                np.add.at(self._freed, np.maximum(steps[use.last], read), sizes)

    def _deadlines(self, loop: int) -> Array:
        """Return, for each step of the loop, the step of the run that it must precede."""
        count, length = self._flow.steps[loop], len(self.order)
        deadlines = np.full(count, length)
        feeds = [use for use in self._flow.writes[loop] if use.storage in self._wanted]
        shares = [use for use in self._flow.reads[loop] if use.storage in self._wanted]
        for use in feeds:
            np.minimum.at(deadlines, use.last, self._wanted[use.storage][0])
        if not feeds and shares:  # Keep pace with the other readers, so that no row waits.
            deadlines[:] = 0
            for use in shares:
                first = self._wanted[use.storage][0][use.parts]
                np.maximum.at(deadlines, use.first, first * (first < length))
            return np.maximum.accumulate(deadlines)
        if not feeds:
            return np.arange(1, count + 1) * length // count
        return np.minimum.accumulate(deadlines[::-1])[::-1]

    def peaks(self) -> tuple[int, int]:
        """Return the most bytes that are live at once, less those that are live at the start; and
        the most of those that the run writes, which no longer run can undercut."""
        written = np.cumsum(self._allocated - self._freed) + self._freed
        consumed = np.zeros(len(written) + 1, np.int64)
        for storage, (_, last) in self._wanted.items():
            if self._last_reader[storage] < self.end:
                np.add.at(consumed, last + 1, self._flow.part_sizes[storage])
        return int((written - consumed.cumsum()[:-1]).max()), int(written.max())


class RunSearch:
    """Finds where to cut so that the live bytes stay within a budget."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, count = flow, len(flow.loops)
        self._last_reader = dict.fromkeys(flow.storages, -1)
        writer = dict.fromkeys(flow.storages, -1)
        for loop in range(count):
            self._last_reader.update((use.storage, loop) for use in flow.reads[loop])
            writer.update((use.storage, loop) for use in flow.writes[loop])
        changes = [0] * (count + 2)
        for storage in flow.storages:
            if storage.is_output:
                self._last_reader[storage] = count
            changes[writer[storage] + 1] += storage.nbytes
            changes[max(self._last_reader[storage], writer[storage]) + 1] -= storage.nbytes
        self._live = list(accumulate(changes))[:-1]
        """The bytes that are live at a cut before each loop, and after the last."""
        self._known: dict[int, tuple[_Run, list[tuple[int, int]]]] = {}

    def _runs_to(self, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield the runs that end here, shortest first: the start, the peak and its lower bound."""
        if end not in self._known:
            self._known[end] = _Run(self._flow, self._last_reader, end), []
        (run, peaks), loops, steps = self._known[end], self._flow.loops, self._flow.steps
        undivided = 0
        for index, begin in enumerate(range(end - 1, max(end - _LONGEST_RUN, 0) - 1, -1)):
            undivided += steps[begin] == 1
            if index and (loops[begin].is_barrier or undivided > _MOST_UNDIVIDED):
                return
            if index == len(peaks):
                run.grow()
                peaks.append(run.peaks())
            yield begin, self._live[begin] + peaks[index][0], peaks[index][1]
            if not index and (loops[begin].is_barrier or undivided):
                return

    def within(self, budget: float) -> tuple[list[int], int] | None:
        """Return cuts that keep the runs short, and their peak; None if the budget is too small."""
        reached = {0: (0, self._live[0])}
        """For each cut: the one before it, and the peak so far."""
        cut = len(self._flow.loops)
        for end in range(1, cut + 1):
            for begin, peak, bound in self._runs_to(end) if self._live[end] <= budget else ():
                if begin in reached and peak <= budget:
                    reached[end] = begin, max(peak, reached[begin][1])
                if end in reached or bound > budget:
                    break
            if end - next(reversed(reached)) > _LONGEST_RUN:
                break
        if cut not in reached:
            return None
        cuts = [cut]
        while cuts[-1]:
            cuts.append(reached[cuts[-1]][0])
        return cuts[::-1], reached[cut][1]

    def smallest(self) -> tuple[list[int], int]:
        """Return the cuts with the lowest peak, to half a percent, and that peak."""
        best, floor = self.within(np.inf), max(self._live[0], self._live[-1]) - 1
        assert best
        while best[1] - floor > max(best[1] // 200, 1):
            budget = (floor + best[1]) // 2
            if found := self.within(budget):
                best = found
            else:
                floor = budget
        return best

    def order(self, cuts: list[int]) -> Array:
        """Return the loop of each step, for the whole model."""
        orders = [np.zeros(0, np.int64)]
        for begin, end in pairwise(cuts):
            run = _Run(self._flow, self._last_reader, end)
            while run.begin > begin:
                run.grow()
            orders.append(run.order)
        return np.concatenate(orders)
