"""Running consecutive layers stripe by stripe."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import floor, gcd

from microtwin.interpreter import MOST_CONCATENATED
from microtwin.passes.splitting.layers import Edges, Form, Layer, Rows
from microtwin.passes.splitting.pricing import Impossible, Price, Pricer
from microtwin.passes.splitting.steps import Part, Program, Step
from microtwin.schema import Tensor
from microtwin.static_alloc import ALIGNMENT


@dataclass(frozen=True, slots=True)
class Stripes:
    cuts: tuple[float, ...]
    """How many rows of the last layer are done after each stripe but the last.

    Earlier layers run ahead of it. So a fraction, or a cut below 1, gives a stripe to them alone.
    """
    upward: bool
    """Whether the last rows come first."""
    recomputed: frozenset[int]
    """The tensors whose rows are made again if two stripes need them. The others carry them."""
    edges: tuple[Edges, ...]
    """By layer."""


_Job = tuple[Layer, Rows, Form, Sequence[Price]]


class Striper:
    """Writes the program, and notes where each stripe starts in it."""

    def __init__(
        self,
        layers: Sequence[Layer],
        outputs: Sequence[Tensor],
        dying: Collection[int],
        recipe: Stripes,
        pricer: Pricer,
    ) -> None:
        self._layers, self._dying, self._recipe, self._pricer = layers, dying, recipe, pricer
        self._made: dict[int, list[tuple[int, int, Part]]] = {
            layer.result.index: [] for layer in layers
        }
        """By tensor: the parts so far, each after the rows of it that are no junk."""
        self._inputs = {
            tensor.index: Part.whole(tensor)
            for layer in layers
            for tensor in layer.sources
            if tensor.index not in self._made
        }
        self._pieces: dict[int, list[Part]] = {tensor.index: [] for tensor in outputs}
        self._heights = {layer.result.index: layer.height for layer in layers}
        self._done = dict.fromkeys(self._made, 0)
        self._steps: list[Step] = []
        starts = []
        for cut in (*recipe.cuts, None):
            starts.append(len(self._steps))
            for job in reversed(list(self._jobs(cut))):
                self._run(*job)
        results = [self._assemble(self._pieces[tensor.index]) for tensor in outputs]
        ordered: list[Step] = []
        for part in self._inputs.values():
            _append(part.early_slices, ordered)
        self.starts = []
        for start, stop in zip(starts, (*starts[1:], None), strict=True):
            self.starts.append(len(ordered))
            _append(self._steps[start:stop], ordered)
        self.program = Program(list(self._inputs.values()), ordered, results)

    def _jobs(self, cut: float | None) -> Iterator[_Job]:
        """What one stripe makes, last layer first. Rows count here in the direction of travel."""
        recipe, upward, pace = self._recipe, self._recipe.upward, self._layers[-1].height
        wanted: dict[int, Rows] = {}
        fronts: dict[int, float] = {}
        for layer, edges in zip(self._layers[::-1], recipe.edges[::-1], strict=True):
            index, total = layer.result.index, layer.height
            start, stop = wanted.get(index, (0, 0))
            front = fronts.get(index, float("-inf"))
            if index in self._pieces:
                front = total if cut is None else max(front, cut * total / pace)
            if index in self._pieces or index not in recipe.recomputed:
                if cut is not None or index in self._pieces:
                    stop = max(stop, floor(min(max(front, 0), total) + 1e-6))
                start, stop = self._done[index], stop + -stop % layer.granule
                self._done[index] = max(start, stop)
            for source in layer.striped:
                if source.index in self._made:
                    ahead = front * layer.scale + layer.lead(upward)
                    fronts[source.index] = max(ahead, fronts.get(source.index, ahead))
            if start >= stop:
                continue
            rows = (total - stop, total - start) if upward else (start, stop)
            form, prices = self._pricer.form(layer, rows, edges)
            for tensor, read in form.reads:
                if read and tensor in self._made:
                    length = self._heights[tensor]
                    read = (length - read[1], length - read[0]) if upward else read
                    others = wanted.get(tensor, read)
                    wanted[tensor] = min(read[0], others[0]), max(read[1], others[1])
            yield layer, rows, form, prices

    def _run(self, layer: Layer, rows: Rows, form: Form, prices: Sequence[Price]) -> None:
        reads = [self._take(*read) for read in form.reads]
        for call, price in zip(form.calls[:-1], prices, strict=False):
            padded = Part(call.result, (0, 1), call.result.nbytes)
            self._steps.append(Step(call, price, reads, padded))
            reads = [padded]
        part, index = Part(layer.result, form.made, layer.row_bytes), layer.result.index
        self._steps.append(Step(form.calls[-1], prices[-1], reads, part))
        if index in self._pieces:
            if form.made != rows:
                # In the output, junk on this side would land on the stripe before.
                behind = form.made[1] > rows[1] if self._recipe.upward else form.made[0] < rows[0]
                part = self._slice(part, rows, share=not behind)
            self._pieces[index].append(part)
        if index in self._recipe.recomputed and index not in self._pieces:
            self._made[index].clear()
        self._made[index].append((*rows, part))

    def _take(self, tensor: int, rows: Rows | None) -> Part:
        """A part with exactly these rows."""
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
            pieces.append(
                best if best.rows == (start, reach) else self._slice(best, (start, reach))
            )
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
        return self._pricer.slice(whole.tensor, whole.rows[1], 0, 1)[1].copies_onto_itself

    def _slice(self, source: Part, rows: Rows, *, share: bool = True, early: bool = True) -> Part:
        for step in source.early_slices:
            if step.result.rows == rows:
                return step.result
        skipped = rows[0] - source.rows[0]
        length = source.rows[1] - source.rows[0]
        call, price = self._pricer.slice(source.tensor, length, skipped, rows[1] - rows[0])
        share = share and price.copies_onto_itself and not skipped * source.row_bytes % ALIGNMENT
        part = Part(source.tensor, rows, source.row_bytes)
        step = Step(call, price, (source,), part, (source,) if share else ())
        (source.early_slices if early else self._steps).append(step)
        return part

    def _join(self, pieces: Sequence[Part], sharing: Sequence[Part]) -> Part:
        first, (start, stop) = pieces[0], (pieces[0].rows[0], pieces[-1].rows[1])
        call, price = self._pricer.join(first.tensor, tuple(p.rows[1] - p.rows[0] for p in pieces))
        step = aligned_rows(first.row_bytes)
        shared = [
            piece
            for piece in (sharing if price.copies_onto_itself else ())
            if all(row == stop or not (row - start) % step for row in piece.rows)
        ]
        part = Part(first.tensor, (start, stop), first.row_bytes)
        self._steps.append(Step(call, price, pieces, part, shared))
        return part

    def _assemble(self, pieces: list[Part]) -> Part:
        pieces = sorted(pieces, key=lambda piece: piece.rows)
        while len(pieces) > 1:
            group = pieces[:MOST_CONCATENATED]
            pieces[:MOST_CONCATENATED] = [self._join(group, group)]
        return pieces[0]


def aligned_rows(row_bytes: int) -> int:
    """Only a multiple of so many rows keeps a buffer aligned."""
    return ALIGNMENT // gcd(ALIGNMENT, row_bytes)


def _append(steps: Sequence[Step], ordered: list[Step]) -> None:
    for step in steps:
        ordered.append(step)
        if step.result.early_slices:
            _append(step.result.early_slices, ordered)
