"""From a recording's rows, cut into windows and through any front end, to the model's outputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.schema import (
    Array,
    Location,
    Tensor,
    UsageError,
    dequantize,
    is_quantized,
    quantize_counting,
    squeezed,
)
from microtwin.tools.common.encoding import carrier
from microtwin.tools.common.feeding import Feeder, likely_feeds
from microtwin.tools.common.names import describe_ports
from microtwin.tools.inputs.reading import batch_length
from microtwin.tools.inputs.samples import expectation
from microtwin.tools.io.times import describe_seconds
from microtwin.tools.stream.recordings import Recording

_MOST_RUNS = 1 << 14
_BATCHES_AT_ONCE = 8
_LEAST_USUAL_HOP = 64
"""A hop of fewer samples of sound was more likely meant as milliseconds."""


class WindowCutter:
    """Cuts a stream into windows, wherever its blocks end."""

    def __init__(self, length: int, step: int) -> None:
        self._length, self._step = length, step
        self._pending: Array | None = None
        self._skip = 0

    def push(self, rows: Array) -> Array:
        """Return a view of the windows that these rows complete, with time as its last axis."""
        rows = rows if self._pending is None else np.concatenate([self._pending, rows])
        rows, self._skip = rows[self._skip :], max(self._skip - len(rows), 0)
        count = max((len(rows) - self._length) // self._step + 1, 0)
        self._pending = rows[count * self._step :]
        if not count:
            return np.empty((0, *rows.shape[1:], self._length), rows.dtype)
        self._skip = max(count * self._step - len(rows), 0)
        return sliding_window_view(rows, self._length, axis=0)[:: self._step]


@dataclass(frozen=True, slots=True)
class Framing:
    """How rows of a stream fill a tensor."""

    tensor: Tensor
    length: int
    time_last: bool
    """Whether time is the last axis, as in a model from PyTorch."""

    def stack(self, windows: Array) -> Array:
        ordered = windows if self.time_last else windows.swapaxes(1, 2)
        return np.ascontiguousarray(ordered).reshape(-1, *self.tensor.shape)


def frame(tensor: Tensor, width: int) -> Framing | None:
    """Return how rows of `width` values fill a tensor, or None if they do not fit."""
    shape = squeezed(tensor.shape)
    if not width or not tensor.size or tensor.size % width:
        return None
    if width % prod(shape[1:]) == 0 or width in accumulate(reversed(shape), mul):
        return Framing(tensor, tensor.size // width, time_last=False)
    return Framing(tensor, shape[-1], time_last=True) if width == prod(shape[:-1]) else None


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


class Stepping(NamedTuple):
    """What the user says of how the windows move."""

    hop: Fraction | int | None
    """Seconds, or a number of samples."""
    stride: int | None
    resets: bool


class StreamPipeline:
    """Runs the models along one recording. A stateless model's window slides by a row."""

    def __init__(
        self, model: Feeder, front_end: Feeder | None, recording: Recording, stepping: Stepping
    ) -> None:
        (hop, stride, resets), tensor = stepping, (front_end or model).inputs[0]
        if (framing := frame(tensor, recording.row.size)) is None:
            message = f"has rows of {recording.row.size} values, but {expectation(tensor)}"
            raise recording.file.error(message, "Give a row for each moment, or choose --columns")
        self.rate = recording.rate
        step = self._rows(hop) if hop else None
        self.front: WindowedModel | None = None
        self.clipped = self.features = 0
        if front_end:
            self.front = WindowedModel(front_end, framing, step or _own_step(front_end, framing))
            framing, step = _feature_framing(front_end, model), None
        elif step and stride:
            raise UsageError("--hop and --stride both set how far the window moves", fix="Give one")
        if front_end and recording.is_sound and isinstance(hop, int) and hop < _LEAST_USUAL_HOP:
            exact = f"{float(1000 * hop / self.rate):g}ms"
            fix = f"Write --hop {hop}ms, or --hop {exact} for {hop} samples"
            raise UsageError(f"--hop {hop} is very short as a number of samples", fix=fix)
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

    def run(self, rows: Iterable[tuple[Array, Array]], threads: int | None) -> Iterator[RunBlock]:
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
        flags = [i for i, t in enumerate(tensors) if t.type == "bool" and t.size == 1]
        may_clip = is_quantized(target) and (is_quantized(source) or source.dtype != target.dtype)
        for ends, _, outputs in blocks:
            values = outputs[position]
            if flags:
                ready = np.all([outputs[i].reshape(-1) for i in flags], axis=0)
                ends, values = ends[ready], values[ready]
            self.features += values.size
            if may_clip:
                self.clipped += quantize_counting(dequantize(values, source), target)[1]
            yield ends, carry(values).reshape(len(values), source.size)

    def _rows(self, hop: Fraction | int) -> int:
        rows = hop * self.rate if isinstance(hop, Fraction) else Fraction(hop)
        if not round(rows) or abs(rows - round(rows)) > rows / 100:  # A logger's rate is not exact.
            message = f"--hop is {float(rows):g} samples, which is not a whole number"
            raise UsageError(message, fix=f"Give it in samples, as --hop {max(round(rows), 1)}")
        return round(rows)

    def _time(self, rows: int) -> str:
        return describe_seconds(float(rows / self.rate))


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
