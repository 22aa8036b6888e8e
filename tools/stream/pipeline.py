"""From a recording's rows, through the front end, to the model's outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from microtwin.schema import (
    Array,
    InputError,
    Location,
    Tensor,
    UsageError,
    is_quantized,
    quantize_counting,
)
from microtwin.tools.common.encoding import carrier
from microtwin.tools.common.feeding import Feeder, likely_feeds
from microtwin.tools.common.names import describe_ports
from microtwin.tools.inputs import dequantize
from microtwin.tools.inputs.reading import batch_length
from microtwin.tools.inputs.samples import expectation
from microtwin.tools.io.times import describe_seconds
from microtwin.tools.stream.recordings import Recording
from microtwin.tools.stream.windows import Framing, WindowCutter, frame

Hop = Fraction | int
"""Seconds, or a number of samples."""

_MOST_RUNS = 1 << 14
_BATCHES_AT_ONCE = 8


class RunBlock(NamedTuple):
    """Some runs of a model."""

    ends: Array
    """How many of the recording's rows had arrived at each."""
    inputs: Array
    outputs: list[Array]


@dataclass(frozen=True, slots=True)
class WindowedModel:
    model: Feeder
    framing: Framing
    step: int
    resets: bool = False
    """Whether each window starts from a reset."""

    def run(self, blocks: Iterable[tuple[Array, Array]], threads: int | None) -> Iterator[RunBlock]:
        """Yield the runs on blocks of rows, each of which comes with its `ends`."""
        self.model.reset()
        clock, data = (WindowCutter(self.framing.length, self.step) for _ in range(2))
        most = _BATCHES_AT_ONCE * batch_length([self.framing.tensor], _MOST_RUNS)
        most = 1 if self.resets else most
        for ends, rows in blocks:
            times, windows = clock.push(ends)[:, -1], data.push(rows)
            for first in range(0, len(times), most):
                if self.resets:
                    self.model.reset()
                stack = self.framing.stack(windows[first : first + most])
                outputs = self.model.run_batch([stack], len(stack), threads)
                yield RunBlock(times[first : first + most], stack, outputs)


def require_one_input(model: Feeder) -> Tensor:
    if len(model.inputs) != 1:
        interpreter = model.interpreter
        likely = likely_feeds(interpreter.inputs, interpreter.outputs)
        flags = " ".join(f"--feed {feed}" for feed in likely) or "--feed OUTPUT=INPUT"
        raise UsageError(
            f"needs one input for the recording, and the others fed, but takes "
            f"{describe_ports('input', model.inputs) or 'none'}",
            Location(interpreter.model.source),
            f"Carry its state, as with {flags}",
        )
    return model.inputs[0]


