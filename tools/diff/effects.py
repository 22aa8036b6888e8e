"""What each layer's own error does to the outputs: it is added to the finer model, alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter import Interpreter
from microtwin.schema import Array, ExecutionError, Tensor
from microtwin.tools.common.encoding import reals, stored
from microtwin.tools.common.feeding import Feeder
from microtwin.tools.diff.report import ErrorFigures, ErrorSum

_MOST_SAMPLES, _FEWEST_SAMPLES = 64, 2
_MOST_KEPT_VALUES = 1 << 23
# Rough costs, which only decide how many runs and layers are tried.
_SECONDS = 3.0
_SECONDS_PER_OPERATOR = {True: 5e-6, False: 50e-6}
_SECONDS_PER_MULTIPLY_ADD = {True: 5e-11, False: 1e-9}


@dataclass(frozen=True, slots=True)
class Sample:
    """One run of the finer model."""

    given: Sequence[Array]
    outputs: Sequence[Array]
    """Its outputs as real values, as are those of the other model."""
    other_outputs: Sequence[Array]
    errors: dict[int, Array]
    """Each layer's own error, by the number of its pair."""


class Effects:
    """Keeps some runs: evenly spread ones, or the first of a model with state."""

    def __init__(self, feeder: Feeder, tensors: Sequence[Tensor]) -> None:
        self._feeder, self._tensors = feeder, tensors
        self._replays = int(_SECONDS / _seconds_per_run(feeder.interpreter))
        room = _MOST_KEPT_VALUES // max(sum(tensor.size for tensor in tensors), 1)
        affordable = min(self._replays // max(len(tensors), 1), room, _MOST_SAMPLES)
        self._most = max(affordable, _FEWEST_SAMPLES)
        self._stride = 1
        self.samples: list[Sample] = []

    def wants(self, run: int) -> bool:
        if self._feeder.is_stateful:
            return run < self._most
        if run % self._stride == 0 and len(self.samples) == self._most:
            self.samples, self._stride = self.samples[::2], 2 * self._stride
        return run % self._stride == 0

    def measure(self, suspects: Sequence[int]) -> dict[int, ErrorFigures]:
        """Return the error of the worst output, for as many of these pairs as time allows."""
        most = max(self._replays // max(len(self.samples), 1), _MOST_SAMPLES // 4)
        return {number: self._effect(number) for number in suspects[:most]}

    def _effect(self, number: int) -> ErrorFigures:
        self._feeder.reset()
        tensors = self._feeder.interpreter.outputs
        sums = [ErrorSum() for _ in tensors]
        for sample in self.samples:
            try:
                outputs = self._run(sample.given, self._tensors[number], sample.errors.get(number))
                found: Sequence[Array] = list(map(reals, outputs, tensors))
            except ExecutionError:
                found = sample.other_outputs
            by_output = zip(sums, sample.outputs, found, sample.other_outputs, strict=True)
            for total, truth, moved, other in by_output:
                # Out of a function's domain, the error can count for no more than all of them do.
                total.add(truth, truth, np.where(np.isfinite(moved), moved, other))
        return min((total.figures() for total in sums), key=lambda figures: figures.snr_db)

    def _run(self, given: Sequence[Array], tensor: Tensor, error: Array | None) -> list[Array]:
        def disturb(index: int, values: Array) -> None:
            if index == tensor.index and error is not None:
                values[...] = stored(reals(values, tensor) + error, tensor)

        return self._feeder.run(given, disturb)


def _seconds_per_run(interpreter: Interpreter) -> float:
    nodes, compiled = interpreter.graph.all_nodes, interpreter.is_compiled
    work = sum(node.multiply_adds + sum(t.size for t in node.outputs) for node in nodes)
    overhead = (len(nodes) + 10) * _SECONDS_PER_OPERATOR[compiled]
    return overhead + work * _SECONDS_PER_MULTIPLY_ADD[compiled]
