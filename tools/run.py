"""Running a model on files or random inputs, and reading its classes or detections."""

import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from microtwin import schema
from microtwin.devices import DeviceSource, measure_arena
from microtwin.interpreter import Allocator, Interpreter, TargetChoice
from microtwin.schema import DEFAULT_LIMITS, Array, InputError, Limits, Tensor, UsageError
from microtwin.tools.common.batches import Runs, Stacks
from microtwin.tools.common.feeding import Feeder, Feeds, likely_feeds
from microtwin.tools.common.names import TensorSummary, summarize_tensor
from microtwin.tools.common.on_device import OnDevice, on_device
from microtwin.tools.common.outputs import output_format, write_outputs
from microtwin.tools.common.records import Report, as_fields
from microtwin.tools.common.setup import Setup, Subject
from microtwin.tools.detection.decoders import Decode
from microtwin.tools.detection.detector import (
    Detector,
    find_detector,
    likely_decoder,
    needs_decoder,
    with_makers_range,
)
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.labels import Labels, class_names, rereadable
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.inputs.reading import Notify, batch_length
from microtwin.tools.inputs.samples import ImageRegion
from microtwin.tools.inputs.scores import (
    class_count,
    default_threshold,
    real_rows,
    with_both_classes,
)
from microtwin.tools.io.files import PathLike, is_path, refuse_overwrite
from microtwin.tools.io.sources import IMAGES

__all__ = ["Run", "RunReport", "run_model"]

_TIMED_RUNS = 5
_TIMING_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Run:
    """What one run gave."""

    outputs: list[Array]
    """The outputs as they are stored."""
    real_outputs: list[Array]
    top: list[dict[str, Any]] | None
    """With labels, the best classes, each with `class`, `label` and `score`."""
    detections: list[dict[str, Any]] | None
    """A detector's, likewise, with `box` as fractions of the image: top, left, bottom, right."""
    source: str | None = None
    """The file that the first input came from."""


@dataclass(frozen=True, slots=True)
class RunReport(Report):
    """What a model gave for its inputs."""

    outputs: tuple[TensorSummary, ...]
    stacks: tuple[Array, ...] = field(repr=False)
    """Each output's stored values, with the runs along a first axis."""
    runs: Sequence[Run]
    stateful: bool
    """Whether the runs are one sequence, by the model's own state or by feeds."""
    feeds: tuple[str, ...]
    allocator: str
    arena_bytes: int
    """The part of the arena that holds the tensors, or the dynamic allocator's peak."""
    arena_minimum: int | None
    """The whole arena on `arena_device`. None for a layout that is not TFLM's."""
    arena_device: str
    arena_estimates: tuple[str, ...]
    """Why `arena_minimum` may be off. It is exact if there is no reason."""
    seconds_per_run: float
    compiled: bool
    """False if the runs stayed on NumPy, whose time says nothing about the model."""
    on_device: OnDevice

    def _shown(self) -> dict[str, Any]:
        return as_fields(self, "stacks") | {"runs": list(self.runs)}


@schema.names_wrong_arguments
def run_model(
    model: Subject,
    inputs: Iterable[Any] = (),
    *,
    random: int | None = None,
    seed: int = 0,
    feeds: Feeds = (),
    labels: Labels | None = None,
    top: int = 3,
    threshold: float | None = None,
    decode: Decode | None = None,
    iou: float | None = None,
    draw: PathLike | None = None,
    output: PathLike | None = None,
    real: bool = False,
    options: InputOptions = DEFAULT_OPTIONS,
    device: DeviceSource = None,
    arithmetic: str | None = None,
    allocator: Allocator = "static",
    inplace: bool = False,
    target: TargetChoice = None,
    limits: Limits = DEFAULT_LIMITS,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
) -> RunReport:
    """Run on each of `inputs`, which are files, folders or one run's arrays, then on `random` ones.

    `inputs` may also be one stack, or a dict of them. The runs are one sequence from a reset.
    `feeds` such as "output_3=input_1" carry an output to the next run. `output` is a file for the
    outputs, with their `real` values if wanted. `draw` is an image, or a folder, for a detector's
    drawings.
    """
    if top < 1:
        raise UsageError(f"invalid top {top}", fix="Give 1 or more")
    setup = Setup.of(device, arithmetic, target, (), limits)
    loaded = model.model if isinstance(model, Interpreter) else setup.load(model)
    sources: list[object] = [model, loaded.source, labels, device]
    if output or draw:
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
        sources += [inputs] if is_path(inputs) or isinstance(inputs, Mapping) else inputs
    paths = list(filter(is_path, sources))
    refuse_overwrite([output], paths)
    options = with_makers_range(options, loaded) if decode else options
    subject = model if isinstance(model, Interpreter) else loaded
    given = Runs(inputs, random, seed, options, note, warn)
    feeder, batches = given.start(subject, feeds, setup, allocator=allocator, inplace=inplace)
    interpreter, tensors = feeder.interpreter, feeder.interpreter.outputs

    saves_image = str(output).lower().endswith(IMAGES)
    detector, classifier = find_detector(interpreter, decode, labels, threshold, iou), None
    if not detector and (decoder := likely_decoder(interpreter)):
        if labels is not None or draw or saves_image:
            raise needs_decoder(interpreter, decoder)
        if note:
            note(f"these are the raw outputs; --decode {decoder} turns them into detections")
    if not detector and labels is not None:
        classifier = _find_classifier(interpreter, labels, top, threshold)
    if detector and saves_image:
        fix = f"For an image of the detections, pass --draw {output}"
        raise UsageError("-o saves the raw outputs", fix=fix)
    if draw and not detector:
        raise UsageError("--draw needs a detector", fix="Pass --decode fomo, yolov5 or yolov8")
    if output:
        output_format(output, tensors)

    feeder.reset()
    results, count, seconds = Stacks(tensors), 0, 0.0
    first: list[Array] = []
    files: list[_BatchFile] = []
    for batch in batches:
        first = first or next(batch.each_run())
        start = perf_counter()
        outputs = feeder.run_batch(batch.stacks, batch.runs)
        seconds += perf_counter() - start
        results.add(outputs)
        files.append(_BatchFile(count, batch.source, batch.region))
        count += batch.runs
    stacks = results.arrays(count)
    runs = _LazyRuns(count, stacks, tensors, classifier, detector, files)
    if draw and detector:
        from microtwin.tools.detection.drawing import draw_all  # Pillow is slow to load.

        if not all(file.region for file in files):
            raise UsageError("--draw needs every input to be an image")
        images, found = [str(file.source) for file in files], (run.detections or [] for run in runs)
        draw_all(images, found, detector.finds_centers, draw, [*paths, output])
    if output:
        rate = options.sample_rate
        write_outputs(output, stacks, tensors, real=real, sample_rate=rate, warn=warn)
    if note and count > 1 and not feeder.feeds and (likely := likely_feeds(feeder.inputs, tensors)):
        note(f"if some inputs are state, pass {' '.join(f'--feed {feed}' for feed in likely)}")

    seconds = _warm_seconds(feeder, first) if interpreter.is_compiled else seconds / count
    as_tflm = interpreter.plan is not None and not inplace
    arena = measure_arena(interpreter.graph, setup.chip) if as_tflm else None
    return RunReport(
        outputs=tuple(map(summarize_tensor, tensors)),
        stacks=stacks,
        runs=runs,
        stateful=feeder.is_stateful,
        feeds=tuple(map(str, feeder.feeds)),
        allocator="dynamic" if interpreter.plan is None else "static",
        arena_bytes=interpreter.arena_bytes,
        arena_minimum=arena.minimum if arena else None,
        arena_device=setup.chip.name,
        arena_estimates=arena.estimates if arena else (),
        seconds_per_run=seconds,
        compiled=interpreter.is_compiled,
        on_device=on_device(interpreter.graph, device),
    )


