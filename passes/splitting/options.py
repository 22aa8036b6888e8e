"""The ways to rewrite one region: what each costs, and which to try next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from microtwin.interpreter import MOST_CONCATENATED
from microtwin.passes.splitting import channels
from microtwin.passes.splitting.channels import Groups, keeps_channels, makes_channels
from microtwin.passes.splitting.costs import CostCache, Impossible, total
from microtwin.passes.splitting.network import LayerRun, Network
from microtwin.passes.splitting.programs import CallProgram, live_bytes_by_step
from microtwin.passes.splitting.tiles import Tiles, TileWriter, aligned_rows
from microtwin.passes.tiling.layers import TilePadding
from microtwin.passes.tiling.orientation import height
from microtwin.schema import Op

Recipe = Tiles | Groups

_LONGEST_REGION = 36
_MOST_REGIONS = 8_000
"""Each region takes 30 kB, so a very deep network gets shorter regions."""
_TILE_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 28, 40, 56)
_MOST_CUT_PLACES = 128
"""A tall tensor is cut only at so many places, so that the search does not grow with its height."""
_LEAST_SLICE, _LEAST_HALO = 44, 56
"""Bytes of tail: for a tile's input, and for each window that reaches into the next tile."""


class Estimate(NamedTuple):
    """Stands for all recipes with so many tiles or groups, none of which is measured yet."""

    pieces: int


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    """One way to rewrite a region. Its figures, except the peak, are changes from the original."""

    explorer: "Explorer"
    recipe: Recipe | Estimate
    peak: int
    tail: int
    multiply_adds: int = 0
    work: int = 0
    tile_peaks: Sequence[int] = ()


class Explorer:
    """Proposes and measures the options of one kind for one region."""

    def __init__(self, network: Network, region: LayerRun, cache: CostCache) -> None:
        self.region, self._network, self._cache = region, network, cache
        self._own = [cache.as_it_is(layer) for layer in region.layers]
        self._tried: dict[Recipe, Option | None] = {}
        self.found: list[Option] = []
        self.steps_measured = 0
        self._load = max(network.loads[region.start : region.end])

    def estimates(self) -> Iterator[Option]:
        """Yield optimistic estimates, which measured options are unlikely to beat."""
        raise NotImplementedError

    def expand(self, option: Option) -> None:
        """Add to `found` what an estimate stands for, or the neighbours of a measured option."""
        raise NotImplementedError

    def program(self, recipe: Recipe) -> tuple[CallProgram, Sequence[int]]:
        """Return the calls of a recipe, and the step at which each tile starts."""
        if isinstance(recipe, Groups):
            return channels.group_program(self.region.layers, recipe, self._cache), [0]
        return TileWriter(self.region, recipe, self._cache).write()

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
            region.live_through + max(loads[start:stop], default=0)
            for start, stop in pairwise((0, *starts[1:], len(loads)))
        ]
        new, old = total([step.cost for step in program.steps]), total(self._own)
        constants = self._cache.model.tensor_bytes * (len(new.constants) - len(old.constants))
        tail, multiply_adds = new.tail - old.tail + constants, new.multiply_adds - old.multiply_adds
        return Option(self, recipe, max(peaks), tail, multiply_adds, new.work - old.work, peaks)


class FoldExplorer(Explorer):
    """Proposes to fold a PAD into its convolution."""

    def estimates(self) -> Iterator[Option]:
        yield Option(self, Estimate(1), 0, -self._own[0].tail)

    def expand(self, option: Option) -> None:
        if isinstance(option.recipe, Estimate):
            self.measure(Groups(option.recipe.pieces, TilePadding.TRIM))
            if any(TilePadding.GROW in layer.padding for layer in self.region.layers):
                self.measure(Groups(option.recipe.pieces, TilePadding.GROW))


