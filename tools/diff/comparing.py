"""Three runs side by side: the reference, the other model, and the other model fed the reference's
values after every layer. What is left in the third is each layer's own error."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.schema import Limits, Tensor, UsageError
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.tensor import Array, squeezed
from microtwin.tools.diff.errors import ErrorFigures, ErrorSum
from microtwin.tools.golden.comparison import DEFAULT_TOLERANCE, Tolerance, compare
from microtwin.tools.golden.layers import Layer, Outline, match_layers
from microtwin.tools.golden.running import (
    Subject,
    convert,
    interpreter_for,
    match_runs,
    outline_of,
    run_watched,
)
from microtwin.tools.inputs import dequantize


@dataclass(frozen=True, slots=True)
class LayerDiff:
    """Operators and tensors are numbered as in the second model. An input has no operator."""

    operator: int | None
    opcode: str | None
    tensor: int
    tensor_name: str
    is_output: bool
    values: int
    differs: bool
    """Whether it is outside the tolerance."""
    total: ErrorFigures
    own: ErrorFigures
    """What the layer makes of the reference's inputs, against the reference."""
    inherited: ErrorFigures
    """How far the errors of earlier layers move it from there."""


@dataclass(frozen=True, slots=True)
class DiffReport:
    same: bool
    runs: int
    first_difference: LayerDiff | None
    worst_layer: LayerDiff | None
    """The operator whose own signal-to-noise ratio is lowest."""
    layers: tuple[LayerDiff, ...]
    unmatched: tuple[int, int]
    """How many layers of each model have no counterpart."""


@dataclass(slots=True)
class _Pair:
    old: Tensor
    new: Layer
    differs: bool = False
    sums: list[ErrorSum] = field(default_factory=lambda: [ErrorSum() for _ in range(3)])

    def add(self, expected: Array, free: Array, guided: Array, tolerance: Tolerance) -> None:
        tensor, expected = self.new.tensor, expected.reshape(self.old.shape)
        self.differs |= bool(compare(self.old, expected, self.new, free, 0, tolerance))
        sides = (expected, self.old), (free, tensor), (guided, tensor)
        truth, found, alone = (dequantize(*side).astype(np.float64).ravel() for side in sides)
        for total, pair in zip(
            self.sums, ((truth, found), (truth, alone), (alone, found)), strict=True
        ):
            total.add(truth, *pair)

    def result(self, outputs: Sequence[Layer]) -> LayerDiff:
        layer, tensor = self.new, self.new.tensor
        is_output = any(output.tensor.index == tensor.index for output in outputs)
        place = layer.operator, layer.opcode, tensor.index, tensor.name
        total, own, inherited = (sums.figures() for sums in self.sums)
        return LayerDiff(*place, is_output, self.sums[0].count, self.differs, total, own, inherited)


def diff_models(
    reference: Subject,
    other: Subject,
    runs: Iterable[Any],
    *,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    limits: Limits = DEFAULT_LIMITS,
) -> DiffReport:
    """`runs` are the reference's inputs, one sequence from a reset. The other model gets the same
    real values. Pass interpreters to choose targets or arithmetics."""
    first, second = (interpreter_for(model, limits)._twin() for model in (reference, other))
    guided, old, new = second._twin(), outline_of(first), outline_of(second)
    pairs, inputs = _pairs(old, new), match_runs(first, runs)
    with np.errstate(all="ignore"):
        for arrays in inputs:
            converted = list(map(convert, arrays, first.inputs, second.inputs))
            expected = _values(first, arrays)
            guidance = {
                pair.new.tensor.index: convert(expected[pair.old.index], pair.old, pair.new.tensor)
                for pair in pairs
                if pair.old.index in expected
            }
            free, alone = _values(second, converted), _values(guided, converted, guidance)
            for pair in pairs:
                if pair.old.index in expected and (index := pair.new.tensor.index) in free:
                    pair.add(expected[pair.old.index], free[index], alone[index], tolerance)
        layers = tuple(pair.result(new.outputs) for pair in pairs)
    erring = [layer for layer in layers if layer.own.differing and layer.operator is not None]
    paired = {pair.old.index for pair in pairs}, {pair.new.tensor.index for pair in pairs}
    return DiffReport(
        same=not any(layer.differs for layer in layers),
        runs=len(inputs),
        first_difference=next((layer for layer in layers if layer.differs), None),
        worst_layer=min(erring, key=lambda layer: layer.own.snr_db, default=None),
        layers=layers,
        unmatched=(_unmatched(old, paired[0]), _unmatched(new, paired[1])),
    )


def _unmatched(model: Outline, paired: set[int]) -> int:
    return sum(layer.tensor.index not in paired for layer in model.layers)


def _values(
    interpreter: Interpreter, inputs: Sequence[Array], guidance: dict[int, Array] | None = None
) -> dict[int, Array]:
    outputs, written = run_watched(interpreter, inputs, guidance)
    ports = zip((*interpreter.inputs, *interpreter.outputs), (*inputs, *outputs), strict=True)
    return {tensor.index: values for tensor, values in ports} | written


def _ports(old: Outline, new: Outline) -> Iterator[tuple[Layer, Layer]]:
    for what, ours, theirs in (
        ("take", old.inputs, new.inputs),
        ("give", old.outputs, new.outputs),
    ):
        if [x.tensor.size for x in ours] != [x.tensor.size for x in theirs]:
            shapes = (", ".join(x.tensor.describe() for x in side) for side in (ours, theirs))
            raise UsageError(f"the models {what} different tensors: {' against '.join(shapes)}")
        yield from zip(ours, theirs, strict=True)


def _pairs(old: Outline, new: Outline) -> list[_Pair]:
    """Inputs and outputs go by position, and the rest as a golden's layers do."""
    matched = ((old.layers[number], layer) for number, layer in match_layers(old, new).items())
    pairs = {
        theirs.tensor.index: _Pair(ours.tensor, theirs)
        for ours, theirs in (*matched, *_ports(old, new))
        if squeezed(ours.tensor.shape) == squeezed(theirs.tensor.shape)
        or theirs in (*new.inputs, *new.outputs)
    }
    return sorted(pairs.values(), key=lambda p: -1 if p.new.operator is None else p.new.operator)
