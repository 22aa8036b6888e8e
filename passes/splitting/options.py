"""The ways to rewrite one region: what each costs, and which to try next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from microtwin.interpreter import MOST_CONCATENATED
from microtwin.passes.splitting.channels import (
    Groups,
    group_program,
    keeps_channels,
    makes_channels,
)
from microtwin.passes.splitting.layers import Edges
from microtwin.passes.splitting.network import Network, Region
from microtwin.passes.splitting.orientation import height
from microtwin.passes.splitting.pricing import Impossible, Pricer, total
from microtwin.passes.splitting.steps import Program, live_bytes_by_step
from microtwin.passes.splitting.stripes import Striper, Stripes, aligned_rows
from microtwin.schema import Op

Recipe = Stripes | Groups

_STRIPE_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 28, 40, 56)
_LEAST_SLICE, _LEAST_HALO = 44, 56
"""Bytes of tail: for a stripe's input, and for each window that reaches into the next stripe."""


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    """The figures but the peak are changes from the layers as they are."""

    explorer: "Explorer"
    recipe: Recipe | int
    """A number stands for all recipes with so many stripes or groups; its figures are hopes."""
    peak: int
    tail: int
    multiply_adds: int = 0
    work: int = 0
    stripe_peaks: Sequence[int] = ()


class Explorer:
    def __init__(self, network: Network, region: Region, pricer: Pricer) -> None:
        self.region, self._network, self._pricer = region, network, pricer
        self._own = [pricer.as_it_is(layer) for layer in region.layers]
        self._tried: dict[Recipe, Option | None] = {}
        self.found: list[Option] = []
        self.steps_measured = 0
        self._load = max(network.loads[region.start : region.end])

    def hopes(self) -> Iterator[Option]:
        """Figures that the real options are unlikely to beat."""
        raise NotImplementedError

    def expand(self, option: Option) -> None:
        """Add to `found` what a hope stands for, or the neighbours of a real option."""
        raise NotImplementedError

    def program(self, recipe: Recipe) -> tuple[Program, Sequence[int]]:
        """And the step at which each stripe starts."""
        region = self.region
        if isinstance(recipe, Groups):
            return group_program(region.layers, recipe, self._pricer), [0]
        striper = Striper(region.layers, region.outputs, region.dying, recipe, self._pricer)
        return striper.program, striper.starts

    def measure(self, recipe: Recipe) -> Option | None:
        if recipe not in self._tried:
            try:
                option = self._measure(recipe)
                self.found.append(option)
            except Impossible:
                option = None
            self._tried[recipe] = option
        return self._tried[recipe]

    def _measure(self, recipe: Recipe) -> Option:
        region, (program, starts) = self.region, self.program(recipe)
        lasting = (part for part in program.inputs if part.tensor.index not in region.dying)
        loads = live_bytes_by_step(program, lasting)
        self.steps_measured += len(loads)
        peaks = [
            region.bystanders + max(loads[start:stop], default=0)
            for start, stop in pairwise((0, *starts[1:], len(loads)))
        ]
        new, old = total([step.price for step in program.steps]), total(self._own)
        constants = self._pricer.tensor_record * (len(new.constants) - len(old.constants))
        tail, multiply_adds = new.tail - old.tail + constants, new.multiply_adds - old.multiply_adds
        return Option(self, recipe, max(peaks), tail, multiply_adds, new.work - old.work, peaks)


class FoldExplorer(Explorer):
    """For a convolution that could take in its PAD."""

    def hopes(self) -> Iterator[Option]:
        yield Option(self, 1, 0, -self._own[0].tail)

    def expand(self, option: Option) -> None:
        if isinstance(option.recipe, int):
            self.measure(Groups(option.recipe, Edges.TRIM))
            if any(Edges.GROW in layer.edges for layer in self.region.layers):
                self.measure(Groups(option.recipe, Edges.GROW))