def _warm_seconds(feeder: Feeder, first: Sequence[Array]) -> float:
    """Return the best time of a few repeats of the first run, which had to load the kernels."""
    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _TIMING_SECONDS:
        feeder.reset()
        arguments = feeder.arguments(first)
        start = perf_counter()
        feeder.interpreter.run(*arguments)
        times.append(perf_counter() - start)
    feeder.reset()
    return min(times)


@dataclass(frozen=True, slots=True)
class _Classifier:
    position: int
    tensor: Tensor
    names: list[str]
    top: int
    threshold: float
    """The value at which a single score parts its two classes."""

    def rank(self, stacks: Sequence[Array]) -> list[list[dict[str, Any]]]:
        """Return the best classes of each run."""
        scores = with_both_classes(real_rows(stacks[self.position], self.tensor), self.threshold)
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self.top]
        runs = zip(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), strict=True)
        return [
            [{"class": i, "label": self.names[i], "score": s} for i, s in zip(*run, strict=True)]
            for run in runs
        ]


def _find_classifier(
    interpreter: Interpreter, labels: Labels, top: int, threshold: float | None
) -> _Classifier:
    """Return the first output that has as many classes as there are labels."""
    labels, faults = rereadable(labels), []
    for position, tensor in enumerate(interpreter.outputs):
        try:
            names = (classes := class_count(tensor)) and class_names(labels, classes)
        except InputError as fault:
            faults.append(fault)
            continue
        if names:
            if threshold is None and tensor.size == 1:
                threshold = default_threshold(interpreter.model, tensor)
            return _Classifier(position, tensor, names, top, threshold or 0)
    found = ", ".join(tensor.describe() for tensor in interpreter.outputs)
    raise faults[0] if faults else UsageError(f"--labels needs a vector of scores, not {found}")


class _BatchFile(NamedTuple):
    first_run: int
    source: str | None
    region: ImageRegion | None


@dataclass(frozen=True, slots=True, repr=False)
class _LazyRuns(Sequence[Run]):
    """Each run's record is made from the stacked outputs when it is asked for."""

    length: int
    stacks: Sequence[Array]
    tensors: Sequence[Tensor]
    classifier: _Classifier | None
    detector: Detector | None
    files: Sequence[_BatchFile]

    def __repr__(self) -> str:
        return f"<{self.length:,} runs>"

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.length)[index]
        if isinstance(chosen, range):
            return [self[run] for run in chosen]
        return next(self._runs(chosen, chosen + 1))

    def __iter__(self) -> Iterator[Run]:
        step = batch_length(self.tensors, 1024)
        for first in range(0, self.length, step):
            yield from self._runs(first, min(first + step, self.length))

    def _runs(self, first: int, stop: int) -> Iterator[Run]:
        stored = [stack[first:stop] for stack in self.stacks]
        real = list(map(schema.dequantize, stored, self.tensors))
        ranked = self.classifier.rank(stored) if self.classifier else None
        for run in range(stop - first):
            file = self.files[bisect_right(self.files, first + run, key=lambda f: f.first_run) - 1]
            outputs, values = ([stack[run, ...] for stack in stacks] for stacks in (stored, real))
            found = self.detector.describe(values, file.region) if self.detector else None
            yield Run(outputs, values, ranked[run] if ranked else None, found, file.source)