class GroupExplorer(FoldExplorer):
    """Proposes groups of channels."""

    @staticmethod
    def suits(region: LayerRun) -> bool:
        first, *others = region.layers
        made = {layer.result.index for layer in region.layers}
        return (
            makes_channels(first)
            and region.outputs == [region.layers[-1].result]
            and all(keeps_channels(layer, first.result.shape[-1]) for layer in others)
            and all(tensor.index in made for layer in others for tensor in layer.sources)
        )

    def estimates(self) -> Iterator[Option]:
        region, borders = self.region, self._network.borders
        before, result = borders[region.start], region.outputs[0].nbytes
        inner = self._load - before - result
        each = sum(min(own.tail, 150) for own in self._own)
        for count in range(2, MOST_CONCATENATED + 1):
            peak = max(before + result + inner // count, borders[region.end] + result)
            yield Option(self, Estimate(count), peak, (count - 1) * each)


class TileExplorer(Explorer):
    """Proposes tiles of rows, and improves their cuts by hill climbing."""

    def estimates(self) -> Iterator[Option]:
        region, borders = self.region, self._network.borders
        before, after = borders[region.start], borders[region.end]
        sources = [(layer, t) for layer in region.layers for t in layer.tiled]
        halos = [(layer.above + layer.below) * t.nbytes // height(t) for layer, t in sources]
        each = _LEAST_SLICE + _LEAST_HALO * sum(halo > 0 for halo in halos)
        for count in _TILE_COUNTS:
            if count <= max(layer.height for layer in region.layers):
                pairs = zip(region.layers, self._own, strict=True)
                copies = sum((min(count, layer.height) - 1) * own.tail for layer, own in pairs)
                average = (before + after) // 2 + self._inner // count + max(halos, default=0)
                peak = max(before, after, average)
                yield Option(self, Estimate(count), peak, copies + count * each)

    def expand(self, option: Option) -> None:
        if isinstance(option.recipe, Estimate):
            for recomputed, padding in self._styles:
                cuts = self._even_cuts(option.recipe.pieces, recomputed)
                self._balanced(Tiles(cuts, False, recomputed, padding))
        elif isinstance(option.recipe, Tiles) and self._climb(option) is option:
            for recipe in self._neighbours(option.recipe):
                self.measure(recipe)

    def turned(self, option: Option) -> Option:
        """Return the similar option that runs in the other direction, or else the same one."""
        assert isinstance(option.recipe, Tiles)
        found = self._balanced(replace(option.recipe, upward=not option.recipe.upward))
        return self._climb(found) if found else option

    @cached_property
    def _inner(self) -> int:
        """The peak bytes of the tensors that would exist only as tiles."""
        layers, reader = self.region.layers, self._network.last_reader
        changes = [0] * (len(layers) + 1)
        for place, layer in enumerate(layers):
            if layer.result not in self.region.outputs:
                changes[place] += layer.result.nbytes
                changes[reader[layer.result.index] - self.region.start + 1] -= layer.result.nbytes
        return max(accumulate(changes))

    @cached_property
    def _styles(self) -> list[tuple[frozenset[int], tuple[TilePadding, ...]]]:
        layers = self.region.layers
        widened: set[int] = set()
        for layer in layers:
            pointwise = not (layer.above or layer.below)
            widens = layer.result.nbytes > sum(tensor.nbytes for tensor in layer.tiled)
            reads_widened = any(tensor.index in widened for tensor in layer.tiled)
            follows = reads_widened and layer.node.operator.opcode != Op.CONV_2D
            if pointwise and (widens or follows):
                widened.add(layer.result.index)
        everything = frozenset(layer.result.index for layer in layers)
        padding = [tuple(layer.padding[0] for layer in layers)]
        padding += (
            tuple(wish if wish in layer.padding else layer.padding[0] for layer in layers)
            for wish in TilePadding
        )
        recomputed = (frozenset[int](), frozenset(widened), everything)
        return list(dict.fromkeys((tensors, way) for tensors in recomputed for way in padding))

    def _lag(self, recomputed: frozenset[int]) -> float:
        """Return how many of the last layer's rows the first carried tensor runs ahead."""
        lag = greatest = 0.0
        last_height = self.region.layers[-1].height
        for layer in reversed(self.region.layers):
            if layer.result.index not in recomputed and layer.result not in self.region.outputs:
                greatest = lag
            lag += max(layer.below, 0) / layer.scale * last_height / layer.height
        return greatest

    def _unit(self, count: int) -> float:
        """Return the rows of which each cut is a multiple."""
        last, tallest = self.region.layers[-1], max(layer.height for layer in self.region.layers)
        unit = float(max(aligned_rows(last.row_bytes), last.granule))
        while unit * _MOST_CUT_PLACES < last.height:
            unit *= 2
        while unit * count > last.height * 0.75 and unit * tallest > last.height:
            unit /= 2
        return unit

    def _even_cuts(self, count: int, recomputed: frozenset[int]) -> tuple[float, ...]:
        start, end = -self._lag(recomputed) * 0.75, self.region.layers[-1].height
        return self._snapped([start + (end - start) * i / count for i in range(1, count)])

    def _snapped(self, cuts: Sequence[float]) -> tuple[float, ...]:
        unit, end = self._unit(len(cuts) + 1), self.region.layers[-1].height
        return tuple(sorted({at for cut in cuts if (at := round(cut / unit) * unit) < end}))

    def _balanced(self, recipe: Tiles) -> Option | None:
        """Move rows from the tiles with a high peak to those with a low one."""
        best = self.measure(recipe)
        if best is None:
            return None
        peaks = best.tile_peaks
        row_bytes = max(self._load - self.region.live_through, 1) / self.region.layers[-1].height
        moves = accumulate((sum(peaks) / len(peaks) - peak) / row_bytes for peak in peaks)
        cuts = self._snapped([cut + move for cut, move in zip(recipe.cuts, moves, strict=False)])
        other = self.measure(replace(recipe, cuts=cuts))
        return other if other and _score(other) < _score(best) else best

    def _climb(self, option: Option) -> Option:
        while True:
            moves = filter(None, map(self.measure, self._shifts(option)))
            better = next((move for move in moves if _score(move) < _score(option)), None)
            if better is None:
                return option
            option = better

    def _shifts(self, option: Option) -> Iterator[Tiles]:
        """Yield recipes in which the tile with the highest peak gives rows to another."""
        recipe, peaks = option.recipe, option.tile_peaks
        assert isinstance(recipe, Tiles)
        ranked, unit = sorted(range(len(peaks)), key=peaks.__getitem__), self._unit(len(peaks))
        highest = ranked.pop()
        for taker in dict.fromkeys((*ranked[:3], *(i for i in ranked if abs(i - highest) == 1))):
            between = range(*sorted((taker, highest)))
            step = unit if taker < highest else -unit
            cuts = [cut + step * (i in between) for i, cut in enumerate(recipe.cuts)]
            yield replace(recipe, cuts=self._snapped(cuts))

    def _neighbours(self, recipe: Tiles) -> Iterator[Tiles]:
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
            for padding in layer.padding:
                ways = *recipe.padding[:place], padding, *recipe.padding[place + 1 :]
                yield replace(recipe, padding=ways)


def _score(option: Option) -> tuple[int, int]:
    """Return what hill climbing minimises. The second figure leads it across plateaus."""
    return option.peak + option.tail, sum(peak**4 for peak in option.tile_peaks)


def find_explorers(network: Network, cache: CostCache, lowest: int) -> Iterator[Explorer]:
    """Yield an explorer for each kind of rewrite of each region that is worth searching."""
    layers, borders, loads = network.layers, network.borders, network.loads
    for index, layer in enumerate(layers):
        if len(layer.nodes) > 1:
            yield FoldExplorer(network, LayerRun(network, index, index + 1), cache)
    longest = min(max(_MOST_REGIONS // len(layers), 3), _LONGEST_REGION)
    for start in filter(network.is_border, range(len(layers))):
        for end in range(start + 1, min(start + longest, len(layers)) + 1):
            if layers[end - 1].node.operator.index in network.fixed:
                break
            worthwhile = _is_worthwhile(borders[start : end + 1], loads[start:end], lowest)
            if not (worthwhile and network.is_border(end)):
                continue
            region = LayerRun(network, start, end)
            if GroupExplorer.suits(region):
                yield GroupExplorer(network, region, cache)
            if region.can_tile:
                yield TileExplorer(network, region, cache)


def _is_worthwhile(borders: Sequence[int], loads: Sequence[int], lowest: int) -> bool:
    """Return whether each end layer is above the lowest peak, or leads to a narrower border."""
    high = [place for place, load in enumerate(loads) if load > lowest]
    if not high:
        return False
    leading, trailing = borders[1 : high[0] + 1], borders[high[-1] + 1 : -1]
    return all(borders[0] < b for b in leading) and all(borders[-1] < b for b in trailing)