class StreamPipeline:
    """Runs the models along one recording. A stateless model's window slides by a row."""

    def __init__(
        self,
        model: Feeder,
        front_end: Feeder | None,
        recording: Recording,
        where: Location,
        hop: Hop | None,
        stride: int | None,
        resets: bool,
    ) -> None:
        first = front_end or model
        framing = frame(first.inputs[0], recording.width)
        if framing is None:
            message = f"has rows of {recording.width} values, but {expectation(first.inputs[0])}"
            raise InputError(message, where, "Give a row for each moment, or choose --columns")
        self.rate = recording.rate
        step = self._rows(hop) if hop else None
        self.front: WindowedModel | None = None
        self.clipped = self.features = 0
        if front_end:
            self.front = WindowedModel(front_end, framing, step or _own_step(front_end, framing))
            framing, step = _feature_framing(front_end, model), None
        elif step and stride:
            raise UsageError("--hop and --stride both set how far the window moves", fix="Give one")
        whole = model.is_stateful and not resets
        if not (step or stride or whole or front_end) and recording.is_sound:
            raise UsageError("--hop is needed", fix="Give the time between runs, as --hop 100ms")
        step = step or stride or (framing.length if whole else 1)
        self.main = WindowedModel(model, framing, step, resets and model.is_stateful)
        self.repeats_rows = whole and step != framing.length

    def describe(self) -> str:
        rows, step = self.main.framing.length, self.main.step
        seen = f"{rows:,} row{'s' * (rows > 1)}"
        if self.front:
            each, every = self._time(self.front.framing.length), self._time(self.front.step)
            seen = f"{rows:,} frame{'s' * (rows > 1)} ({each} long, {every} apart)"
            step *= self.front.step
        state = ", with state" if self.main.model.is_stateful and not self.main.resets else ""
        return f"{seen}, every {self._time(step)}{state}"

    def run(self, blocks: Iterable[Array], threads: int | None) -> Iterator[RunBlock]:
        rows = _counted(blocks)
        if self.front:
            rows = self._features(self.front, self.front.run(rows, threads))
        return self.main.run(rows, threads)

    def _features(
        self, front: WindowedModel, blocks: Iterable[RunBlock]
    ) -> Iterator[tuple[Array, Array]]:
        tensors, target = front.model.interpreter.outputs, self.main.framing.tensor
        position = _features_position(front.model)
        source, carry = tensors[position], carrier(tensors[position], target)
        # SignalFramer and SignalStacker say whether they have a frame yet.
        flags = [
            i for i, tensor in enumerate(tensors) if tensor.type == "bool" and tensor.size == 1
        ]
        may_clip = is_quantized(target) and (is_quantized(source) or source.dtype != target.dtype)
        for ends, _, outputs in blocks:
            values = outputs[position]
            if flags:
                ready = np.all([outputs[i].reshape(-1) for i in flags], axis=0)
                ends, values = ends[ready], values[ready]
            self.features += values.size
            self.clipped += (
                quantize_counting(dequantize(values, source), target)[1] if may_clip else 0
            )
            yield ends, carry(values).reshape(len(values), source.size)

    def _rows(self, hop: Hop) -> int:
        rows = hop * self.rate if isinstance(hop, Fraction) else Fraction(hop)
        if not round(rows) or abs(rows - round(rows)) > rows / 100:  # A logger's rate is not exact.
            message = f"--hop is {float(rows):g} samples, which is not a whole number"
            raise UsageError(message, fix=f"Give it in samples, as --hop {max(round(rows), 1)}")
        return round(rows)

    def _time(self, rows: int) -> str:
        return describe_seconds(float(rows / self.rate))


def _counted(blocks: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    count = 0
    for rows in blocks:
        yield np.arange(count + 1, count + len(rows) + 1), rows
        count += len(rows)


def _own_step(front_end: Feeder, framing: Framing) -> int:
    """Return the step of a front end that cuts its own frames: it takes each sample once."""
    if not any(node.name == "SignalFramer" for node in front_end.interpreter.graph.all_nodes):
        fix = "Give the step that the model was trained with: 20ms for micro_speech"
        raise UsageError("--hop is needed: a front end does not record it", fix=fix)
    return framing.length


def _features_position(front_end: Feeder) -> int:
    outputs = front_end.interpreter.outputs
    found = [position for position, tensor in enumerate(outputs) if tensor.type != "bool"]
    if len(found) != 1:
        message = f"needs one output of features, but gives {describe_ports('output', outputs)}"
        raise UsageError(message, Location(front_end.interpreter.model.source))
    return found[0]


def _feature_framing(front_end: Feeder, model: Feeder) -> Framing:
    source, target = front_end.interpreter.outputs[_features_position(front_end)], model.inputs[0]
    framing, where = frame(target, source.size), Location(front_end.interpreter.model.source)
    if framing is None:
        raise UsageError(f"gives {source.describe()} for a frame, but {expectation(target)}", where)
    if source.dtype.itemsize == 1 and not is_quantized(source) and source.dtype != target.dtype:
        message = f"gives {source.type} with no scale, but {expectation(target)}"
        raise UsageError(message, where, "Use a front end that gives real values")
    return framing
