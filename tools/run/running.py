"""From a model and its inputs to a record of the runs."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from microtwin.devices import DeviceSource, measure_arena
from microtwin.interpreter import Allocator, Interpreter, TargetChoice
from microtwin.schema import DEFAULT_LIMITS, Array, Limits, UsageError, names_wrong_arguments
from microtwin.tools.common.feeding import Feeder, Feeds, likely_feeds
from microtwin.tools.common.names import TensorSummary, summarize_tensor
from microtwin.tools.common.on_device import OnDevice, on_device
from microtwin.tools.common.outputs import output_format, write_outputs
from microtwin.tools.common.pieces import Runs, Stacks, is_file, source_of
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
from microtwin.tools.inputs.labels import Labels
from microtwin.tools.inputs.options import DEFAULT_OPTIONS
from microtwin.tools.inputs.reading import Notify
from microtwin.tools.io.files import PathLike, refuse_overwrite
from microtwin.tools.io.sources import IMAGES
from microtwin.tools.run.results import Classifier, Results, Run, find_classifier

_TIMED_RUNS = 5
_TIMING_SECONDS = 0.02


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


@names_wrong_arguments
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
    inputs = list(inputs) if isinstance(inputs, Iterator) and (output or draw) else inputs
    sources = [source_of(model), labels, device]
    if output or draw:
        sources += [inputs] if is_file(inputs) or isinstance(inputs, Mapping) else inputs
    paths = list(filter(is_file, sources))
    refuse_overwrite([output], paths)
    if decode:
        model = model if isinstance(model, Interpreter) else setup.load(model)
        options = with_makers_range(
            options, model.model if isinstance(model, Interpreter) else model
        )
    feeder, batches = Runs(inputs, random, seed, options, note, warn).start(
        model,
        feeds,
        allocator=allocator,
        inplace=inplace,
        target=target,
        arithmetic=setup.arithmetic or "tflm",
        limits=limits,
    )
    interpreter, tensors = feeder.interpreter, feeder.interpreter.outputs
    is_image = str(output).lower().endswith(IMAGES)
    meaning = find_detector(interpreter, decode, labels, threshold, iou) or _meaning(
        interpreter, labels, top, threshold, labels is not None or bool(draw) or is_image, note
    )
    if isinstance(meaning, Detector) and is_image:
        fix = f"For an image of the detections, pass --draw {output}"
        raise UsageError("-o saves the raw outputs", fix=fix)
    if draw and not isinstance(meaning, Detector):
        raise UsageError("--draw needs a detector", fix="Pass --decode fomo, yolov5 or yolov8")
    if output:
        output_format(output, tensors)

    feeder.reset()
    results, count, seconds, files = Stacks(tensors), 0, 0.0, []
    first: list[Array] = []
    for batch in batches:
        first = first or [stack[0, ...] for stack in batch.stacks]
        start = perf_counter()
        outputs = feeder.run_batch(batch.stacks, batch.runs)
        seconds += perf_counter() - start
        results.add(outputs)
        files.append((count, batch.source, batch.region))
        count += batch.runs
    stacks = results.arrays(count)
    runs = Results(count, stacks, tensors, meaning, files)
    if draw and isinstance(meaning, Detector):
        from microtwin.tools.detection.drawing import draw_all  # Pillow is slow to load.

        if not all(region for _, _, region in files):
            raise UsageError("--draw needs every input to be an image")
        images = [str(source) for _, source, _ in files]
        draw_all(
            images,
            (run.detections or [] for run in runs),
            meaning.finds_centers,
            draw,
            [*paths, output],
        )
    if output:
        write_outputs(
            output, stacks, tensors, real=real, sample_rate=options.sample_rate, warn=warn
        )
    if note and count > 1 and not feeder.feeds and (likely := likely_feeds(feeder.inputs, tensors)):
        note(f"if some inputs are state, pass {' '.join(f'--feed {feed}' for feed in likely)}")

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
        seconds_per_run=_warm_seconds(feeder, first)
        if interpreter.is_compiled
        else seconds / count,
        compiled=interpreter.is_compiled,
        on_device=on_device(interpreter.graph, device),
    )


def _meaning(
    interpreter: Interpreter,
    labels: Labels | None,
    top: int,
    threshold: float | None,
    wants_detections: bool,
    note: Notify | None,
) -> Classifier | None:
    """Return the classes that the labels name, for a model with no detector."""
    if likely := likely_decoder(interpreter):
        if wants_detections:
            raise needs_decoder(interpreter, likely)
        if note:
            note(f"these are the raw outputs; --decode {likely} turns them into detections")
    return None if labels is None else find_classifier(interpreter, labels, top, threshold)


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
