"""Running consecutive layers tile by tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import floor, gcd

from microtwin.interpreter import MOST_CONCATENATED
from microtwin.passes.splitting.costs import CallCost, CostCache, Impossible
from microtwin.passes.splitting.network import LayerRun
from microtwin.passes.splitting.programs import CallProgram, CallStep, Part
from microtwin.passes.tiling.layers import RowLayer, Rows, TileCalls, TilePadding
from microtwin.static_alloc import ALIGNMENT


@dataclass(frozen=True, slots=True)
class Tiles:
    """A way to run layers tile by tile."""

    cuts: tuple[float, ...]
    """How many rows of the last layer are done after each tile but the last.

    Earlier layers run ahead of it. So a fraction, or a cut below 1, gives a tile to them alone.
    """
    upward: bool
    """Whether the last rows come first."""
    recomputed: frozenset[int]
    """The tensors whose rows are made again if two tiles need them. The others carry them."""
    padding: tuple[TilePadding, ...]
    """How each layer pads its tiles."""


_Job = tuple[RowLayer, Rows, TileCalls, Sequence[CallCost]]


class TileWriter:
    """Writes the calls that run some layers in tiles."""

    def __init__(self, region: LayerRun, recipe: Tiles, cache: CostCache) -> None:
        self._layers, self._dying = region.layers, region.dying
        self._recipe, self._cache = recipe, cache
        self._heights = {layer.result.index: layer.height for layer in region.layers}
        self._made: dict[int, list[tuple[int, int, Part]]] = {i: [] for i in self._heights}
        """By tensor: the parts so far, each after the range of its valid rows."""
        self._inputs = {tensor.index: Part.whole(tensor) for tensor in region.inputs}
        self._pieces: dict[int, list[Part]] = {tensor.index: [] for tensor in region.outputs}
        self._done = dict.fromkeys(self._made, 0)
        self._steps: list[CallStep] = []

    def write(self) -> tuple[CallProgram, list[int]]:
        """Return the calls, and the step at which each tile starts."""
        starts, firsts = [], []
        for cut in (*self._recipe.cuts, None):
            starts.append(len(self._steps))
            for job in reversed(list(self._jobs(cut))):
                self._run(*job)
        results = list(map(self._assemble, self._pieces.values()))
        ordered: list[CallStep] = []
        for part in self._inputs.values():
            _append(part.early_slices, ordered)
        for start, stop in zip(starts, (*starts[1:], None), strict=True):
            firsts.append(len(ordered))
            _append(self._steps[start:stop], ordered)
        return CallProgram(list(self._inputs.values()), ordered, results), firsts

    def _jobs(self, cut: float | None) -> Iterator[_Job]:
        """Yield what one tile makes, last layer first. Rows count in the direction of travel."""
        recipe, upward, last_height = self._recipe, self._recipe.upward, self._layers[-1].height
        wanted: dict[int, Rows] = {}
        fronts: dict[int, float] = {}
        for layer, padding in zip(self._layers[::-1], recipe.padding[::-1], strict=True):
            index, total = layer.result.index, layer.height
            start, stop = wanted.get(index, (0, 0))
            front = fronts.get(index, float("-inf"))
            if index in self._pieces:
                front = total if cut is None else max(front, cut * total / last_height)
            if index in self._pieces or index not in recipe.recomputed:
                if cut is not None or index in self._pieces:
                    stop = max(stop, floor(min(max(front, 0), total) + 1e-6))
                start, stop = self._done[index], stop + -stop % layer.granule
                self._done[index] = max(start, stop)
            for source in layer.tiled:
                if source.index in self._made:
                    ahead = front * layer.scale + layer.lookahead(upward)
                    fronts[source.index] = max(ahead, fronts.get(source.index, ahead))
            if start >= stop:
                continue
            rows = (total - stop, total - start) if upward else (start, stop)
            form, call_costs = self._cache.form(layer, rows, padding)
            for tensor, read in form.reads:
                if read and tensor in self._made:
                    length = self._heights[tensor]
                    read = (length - read[1], length - read[0]) if upward else read
                    others = wanted.get(tensor, read)
                    wanted[tensor] = min(read[0], others[0]), max(read[1], others[1])
            yield layer, rows, form, call_costs

    def _run(
        self, layer: RowLayer, rows: Rows, form: TileCalls, call_costs: Sequence[CallCost]
    ) -> None:
        reads = [self._take(*read) for read in form.reads]
        for call, cost in zip(form.calls[:-1], call_costs, strict=False):
            padded = Part(call.result, (0, 1), call.result.nbytes)
            self._steps.append(CallStep(call, cost, reads, padded))
            reads = [padded]
        part, index = Part(layer.result, form.made, layer.row_bytes), layer.result.index
        self._steps.append(CallStep(form.calls[-1], call_costs[-1], reads, part))
        if index in self._pieces:
            if form.made != rows:
                # In the output, invalid rows on this side would land on the tile before.
                behind = form.made[1] > rows[1] if self._recipe.upward else form.made[0] < rows[0]
                part = self._slice(part, rows, share=not behind)
            self._pieces[index].append(part)
        if index in self._recipe.recomputed and index not in self._pieces:
            self._made[index].clear()
        self._made[index].append((*rows, part))

    def _take(self, tensor: int, rows: Rows | None) -> Part:
        """Return a part with exactly these rows."""
        if tensor in self._inputs:
            return self._take_input(self._inputs[tensor], rows)
        assert rows is not None
        made, (start, stop) = self._made[tensor], rows
        pieces = []
        while start < stop:
            best, reach = None, start
            for first, end, part in reversed(made):
                if first <= start and (end := min(end, stop)) > reach:
                    best, reach = part, end
                    if reach == stop:
                        break
            assert best is not None
            needed = start, reach
            pieces.append(best if best.rows == needed else self._slice(best, needed))
            start = reach
        if len(pieces) == 1:
            return pieces[0]
        if len(pieces) > MOST_CONCATENATED:
            raise Impossible
        # The carried rows are copied, or else the window would wander through memory.
        window = self._join(pieces, pieces[:1] if self._recipe.upward else pieces[-1:])
        made.append((*rows, window))
        return window

    def _take_input(self, whole: Part, rows: Rows | None) -> Part:
        if rows is None or rows == whole.rows:
            return whole
        source = whole
        if whole.tensor.index in self._dying and self._slices_share(whole):
            start = rows[0] - rows[0] % aligned_rows(whole.row_bytes)
            if (start, rows[1]) != whole.rows:
                source = self._slice(whole, (start, rows[1]))
        return source if source.rows == rows else self._slice(source, rows, early=False)

    def _slices_share(self, whole: Part) -> bool:
        return self._cache.slice(whole.tensor, whole.rows[1], 0, 1)[1].copies_onto_itself

    def _slice(self, source: Part, rows: Rows, *, share: bool = True, early: bool = True) -> Part:
        for step in source.early_slices:
            if step.result.rows == rows:
                return step.result
        skipped = rows[0] - source.rows[0]
        length = source.rows[1] - source.rows[0]
        call, cost = self._cache.slice(source.tensor, length, skipped, rows[1] - rows[0])
        share = share and cost.copies_onto_itself and not skipped * source.row_bytes % ALIGNMENT
        part = Part(source.tensor, rows, source.row_bytes)
        step = CallStep(call, cost, (source,), part, (source,) if share else ())
        (source.early_slices if early else self._steps).append(step)
        return part

    def _join(self, pieces: Sequence[Part], sharing: Sequence[Part]) -> Part:
        first, (start, stop) = pieces[0], (pieces[0].rows[0], pieces[-1].rows[1])
        call, cost = self._cache.join(first.tensor, tuple(p.rows[1] - p.rows[0] for p in pieces))
        step = aligned_rows(first.row_bytes)
        shared = [
            piece
            for piece in (sharing if cost.copies_onto_itself else ())
            if all(row == stop or not (row - start) % step for row in piece.rows)
        ]
        part = Part(first.tensor, (start, stop), first.row_bytes)
        self._steps.append(CallStep(call, cost, pieces, part, shared))
        return part

    def _assemble(self, pieces: list[Part]) -> Part:
        pieces = sorted(pieces, key=lambda piece: piece.rows)
        while len(pieces) > 1:
            group = pieces[:MOST_CONCATENATED]
            pieces[:MOST_CONCATENATED] = [self._join(group, group)]
        return pieces[0]


def aligned_rows(row_bytes: int) -> int:
    """Return the fewest rows whose size keeps a buffer aligned."""
    return ALIGNMENT // gcd(ALIGNMENT, row_bytes)


def _append(steps: Sequence[CallStep], ordered: list[CallStep]) -> None:
    for step in steps:
        ordered.append(step)
        if step.result.early_slices:
            _append(step.result.early_slices, ordered)
