"""Choosing the regions, and how to rewrite each.

For each of many peaks, a shortest path over the borders finds the least tail, with a penalty on
added work. Measuring every option would take too long, so each starts as an optimistic estimate and
is measured once the best path runs through it. Measured options on that path are then improved.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf

import numpy as np

from microtwin.passes.splitting.costs import CostCache
from microtwin.passes.splitting.network import Network
from microtwin.passes.splitting.options import Estimate, Option, find_explorers

_PEAKS = 320
_WORK_WEIGHTS = (1e-4, 0.02, 0.08, 0.3, 1, 1e5)
"""Penalties for using the whole allowance of added work, in tenths of the peak."""
_MOST_STEPS = 600_000
"""How many steps one search may measure. Counting steps, not time, keeps the result repeatable."""
_PATIENCE, _NOTICEABLE = 60_000, 0.995
"""A search ends once it has doubled its steps, and added these, without a noticeable gain."""
_PROMISING, _STEPS_PER_REGION = 0.75, 500
"""A search whose best estimate is below this share of its best size gets so many steps for each
region, since it may gain nothing until every region round the peak has been measured."""
_STEPS_PER_PROBE = 80
_PATHS_FOLLOWED = 4
_CHOICES = 12


@dataclass(frozen=True, slots=True)
class Goal:
    multiply_adds: int
    work: int
    """The most multiply-adds and instructions that may be added."""
    enough: int = 0
    """Head and added tail that need not be undercut; below that, the least work wins."""

    def allows(self, options: Sequence[Option]) -> bool:
        multiply_adds = sum(option.multiply_adds for option in options)
        return multiply_adds <= self.multiply_adds and sum(o.work for o in options) <= self.work


@dataclass(frozen=True, slots=True)
class Choice:
    options: tuple[Option, ...]
    size: int
    """The estimate of the head and the added tail."""
    work: int

    @property
    def outline(self) -> Hashable:
        """A key that is equal for choices that differ only in details."""
        return tuple((option.explorer, len(option.tile_peaks) or option) for option in self.options)


class RegionSearch:
    def __init__(self, network: Network, cache: CostCache, allowance: Goal) -> None:
        self.network, self._cache = network, cache
        self._allowance = np.maximum([allowance.multiply_adds, allowance.work], 1)
        highest, lowest = max(network.loads), max(_lowest_peak(network), 16)
        self._peaks = np.unique(np.geomspace(min(lowest, highest), highest, _PEAKS).round())
        self._weights = np.array(_WORK_WEIGHTS)[:, None] * highest / 10
        self._explorers = list(find_explorers(network, cache, lowest))
        spans = [(explorer.region.start, explorer.region.end) for explorer in self._explorers]
        self._borders = sorted({0, len(network.layers)}.union(*spans))
        place = {border: index for index, border in enumerate(self._borders)}
        spans += pairwise(self._borders)
        self._starts = np.array([place[start] for start, _ in spans])
        ends = np.array([place[end] for _, end in spans])
        self._arrivals = [np.flatnonzero(ends == index) for index in range(len(self._borders))]
        self._edge = {explorer: edge for edge, explorer in enumerate(self._explorers)}
        self._options: list[Option | None] = []
        self._figures: list[tuple[int, int, int, int]] = []
        self._numbers: list[list[int]] = [[] for _ in spans]
        """By edge: its options' places in those two lists."""
        self._expanded: set[Option] = set()
        # By edge; with estimates or without; penalty; and peak.
        shape = len(spans), 2, len(_WORK_WEIGHTS), len(self._peaks)
        self._costs, self._winners = np.empty(shape, np.float32), np.empty(shape, np.int32)
        for edge, (start, end) in enumerate(spans):
            if edge < len(self._explorers):
                self._add(edge, list(self._explorers[edge].estimates()))
            else:
                self._numbers[edge].append(len(self._options))
                self._options.append(None)
                self._figures.append((max(network.loads[start:end]), 0, 0, 0))
                self._add(edge, [])

    def run(self, goal: Goal, effort: float, progress: Callable[[Choice], None]) -> list[Choice]:
        """Return the best choices, best first. `progress` gets the best so far."""
        limit = self._steps + _MOST_STEPS * effort
        first, best, patience = self._steps, inf, self._steps
        while True:
            estimated, real = self.choices(goal)
            progress(real[0])
            if real[0].size < best * _NOTICEABLE:
                best, patience = real[0].size, 2 * self._steps - first + _PATIENCE
            patience -= len(self._starts) // 4  # Finding the paths takes about as long.
            if estimated[0].size < real[0].size * _PROMISING:
                patience = max(patience, first + _STEPS_PER_REGION * len(self._starts))
            followed = (*estimated[:_PATHS_FOLLOWED], *real[:_PATHS_FOLLOWED])
            options = (o for choice in followed for o in choice.options if o not in self._expanded)
            waiting = list(dict.fromkeys(options))
            if not waiting or self._steps > min(limit, patience):
                return real
            for option in waiting:
                explorer = option.explorer
                self._expanded.add(option)
                explorer.expand(option)
                self._add(self._edge[explorer], explorer.found)
                explorer.found.clear()

    @property
    def _steps(self) -> int:
        measured = sum(explorer.steps_measured for explorer in self._explorers)
        return measured + _STEPS_PER_PROBE * len(self._cache.known)

    def _add(self, edge: int, options: Sequence[Option]) -> None:
        """Bring an edge's tables up to date."""
        numbers = self._numbers[edge]
        numbers += range(len(self._options), len(self._options) + len(options))
        self._options += options
        self._figures += ((o.peak, o.tail, o.multiply_adds, o.work) for o in options)
        numbers[:] = (
            n for n in numbers if not self._is_estimate(n) or self._options[n] not in self._expanded
        )
        numbers.sort(key=self._figures.__getitem__)
        figures = np.array([(0, np.inf, 0, 0), *(self._figures[n] for n in numbers)])
        peaks, tails = figures.T[:2]
        shares = (figures[:, 2:] / self._allowance).max(axis=1, initial=0)
        costs = np.stack([tails + self._weights * shares] * 2)
        costs[1][:, [False, *map(self._is_estimate, numbers)]] = np.inf
        least = np.minimum.accumulate(costs, axis=2)
        winners = np.maximum.accumulate((costs == least) * np.arange(len(peaks)), axis=2)
        fitting = peaks.searchsorted(self._peaks, side="right") - 1
        self._costs[edge] = least[..., fitting]
        self._winners[edge] = np.array([0, *numbers])[winners[..., fitting]]

    def _is_estimate(self, number: int) -> bool:
        option = self._options[number]
        return option is not None and isinstance(option.recipe, Estimate)

    def choices(self, goal: Goal) -> tuple[list[Choice], list[Choice]]:
        """Return the best choices by optimistic estimates, and by measured costs alone."""
        cells = self._costs[0].size
        costs, winners = (table.reshape(-1, cells) for table in (self._costs, self._winners))
        least = np.zeros((len(self._borders), cells), np.float32)
        taken = np.zeros(least.shape, np.intp)
        for border, edges in enumerate(self._arrivals[1:], 1):
            arriving = least[self._starts[edges]] + costs[edges]
            least[border] = arriving.min(axis=0)
            # This is argmin(axis=0), which NumPy computes ten times more slowly.
            ranks = np.arange(len(edges), 0, -1, dtype=np.uint8)[:, None]
            taken[border] = edges[len(edges) - ((arriving == least[border]) * ranks).max(axis=0)]
        cell = np.flatnonzero(np.isfinite(least[-1]))
        at, paths = np.full(len(cell), len(self._borders) - 1), []
        while at.any():
            edge = taken[at, cell]
            paths.append(np.where(at > 0, winners[edge, cell], -1))
            at = np.where(at > 0, self._starts[edge], 0)
        figures = np.array([*self._figures, (0, 0, 0, 0)])[np.array(paths)]
        _, tails, multiply_adds, work = figures.sum(axis=0).T
        sizes = figures[..., 0].max(axis=0) + tails
        ranked = np.lexsort((sizes, work, np.maximum(sizes, goal.enough)))
        ranked = ranked[((multiply_adds <= goal.multiply_adds) & (work <= goal.work))[ranked]]
        found: tuple[dict[Hashable, Choice], ...] = {}, {}
        is_real = cell >= cells // 2
        # Many cells have the same path, and so the same figures.
        changes = np.diff(np.stack([sizes, work, is_real])[:, ranked], prepend=-1)
        for index in ranked[changes.any(axis=0)].tolist():
            choices = found[int(is_real[index])]
            if len(choices) < _CHOICES:
                numbers = (int(path[index]) for path in reversed(paths) if path[index] >= 0)
                options = tuple(filter(None, (self._options[number] for number in numbers)))
                choice = Choice(options, int(sizes[index]), int(work[index]))
                choices.setdefault(choice.outline, choice)
        return list(found[0].values()), list(found[1].values())


def _lowest_peak(network: Network) -> int:
    """Return the largest of the inputs, the outputs, and the layers that must stay as they are."""
    pairs = zip(network.layers, network.loads, strict=True)
    fixed = (load for layer, load in pairs if layer.node.operator.index in network.fixed)
    return max(network.borders[0], network.borders[-1], *fixed)