class GroupExplorer(FoldExplorer):
    @staticmethod
    def suits(region: Region) -> bool:
        first, *others = region.layers
        made = {layer.result.index for layer in region.layers}
        return (
            makes_channels(first)
            and region.outputs == [region.layers[-1].result]
            and all(keeps_channels(layer, first.result.shape[-1]) for layer in others)
            and all(tensor.index in made for layer in others for tensor in layer.sources)
        )

    def hopes(self) -> Iterator[Option]:
        region, borders = self.region, self._network.borders
        before, result = borders[region.start], region.outputs[0].nbytes
        inner = self._load - before - result
        each = sum(min(own.tail, 150) for own in self._own)
        for count in range(2, MOST_CONCATENATED + 1):
            peak = max(before + result + inner // count, borders[region.end] + result)
            yield Option(self, count, peak, (count - 1) * each)


class StripeExplorer(Explorer):
    def hopes(self) -> Iterator[Option]:
        region, borders = self.region, self._network.borders
        before, after = borders[region.start], borders[region.end]
        sources = [(layer, t) for layer in region.layers for t in layer.striped]
        halos = [(layer.above + layer.below) * t.nbytes // height(t) for layer, t in sources]
        each = _LEAST_SLICE + _LEAST_HALO * sum(halo > 0 for halo in halos)
        for count in _STRIPE_COUNTS:
            if count <= max(layer.height for layer in region.layers):
                pairs = zip(region.layers, self._own, strict=True)
                copies = sum((min(count, layer.height) - 1) * own.tail for layer, own in pairs)
                average = (before + after) // 2 + self._inner // count + max(halos, default=0)
                yield Option(self, count, max(before, after, average), copies + count * each)

    def expand(self, option: Option) -> None:
        if isinstance(option.recipe, int):
            for recomputed, edges in self._styles:
                cuts = self._even_cuts(option.recipe, recomputed)
                self._balanced(Stripes(cuts, False, recomputed, edges))
        elif isinstance(option.recipe, Stripes) and self._climb(option) is option:
            for recipe in self._neighbours(option.recipe):
                self.measure(recipe)

    def turned(self, option: Option) -> Option:
        """The like option in the other direction, if there is one."""
        assert isinstance(option.recipe, Stripes)
        found = self._balanced(replace(option.recipe, upward=not option.recipe.upward))
        return self._climb(found) if found else option

    @cached_property
    def _inner(self) -> int:
        """The most that is live at once of the tensors that would exist in stripes alone."""
        layers, reader = self.region.layers, self._network.last_reader
        changes = [0] * (len(layers) + 1)
        for place, layer in enumerate(layers):
            if layer.result not in self.region.outputs:
                changes[place] += layer.result.nbytes
                changes[reader[layer.result.index] - self.region.start + 1] -= layer.result.nbytes
        return max(accumulate(changes))

    @cached_property
    def _styles(self) -> list[tuple[frozenset[int], tuple[Edges, ...]]]:
        layers = self.region.layers
        widened: set[int] = set()
        for layer in layers:
            pointwise = not (layer.above or layer.below)
            widens = layer.result.nbytes > sum(tensor.nbytes for tensor in layer.striped)
            follows = layer.node.operator.opcode != Op.CONV_2D and any(
                tensor.index in widened for tensor in layer.striped
            )
            if pointwise and (widens or follows):
                widened.add(layer.result.index)
        everything = frozenset(layer.result.index for layer in layers)
        edges = [tuple(layer.edges[0] for layer in layers)]
        edges += (
            tuple(wish if wish in layer.edges else layer.edges[0] for layer in layers)
            for wish in Edges
        )
        recomputed = (frozenset[int](), frozenset(widened), everything)
        return list(dict.fromkeys((tensors, way) for tensors in recomputed for way in edges))

    def _lag(self, recomputed: frozenset[int]) -> float:
        """How many of the last layer's rows the first carried tensor runs ahead."""
        lag = greatest = 0.0
        pace = self.region.layers[-1].height
        for layer in reversed(self.region.layers):
            if layer.result.index not in recomputed and layer.result not in self.region.outputs:
                greatest = lag
            lag += max(layer.below, 0) / layer.scale * pace / layer.height
        return greatest

    def _unit(self, count: int) -> float:
        """What cuts are a multiple of."""
        last, tallest = self.region.layers[-1], max(layer.height for layer in self.region.layers)
        unit = float(max(aligned_rows(last.row_bytes), last.granule))
        while unit * count > last.height * 0.75 and unit * tallest > last.height:
            unit /= 2
        return unit

    def _even_cuts(self, count: int, recomputed: frozenset[int]) -> tuple[float, ...]:
        start, end = -self._lag(recomputed) * 0.75, self.region.layers[-1].height
        return self._snapped([start + (end - start) * i / count for i in range(1, count)])

    def _snapped(self, cuts: Sequence[float]) -> tuple[float, ...]:
        unit, end = self._unit(len(cuts) + 1), self.region.layers[-1].height
        return tuple(sorted({at for cut in cuts if (at := round(cut / unit) * unit) < end}))

    def _balanced(self, recipe: Stripes) -> Option | None:
        """Move rows from the stripes with a high peak to those with a low one."""
        best = self.measure(recipe)
        if best is None:
            return None
        peaks = best.stripe_peaks
        row_bytes = max(self._load - self.region.bystanders, 1) / self.region.layers[-1].height
        moves = accumulate((sum(peaks) / len(peaks) - peak) / row_bytes for peak in peaks)
        cuts = self._snapped([cut + move for cut, move in zip(recipe.cuts, moves, strict=False)])
        other = self.measure(replace(recipe, cuts=cuts))
        return other if other and _height(other) < _height(best) else best

    def _climb(self, option: Option) -> Option:
        while True:
            moves = filter(None, map(self.measure, self._shifts(option)))
            better = next((move for move in moves if _height(move) < _height(option)), None)
            if better is None:
                return option
            option = better

    def _shifts(self, option: Option) -> Iterator[Stripes]:
        """The highest stripe gives rows to one of the lowest, or to a neighbour."""
        recipe, peaks = option.recipe, option.stripe_peaks
        assert isinstance(recipe, Stripes)
        ranked, unit = sorted(range(len(peaks)), key=peaks.__getitem__), self._unit(len(peaks))
        highest = ranked.pop()
        for taker in dict.fromkeys((*ranked[:3], *(i for i in ranked if abs(i - highest) == 1))):
            between = range(*sorted((taker, highest)))
            step = unit if taker < highest else -unit
            cuts = [cut + step * (i in between) for i, cut in enumerate(recipe.cuts)]
            yield replace(recipe, cuts=self._snapped(cuts))

    def _neighbours(self, recipe: Stripes) -> Iterator[Stripes]:
        yield replace(recipe, upward=not recipe.upward)
        for count in {max(len(recipe.cuts), 2), len(recipe.cuts) + 2}:
            yield replace(recipe, cuts=self._even_cuts(count, recipe.recomputed))
        chain: set[int] = set()
        for place, layer in enumerate(self.region.layers):
            index = layer.result.index
            chain = {index} | (set() if layer.above or layer.below else chain)
            if layer.result not in self.region.outputs:
                for tensors in ({index}, chain):
                    toggle = frozenset.difference if index in recipe.recomputed else frozenset.union
                    yield replace(recipe, recomputed=toggle(recipe.recomputed, tensors))
            for edges in layer.edges:
                yield replace(
                    recipe, edges=(*recipe.edges[:place], edges, *recipe.edges[place + 1 :])
                )


def _height(option: Option) -> tuple[int, int]:
    """The second figure leads a climb across plateaus."""
    return option.peak + option.tail, sum(peak**4 for peak in option.stripe_peaks)
