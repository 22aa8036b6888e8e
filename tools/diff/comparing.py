"""Three runs side by side: both models, and the finer one given the coarser one's values after
every layer. The third splits each layer's error into its own and what it inherits."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from microtwin.devices import DeviceSource
from microtwin.interpreter import Interpreter
from microtwin.schema import DEFAULT_LIMITS, Array, Limits, Op, is_quantized, names_wrong_arguments
from microtwin.tools.common.batches import Runs
from microtwin.tools.common.comparison import DEFAULT_TOLERANCE, Tolerance, compare
from microtwin.tools.common.encoding import reals, requantize, same_encoding, stored
from microtwin.tools.common.feeding import Feeder, Feeds, Values
from microtwin.tools.common.layers import LayerTensor
from microtwin.tools.common.names import layer_of
from microtwin.tools.common.on_device import judge_findings, on_device
from microtwin.tools.common.setup import Setup, Subject
from microtwin.tools.diff import report
from microtwin.tools.diff.effects import Effects, Sample
from microtwin.tools.diff.pairing import Pair, pair_up
from microtwin.tools.diff.report import (
    ClippingSum,
    DiffReport,
    ErrorFigures,
    ErrorSum,
    LayerDiff,
)
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.inputs.reading import Notify
from microtwin.tools.inputs.scores import class_count, origin, with_both_classes

_SCORES = (Op.SOFTMAX, Op.LOG_SOFTMAX, Op.LOGISTIC)


@names_wrong_arguments
def diff_models(
    reference: Subject,
    other: Subject,
    runs: Iterable[Any],
    *,
    random: int = 0,
    seed: int = 0,
    options: InputOptions = DEFAULT_OPTIONS,
    feeds: Feeds = (),
    device: DeviceSource = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    limits: Limits = DEFAULT_LIMITS,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
) -> DiffReport:
    """Compare two models layer by layer, on the same real values.

    `runs` are the reference's inputs, or files of them: one sequence from a reset, followed by
    `random` ones. Pass interpreters to choose targets or arithmetics; otherwise the arithmetic is
    the device's.
    """
    setup = Setup.of(device, limits=limits)
    first, second = (_apart(setup.interpreter(model)) for model in (reference, other))
    comparison = _Comparison(first, second, feeds, tolerance)
    with np.errstate(all="ignore"):
        for given in comparison.inputs(Runs(runs, random, seed, options, note, warn)):
            comparison.add(given)
        layers = comparison.layers()
    ranked, earliest = report.by_blame(layers), comparison.first_difference()
    findings = (f for side in (first, second) for f in on_device(side.graph, setup.device).findings)
    return DiffReport(
        same=not any(layer.differs for layer in layers),
        runs=comparison.runs,
        first_difference=None if earliest is None else layers[earliest],
        worst_layer=ranked[0] if ranked and not ranked[0].follows_unmatched else None,
        layers=layers,
        unmatched=comparison.unmatched,
        agreeing_runs=comparison.agreeing_runs,
        effect_runs=len(comparison.effects.samples),
        on_device=judge_findings(list(dict.fromkeys(findings)), setup.device_name),
    )


def _apart(interpreter: Interpreter) -> Interpreter:
    """Return an interpreter with state of its own. A stateless one is shared, to save memory."""
    return interpreter.clone() if interpreter.is_stateful else interpreter


def _classifies(interpreter: Interpreter) -> bool:
    if len(interpreter.outputs) != 1 or not class_count(interpreter.outputs[0]):
        return False
    last, _ = origin(interpreter.model, interpreter.outputs[0])
    return last is not None and last.opcode in _SCORES


class _PairSums:
    """The running sums of errors and clipping for one pair of layers."""

    def __init__(self, pair: Pair, fine: int) -> None:
        self.pair, self.fine, self.coarse = pair, pair.tensors[fine], pair.tensors[1 - fine]
        self.differs_from: int | None = None
        """The first run in which it is outside the tolerance."""
        self.total, self.own, self.inherited = ErrorSum(), ErrorSum(), ErrorSum()
        self.clipped = ClippingSum(self.coarse)


class _Comparison:
    def __init__(
        self, first: Interpreter, second: Interpreter, feeds: Feeds, tolerance: Tolerance
    ) -> None:
        self._tolerance = tolerance
        self._feeders = [Feeder(first, feeds)]
        pairs, self.unmatched = pair_up(first, second)
        self._feeders.append(Feeder(second, self._feeders[0].feeds))
        widths = [sum(pair.tensors[side].dtype.itemsize for pair in pairs) for side in (0, 1)]
        self._fine, self._coarse = (1, 0) if widths[1] > widths[0] else (0, 1)
        fine = self._feeders[self._fine]
        self._guided = Feeder(_apart(fine.interpreter), fine.feeds)
        self._rows = [_PairSums(pair, self._fine) for pair in pairs]
        self.effects = Effects(self._guided, [row.fine for row in self._rows])
        self.runs = 0
        self.agreeing_runs = 0 if _classifies(first) and _classifies(second) else None

    def inputs(self, runs: Runs) -> Iterator[list[Array]]:
        """Yield the first model's inputs. Random values lie in the range of a quantised input."""
        wanted, theirs = (feeder.inputs for feeder in self._feeders)
        drawn = not isinstance(runs.inputs, np.ndarray) and not runs.inputs
        tensors = theirs if drawn and not any(map(is_quantized, wanted)) else wanted
        for given in runs.each(tensors, self._feeders[0].interpreter.model):
            yield list(map(requantize, given, tensors, wanted))

    def add(self, given: list[Array]) -> None:
        first, second = self._feeders
        inputs = given, list(map(requantize, given, first.inputs, second.inputs))
        values, guidance = list(map(_trace, self._feeders, inputs)), {}
        for row in self._rows:
            if (found := values[self._coarse].get(row.coarse.index)) is None:
                continue
            if not same_encoding(row.coarse, row.fine):
                found = stored(reals(found, row.coarse), row.fine)
            guidance[row.fine.index] = found.reshape(row.fine.shape)
        errors = self._add_layers(values, _trace(self._guided, inputs[self._fine], guidance))
        outputs = [
            [reals(found[tensor.index], tensor) for tensor in feeder.interpreter.outputs]
            for feeder, found in zip(self._feeders, values, strict=True)
        ]
        if self.agreeing_runs is not None:
            ours, theirs = (with_both_classes(scores[np.newaxis]).argmax() for (scores,) in outputs)
            self.agreeing_runs += bool(ours == theirs)
        if self.effects.wants(self.runs):
            kept = [array.copy() for array in inputs[self._fine]]
            sample = Sample(kept, outputs[self._fine], outputs[self._coarse], errors)
            self.effects.samples.append(sample)
        self.runs += 1

    def _add_layers(self, values: Sequence[Values], guided: Values) -> dict[int, Array]:
        """Add one run to each layer's sums, and return each pair's own error."""
        errors = {}
        converted: Values = {}
        for number, row in enumerate(self._rows):
            (old, new), fine = row.pair.tensors, row.fine
            if not (old.index in values[0] and new.index in values[1] and fine.index in guided):
                continue  # The run ended early.
            expected, found = values[0][old.index], values[1][new.index]
            if row.differs_from is None:
                differs = compare(old, expected, LayerTensor(new), found, 0, self._tolerance)
                row.differs_from = self.runs if differs else None
            sides = reals(expected, old), reals(found, new)
            # A conversion that only the coarser model has starts from that model's values.
            between = converted.get(fine.index)
            between = reals(guided[fine.index], fine) if between is None else between
            coarse = sides[self._coarse]
            if fine.dtype.kind == "f":  # As the guided run was given them.
                coarse = coarse.astype(fine.dtype).astype(np.float64)
            converted[fine.index] = coarse
            # Where rounded inputs leave a function's domain, the rounding is to blame.
            in_domain = np.isfinite(between) >= np.isfinite(sides[self._fine])
            between = np.where(in_domain, between, coarse)
            row.total.add(sides[0], *sides)
            row.own.add(sides[0], between, coarse)
            row.inherited.add(sides[0], between, sides[self._fine])
            row.clipped.add(sides[self._fine])
            if (error := coarse - between).any():
                errors[number] = error.astype(np.float32 if fine.dtype.kind == "f" else np.float64)
        return errors

    def first_difference(self) -> int | None:
        """Return the first layer that differs. With state, the earliest run decides."""
        stateful = any(feeder.is_stateful for feeder in self._feeders)
        runs = ((row.differs_from, number) for number, row in enumerate(self._rows))
        found = [(run * stateful, number) for run, number in runs if run is not None]
        return min(found)[1] if found else None

    def layers(self) -> tuple[LayerDiff, ...]:
        own = [row.own.figures() for row in self._rows]
        erring = (number for number, figures in enumerate(own) if figures.differing)
        effects = self.effects.measure(sorted(erring, key=lambda number: own[number].snr_db))
        return tuple(self._result(row, effects.get(i)) for i, row in enumerate(self._rows))

    def _result(self, row: _PairSums, effect: ErrorFigures | None) -> LayerDiff:
        layer, interpreter = row.pair.layer, self._feeders[1].interpreter
        operator, graph = layer.operator, interpreter.graph
        return LayerDiff(
            operator=operator,
            opcode=layer.opcode,
            tensor=layer.tensor.index,
            tensor_name=layer.tensor.name,
            is_output=any(output.index == layer.tensor.index for output in interpreter.outputs),
            values=row.total.count,
            differs=row.differs_from is not None,
            total=row.total.figures(),
            own=row.own.figures(),
            inherited=row.inherited.figures(),
            effect=effect,
            clipped=row.clipped.figures(),
            follows_unmatched=row.pair.follows_unmatched,
            layer=None if operator is None else layer_of(graph.model, graph.entry, operator),
        )


def _trace(feeder: Feeder, given: Sequence[Array], guidance: Values | None = None) -> Values:
    """Return each tensor as it was written, and the outputs even of a run that ended early."""
    outputs, written = feeder.trace(given, guidance)
    return {t.index: x for t, x in zip(feeder.interpreter.outputs, outputs, strict=True)} | written
